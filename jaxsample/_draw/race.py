"""The race: of the kept tokens, the one with the least `depth + log2(noise)` wins."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsample._draw.manual_axes import vary_like
from jaxsample._draw.noise import BlockNoise, Noise
from jaxsample._draw.row import Row, Token, lowest, top_k
from jaxsample._draw.schedule import select
from jaxsample._draw.shard import BLOCK, NO_ID
from jaxsample._draw.truncation import HEAD, NO_END, Truncation, rank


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
    if row.schedule.lockstep:  # One reduction, so that the scores are never written out.
        return _Leader(*lax.reduce(_Leader(scores, tokens.id), vary_like(_NOBODY, scores), _better, (0, 1)))
    return _leader(scores, tokens.id)


def _race_by_bounds(row: Row, truncation: Truncation, noise: BlockNoise, end: Token) -> _Leader:
    """Visits blocks in the order of the best score that they could hold, until none can win."""
    places = jnp.arange(len(row.maxima), dtype=jnp.int32)
    blocks = row.shard.first_block + places
    with jax.named_scope("filter"):
        hopes = -(truncation.depth(Token(row.maxima, blocks * BLOCK), end) + noise.floor(blocks))

    # Blocks are ordered by hope as tokens are by logit, so the last one visited says which are left.
    def can_win(state: tuple[_Leader, Token]) -> jax.Array:
        leader, last = state
        return -last.logit <= jnp.minimum(leader.score, np.finfo(np.float32).max)

    def visit(row: Row, state: tuple[_Leader, Token]) -> tuple[_Leader, Token]:
        leader, last = state
        left = jnp.where(last.is_before(Token(hopes, places)), hopes, -jnp.inf)
        best = Token(*top_k(left, row.schedule.blocks_per_trip))
        return _better(leader, _race_blocks(row, truncation, noise, end, best.id)), Token(
            best.logit[-1], best.id[-1]
        )

    return row.repeat(can_win, visit, (_NOBODY, Token(jnp.float32(jnp.inf), jnp.int32(-1))), likely=True)[0]


def _race(row: Row, truncation: Truncation, noise: Noise, end: Token) -> jax.Array:
    """The id of the winner among the tokens that min-p keeps before `end`."""
    if isinstance(noise, BlockNoise) and len(row.maxima) > row.schedule.blocks_per_trip:
        leader = _race_by_bounds(row, truncation, noise, end)
    else:
        leader = _race_blocks(row, truncation, noise, end, jnp.arange(len(row.maxima), dtype=jnp.int32))
    return _leader(*map(row.shard.gather, leader)).id


def _race_in_head(row: Row, truncation: Truncation, noise: Noise) -> jax.Array:
    head = row.head(HEAD)
    scores = truncation.depth(head) + noise.log2(head.id >> 7, head.id & (BLOCK - 1))
    return _leader(jnp.where(truncation.kept_in_head(head), scores, jnp.inf), head.id).id


def _race_and_check(row: Row, truncation: Truncation, noise: Noise) -> jax.Array:
    """Races without top-k and top-p. If they cut the winner, the tokens before it race again."""
    settings = truncation.settings
    if settings.top_k is None and settings.top_p is None:
        return _race(row, truncation, noise, NO_END)

    def attempt(row: Row, state: tuple[Token, jax.Array, Token]) -> tuple[Token, jax.Array, Token]:
        end, _, top_k_end = state
        winner = row.find(_race(row, truncation, noise, end))
        row, kept = row.only_if(winner.id != truncation.first.id), jnp.bool_(True)
        if (limit := settings.top_k) is not None:
            kept = row.when(truncation.uses_large_top_k, lambda row: rank(row, winner) < limit, kept)
        if settings.top_p is not None:
            row = row.only_if(kept & truncation.uses_top_p)
            if settings.top_k is not None:  # Top-p needs the mass that top-k leaves.
                is_needed = truncation.uses_large_top_k & (top_k_end.logit == NO_END.logit)
                top_k_end = row.when(is_needed, truncation.large_top_k_end, top_k_end)
            cut = NO_END if settings.top_k is None else top_k_end
            kept = row.when(
                row.active, lambda row: truncation.is_in_top_p(row, winner, cut), kept, likely=True
            )
        return winner, kept, top_k_end

    return row.repeat(lambda state: ~state[1], attempt, (NO_END, jnp.bool_(False), NO_END))[0].id


def winner(row: Row, truncation: Truncation, noise: Noise) -> jax.Array:
    """The id that a healthy row draws. A greedy row gives rank 0."""
    row, uses_head = row.only_if(truncation.settings.is_random), truncation.uses_head
    token = row.when(uses_head, lambda row: _race_in_head(row, truncation, noise), truncation.first.id)
    return row.when(
        ~jnp.asarray(uses_head),
        lambda row: _race_and_check(row, truncation, noise),
        token,
        likely=truncation.settings.top_k is None,
    )
