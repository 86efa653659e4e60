"""`decode`: the loop of a model and the sampler, over slots."""

import dataclasses
import functools
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxsample._core.branching import take
from jaxsample._core.errors import ParameterError
from jaxsample._core.masks import pack_ids
from jaxsample._core.pytrees import Classes, classes_in
from jaxsample._core.result import Result
from jaxsample._core.status import Status, fail
from jaxsample._core.tokens import PAD, to_int32
from jaxsample._sampler.arguments import check_mask
from jaxsample._sampler.batch import Batch, column_of, keep_host_functions
from jaxsample._sampler.inputs import as_array
from jaxsample._sampler.mesh import keep_replicated, replicate
from jaxsample._slots.decode import Forward, decode_loop
from jaxsample._slots.state import State, checked_state, is_count
from jaxsample._slots.step import look_up, step
from jaxsample._stages.custom.user_list import UserProcessors
from jaxsample._stages.grammar import Grammar

C = TypeVar("C")

_MAX_STEPS = 2**16


def decode(
    state: State,
    forward: Forward[C],
    carry: C,
    tokens: ArrayLike,
    num_steps: int = 4,
    slots: ArrayLike | None = None,
    *,
    grammar_mask: ArrayLike | None = None,
) -> tuple[State, C, Result]:
    """Takes several steps of a model and the sampler in one program. The state and the carry are consumed.

    The tokens are those of as many calls of `step`. The loop ends early once no row runs. A row that needs
    the host, for a grammar or for a host processor, takes one token while the others go on.

    Args:
        state: From `init_state`, or from the last call.
        forward: `forward(carry, tokens, is_running)` takes int32 and bool `[B]`, and returns the new carry
            and logits `[B, V]`. It must leave the cache of a row that is not running as it was. As a pytree,
            such as a `jax.tree_util.Partial`, it can hold the weights. A plain function or a method is
            static, as under `jit`: each new one is compiled, with the arrays that it reads as constants.
        carry: Any pytree of arrays, such as the cache and each row's position.
        tokens: int32 `[B]`: the first step's inputs. Those of each later step are the tokens just drawn.
        num_steps: The most tokens that a row takes. Static.
        slots: As for `step`.
        grammar_mask: As for `step`, for the first token. A row in which it bans any token takes only one.

    Returns:
        The new state, the new carry and the result. Its `tokens` are `[B, num_steps]`, padded with -1, and
        its `logprobs` and `stats` are `[B, num_steps, ...]`. A row that fails keeps its earlier tokens, and
        has the `status` of the step that failed.

    Examples:
        >>> import jaxsample as js
        >>> state = js.init_state(js.SamplerConfig(vocab_size=4, eos_token_ids=[3], pin=set()), num_slots=1)
        >>> state = js.admit(state, 0, js.SamplingParams(temperature=0), prompt_ids=[0])
        >>> def count(carry, tokens, is_running):
        ...     return carry, jax.nn.one_hot(tokens + 1, 4)
        >>> decode(state, count, None, [0], num_steps=5)[2].tokens.tolist()
        [[1, 2, 3, -1, -1]]
    """
    keep_host_functions(checked_state(state).batch)
    if not callable(forward):
        raise ParameterError("forward", forward, "must be a function of (carry, tokens, is_running).")
    if jax.tree_util.all_leaves([forward]):
        forward = jax.tree_util.Partial(forward)
    if isinstance(num_steps, jax.core.Tracer) or not is_count(num_steps) or num_steps > _MAX_STEPS:
        raise ParameterError("num_steps", num_steps, f"must be a static integer in [1, {_MAX_STEPS}].")
    if any(array.is_deleted() for array in _device_arrays(carry)):
        rule = "was donated to an earlier call, such as decode or warm_up_decode. Use the one it returned."
        raise ParameterError("carry", ..., rule)
    return _decode(
        state,
        forward,
        carry,
        checked_tokens(tokens, carry),
        None if slots is None else as_array("slots", slots),
        None if grammar_mask is None else as_array("grammar_mask", grammar_mask),
        num_steps=int(num_steps),
        classes=classes_in((forward, carry)),
    )


