"""Making a mask and edits on one copy of the logits. These are ordinary JAX functions, with gradients."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._draw.arithmetic import flush, multiply, widen
from jaxsample._draw.branching import if_any_or_on_gpu
from jaxsample._draw.edits import Edit, EditedLogits, Operation
from jaxsample._draw.masks import unpack_mask
from jaxsample._draw.shard import Shard
from jaxsample._draw.xla.repeats import find_repeats, repeat_penalty


def apply_edits(edited: EditedLogits, shard: Shard) -> jax.Array:
    """The rows as float32 `[R, W]`, after the mask and all edits, with -inf in the padding."""
    ids = shard.column_ids()[None]
    logits = shard.mask(flush(widen(edited.values)), ids)
    if edited.mask is not None:
        logits = jnp.where(unpack_mask(edited.mask, shard), logits, -jnp.inf)
    for edit in edited.edits:
        apply = functools.partial(_apply, edit, logits, shard)
        logits = if_any_or_on_gpu(edit.used, apply, logits, like=(logits, edit))
    return logits


def _apply(edit: Edit, logits: jax.Array, shard: Shard) -> jax.Array:
    ids, excess = (edit.ids.scattered(), None) if edit.repeats is None else find_repeats(edit)
    is_edited = edit.used[:, None] & shard.owns(ids)
    # A column past the end is read as 0, and is never written.
    places = jnp.arange(len(logits))[:, None], jnp.where(is_edited, ids - shard.start, shard.width)

    def read(table: jax.Array) -> jax.Array:
        return table.at[places].get(mode="fill", fill_value=0, wrap_negative_indices=False)

    def write(table: jax.Array, values: jax.Array | np.float32) -> jax.Array:
        return table.at[places].set(values, mode="drop", wrap_negative_indices=False)

    # Without the barrier, XLA reads them late, and keeps a second copy of the logits until then.
    old = jax.lax.optimization_barrier(read(logits))
    used, banned = edit.used[:, None], np.float32(-np.inf)
    amounts = jnp.zeros(()) if edit.amounts is None else edit.amounts
    match edit.operation:
        case Operation.BAN | Operation.BAN_REPEATS:
            return write(logits, banned)
        case Operation.BAN_UNLESS_LAST:
            logits = write(logits, banned)
            is_left = shard.max((logits != -jnp.inf).any(1).astype(jnp.int32)) > 0
            return write(logits, jnp.where(is_left[:, None], banned, old))
        case Operation.KEEP_ONLY:
            return write(jnp.where(used, banned, logits), old)
        case Operation.FORCE:
            others = jnp.where(used & (logits < jnp.inf), banned, logits)
            return write(others, jnp.where(old < jnp.inf, amounts, old))
        case Operation.ADD | Operation.ADD_EACH:
            return write(logits, flush(old + amounts))
        case Operation.ADD_PER_OCCURRENCE:
            # The logits that are about to be replaced serve as counters, which spares a second array.
            counters = write(logits, np.float32(0))
            counters = counters.at[places].add(np.float32(1), mode="drop", wrap_negative_indices=False)
            return write(counters, flush(old + multiply(read(counters), amounts)))
        case Operation.SCALE:
            return write(logits, scale(old, jnp.where(old > 0, amounts[:, :1], amounts[:, 1:])))
        case Operation.LOWER_REPEATS:
            assert excess is not None
            longest = write(logits, np.float32(0))  # As above, the logits serve as the scratch space.
            longest = longest.at[places].max(
                excess.astype(jnp.float32), mode="drop", wrap_negative_indices=False
            )
            return write(longest, flush(old - repeat_penalty(amounts, read(longest).astype(jnp.int32))))


def scale(logits: jax.Array, factors: jax.Array) -> jax.Array:
    """The guarded product, for positive factors. A masked logit adds no NaN to a factor's gradient."""
    is_masked = logits == -jnp.inf
    factors = jnp.where(is_masked, jax.lax.stop_gradient(factors), factors)
    return flush(multiply(logits, factors))
