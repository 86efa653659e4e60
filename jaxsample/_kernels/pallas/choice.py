"""Choosing a random row's token: by the Gumbel-max trick, or by inverse CDF."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsample._core.arithmetic import fixed_point
from jaxsample._core.branching import select
from jaxsample._kernels.cuts import KeepMass
from jaxsample._kernels.depth import ALL_MASS, BLOCK
from jaxsample._kernels.noise import BlockNoise, Noise
from jaxsample._kernels.pallas.cutting import KeptRow, is_in_nucleus
from jaxsample._kernels.pallas.row import TILE, View
from jaxsample._kernels.rules.exact_sum import NOTHING, Digits, add, reaches
from jaxsample._kernels.rules.row import FLOAT_MAX, FLOAT_MIN, INT_MIN
from jaxsample._kernels.rules.search import end_of_prefix
from jaxsample._kernels.rules.tokens import INF, NO_ID, ZERO, Token

_LARGEST = np.finfo(np.float32).max


@flax.struct.dataclass
class ScalarKey:
    """A key that is indexed like uint32 `[2]`. A kernel cannot hold so short an array."""

    words: tuple[jax.Array, ...]

    def __getitem__(self, index: tuple[Any, int]) -> jax.Array:
        return self.words[index[-1]]


class _Leader(NamedTuple):
    """The token with the least `depth + log2(E)` so far."""

    score: Any
    token: Token


_NOBODY = _Leader(INF, Token(-INF, NO_ID))


def block_winner(left: KeptRow, noise: BlockNoise) -> Token:
    """Visits blocks in the order of a lower bound on their scores, until none that is left can win."""
    row, kept = left.row, left.kept
    maxima, blocks = row.maxima()
    bounds = jnp.where(kept.in_prefix(Token(maxima, blocks * BLOCK)), kept.depth(maxima), INF)
    bounds += noise.floor(blocks)

    def visit(state: tuple[jax.Array, jax.Array, _Leader]) -> tuple[jax.Array, jax.Array, _Leader]:
        bounds, least, leader = state
        block = INT_MIN(jnp.where(bounds == least, blocks, NO_ID))
        bounds = jnp.where(blocks == block, INF, bounds)
        return bounds, FLOAT_MIN(bounds), _challenge(leader, row.block(block), left, noise)

    def can_win(state: tuple[jax.Array, jax.Array, _Leader]) -> jax.Array:
        return state[1] <= jnp.minimum(state[2].score, _LARGEST)

    return lax.while_loop(can_win, visit, (bounds, FLOAT_MIN(bounds), _NOBODY))[2].token


def dense_winner(left: KeptRow, noise: Noise) -> Token:
    """Scores every token, for a noise that has no bound on a block."""

    def step(leader: _Leader, tokens: Token) -> _Leader:
        return _challenge(leader, tokens, left, noise)

    return left.row.in_small_tiles().fold(step, _NOBODY).token


def winner_in_nucleus(left: KeptRow, cut: KeepMass, winner: Callable[[KeptRow], Token]) -> Token:
    """Draws without the cut, and then again among the tokens before the winner, until the cut keeps it."""

    def attempt(state: tuple[jax.Array, Token]) -> tuple[jax.Array, Token]:
        token = winner(left.ending_by(state[1]))
        return is_in_nucleus(left, cut, token), token

    return lax.while_loop(lambda state: ~state[0], attempt, (jnp.bool_(False), left.kept.end))[1]


def invert(left: KeptRow, uniform: jax.Array) -> jax.Array:
    """The id at which the kept tokens' mass, summed in id order, first exceeds `uniform` of its total."""
    total = left.sums().mass
    numerator = jnp.minimum(fixed_point(uniform), np.int32(ALL_MASS - 1))

    def is_past(running: Digits) -> jax.Array:
        return reaches(running, total, numerator, True)

    def add_tile(state: tuple[jax.Array, Digits, Digits]) -> tuple[jax.Array, Digits, Digits]:
        start, _, running = state
        return start + TILE, running, add(running, left.over(View(False, start, start + TILE)).sums().mass)

    stop, earlier, _ = lax.while_loop(lambda state: ~is_past(state[2]), add_tile, (ZERO, NOTHING, NOTHING))
    negated_id, _ = end_of_prefix(
        left.row.over(View(False, stop - TILE, stop)),
        lambda tokens: -tokens.id,
        (-stop * BLOCK, (TILE - stop) * BLOCK),
        left.masses,
        lambda own: is_past(add(earlier, own)),
        jnp.bool_(True),
    )
    return -negated_id


def _challenge(leader: _Leader, tokens: Token, left: KeptRow, noise: Noise) -> _Leader:
    scores = left.depths(tokens) + noise.log2(tokens.id >> (BLOCK.bit_length() - 1), tokens.id & (BLOCK - 1))
    score = FLOAT_MIN(scores)
    token_id = INT_MIN(jnp.where(scores == score, tokens.id, NO_ID))
    token = Token(FLOAT_MAX(jnp.where(tokens.id == token_id, tokens.logit, -INF)), token_id)
    wins = (score < leader.score) | ((score == leader.score) & (token_id < leader.token.id))
    return select(wins, _Leader(score, token), leader)
