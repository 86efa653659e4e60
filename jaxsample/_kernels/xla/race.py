"""The Gumbel-max trick, as a race: of the kept tokens, the one with the least `depth + log2(noise)` wins.

These are functions of one row, under `vmap`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsample._core.branching import select
from jaxsample._core.manual_axes import vary_like
from jaxsample._kernels.depth import BLOCK
from jaxsample._kernels.interface import Randomness
from jaxsample._kernels.noise import BlockNoise, Noise, ordinary_noise
from jaxsample._kernels.rules.kept import Kept
from jaxsample._kernels.rules.row import FLOAT_MAX, FLOAT_MIN, INT_MIN
from jaxsample._kernels.rules.tokens import INF, NO_ID, Token
from jaxsample._kernels.watermark_noise import WatermarkNoise
from jaxsample._kernels.xla.row import ArrayRow
from jaxsample._kernels.xla.selection import top_k
from jaxsample._kernels.xla.table import Table

# So many blocks hold the winner of all but one or two in a hundred of a real model's rows.
_LIKELY_BLOCKS = 64


class _Runner(NamedTuple):
    score: jax.Array
    token: Token


def race(row: ArrayRow, depths: jax.Array, randomness: Randomness) -> Token:
    """The winner among all of a row's tokens, whose depths are inf where they are cut."""
    ordinary = ordinary_noise(randomness)
    assert ordinary is not None
    if randomness.is_marked is None or randomness.watermark_words is None:
        return _leader(row, depths, ordinary).token
    marked = WatermarkNoise.of_words(randomness.watermark_words)
    winner = row.when(~randomness.is_marked, lambda: _leader(row, depths, ordinary).token, Token(INF, NO_ID))
    return row.when(randomness.is_marked, lambda: _leader(row, depths, marked).token, winner)


def race_likely_blocks(
    table: Table, index: jax.Array, maxima: jax.Array, kept: Kept, noise: BlockNoise
) -> tuple[Token, jax.Array]:
    """The winner in the blocks that could hold the best scores, and whether no other block can beat it."""

    def depths(tokens: Token) -> jax.Array:
        return jnp.where(kept.in_prefix(tokens), kept.depth(tokens.logit), INF)

    blocks = jnp.arange(len(maxima), dtype=jnp.int32)
    with jax.named_scope("filter"):
        bounds = depths(Token(maxima, blocks * BLOCK)) + noise.floor(blocks)
    negated, likely = top_k(-bounds, min(_LIKELY_BLOCKS, len(blocks)))
    row = ArrayRow(table.read(index, likely), table.vocab_size)
    score, winner = _leader(row, depths(row.tokens), noise)
    return winner, (score < -negated[-1]) | (len(blocks) <= _LIKELY_BLOCKS)


def _leader(row: ArrayRow, depths: jax.Array, noise: Noise) -> _Runner:
    ids = row.tokens.id
    blocks = (ids[:, :1] if row.has_blocks else ids) >> (BLOCK.bit_length() - 1)
    scores = depths + noise.log2(blocks, ids & (BLOCK - 1))

    def in_three_steps() -> _Runner:  # A CPU vectorizes only a reduction of one array.
        stored = lax.optimization_barrier(scores)
        (score,) = row.reduce(lambda _: (stored,), FLOAT_MIN)
        (winner,) = row.reduce(lambda _: (jnp.where(stored == score, ids, NO_ID),), INT_MIN)
        (logit,) = row.reduce(lambda tokens: (jnp.where(ids == winner, tokens.logit, -INF),), FLOAT_MAX)
        return _Runner(score, Token(logit, winner))

    def at_once() -> _Runner:
        runners = _Runner(scores, row.tokens)
        return lax.reduce(runners, vary_like(_Runner(INF, Token(-INF, NO_ID)), runners), _better, [0, 1])

    return lax.platform_dependent(cpu=in_three_steps, default=at_once)


def _better(a: _Runner, b: _Runner) -> _Runner:
    return select((a.score < b.score) | ((a.score == b.score) & (a.token.id < b.token.id)), a, b)
