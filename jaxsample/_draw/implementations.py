"""Choosing who serves the seam.

The choice depends on the platform, which is known only when a program is lowered. So a draw is traced as one
primitive, whose lowering rule traces the chosen implementation and no other.
"""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.typing import DTypeLike

from jaxsample._draw import xla
from jaxsample._draw.id_lists import IdLists, Segment
from jaxsample._draw.manual_axes import vary_like
from jaxsample._draw.seam import DrawInputs, DrawOutputs, Stats
from jaxsample._draw.shard import Shard
from jaxsample._draw.xla import repetition
from jaxsample._params.config import Implementation
from jaxsample._params.errors import ParameterError

NAMES: tuple[Implementation, ...] = ("xla", "native", "pallas")
_KERNEL_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)

# `with preferred(name):` serves the calls that name no implementation. It is a part of jit's cache key.
preferred = jax.make_user_context(None)


def why_unavailable(name: Implementation, platform: str) -> str | None:
    """Why an implementation cannot run on a platform, or None if it can."""
    if name == "xla":
        return None
    if name == "pallas":
        return _module(name).why_unavailable(platform)
    return _module(name).why_unavailable() if platform == "cpu" else f"it runs on CPU, not on {platform}"


def default_for(platform: str) -> Implementation:
    """The fastest implementation that has really been run on a platform."""
    return "xla" if why_unavailable("native", platform) else "native"


def draw(inputs: DrawInputs, shard: Shard, implementation: Implementation | None) -> DrawOutputs:
    """The seam. Its outputs have no gradient."""
    inputs = lax.stop_gradient(vary_like(inputs, inputs))
    if shard.axes and implementation not in (None, "xla"):
        raise _refusal(implementation, "it needs each row whole, and the vocabulary is sharded")
    implementation = implementation or preferred.value
    if shard.axes or implementation == "xla":
        return xla.draw(inputs, shard)
    if (values := inputs.logits.values).dtype not in _KERNEL_DTYPES:
        logits = dataclasses.replace(inputs.logits, values=values.astype(jnp.float32))
        inputs = dataclasses.replace(inputs, logits=logits)
    return _bind(inputs, implementation)


def ends_in_copies(
    ids: IdLists,
    min_size: jax.Array,
    max_size: jax.Array,
    copies: jax.Array,
    implementation: Implementation | None,
) -> jax.Array:
    """The search of `repetition_detection`. Where Pallas cannot run, it is the draw that says why."""
    has_kernel = implementation == "pallas" and not why_unavailable("pallas", "cuda")
    module = _module("pallas") if has_kernel else repetition
    return module.ends_in_copies(ids, min_size, max_size, copies)


def _module(name: Implementation) -> Any:
    return importlib.import_module(f"jaxsample._draw.{name}")


def _refusal(name: Implementation | None, reason: str) -> ParameterError:
    return ParameterError("implementation", name, f"cannot be used: {reason.rstrip('.')}. Leave it out.")


def _bind(inputs: DrawInputs, implementation: Implementation | None) -> DrawOutputs:
    leaves, tree = jax.tree.flatten(inputs)
    outputs = _draw_p.bind(*leaves, tree=tree, implementation=implementation)
    return jax.tree.unflatten(jax.tree.structure(_output_types(inputs)), outputs)


def _output_types(inputs: DrawInputs) -> DrawOutputs:
    """The outputs' shapes and dtypes."""
    rows, width = inputs.logits.values.shape

    def array(dtype: DTypeLike, *shape: int) -> Any:
        return jax.ShapeDtypeStruct((rows, *shape), dtype)

    ranking = stats = None
    if inputs.ranking is not None:
        ranking = jax.eval_shape(inputs.ranking.nothing)
    if inputs.with_stats:
        kept_ids = None if inputs.max_kept is None else array(jnp.int32, inputs.max_kept)
        stats = Stats(array(jnp.float32), array(jnp.float32), array(jnp.int32), kept_ids)
    kept = array(jnp.bool_, width) if inputs.with_kept else None
    temperature = array(jnp.float32) if inputs.filters.is_dynamic else None
    surprise = None if inputs.wants_surprise is None else array(jnp.float32)
    return DrawOutputs(array(jnp.int32), array(jnp.int32), ranking, stats, kept, temperature, surprise)


