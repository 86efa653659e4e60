"""Making a mask and edits on one copy of the logits. These are ordinary JAX functions, with gradients."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxsample._core.arithmetic import flush, multiply, widen
from jaxsample._core.branching import any_row, if_any_or_on_gpu
from jaxsample._core.id_lists import IdLists
from jaxsample._core.masks import unpack_mask
from jaxsample._kernels.edits import Edit, EditedLogits, Operation
from jaxsample._kernels.xla.blocks import without_padding
from jaxsample._kernels.xla.repeats import find_repeats, repeat_penalty

_IN_EACH_ROW = lax.ScatterDimensionNumbers((), (1,), (1,), (0,), (0,))  # As `take_along_axis` reads.


def apply_edits(edited: EditedLogits, vocab_size: int) -> jax.Array:
    """The rows as float32 `[R, W]`, after the mask and all edits, with -inf in the padding."""
    width = edited.values.shape[1]
    ids = jnp.arange(width, dtype=jnp.int32)[None]
    logits = without_padding(flush(widen(edited.values)), ids, vocab_size, width)
    if edited.mask is not None:
        logits = jnp.where(unpack_mask(edited.mask, width), logits, -jnp.inf)
    for edit in edited.edits:
        make = functools.partial(_make, [edit], vocab_size)
        if edit.window is None or len(edit.ids.segments) == 1:
            logits = make(logits)
        else:  # A GPU takes no branch, so it would make both forms.
            either = functools.partial(_make, _whole_or_short(edit, edit.window), vocab_size)
            logits = lax.platform_dependent(logits, cuda=make, default=either)
    return logits


def _make(edits: list[Edit], vocab_size: int, logits: jax.Array) -> jax.Array:
    for edit in edits:
        apply = functools.partial(_apply, edit, logits, vocab_size)
        logits = if_any_or_on_gpu(edit.used, apply, logits, like=(logits, edit))
    return logits


def _whole_or_short(edit: Edit, window: jax.Array) -> list[Edit]:
    """An edit costs by its lists' capacity. So the first segment is left out while no window reaches it."""
    later = IdLists(edit.ids.segments[1:])
    is_reached = any_row(edit.used & (window > later.length))
    return [
        dataclasses.replace(edit, used=edit.used & is_reached),
        dataclasses.replace(edit, ids=later, used=edit.used & ~is_reached),
    ]


def _apply(edit: Edit, logits: jax.Array, vocab_size: int) -> jax.Array:
    ids, excess = (edit.ids.scattered(edit.window), None) if edit.repeats is None else find_repeats(edit)
    is_edited = edit.used[:, None] & (ids >= 0) & (ids < vocab_size)
    # A column past the end is read as 0, and is never written.
    places = jnp.where(is_edited, ids, logits.shape[1])

    def read(table: jax.Array) -> jax.Array:
        found = jnp.take_along_axis(table, places, 1, mode="clip", wrap_negative_indices=False)
        return jnp.where(places < table.shape[1], found, np.float32(0))

    def write(
        table: jax.Array, values: ArrayLike, scatter: Callable[..., jax.Array] = lax.scatter
    ) -> jax.Array:
        updates = jnp.broadcast_to(values, places.shape)
        return scatter(table, places[..., None], updates, _IN_EACH_ROW, mode="drop")

    # Without the barrier, XLA reads them late, and keeps a second copy of the logits until then.
    old = lax.optimization_barrier(read(logits))
    used, banned = edit.used[:, None], np.float32(-np.inf)
    amounts = jnp.zeros(()) if edit.amounts is None else edit.amounts
    match edit.operation:
        case Operation.BAN | Operation.BAN_REPEATS:
            return write(logits, banned)
        case Operation.BAN_UNLESS_LAST:
            logits = write(logits, banned)
            is_left = (logits != -jnp.inf).any(1)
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
            counters = write(counters, np.float32(1), lax.scatter_add)
            return write(counters, flush(old + multiply(read(counters), amounts)))
        case Operation.SCALE:
            return write(logits, scale(old, jnp.where(old > 0, amounts[:, :1], amounts[:, 1:])))
        case Operation.LOWER_REPEATS:
            assert excess is not None
            longest = write(logits, np.float32(0))  # As above, the logits serve as the scratch space.
            longest = write(longest, excess.astype(jnp.float32), lax.scatter_max)
            return write(longest, flush(old - repeat_penalty(amounts, read(longest).astype(jnp.int32))))


def scale(logits: jax.Array, factors: jax.Array) -> jax.Array:
    """The guarded product, for positive factors. A masked logit adds no NaN to a factor's gradient."""
    is_masked = logits == -jnp.inf
    factors = jnp.where(is_masked, lax.stop_gradient(factors), factors)
    return flush(multiply(logits, factors))
