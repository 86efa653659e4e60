"""The first few runners of a race, for a draw without replacement."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsample._core.arithmetic import flush
from jaxsample._core.manual_axes import vary_like
from jaxsample._core.tokens import PAD
from jaxsample._kernels.depth import BLOCK, depth_below
from jaxsample._kernels.noise import BlockNoise
from jaxsample._kernels.xla.selection import top_k
from jaxsample._kernels.xla.table import Table

_SPARE_BLOCKS = 16  # A trip scores this many blocks more than twice the count, and one is usually enough.
_WORST = np.finfo(np.float32).max  # Stands for a kept token's infinite score. No finite one reaches it.


class _Runners(NamedTuple):
    """Tokens and their scores, `[n]`. The least score wins, and inf marks an empty place."""

    scores: jax.Array
    ids: jax.Array


def first_runners(
    table: Table, scale: jax.Array, key: jax.Array, is_wanted: jax.Array, count: int
) -> jax.Array:
    """The ids `[R, count]` of the tokens with the least scores, padded with -1. `count` is at most `V`."""
    return jax.vmap(lambda *own: _of_row(table, count, *own))(
        table.index, table.maxima, scale, BlockNoise(key), is_wanted
    )


def _of_row(
    table: Table,
    count: int,
    index: jax.Array,
    maxima: jax.Array,
    scale: jax.Array,
    noise: BlockNoise,
    is_wanted: jax.Array,
) -> jax.Array:
    """Visits the blocks by their best possible score, for as long as that could place."""
    per_trip, top = min(2 * count + _SPARE_BLOCKS, len(maxima)), maxima.max()

    def scores_of(logits: jax.Array, noises: jax.Array) -> jax.Array:
        scores = flush(depth_below(top, logits, scale) + noises)
        return jnp.where(logits > -jnp.inf, jnp.minimum(scores, _WORST), jnp.inf)

    def could_place(state: tuple[_Runners, jax.Array]) -> jax.Array:
        leaders, bounds = state
        return is_wanted & (bounds.min() <= jnp.minimum(leaders.scores[-1], _WORST))

    def visit(state: tuple[_Runners, jax.Array]) -> tuple[_Runners, jax.Array]:
        leaders, bounds = state
        # They are sorted so that equal scores stand in the order of their ids.
        blocks = jnp.sort(top_k(-bounds, per_trip)[1])
        tokens = table.read(index, blocks)
        noises = noise.log2(blocks[:, None], jnp.arange(BLOCK, dtype=jnp.int32)[None])
        is_new = bounds[blocks][:, None] < jnp.inf  # The last trip may repeat some.
        scores = jnp.where(is_new, scores_of(tokens.logit, noises), jnp.inf)
        negated, places = top_k(-scores.reshape(-1), min(count, scores.size))
        found = -negated, tokens.id.reshape(-1)[places]
        joined = lax.sort([jnp.concatenate(pair) for pair in zip(leaders, found, strict=True)], num_keys=2)
        return _Runners(*(x[:count] for x in joined)), bounds.at[blocks].set(jnp.inf)

    nobody = _Runners(jnp.full(count, jnp.inf, jnp.float32), jnp.full(count, PAD, jnp.int32))
    bounds = scores_of(maxima, noise.floor(jnp.arange(len(maxima), dtype=jnp.int32)))
    leaders, _ = lax.while_loop(could_place, visit, vary_like((nobody, bounds), (maxima, is_wanted)))
    return jnp.where(leaders.scores < jnp.inf, leaders.ids, PAD)
