"""Making a row's cuts, in its order. The fields of the cuts are scalars here."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsample._core.arithmetic import from_bits, log2, to_bits
from jaxsample._core.branching import select
from jaxsample._core.manual_axes import vary_like
from jaxsample._kernels.cuts import (
    Cut,
    DropHead,
    Filters,
    KeepCount,
    KeepDepth,
    KeepMass,
    KeepSigmas,
    KeepTypical,
    Rescale,
)
from jaxsample._kernels.depth import is_unmasked, scale_of
from jaxsample._kernels.rules.distribution import Distribution
from jaxsample._kernels.rules.dynamic_temperature import dynamic_temperature
from jaxsample._kernels.rules.exact_sum import Digits, only, reaches
from jaxsample._kernels.rules.kept import LEAST_NEARNESS, DepthLimit, Kept, TypicalEnd
from jaxsample._kernels.rules.row import INT_MAX, INT_SUM, first_where, last_where
from jaxsample._kernels.rules.search import end_of_prefix
from jaxsample._kernels.rules.sigmas import end_within_sigmas
from jaxsample._kernels.rules.tokens import INF, ZERO, Token, constant, ordinal

T = TypeVar("T")

_LEAST_ORDINAL = constant(-0x7F800000)  # That of the least finite float.


def in_order(filters: Filters, step: Callable[[T, int, jax.Array], T], state: T, is_wanted: jax.Array) -> T:
    """Calls `step(state, place, is_turn)` so that each cut has one turn, in the row's order."""
    places, order = range(len(filters.cuts)), filters.order
    if order is None:
        return functools.reduce(lambda state, place: step(state, place, is_wanted), places, state)

    def turn(position: jax.Array, state: T) -> T:
        for place in places:
            state = step(state, place, is_wanted & (order[..., position] == place))
        return state

    return lax.fori_loop(ZERO, np.int32(len(places)), turn, vary_like(state, is_wanted))


def needs_sums(cut: Cut) -> bool:
    """Whether a cut can depend on more of the row than its first token."""
    if isinstance(cut, KeepDepth):
        return cut.total_power != 0 or cut.probability is not None or cut.past_mean is not None
    return cut.used is not None


def make_cut(left: Distribution, filters: Filters, place: int, is_turn: jax.Array) -> Kept:
    """What is kept after the cut at one place in the list."""
    cut, kept = filters.cuts[place], make_cut_without_sums(left.kept, filters, place, is_turn)
    if cut.used is None or not needs_sums(cut):
        return kept
    is_used = is_turn & cut.used

    def make() -> Kept:
        match cut:
            case Rescale():
                temperature = dynamic_temperature(left, filters.temperature, cut)
                return kept._replace(temperature=temperature, scale=scale_of(temperature))
            case KeepDepth():
                return kept.with_border(place, DepthLimit(kept.first, kept.scale, _depth_limit(left, cut)))
            case KeepCount() | KeepMass():
                return kept.ending_by(end_of_first(left, cut, is_used))
            case KeepSigmas():
                return kept.ending_by(end_within_sigmas(left, cut.sigmas))
            case KeepTypical():
                return _with_new_first(left, kept.with_border(place, _typical_end(left, cut, is_used)))
            case DropHead():
                return _with_new_first(left, kept.with_border(place, _last_of_head(left, cut)))

    return left.row.when(is_used, make, kept)


def make_cut_without_sums(kept: Kept, filters: Filters, place: int, is_turn: jax.Array) -> Kept:
    """As much of a cut as needs nothing of the row but its first token. It also serves a whole batch."""
    cut = filters.cuts[place]
    if isinstance(cut, Rescale):
        return select(is_turn, kept._replace(temperature=filters.temperature, scale=filters.scale), kept)
    if isinstance(cut, KeepDepth) and cut.depth is not None and not needs_sums(cut):
        border = DepthLimit(kept.first, kept.scale, cut.depth)
        return select(is_turn & cut.used, kept.with_border(place, border), kept)
    return kept


