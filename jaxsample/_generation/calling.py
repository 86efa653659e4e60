"""Calling a model, and holding it to as much of its protocol as a trace shows."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Var, jaxpr_as_fun
from jax.interpreters.partial_eval import dce_jaxpr

from jaxsample._core.errors import ParameterError
from jaxsample._core.pytrees import jit_by_class
from jaxsample._generation.model import Cache, Model


def check_is_pytree(model: Model) -> None:
    """Refuses a model that cannot be an argument of `jit`."""
    if any(leaf is model for leaf in jax.tree.leaves(model)):
        raise broken("a model is a pytree", "Make it a flax.struct.dataclass or a Flax NNX module.")


def check_cache(model: Model, rows: int, length: int) -> None:
    """Refuses a model whose cache does not have its rows on axis 0, and on no other."""
    check_is_pytree(model)
    # With two numbers of rows, no other axis can pass for theirs by having the same size.
    few, many = (cache_types(model, count, length) for count in (rows, 2 * rows))
    rule = "every leaf of the cache has the row as axis 0"
    if jax.tree.structure(few) != jax.tree.structure(many):  # type: ignore[operator]
        raise broken(rule, "The structure of its cache depends on the number of rows.")
    for (path, one), other in zip(jax.tree.leaves_with_path(few), jax.tree.leaves(many), strict=True):
        if one.shape[:1] != (rows,) or other.shape != (2 * rows, *one.shape[1:]):
            raise broken(
                rule,
                f"cache{jax.tree_util.keystr(path)} has the shape {one.shape} for rows={rows}, and "
                f"{other.shape} for rows={2 * rows}. Put the rows first, or keep a list of layers.",
            )


def has_place_for_each_position(model: Model, rows: int, length: int) -> list[bool]:
    """For each leaf of the cache, whether it does. A recurrent state and a sliding window do not."""
    full, half = (jax.tree.leaves(cache_types(model, rows, size)) for size in (length, length // 2))
    if len(full) != len(half):
        return [False] * len(full)
    return [
        any(small < length <= size for size, small in zip(one.shape, other.shape, strict=False))
        for one, other in zip(full, half, strict=True)
    ]


def new_cache(model: Model, rows: int, length: int) -> Cache:
    """An empty cache that may be donated: no leaf is the same array as another, or as one of the model's."""
    seen = set(map(id, jax.tree.leaves(model)))

    def own(leaf: jax.Array) -> jax.Array:
        is_shared = id(leaf) in seen
        seen.add(id(leaf))
        return jnp.copy(leaf) if is_shared else leaf

    return jax.tree.map(own, model.init_cache(rows, length))


def call_model(model: Model, cache: Cache, tokens: Any, positions: Any) -> tuple[jax.Array, Cache]:
    """`model(cache, tokens, positions)` for use under `jit`, refused where its trace breaks the protocol."""
    arguments = tokens, positions, cache

    def call(tokens: jax.Array, positions: jax.Array, cache: Cache) -> tuple[Any, dict[str, Any]]:
        own = _copy(model)
        before, tree = jax.tree.flatten(own)
        result = own(cache, tokens, positions)
        after, new_tree = jax.tree.flatten_with_path(own)
        if new_tree != tree:  # type: ignore[operator]
            raise _keeps_state("A call changes the model's attributes, and that change would be lost.")
        pairs = zip(after, before, strict=True)
        return result, {jax.tree_util.keystr(path): new for (path, new), old in pairs if new is not old}

    traced, (result, replaced) = jax.make_jaxpr(call, return_shape=True)(*arguments)
    _check_result(result, cache, tokens.shape)
    end = len(jax.tree.leaves(result))
    _check_keeps_no_state(_only(traced.jaxpr, range(end, end + len(replaced))), replaced)
    _check_reads_positions(_only(traced.jaxpr, range(1, end)), cache)
    outputs = jaxpr_as_fun(traced)(*jax.tree.leaves(arguments))
    return outputs[0], jax.tree.unflatten(jax.tree.structure(result[1]), outputs[1:end])


@jit_by_class()
def traced_call(model: Model, cache: Cache, tokens: Any, positions: Any) -> tuple[jax.Array, Cache]:
    """`call_model` under a `jit` of its own, so that the model is traced only once for each shape."""
    return call_model(model, cache, tokens, positions)


