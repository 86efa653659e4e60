"""Choosing a random row's token: by the Gumbel-max trick, or by inverse CDF."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsample._draw.arithmetic import fixed_point
from jaxsample._draw.filters import ALL_MASS
from jaxsample._draw.noise import BlockNoise, Noise
from jaxsample._draw.pallas.exact_mass import MASS_SUM, NO_MASS, Digits, add, reaches
from jaxsample._draw.pallas.row import (
    FLOAT_MAX,
    FLOAT_MIN,
    INF,
    INT_MIN,
    NO_ID,
    TILE,
    ZERO,
    Token,
    View,
    select,
)
from jaxsample._draw.pallas.truncation import Truncation, bisect
from jaxsample._draw.shard import BLOCK

_NOISE_TILE = 8  # Hashing takes many registers, so it gets fewer blocks at once.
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


def block_winner(truncation: Truncation, noise: BlockNoise) -> Token:
    """Visits blocks in the order of a lower bound on their scores, until none that is left can win."""
    row = truncation.row
    maxima, blocks = row.maxima()
    bounds = truncation.depth(Token(maxima, blocks * BLOCK)) + noise.floor(blocks)

    def visit(state: tuple[jax.Array, jax.Array, _Leader]) -> tuple[jax.Array, jax.Array, _Leader]:
        bounds, least, leader = state
        block = INT_MIN(jnp.where(bounds == least, blocks, NO_ID))
        bounds = jnp.where(blocks == block, INF, bounds)
        return bounds, FLOAT_MIN(bounds), _challenge(leader, row.block(block), truncation, noise)

    def can_win(state: tuple[jax.Array, jax.Array, _Leader]) -> jax.Array:
        return state[1] <= jnp.minimum(state[2].score, _LARGEST)

    return lax.while_loop(can_win, visit, (bounds, FLOAT_MIN(bounds), _NOBODY))[2].token


def dense_winner(truncation: Truncation, noise: Noise) -> Token:
    """Scores every token, for a noise that has no bound on a block."""

    def step(leader: _Leader, tokens: Token) -> _Leader:
        return _challenge(leader, tokens, truncation, noise)

    return truncation.row.fold(truncation.view, step, _NOBODY, _NOISE_TILE).token


def winner_in_nucleus(truncation: Truncation, winner: Callable[[Truncation], Token]) -> Token:
    """Draws without top-p, and then again among the tokens before the winner, until top-p keeps it."""

    def attempt(state: tuple[jax.Array, Token]) -> tuple[jax.Array, Token]:
        token = winner(dataclasses.replace(truncation, end=state[1]))
        return truncation.is_in_nucleus(token), token

    return lax.while_loop(lambda state: ~state[0], attempt, (jnp.bool_(False), truncation.end))[1]


def invert(truncation: Truncation, uniform: jax.Array) -> jax.Array:
    """The id at which the kept tokens' mass, summed in id order, first exceeds `uniform` of its total."""
    row, masses = truncation.row, truncation.masses
    total = row.reduce(truncation.view, masses, *MASS_SUM)
    numerator = jnp.minimum(fixed_point(uniform), np.int32(ALL_MASS - 1))

    def is_past(running: Digits) -> jax.Array:
        return reaches(running, total, numerator, True)

    def add_tile(state: tuple[jax.Array, Digits, Digits]) -> tuple[jax.Array, Digits, Digits]:
        start, _, running = state
        return (
            start + TILE,
            running,
            add(running, row.reduce(View(False, start, start + TILE), masses, *MASS_SUM)),
        )

    stop, earlier, _ = lax.while_loop(lambda state: ~is_past(state[2]), add_tile, (ZERO, NO_MASS, NO_MASS))
    tile, bounds = View(False, stop - TILE, stop), (-stop * BLOCK, (TILE - stop) * BLOCK)
    return -bisect(
        row, tile, lambda tokens: -tokens.id, bounds, masses, lambda own: is_past(add(earlier, own))
    )


def _challenge(leader: _Leader, tokens: Token, truncation: Truncation, noise: Noise) -> _Leader:
    scores = truncation.depth(tokens) + noise.log2(
        tokens.id >> (BLOCK.bit_length() - 1), tokens.id & (BLOCK - 1)
    )
    score = FLOAT_MIN(scores)
    token_id = INT_MIN(jnp.where(scores == score, tokens.id, NO_ID))
    token = Token(FLOAT_MAX(jnp.where(tokens.id == token_id, tokens.logit, -INF)), token_id)
    wins = (score < leader.score) | ((score == leader.score) & (token_id < leader.token.id))
    return select(wins, _Leader(score, token), leader)
