"""Where the filters cut a row. Nothing is sorted: a border is found by bisection."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsample._draw.arithmetic import from_bits, multiply, to_bits
from jaxsample._draw.filters import ALL_MASS, Filters
from jaxsample._draw.pallas.exact_mass import MASS_SUM, Digits, mass_digits, only, reaches
from jaxsample._draw.pallas.row import (
    END,
    FLOAT_SUM,
    INF,
    INT_MAX,
    INT_MIN,
    INT_SUM,
    MAX_GATHERED,
    ONE,
    ZERO,
    Head,
    Row,
    Token,
    View,
)

# Float sums of the masses are within 2**-15 of the total of the exact ones, even over 2**20 ids.
_MARGIN = np.float32(2.0**-12)
_LOWEST_ORDINAL = np.int32(-0x7F800000)  # That of the least finite float.


def is_kept(tokens: Token, filters: Filters, top: jax.Array, end: Token) -> jax.Array:
    """Whether tokens are before the `end` that top-k and top-p set, and pass min-p."""
    if filters.max_depth is None:
        return tokens.is_before(end)
    return tokens.is_before(end) & (filters.depth(tokens.logit, top) <= filters.max_depth)


@dataclasses.dataclass(frozen=True)
class Truncation:
    """A row and how far it has been cut.

    Attributes:
        row: The logits.
        filters: This row's, as scalars.
        first: The first token.
        end: Only tokens before it can be kept. Min-p needs no border, since a token's depth settles it.
        view: Blocks that hold all the tokens before `end`.
    """

    row: Row
    filters: Filters
    first: Token
    end: Token
    view: View

    @classmethod
    def by_top_k(cls, row: Row, filters: Filters, first: Token) -> Self:
        if (top_k := filters.top_k) is None:
            return cls(row, filters, first, END, row.whole)

        def cut() -> tuple[Token, View]:
            head = row.gather(top_k)
            view = row.view(head, (top_k <= MAX_GATHERED) | (head.horizon.logit == -INF))
            # Each gathered block has a token before the horizon, so the k-th token is before it too.
            floor = jnp.where(view.is_gathered, head.horizon.logit, -INF)
            end = _end(row, view, floor, first, _ones, lambda count: count[0] >= top_k)
            return end, view

        return cls(row, filters, first, *lax.cond(top_k > 0, cut, lambda: (END, row.whole)))

    def by_top_p(self) -> Self:
        """Finds the end of the nucleus. A draw alone does without, by asking `is_in_nucleus`."""
        if (top_p := self.filters.top_p) is None:
            return self

        def cut() -> tuple[Token, View]:
            # Most nuclei are short, so the search can run on chip.
            head = lax.cond(
                self.view.is_gathered,
                lambda: Head(self.view.stop, END),
                lambda: self.row.gather(MAX_GATHERED),
            )
            within, total = self._weigh(head.horizon)
            is_full = functools.partial(reaches, total=total, numerator=top_p, strictly=top_p == 0)
            view = self.row.view(head, is_full(within))
            floor = jnp.where(view.is_gathered, head.horizon.logit, -INF)
            return _end(self.row, view, floor, self.first, self.masses, is_full), view

        end, view = lax.cond(top_p < ALL_MASS, cut, lambda: (self.end, self.view))
        return dataclasses.replace(self, end=end, view=view)

    def is_in_nucleus(self, token: Token) -> jax.Array:
        """Whether top-p keeps a token that the other filters keep."""
        top_p = self.filters.top_p
        assert top_p is not None

        def weights(tokens: Token) -> tuple[jax.Array, jax.Array]:
            weight = jnp.exp2(-self.depth(tokens))
            return jnp.where(tokens.is_before(token), weight, np.float32(0)), weight

        def exactly() -> jax.Array:
            return ~reaches(*self._weigh(token), top_p, top_p == 0)

        def in_floats() -> jax.Array:
            before, total = self.row.reduce(self.view, weights, FLOAT_SUM, FLOAT_SUM)
            excess = before - multiply(total, multiply(top_p.astype(np.float32), np.float32(1 / ALL_MASS)))
            return lax.cond(jnp.abs(excess) <= multiply(total, _MARGIN), exactly, lambda: excess < 0)

        return lax.cond((top_p < ALL_MASS) & (token.id != self.first.id), in_floats, lambda: True)

    def keeps(self, tokens: Token) -> jax.Array:
        return is_kept(tokens, self.filters, self.first.logit, self.end)

    def depth(self, tokens: Token) -> jax.Array:
        """The tokens' depths, with inf for those that are cut."""
        return jnp.where(tokens.is_before(self.end), self.filters.depth(tokens.logit, self.first.logit), INF)

    def masses(self, tokens: Token) -> Digits:
        return mass_digits(self.depth(tokens))

    def _weigh(self, token: Token) -> tuple[Digits, Digits]:
        """The mass before a token, and the total."""

        def terms(tokens: Token) -> Digits:
            masses = self.masses(tokens)
            return *only(tokens.is_before(token), masses), *masses

        sums = self.row.reduce(self.view, terms, *MASS_SUM, *MASS_SUM)
        return sums[: len(MASS_SUM)], sums[len(MASS_SUM) :]


