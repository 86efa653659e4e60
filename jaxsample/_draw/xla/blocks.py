"""Reading an array of logits by blocks, in the way that each platform does without a copy."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxsample._draw.arithmetic import flush, widen
from jaxsample._draw.shard import BLOCK, Shard

_CPU_FOLD = 8
_TPU_TILE_ROWS = 8


def _nan_to_inf(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(x), jnp.inf, x)


def _masked(logits: jax.Array, shard: Shard) -> jax.Array:
    return shard.mask(widen(logits), shard.aligned_ids()[None])


def _cpu_maxima(logits: jax.Array, shard: Shard) -> jax.Array:
    # XLA's fast reduction drops NaN, and whatever feeds it is written out first. So an elementwise fold,
    # which keeps NaN, makes the one trip to memory and leaves the reduction an eighth of the data.
    shape = (-1, shard.num_blocks, _CPU_FOLD, BLOCK // _CPU_FOLD)
    parts, ids = logits.reshape(shape), shard.aligned_ids().reshape(shape)
    folded = functools.reduce(
        lambda a, b: jnp.where((a > b) | jnp.isnan(a), a, b),
        (shard.mask(widen(parts[:, :, part]), ids[:, :, part]) for part in range(_CPU_FOLD)),
    )
    return _nan_to_inf(folded).max(-1)


def _plain_maxima(logits: jax.Array, shard: Shard) -> jax.Array:
    return _nan_to_inf(_masked(logits, shard)).reshape(len(logits), -1, BLOCK).max(-1)


def _tiles(logits: jax.Array) -> jax.Array:
    """`[R, W]` as `[R / 8, blocks, 8, BLOCK]`, which is how a TPU stores it."""
    return logits.reshape(len(logits) // _TPU_TILE_ROWS, _TPU_TILE_ROWS, -1, BLOCK).transpose(0, 2, 1, 3)


def _tpu_maxima(logits: jax.Array, shard: Shard) -> jax.Array:
    ids = shard.aligned_ids().reshape(1, -1, 1, BLOCK)
    maxima = _nan_to_inf(shard.mask(widen(_tiles(logits)), ids)).max(-1)
    return maxima.transpose(0, 2, 1).reshape(len(logits), -1)


@functools.partial(jax.jit, static_argnames="shard")
def block_maxima(logits: jax.Array, shard: Shard) -> jax.Array:
    """Aligned rows `[R, W]` to each block's maximum, `[R, num_blocks]`. A block with NaN gives +inf."""
    tpu = _plain_maxima if len(logits) % _TPU_TILE_ROWS else _tpu_maxima
    ways = {"cpu": _cpu_maxima, "tpu": tpu, "default": _plain_maxima}
    return flush(
        lax.platform_dependent(logits, **{k: functools.partial(f, shard=shard) for k, f in ways.items()})
    )


@jax.jit
def sum_blocks(values: jax.Array) -> jax.Array:
    """An aligned row of int32 `[W]` to each block's sum, `[num_blocks]`."""

    def folded(values: jax.Array) -> jax.Array:
        # A CPU vectorizes the fold, and what feeds it, but not a sum of integers along the last axis.
        parts = values.reshape(-1, _CPU_FOLD, BLOCK // _CPU_FOLD).sum(1, dtype=jnp.int32)
        return lax.optimization_barrier(parts).sum(-1, dtype=jnp.int32)

    return lax.platform_dependent(
        values, cpu=folded, default=lambda values: values.reshape(-1, BLOCK).sum(-1, dtype=jnp.int32)
    )


def read_blocks(logits: jax.Array, row: jax.Array, blocks: jax.Array) -> jax.Array:
    """Some blocks `[n]` of one row of `[R, W]`, as float32 `[n, BLOCK]`."""

    def plain() -> jax.Array:
        return _read_rows(logits.reshape(-1, BLOCK), row * (logits.shape[1] // BLOCK) + blocks)

    def tiled() -> jax.Array:
        tile = (row >> 3) * (logits.shape[1] // BLOCK) + blocks
        return _read_rows(_tiles(logits).reshape(-1, BLOCK), tile * _TPU_TILE_ROWS + (row & 7))

    return plain() if len(logits) % _TPU_TILE_ROWS else lax.platform_dependent(tpu=tiled, default=plain)


@jax.jit
def _read_rows(table: jax.Array, indices: jax.Array) -> jax.Array:
    """`table[indices]` as float32, for indices in range."""

    def plain(table: jax.Array, indices: jax.Array) -> jax.Array:
        return table.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def as_integers(table: jax.Array, indices: jax.Array) -> jax.Array:
        # To index bfloat16, a CPU converts the whole table. So would a bitcast that XLA moved out of a loop,
        # which the barrier prevents as long as both of its results are used.
        table, indices = lax.optimization_barrier((table, indices))
        bits = plain(lax.bitcast_convert_type(table, jnp.uint16), indices)
        return lax.bitcast_convert_type(bits, table.dtype)

    if table.dtype == jnp.bfloat16:
        return lax.platform_dependent(
            table, indices, cpu=lambda t, i: widen(as_integers(t, i)), default=lambda t, i: widen(plain(t, i))
        )
    return widen(plain(table, indices))