def checked_tokens(tokens: ArrayLike, carry: object) -> jax.Array | np.ndarray:
    """The inputs of a first step. Those on the host become int32, so that all calls share one program."""
    array = as_array("tokens", tokens)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        rule = f"has the type {array.dtype}{list(array.shape)}. Pass one integer for each row."
        raise ParameterError("tokens", ..., rule)
    if any(array is each for each in _device_arrays(carry)):
        return jnp.copy(array)  # A program cannot both read an array and have it donated.
    return array if isinstance(array, jax.Array) else array.astype(np.int32)


def _device_arrays(tree: object) -> list[jax.Array]:
    leaves = jax.tree.leaves(tree)
    return [leaf for leaf in leaves if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)]


@functools.partial(jax.jit, donate_argnums=(0, 2), static_argnames=("num_steps", "classes"))
def _decode(
    state: State,
    forward: Forward[C],
    carry: C,
    tokens: jax.Array,
    slots: jax.Array | None,
    mask: jax.Array | None,
    *,
    num_steps: int,
    classes: Classes,  # A part of the cache's key; see `jit_by_class`.
) -> tuple[State, C, Result]:
    state, tokens, slots, mask = replicate((state, to_int32(tokens), slots, mask), state.finished)
    index, status, was_finished = look_up(state, slots, "tokens", tokens)
    status = fail(status, ~state.batch.active[index], Status.INACTIVE)
    takes_one = _needs_host(state.batch)[index]
    if mask is not None:
        takes_one |= _bans_a_token(mask, len(tokens), state.batch.config.vocab_size)

    def checked_forward(carry: C, tokens: jax.Array, is_running: jax.Array) -> tuple[C, jax.Array]:
        return _checked(forward(carry, tokens, is_running), carry, len(tokens))

    def take_step(state: State, logits: jax.Array, is_running: jax.Array) -> tuple[State, Result]:
        state, result = step(state, logits, jnp.where(is_running, index, PAD), grammar_mask=mask)
        result = dataclasses.replace(result, finished=jnp.asarray(result.finished) | takes_one)
        return keep_replicated((state, result), logits)

    state, carry, result = decode_loop(
        take_step, state, checked_forward, carry, tokens, status == 0, num_steps
    )
    result = dataclasses.replace(
        result,
        status=jnp.where(status == 0, result.status, status),
        finished=was_finished | ((status == 0) & state.finished[index]),
        processor_state=take(state._processor_state, index),
    )
    state, result = keep_replicated((state, result), state.finished)
    return state, carry, result


def _needs_host(batch: Batch) -> jax.Array:
    """Which slots have a grammar or a host processor."""
    needs = jnp.zeros_like(batch.active)
    if grammar := column_of(batch, Grammar):
        needs |= grammar.used
    if processors := column_of(batch, UserProcessors):
        needs |= processors.used & processors.data.rows_on_host()
    return needs


def _bans_a_token(mask: jax.Array, num_rows: int, vocab_size: int) -> jax.Array:
    check_mask(
        mask, (num_rows,), vocab_size, width=32 * max(mask.shape, default=0)
    )  # `step` knows the width.
    every_token = pack_ids(range(vocab_size), vocab_size)[None]
    return (~mask[:, : every_token.shape[1]].astype(jnp.int32) & every_token).any(1)


def _checked(returned: tuple[C, jax.Array], carry: C, num_rows: int) -> tuple[C, jax.Array]:
    """What `forward` has returned, unless the loop cannot go on with it."""

    def types(tree: C) -> object:
        return jax.tree.structure(tree), [jnp.shape(leaf) for leaf in jax.tree.leaves(tree)]

    if not isinstance(returned, tuple | list) or len(returned) != 2 or types(returned[0]) != types(carry):
        rule = "must return (carry, logits), with a carry of the structure and shapes that it was given."
        raise ParameterError("forward", ..., rule)
    if (shape := getattr(returned[1], "shape", ()))[:-1] != (num_rows,):
        raise ParameterError("forward", ..., f"returned logits of the shape {shape}. Return [{num_rows}, V].")
    return returned