def bisect(
    row: Row,
    view: View,
    values_of: Callable[[Token], jax.Array],
    bounds: tuple[Any, Any],
    weights_of: Callable[[Token], Digits],
    is_full: Callable[[Digits], jax.Array],
) -> jax.Array:
    """The greatest int32 in `bounds` for which the tokens with at least that value weigh enough.

    If there is none, it is the lower bound. After each probe, the bound that moves goes on to the nearest
    value that a token has, so the number of probes depends on the tokens and not on the width of the bounds.
    """

    def probe(bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle = (low & high) + ((low ^ high) >> 1)

        def terms(tokens: Token) -> tuple[jax.Array, ...]:
            values = values_of(tokens)
            is_above = values > middle
            above = jnp.where(is_above, values, INT_MIN.identity)
            below = jnp.where(~is_above, values, INT_MAX.identity)
            return above, below, *only(is_above, weights_of(tokens))

        num_digits = len(jax.eval_shape(weights_of, Token(INF, ZERO)))
        above, below, *weight = row.reduce(view, terms, INT_MIN, INT_MAX, *[INT_SUM] * num_digits)
        goes_up = is_full(tuple(weight))
        return jnp.where(goes_up, above, low), jnp.where(goes_up, high, below)

    return lax.while_loop(lambda bounds: bounds[0] < bounds[1], probe, bounds)[0]


def _end(
    row: Row,
    view: View,
    floor: jax.Array,
    first: Token,
    weights_of: Callable[[Token], Digits],
    is_full: Callable[[Digits], jax.Array],
) -> Token:
    """The end of the shortest prefix that weighs enough. Its last logit is known to be at least `floor`."""
    bounds = jnp.maximum(_ordinal(to_bits(floor)), _LOWEST_ORDINAL), _ordinal(to_bits(first.logit))
    ordinal = bisect(row, view, lambda tokens: _ordinal(to_bits(tokens.logit)), bounds, weights_of, is_full)
    logit = from_bits(_ordinal(ordinal))

    def place_among_ties(tokens: Token) -> jax.Array:
        place = jnp.where(tokens.logit == logit, -tokens.id, ONE)
        return jnp.where(tokens.logit >= logit, place, INT_MAX.identity)

    place = bisect(row, view, place_among_ties, (np.int32(-row.vocab_size), ZERO), weights_of, is_full)
    return Token(logit, ONE - place)


def _ones(tokens: Token) -> Digits:
    """The weights that count tokens."""
    return ((tokens.logit > -INF).astype(np.int32),)


def _ordinal(bits: jax.Array) -> jax.Array:
    """Turns a float's bits into an integer that is ordered as the float is, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)
