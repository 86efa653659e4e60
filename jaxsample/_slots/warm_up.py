"""Compiling before the first request."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxsample._core.errors import ParameterError
from jaxsample._params.config import SamplerConfig
from jaxsample._params.sampling import SamplingParams
from jaxsample._slots.state import State, admit, checked_state, is_count, release
from jaxsample._slots.step import step

Call = Callable[[State, jax.Array, np.ndarray], tuple[State, Any]]
Sharding = jax.sharding.Sharding | PartitionSpec


def warm_up_slots(
    state: State,
    batch_sizes: Sequence[int],
    call: Call | None,
    dtype: DTypeLike,
    width: int | None,
    sharding: Sharding | None,
) -> None:
    """The device's part of `warm_up`, which describes the arguments."""
    sizes = checked_sizes(batch_sizes)
    zeros = blank_logits(checked_state(state).batch.config, dtype, width, sharding)
    jitted = jax.jit(step, donate_argnums=0)
    usual: list[Call] = [jitted, lambda state, logits, slots: jitted(state, logits, slots=slots)]
    whole: list[Call] = [lambda state, logits, _: jitted(state, logits)]
    jax.block_until_ready(_exercise_slots(jax.tree.map(jnp.copy, state)))
    for size in sizes:
        logits = zeros((size,))
        for f in [call] if call else usual + whole * int(size == len(state.finished)):
            _rehearse(f, state, logits)


def checked_sizes(batch_sizes: Sequence[int]) -> list[int]:
    if not isinstance(batch_sizes, Iterable) or not all(map(is_count, sizes := list(batch_sizes))):
        rule = "must be a list of integers from 1, such as [8, 64]."
        raise ParameterError("batch_sizes", batch_sizes, rule)
    return sizes


def blank_logits(
    config: SamplerConfig, dtype: DTypeLike, width: int | None, sharding: Sharding | None
) -> Callable[[tuple[int, ...]], jax.Array]:
    """A function from `(B,)`, or `(B, K + 1)` for drafts, to zeros of the type that the logits will have."""
    if width is not None and not (is_count(width) and width >= config.vocab_size):
        raise ParameterError("width", width, f"must be an integer from vocab_size={config.vocab_size}.")
    if sharding is None and config.vocab_axis is not None:
        sharding = PartitionSpec(None, config.vocab_axis)
    if isinstance(sharding, PartitionSpec) and jax.sharding.get_abstract_mesh().empty:
        rule = "names axes, but no mesh is in use. Call within jax.set_mesh, or pass a NamedSharding."
        raise ParameterError("sharding", sharding, rule)

    def zeros(shape: tuple[int, ...]) -> jax.Array:
        logits = jnp.zeros((*shape, width or config.vocab_size), dtype)
        if sharding is None:
            return logits
        return jax.device_put(logits, sharding if len(shape) == 1 else _with_draft_axis(sharding))

    return zeros


def _with_draft_axis(sharding: Sharding) -> Sharding:
    """From the sharding of logits `[B, V]`, that of `[B, K + 1, V]`."""
    if isinstance(sharding, NamedSharding):
        return sharding.update(spec=_with_draft_axis(sharding.spec))
    if isinstance(sharding, PartitionSpec) and len(sharding) == 2:
        return PartitionSpec(sharding[0], None, sharding[1])
    return sharding


def _rehearse(call: Call, state: State, logits: jax.Array) -> None:
    """Steps a copy twice, since a step may move the state to the logits' devices: another program."""
    state = _exercise_slots(jax.tree.map(jnp.copy, state))
    for _ in range(2):
        state = _exercise_slots(call(state, logits, np.full(len(logits), -1, np.int32))[0])
    jax.block_until_ready(state)


def _exercise_slots(state: State) -> State:
    params = SamplingParams(temperature=0)
    for key in (None, state.slot_key(0), np.zeros(2, np.uint32)):
        state = admit(state, 0, params, [0], key=key)  # type: ignore[arg-type]
    state.slot_processor_state(0)
    return release(state, 0)
