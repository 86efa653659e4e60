"""The Gumbel-max trick, as a race: of the kept tokens, the one with the least `depth + log2(noise)` wins."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsample._draw.branching import select
from jaxsample._draw.noise import BlockNoise, Noise
from jaxsample._draw.shard import BLOCK, NO_ID
from jaxsample._draw.xla.lockstep import repeat, when
from jaxsample._draw.xla.row import Row, Token, lowest, top_k
from jaxsample._draw.xla.truncation import HEAD, NO_END, Truncation, rank

# How many blocks are scored before their bounds are looked at again. An accelerator wants few, wide trips.
_BLOCKS_PER_TRIP = {"cpu": 16, "default": 128}


class _Leader(NamedTuple):
    score: jax.Array
    id: jax.Array


_NOBODY = _Leader(np.float32(np.inf), np.int32(NO_ID))  # type: ignore[arg-type]


@jax.jit
def _leader(scores: jax.Array, ids: jax.Array) -> _Leader:
    score = scores.min()
    return _Leader(score, lowest(ids, scores == score))


def _better(a: _Leader, b: _Leader) -> _Leader:
    return select((a.score < b.score) | ((a.score == b.score) & (a.id < b.id)), a, b)


def _race_blocks(row: Row, truncation: Truncation, noise: Noise, end: Token, blocks: jax.Array) -> _Leader:
    tokens = row.read(blocks)
    noises = noise.log2(row.shard.first_block + blocks[:, None], jnp.arange(BLOCK, dtype=jnp.int32)[None])
    scores = truncation.depth(tokens, end) + noises
    return _leader(scores, tokens.id)


def _race_by_bounds(
    row: Row, truncation: Truncation, noise: BlockNoise, end: Token, per_trip: int
) -> _Leader:
    """Visits blocks in the order of the best score that they could hold, until none can win."""
    places = jnp.arange(len(row.maxima), dtype=jnp.int32)
    blocks = row.shard.first_block + places
    with jax.named_scope("filter"):
        bounds = -(truncation.depth(Token(row.maxima, blocks * BLOCK), end) + noise.floor(blocks))

    # Blocks are ordered by bound as tokens are by logit, so the last one visited says which are left.
    def can_win(state: tuple[_Leader, Token]) -> jax.Array:
        leader, last = state
        return -last.logit <= jnp.minimum(leader.score, np.finfo(np.float32).max)

    def visit(row: Row, state: tuple[_Leader, Token]) -> tuple[_Leader, Token]:
        leader, last = state
        left = jnp.where(last.is_before(Token(bounds, places)), bounds, -jnp.inf)
        best = Token(*top_k(left, min(per_trip, len(left))))
        return _better(leader, _race_blocks(row, truncation, noise, end, best.id)), Token(
            best.logit[-1], best.id[-1]
        )

    return repeat(row, can_win, visit, (_NOBODY, Token(jnp.float32(jnp.inf), jnp.int32(-1))), likely=True)[0]


def _race(row: Row, truncation: Truncation, noise: Noise, end: Token) -> jax.Array:
    """The id of the winner among the tokens that min-p keeps before `end`."""
    if isinstance(noise, BlockNoise) and len(row.maxima) > _BLOCKS_PER_TRIP["cpu"]:
        race = functools.partial(_race_by_bounds, row, truncation, noise, end)
        leader = lax.platform_dependent(
            **{platform: functools.partial(race, count) for platform, count in _BLOCKS_PER_TRIP.items()}
        )
    else:
        leader = _race_blocks(row, truncation, noise, end, jnp.arange(len(row.maxima), dtype=jnp.int32))
    return _leader(*map(row.shard.gather, leader)).id


def _race_in_head(row: Row, truncation: Truncation, noise: Noise) -> jax.Array:
    head = row.head(HEAD)
    scores = truncation.depth(head) + noise.log2(head.id >> 7, head.id & (BLOCK - 1))
    return _leader(jnp.where(truncation.kept_in_head(head), scores, jnp.inf), head.id).id


def _race_and_check(row: Row, truncation: Truncation, noise: Noise) -> jax.Array:
    """Races without top-k and top-p. If they cut the winner, the tokens before it race again."""
    filters = truncation.filters
    if filters.top_k is None and filters.top_p is None:
        return _race(row, truncation, noise, NO_END)

    def attempt(row: Row, state: tuple[Token, jax.Array, Token]) -> tuple[Token, jax.Array, Token]:
        end, _, top_k_end = state
        winner = row.find(_race(row, truncation, noise, end))
        row, kept = row.only_if(winner.id != truncation.first.id), jnp.bool_(True)
        if (limit := filters.top_k) is not None:
            kept = when(row, truncation.uses_large_top_k, lambda row: rank(row, winner) < limit, kept)
        if filters.top_p is not None:
            row = row.only_if(kept & truncation.uses_top_p)
            if filters.top_k is not None:  # Top-p needs the mass that top-k leaves.
                is_needed = truncation.uses_large_top_k & (top_k_end.logit == NO_END.logit)
                top_k_end = when(row, is_needed, truncation.large_top_k_end, top_k_end)
            cut = NO_END if filters.top_k is None else top_k_end
            kept = when(
                row, row.active, lambda row: truncation.is_in_top_p(row, winner, cut), kept, likely=True
            )
        return winner, kept, top_k_end

    return repeat(row, lambda state: ~state[1], attempt, (NO_END, jnp.bool_(False), NO_END))[0].id


def winner(row: Row, truncation: Truncation, noise: Noise) -> jax.Array:
    """The id that a healthy row draws. A greedy row gives rank 0."""
    row, uses_head = row.only_if(truncation.filters.is_random), truncation.uses_head
    token = when(row, uses_head, lambda row: _race_in_head(row, truncation, noise), truncation.first.id)
    return when(
        row,
        ~jnp.asarray(uses_head),
        lambda row: _race_and_check(row, truncation, noise),
        token,
        likely=truncation.filters.top_k is None,
    )
