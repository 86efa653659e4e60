"""Reading an array of logits by blocks, in the way that each platform does without a copy."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxsample._core.arithmetic import flush, widen
from jaxsample._kernels.depth import BLOCK

_CPU_FOLD = 8
_TPU_TILE_ROWS = 8


def without_padding(logits: jax.Array, ids: jax.Array, vocab_size: int, width: int) -> jax.Array:
    """Float32 logits from rows of `width` columns, with -inf at the ids that are past the vocabulary."""
    return logits if vocab_size == width else jnp.where(ids < vocab_size, logits, -jnp.inf)


@functools.partial(jax.jit, static_argnames="vocab_size")
def block_maxima(table: jax.Array, vocab_size: int) -> jax.Array:
    """Rows `[R, W]` of whole blocks to each block's maximum, `[R, blocks]`. A block with NaN gives +inf."""
    rows, width = table.shape
    ids = jnp.arange(width, dtype=jnp.int32).reshape(1, -1, BLOCK)

    def read(logits: jax.Array, ids: jax.Array) -> jax.Array:
        return without_padding(widen(logits), ids, vocab_size, width)

    def greatest(logits: jax.Array) -> jax.Array:
        return jnp.where(jnp.isnan(logits), jnp.inf, logits).max(-1)

    def plain() -> jax.Array:
        return greatest(read(table.reshape(rows, -1, BLOCK), ids))

    def folded() -> jax.Array:
        # A CPU's fast reduction drops NaN, and whatever feeds it is written out first. So an elementwise
        # fold, which keeps NaN, makes the one trip to memory and leaves the reduction an eighth of the data.
        shape = (-1, width // BLOCK, _CPU_FOLD, BLOCK // _CPU_FOLD)
        parts = [read(table.reshape(shape)[:, :, i], ids.reshape(shape)[:, :, i]) for i in range(_CPU_FOLD)]
        return greatest(functools.reduce(lambda a, b: jnp.where((a > b) | jnp.isnan(a), a, b), parts))

    def tiled() -> jax.Array:
        return greatest(read(_tiles(table), ids[:, :, None])).transpose(0, 2, 1).reshape(rows, -1)

    tpu = plain if rows % _TPU_TILE_ROWS else tiled
    return flush(lax.platform_dependent(cpu=folded, tpu=tpu, default=plain))


@jax.jit
def sum_blocks(values: jax.Array) -> jax.Array:
    """int32 `[n, BLOCK]` to each block's sum, `[n]`."""

    def folded() -> jax.Array:
        # A CPU vectorizes the fold, and what feeds it, but not a sum of integers along the last axis.
        parts = values.reshape(-1, _CPU_FOLD, BLOCK // _CPU_FOLD).sum(1, dtype=jnp.int32)
        return lax.optimization_barrier(parts).sum(-1, dtype=jnp.int32)

    return lax.platform_dependent(cpu=folded, default=lambda: values.sum(-1, dtype=jnp.int32))


def read_blocks(table: jax.Array, row: jax.Array, blocks: jax.Array, size: int) -> jax.Array:
    """Some blocks `[n]` of one row of `[R, W]`, as float32 `[n, size]`."""

    def plain() -> jax.Array:
        return gather(table.reshape(-1, size), row * (table.shape[1] // size) + blocks)

    def tiled() -> jax.Array:
        tile = (row >> 3) * (table.shape[1] // BLOCK) + blocks
        return gather(_tiles(table).reshape(-1, BLOCK), tile * _TPU_TILE_ROWS + (row & 7))

    fits_tiles = size == BLOCK and not len(table) % _TPU_TILE_ROWS
    return lax.platform_dependent(tpu=tiled, default=plain) if fits_tiles else plain()


@jax.jit
def gather(table: jax.Array, *indices: jax.Array) -> jax.Array:
    """`table[indices]` as float32, for indices in range."""

    def plain(table: jax.Array, indices: tuple[jax.Array, ...]) -> jax.Array:
        return table.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def as_integers() -> jax.Array:
        # To index bfloat16, a CPU converts the whole table. So would a bitcast that XLA moved out of a loop,
        # which the barrier prevents as long as both of its results are used.
        same_table, same_indices = lax.optimization_barrier((table, indices))
        bits = plain(lax.bitcast_convert_type(same_table, jnp.uint16), same_indices)
        return widen(lax.bitcast_convert_type(bits, table.dtype))

    if table.dtype == jnp.bfloat16:
        return lax.platform_dependent(cpu=as_integers, default=lambda: widen(plain(table, indices)))
    return widen(plain(table, indices))


def _tiles(table: jax.Array) -> jax.Array:
    """`[R, W]` as `[R / 8, blocks, 8, BLOCK]`, which is how a TPU stores it."""
    return table.reshape(len(table) // _TPU_TILE_ROWS, _TPU_TILE_ROWS, -1, BLOCK).transpose(0, 2, 1, 3)
