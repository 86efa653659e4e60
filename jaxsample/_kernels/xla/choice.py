"""Choosing each row's token. Most rows are settled from a few blocks, and only the others are read whole."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsample._core.branching import if_any_or_on_gpu, select
from jaxsample._kernels.cuts import Filters, KeepCount, KeepMass
from jaxsample._kernels.interface import Randomness
from jaxsample._kernels.noise import BlockNoise
from jaxsample._kernels.rules.cutting import needs_sums, would_keep
from jaxsample._kernels.rules.distribution import Distribution
from jaxsample._kernels.rules.kept import Kept
from jaxsample._kernels.rules.tokens import END, INF, Token
from jaxsample._kernels.xla.cutting import cut_row
from jaxsample._kernels.xla.estimate import ANY_DOUBT, NO_DOUBT, Estimate
from jaxsample._kernels.xla.race import race, race_likely_blocks
from jaxsample._kernels.xla.row import ArrayRow
from jaxsample._kernels.xla.table import Table
from jaxsample._kernels.xla.whole_rows import for_rows, until_done


class _Attempt(NamedTuple):
    """A row on its way to a token.

    Attributes:
        winner: If the row `has_winner`, that of a race among the tokens before `end`. They include all that
            are kept, so it is the row's token if it is kept itself.
        kept: What the cuts keep, where somebody wants to know.
    """

    winner: Token
    has_winner: jax.Array
    end: Token
    is_done: jax.Array
    kept: Kept | None


def choose(
    table: Table,
    head: Token | None,
    filters: Filters,
    randomness: Randomness,
    estimate: Estimate,
    wants_kept: jax.Array | bool,
) -> tuple[jax.Array, Kept]:
    """Each row's token, and its kept set, which is exact where it is wanted.

    A row that is not random, or has no noise, gets its first kept token.
    """
    races = randomness.key is not None or randomness.vllm_words is not None
    first, is_random = estimate.kept.first, filters.is_random
    winner, has_winner = (
        _likely_winner(table, head, filters, randomness, estimate) if races else (first, True)
    )
    wants_kept = wants_kept if races else True
    doubt = jnp.where(wants_kept & (estimate.doubt != NO_DOUBT), ANY_DOUBT, estimate.doubt)
    is_sure = (doubt == NO_DOUBT) | (winner.is_before(estimate.sure_end) & ~jnp.asarray(wants_kept))
    attempt = _Attempt(
        winner,
        is_random & has_winner,
        estimate.end,
        ~is_random | (has_winner & is_sure),
        None if wants_kept is False and not filters.is_dynamic else estimate.kept,
    )
    if races or any(map(needs_sums, filters.cuts)):
        step = functools.partial(_try_whole_row, races=races, checks=wants_kept is not True)
        arguments = filters, randomness, estimate.kept, doubt
        attempt = until_done(table, step, arguments, attempt, lambda attempt: ~attempt.is_done)
    return attempt.winner.id, estimate.kept if attempt.kept is None else attempt.kept


def _likely_winner(
    table: Table, head: Token | None, filters: Filters, randomness: Randomness, estimate: Estimate
) -> tuple[Token, jax.Array]:
    """The winner before `estimate.end`, and whether a few blocks were enough to find it."""
    kept = jax.vmap(Kept.ending_by)(estimate.kept, estimate.end)
    is_racing = filters.is_random & kept.first.is_before(estimate.end)
    found = kept.first, jnp.zeros_like(is_racing)

    def in_head(head: Token, filters: Filters, kept: Kept, randomness: Randomness) -> Token:
        row = ArrayRow.of_head(head, table.vocab_size)
        return race(row, Distribution(row, filters.cuts, kept).depths(row.tokens), randomness)

    if head is not None:
        winner, is_found = jax.vmap(in_head)(head, filters, kept, randomness), is_racing & estimate.is_in_head
        found = select(is_found, (winner, is_found), found)
    if randomness.key is None:
        return found
    noise = BlockNoise(randomness.key)
    is_wanted = is_racing & ~estimate.is_in_head
    if randomness.is_marked is not None:
        is_wanted &= ~randomness.is_marked

    own, of_row = (table.index, table.maxima, kept, noise), functools.partial(race_likely_blocks, table)

    def at_once() -> tuple[Token, jax.Array]:
        return select(is_wanted, jax.vmap(of_row)(*own), found)

    def in_groups() -> tuple[Token, jax.Array]:  # Nothing reads the whole row, so XLA never fetches it.
        return for_rows(table, is_wanted, lambda _, own: of_row(*own), own, found, is_common=True)

    def in_blocks() -> tuple[Token, jax.Array]:  # An accelerator pays for each trip, and a CPU for each row.
        return lax.platform_dependent(cpu=in_groups, default=at_once)

    return if_any_or_on_gpu(is_wanted, in_blocks, found, like=table.logits)


def _try_whole_row(
    row: ArrayRow,
    arguments: tuple[Filters, Randomness, Kept, jax.Array],
    attempt: _Attempt,
    *,
    races: bool,
    checks: bool,
) -> _Attempt:
    """One try of one row. It makes the cuts if it must, races if it has no winner, and checks the winner.

    If the one cut that is in doubt takes the winner, the tokens before that race again in the next try.
    """
    (filters, randomness, kept, doubt), (winner, has_winner, end, is_done, _) = arguments, attempt
    if any(map(needs_sums, filters.cuts)):
        must_cut = ~is_done & (doubt == ANY_DOUBT)
        kept, end = cut_row(row, filters, kept, must_cut), select(must_cut, END, end)
    left = Distribution(row, filters.cuts, kept)
    reported = None if attempt.kept is None else kept
    if not races:
        return _Attempt(kept.first, has_winner, end, jnp.bool_(True), reported)

    must_race = ~is_done & ~(has_winner & left.keeps(winner))

    def race_again() -> Token:
        depths = jnp.where(row.tokens.is_before(end), left.depths(row.tokens), INF)
        return select(must_race, race(row, depths, randomness), winner)

    winner, is_kept = if_any_or_on_gpu(must_race, race_again, winner, like=row.tokens), jnp.bool_(True)
    for place, cut in enumerate(filters.cuts):
        if checks and isinstance(cut, KeepCount | KeepMass):
            is_checked = ~is_done & (doubt == place)
            check = functools.partial(would_keep, left, cut, winner)
            is_kept &= ~is_checked | if_any_or_on_gpu(is_checked, check, is_kept, like=row.tokens)
    return _Attempt(winner, is_kept, winner, is_kept, reported)
