"""Preparing plain slots, and their tokenizer, for the first request."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxsample._slots.state import State
from jaxsample._slots.warm_up import Call, warm_up_slots
from jaxsample._streams.masks import prepare_grammars
from jaxsample._tokenizer.tokenizer import AnyTokenizer


def warm_up(
    state: State,
    batch_sizes: Sequence[int],
    *,
    call: Call | None = None,
    dtype: DTypeLike = jnp.float32,
    width: int | None = None,
    sharding: jax.sharding.Sharding | jax.sharding.PartitionSpec | None = None,
    tokenizer: AnyTokenizer | None = None,
) -> None:
    """Compiles `admit`, `release` and the step, so that serving compiles nothing. The state is not changed.

    To JAX, passing an argument by name makes another program. Unless `call` is given, these ways of calling
    `jax.jit(step, donate_argnums=0)` are compiled: `(state, logits, slots)`, `(state, logits, slots=slots)`
    and, for a batch of all slots, `(state, logits)`. Call it under the same `jax.set_mesh` as the steps.

    Args:
        state: From `init_state`.
        batch_sizes: Each number of rows `B` that a step will have.
        call: `call(state, logits, slots) -> (state, result)`, which steps exactly as your loop does.
        dtype: That of the logits.
        width: That of the logits, if it is more than the config's `vocab_size`.
        sharding: That of the logits. By default, by columns over the config's `vocab_axis`.
        tokenizer: If given, the tables that its grammars share are built now, and not for the first of them.
    """
    warm_up_slots(state, batch_sizes, call, dtype, width, sharding)
    if tokenizer is not None:
        prepare_grammars(tokenizer, state.batch.config)