def cache_types(model: Model, rows: int, length: int) -> Cache:
    """The shapes and dtypes of a model's cache."""
    return jax.eval_shape(lambda: _copy(model).init_cache(rows, length))


def _copy(model: Model) -> Model:
    """The same arrays in new objects, which a trace may change."""
    return jax.tree.map(lambda leaf: leaf, model)


def _check_keeps_no_state(jaxpr: Jaxpr, replaced: dict[str, Any]) -> None:
    """Takes the model's leaves that a call has replaced, by their paths, and the program that makes them.

    Some are harmless: NNX's transforms write every weight back as it was, and count their keys in uint32.
    """
    if any(type(effect).__name__ in ("WriteEffect", "AccumEffect") for effect in jaxpr.effects):
        raise _keeps_state("It writes to a jax.Ref, which all requests would share.")
    sums = [equation.outvars[0] for equation in jaxpr.eqns if equation.primitive is jax.lax.add_p]
    remembers, counts = _outputs_that_read(jaxpr, jaxpr.invars), _outputs_that_read(jaxpr, sums)
    for place, (path, leaf) in enumerate(sorted(replaced.items())):
        if remembers[place] or (counts[place] and jnp.issubdtype(leaf.dtype, jnp.signedinteger)):
            raise _keeps_state(f"A call changes model{path}, and that change would be lost.")


def _check_reads_positions(jaxpr: Jaxpr, cache: Cache) -> None:
    """Takes the program that makes the new cache from the tokens, the positions and the old one."""
    from_tokens, from_positions = (_outputs_that_read(jaxpr, [given]) for given in jaxpr.invars[:2])
    for place, (path, _) in enumerate(jax.tree.leaves_with_path(cache)):
        if from_tokens[place] and not from_positions[place]:
            raise broken(
                "position -1 is padding, and leaves the cache as it was",
                f"It writes cache{jax.tree_util.keystr(path)} without reading the positions. "
                "Keep the old values where positions < 0.",
            )


def _check_result(result: Any, cache: Cache, shape: tuple[int, ...]) -> None:
    rule = "a call returns logits [B, T, V] and the new cache"
    if not isinstance(result, tuple | list) or len(result) != 2 or not hasattr(result[0], "shape"):
        raise broken(rule, "It returns something else. Return the pair (logits, cache).")
    logits, new = result
    if logits.shape[:-1] != shape:
        raise broken(rule, f"For tokens {shape}, its logits are {logits.shape}. Score every position.")
    rule = "the new cache has the structure, shapes and dtypes of the old"
    if jax.tree.structure(new) != jax.tree.structure(cache):  # type: ignore[operator]
        raise broken(rule, "It returns another structure. Return the one that init_cache makes.")
    for (path, old), leaf in zip(jax.tree.leaves_with_path(cache), jax.tree.leaves(new), strict=True):
        if (old.shape, old.dtype) != (leaf.shape, leaf.dtype):
            raise broken(
                rule,
                f"cache{jax.tree_util.keystr(path)} goes from {old.dtype}{list(old.shape)} to "
                f"{leaf.dtype}{list(leaf.shape)}. Write into the arrays that init_cache makes.",
            )


def _only(jaxpr: Jaxpr, outputs: range) -> Jaxpr:
    """The part of a program that makes some of its outputs. It keeps all the inputs."""
    return dce_jaxpr(jaxpr, [place in outputs for place in range(len(jaxpr.outvars))], instantiate=True)[0]


def _outputs_that_read(jaxpr: Jaxpr, sources: Sequence[Var]) -> list[bool]:
    """Which outputs may depend on some values. Each result of an operation counts as reading all operands."""
    reached = set(map(id, sources))
    for equation in jaxpr.eqns:
        if not reached.isdisjoint(map(id, equation.invars)):
            reached.update(map(id, equation.outvars))
    return [id(output) in reached for output in jaxpr.outvars]


def _keeps_state(detail: str) -> ParameterError:
    way_out = "Make the state in init_cache, and return it from each call."
    return broken("all that a model remembers is in the cache", f"{detail} {way_out}")


def broken(rule: str, detail: str) -> ParameterError:
    """The refusal of a model."""
    return ParameterError("model", ..., f"breaks a rule of the Model protocol: {rule}. {detail}")
