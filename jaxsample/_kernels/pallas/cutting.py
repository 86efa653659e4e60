"""Making a row's cuts by the shared rules, on a copy of its best blocks wherever those are enough."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsample._core.arithmetic import multiply
from jaxsample._kernels.cuts import Filters, KeepCount, KeepMass, Rescale
from jaxsample._kernels.depth import ALL_MASS
from jaxsample._kernels.pallas.row import MAX_GATHERED, Head, Row, View
from jaxsample._kernels.rules.cutting import end_of_first, has_share, in_order, make_cut, weigh, would_keep
from jaxsample._kernels.rules.distribution import Distribution
from jaxsample._kernels.rules.kept import Kept
from jaxsample._kernels.rules.row import FLOAT_SUM
from jaxsample._kernels.rules.tokens import END, ZERO, Token

# Float sums of the masses are within 2**-15 of the total of the exact ones, even over 2**20 ids.
_MARGIN = np.float32(2.0**-12)


@dataclasses.dataclass(frozen=True)
class KeptRow(Distribution):
    """A distribution whose row has a view that holds every kept token."""

    row: Row

    def ending_by(self, end: Token) -> Self:
        return dataclasses.replace(self, kept=self.kept.ending_by(end))

    def head(self, count: jax.Array | np.int32) -> Head:
        """Has the `count` best blocks on chip, or all that hold a kept token."""
        return lax.cond(
            self.row.view.is_gathered,
            lambda: Head(self.row.view.stop, END),
            lambda: self.row.gather(count, self.kept.in_prefix),
        )

    def lies_in(self, head: Head) -> jax.Array:
        return ~self.kept.in_prefix(head.complete_until)

    def over(self, view: View) -> Self:
        return dataclasses.replace(self, row=self.row.over(view))


def make_cuts(
    row: Row, filters: Filters, first: Token, wants_kept: jax.Array | bool
) -> tuple[KeptRow, KeepMass | None]:
    """What a row's cuts keep, and a cut that may have been left for the draw to check its winners against.

    That is top-p if it comes last, unless the row `wants_kept`: a check takes one pass, and a search many.
    """
    places = [place for place, cut in enumerate(filters.cuts) if isinstance(cut, KeepMass)]
    own = places[-1] if places and wants_kept is not True else None
    always_waits = wants_kept is False and filters.order is None and own == len(filters.cuts) - 1
    waiting = None
    if own is not None and isinstance(cut := filters.cuts[own], KeepMass):
        is_last = _comes_last(filters, own)  # Mosaic GPU negates a constant bool as if it were an integer.
        waiting = KeepMass(is_last if wants_kept is False else is_last & ~wants_kept, cut.numerator)

    def step(state: tuple[Kept, View], place: int, is_turn: jax.Array) -> tuple[Kept, View]:
        left, cut = KeptRow(row.over(state[1]), filters.cuts, state[0]), filters.cuts[place]
        if place == own and waiting is not None:
            if always_waits:
                return state
            is_turn &= ~waiting.used
        if isinstance(cut, KeepCount | KeepMass):
            return row.when(is_turn & cut.used, lambda: _keep_first(left, cut), state)
        left = dataclasses.replace(left, row=left.row.in_small_tiles())
        return make_cut(left, filters, place, is_turn), state[1]

    kept, view = in_order(filters, step, (Kept.everything(first, filters.cuts), row.view), filters.is_random)
    return KeptRow(row.over(view), filters.cuts, kept), waiting


def is_in_nucleus(left: KeptRow, cut: KeepMass, token: Token) -> jax.Array:
    """Whether a cut that has not been made would keep a token. Only a close call takes exact sums."""

    def weights(tokens: Token) -> tuple[jax.Array, jax.Array]:
        weight = jnp.exp2(-left.depths(tokens))
        return jnp.where(tokens.is_before(token), weight, np.float32(0)), weight

    def in_floats() -> jax.Array:
        before, total = left.row.reduce(weights, FLOAT_SUM, FLOAT_SUM)
        share = multiply(cut.numerator.astype(np.float32), np.float32(1 / ALL_MASS))
        excess = before - multiply(total, share)
        is_close = jnp.abs(excess) <= multiply(total, _MARGIN)
        return lax.cond(is_close, lambda: would_keep(left, cut, token), lambda: excess < 0)

    return lax.cond(cut.used & (token.id != left.kept.first.id), in_floats, lambda: True)


def _comes_last(filters: Filters, own: int) -> jax.Array:
    """Whether the row uses the cut at a place, and nothing changes its distribution after that."""

    def step(is_last: jax.Array, place: int, is_turn: jax.Array) -> jax.Array:
        cut = filters.cuts[place]
        acts = is_turn if isinstance(cut, Rescale) else is_turn & cut.used
        return is_last | acts if place == own else is_last & ~acts

    return in_order(filters, step, jnp.bool_(False), filters.is_random)


def _keep_first(left: KeptRow, cut: KeepCount | KeepMass) -> tuple[Kept, View]:
    """Most such cuts end within the best blocks, so the search can run on chip."""
    head = left.head(cut.count if isinstance(cut, KeepCount) else np.int32(MAX_GATHERED))
    if isinstance(cut, KeepCount):
        total = None
        ends_in_head = ~would_keep(left.over(View(True, ZERO, head.size)), cut, head.complete_until)
    else:
        before, total = weigh(left.over(left.row.view_of(head, left.lies_in(head))), head.complete_until)
        ends_in_head = has_share(before, total, cut.numerator)
    view = left.row.view_of(head, ends_in_head | left.lies_in(head))
    return left.kept.ending_by(end_of_first(left.over(view), cut, cut.used, total)), view