def _on_leaves(f: Callable[[DrawInputs], DrawOutputs], tree: Any) -> Callable[..., list[jax.Array]]:
    return lambda *leaves: jax.tree.leaves(f(jax.tree.unflatten(tree, leaves)))


_draw_p = Primitive("draw")
_draw_p.multiple_results = True


@_draw_p.def_abstract_eval
def _abstract_eval(*leaves: Any, tree: Any, implementation: Implementation | None) -> list[Any]:
    inputs = jax.tree.unflatten(tree, leaves)
    like = inputs.status  # It says which mesh the outputs are on, and over which axes they vary.
    return [
        like.update(
            shape=x.shape, dtype=x.dtype, weak_type=False, sharding=like.sharding.update(spec=jax.P())
        )
        for x in jax.tree.leaves(_output_types(inputs))
    ]


@_draw_p.def_impl
def _run_eagerly(*leaves: jax.Array, **parameters: Any) -> list[jax.Array]:
    with jax.disable_jit(False):
        return _jitted(*leaves, **parameters)


@functools.partial(jax.jit, static_argnames=("tree", "implementation"))
def _jitted(*leaves: jax.Array, **parameters: Any) -> list[jax.Array]:
    return _draw_p.bind(*leaves, **parameters)


def _lower(platform: str, ctx: Any, *leaves: Any, tree: Any, implementation: Implementation | None) -> Any:
    if implementation is None:  # An exported program must run where our kernels are not installed.
        implementation = "xla" if ctx.module_context.lowering_parameters.for_export else default_for(platform)
    if reason := why_unavailable(implementation, platform):
        raise _refusal(implementation, reason)
    return mlir.lower_fun(_on_leaves(_module(implementation).draw, tree), multiple_results=True)(ctx, *leaves)


mlir.register_lowering(_draw_p, functools.partial(_lower, "this platform"))
for _platform in ("cpu", "cuda", "tpu"):
    mlir.register_lowering(_draw_p, functools.partial(_lower, _platform), platform=_platform)


def _batch(
    leaves: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    tree: Any,
    implementation: Implementation | None,
) -> tuple[list[jax.Array], list[int]]:
    """Under `vmap`, the mapped axis joins the rows."""
    size = next(leaf.shape[axis] for leaf, axis in zip(leaves, axes, strict=True) if axis is not None)
    if jax.tree.unflatten(tree, axes).logits.values is None and implementation is None:
        # Many draws from the same logits. XLA makes them without repeating the logits in memory.
        outputs = jax.vmap(_on_leaves(xla.draw, tree), tuple(axes))(*leaves)
        return outputs, [0] * len(outputs)

    def merge(x: jax.Array) -> jax.Array:
        return x.reshape(-1, *x.shape[2:])

    def fold(node: Any) -> Any:
        if not isinstance(node, Segment):
            return merge(node)
        first_rows = jnp.arange(size, dtype=jnp.int32)[:, None] * node.table.shape[1]
        return Segment(merge(node.table), merge(node.index + first_rows), merge(node.length))

    stacked = jax.tree.unflatten(tree, jax.vmap(lambda *own: own, tuple(axes))(*leaves))
    folded = jax.tree.map(fold, stacked, is_leaf=lambda node: isinstance(node, Segment))
    outputs = [x.reshape(size, -1, *x.shape[1:]) for x in jax.tree.leaves(_bind(folded, implementation))]
    return outputs, [0] * len(outputs)


batching.primitive_batchers[_draw_p] = _batch