def would_keep(left: Distribution, cut: KeepCount | KeepMass, token: Token) -> jax.Array:
    """Whether a cut keeps a token that is kept so far. It takes one pass, where making the cut takes many."""
    if isinstance(cut, KeepCount):
        (rank,) = left.row.reduce(
            lambda tokens: (only(tokens.is_before(token), left.counts(tokens)),), INT_SUM
        )
        return rank < cut.count
    return ~has_share(*weigh(left, token), cut.numerator)


def weigh(left: Distribution, token: Token) -> tuple[Digits, Digits]:
    """The kept tokens' mass before a place, and their total."""
    masses = left.row.remember(left.masses)
    return left.row.reduce(
        lambda tokens: (only(tokens.is_before(token), masses(tokens)), masses(tokens)), INT_SUM, INT_SUM
    )


def has_share(part: Digits, total: Digits, numerator: jax.Array) -> jax.Array:
    """Even a share of 0 takes some mass, so that a token is kept."""
    return reaches(part, total, numerator, numerator == 0)


def _depth_limit(left: Distribution, cut: KeepDepth) -> jax.Array:
    sums = left.sums(with_moment=cut.past_mean is not None)
    limits = []
    if cut.depth is not None and cut.total_power:
        limits.append(cut.depth + (log2(sums.total) if cut.total_power > 0 else -log2(sums.total)))
    elif cut.depth is not None:
        limits.append(cut.depth)
    if cut.probability is not None:
        limits.append(sums.depth_of(cut.probability))
    if cut.past_mean is not None:
        limits.append(cut.past_mean + sums.mean_depth)
    return functools.reduce(jnp.maximum, limits)


def end_of_first(
    left: Distribution, cut: KeepCount | KeepMass, is_used: jax.Array, total: Digits | None = None
) -> Token:
    """Where a cut ends. If the `total` mass is given, the row need only hold the tokens up to that end."""
    row = left.row
    if isinstance(cut, KeepCount):
        return shortest_prefix(left, row.remember(left.counts), lambda count: count >= cut.count, is_used)
    masses = row.remember(left.masses)
    whole = total or row.reduce(lambda tokens: (masses(tokens),), INT_SUM)[0]
    return shortest_prefix(left, masses, lambda part: has_share(part, whole, cut.numerator), is_used)


def shortest_prefix(
    left: Distribution,
    weight_of: Callable[[Token], Any],
    is_enough: Callable[[Any], jax.Array],
    is_used: jax.Array,
) -> Token:
    """The end of the fewest first tokens that weigh enough; see `end_of_prefix`."""

    def key_of(tokens: Token) -> jax.Array:
        return jnp.where(left.keeps(tokens), ordinal(to_bits(tokens.logit)), INT_MAX.identity)

    bounds = _LEAST_ORDINAL, ordinal(to_bits(left.kept.first.logit))
    key, end_id = end_of_prefix(left.row, key_of, bounds, weight_of, is_enough, is_used)
    return Token(from_bits(ordinal(key)), end_id)


def _typical_end(left: Distribution, cut: KeepTypical, is_used: jax.Array) -> TypicalEnd:
    sums, kept = left.sums(with_moment=True), left.kept
    border = TypicalEnd(kept.first.logit, kept.scale, sums.mean_depth, Token(ZERO, ZERO))
    end = end_of_prefix(
        left.row,
        lambda tokens: jnp.where(left.keeps(tokens), border.nearness(tokens), INT_MAX.identity),
        (LEAST_NEARNESS, ZERO),
        left.row.remember(left.masses),
        lambda part: has_share(part, sums.mass, cut.numerator),
        is_used,
    )
    return border._replace(end=Token(*end))


def _last_of_head(left: Distribution, cut: DropHead) -> Token:
    first = left.kept.first
    limit = jnp.where(cut.probability > 0, left.sums().depth_of(cut.probability), INF)
    head = DepthLimit(first, left.kept.scale, limit)

    def is_in_head(tokens: Token) -> jax.Array:
        return left.keeps(tokens) & head.keeps(tokens) & is_unmasked(tokens.logit, first.logit)

    return last_where(left.row, left.row.remember(is_in_head))


def _with_new_first(left: Distribution, kept: Kept) -> Kept:
    """After a cut that can take the first token, depths count from the new one."""
    return kept._replace(first=first_where(left.row, left.row.remember(left.with_kept(kept).keeps)))
