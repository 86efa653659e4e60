"""Making all of a row's cuts, for a group of rows that run side by side."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxsample._core.branching import select
from jaxsample._core.manual_axes import vary_like
from jaxsample._kernels.cuts import Filters, KeepCount, KeepMass
from jaxsample._kernels.depth import Weight
from jaxsample._kernels.rules.cutting import has_share, in_order, make_cut, shortest_prefix
from jaxsample._kernels.rules.distribution import Distribution
from jaxsample._kernels.rules.exact_sum import Digits
from jaxsample._kernels.rules.kept import Kept
from jaxsample._kernels.rules.row import INT_SUM
from jaxsample._kernels.rules.tokens import ZERO, Token
from jaxsample._kernels.xla.row import ArrayRow


def cut_row(row: ArrayRow, filters: Filters, otherwise: Kept, is_wanted: jax.Array) -> Kept:
    """What a row's cuts keep if that is wanted, and else `otherwise`.

    A row that is wanted has its first token in `otherwise`. Where rows have their own orders, a count and a
    mass share a search.
    """
    cuts, order = filters.cuts, filters.order
    uncut = select(is_wanted, Kept.everything(otherwise.first, cuts), otherwise)

    def make(kept: Kept, place: int, is_turn: jax.Array) -> Kept:
        return make_cut(Distribution(row, cuts, kept), filters, place, is_turn)

    if order is None:
        return in_order(filters, make, uncut, is_wanted)

    def turn(position: jax.Array, kept: Kept) -> Kept:
        count, numerator, searches = ZERO, ZERO, []
        for place, cut in enumerate(cuts):
            is_turn = is_wanted & (order[position] == place)
            if isinstance(cut, KeepCount):
                count = jnp.where(is_turn, cut.count, count)
            elif isinstance(cut, KeepMass):
                numerator = jnp.where(is_turn, cut.numerator, numerator)
            else:
                kept = make(kept, place, is_turn)
                continue
            searches.append(is_turn & cut.used)
        if not searches:
            return kept
        left, is_used = Distribution(row, cuts, kept), jnp.stack(searches).any()
        return row.when(is_used, lambda: kept.ending_by(_end(left, count, numerator, is_used)), kept)

    return lax.fori_loop(ZERO, jnp.int32(len(cuts)), turn, vary_like(uncut, is_wanted))


def _end(left: Distribution, count: jax.Array, numerator: jax.Array, is_used: jax.Array) -> Token:
    """The end of the first `count` tokens or, if that is 0, of a share of the mass."""
    weights = left.row.remember(
        lambda tokens: select(count > 0, Weight(ZERO, left.counts(tokens)), left.masses(tokens))
    )
    (total,) = left.row.reduce(lambda tokens: (weights(tokens),), INT_SUM)

    def is_enough(part: Digits) -> jax.Array:  # A count has only its lowest digit.
        return jnp.where(count > 0, part[0] >= count, has_share(part, total, numerator))

    return shortest_prefix(left, weights, is_enough, is_used)
