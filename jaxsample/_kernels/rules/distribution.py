"""The softmax over the tokens that are kept, in exact arithmetic."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._core.arithmetic import guard, log2, multiply, reciprocal
from jaxsample._kernels.cuts import Cut, DropHead
from jaxsample._kernels.depth import MASS_BITS, MASSLESS_DEPTH, Weight, mass, weight
from jaxsample._kernels.rules.exact_sum import Digits, to_float
from jaxsample._kernels.rules.kept import Kept, TypicalEnd
from jaxsample._kernels.rules.row import INT_SUM, Row
from jaxsample._kernels.rules.tokens import INF, Token


class Sums(NamedTuple):
    """Exact sums over the kept tokens: of their mass, and of that times their depth if it was asked for."""

    mass: Digits
    moment: Digits | None = None

    @property
    def total(self) -> jax.Array:
        """The sum of `2**-depth`, which is the reciprocal of the first token's probability."""
        return multiply(to_float(self.mass), np.float32(2.0**-MASS_BITS))

    @property
    def mean_depth(self) -> jax.Array:
        """The entropy in bits, less the first token's surprise."""
        return multiply(to_float(self.moment), reciprocal(to_float(self.mass)))

    def depth_of(self, probability: jax.Array) -> jax.Array:
        """The depth of a token with this probability, which is a positive normal number."""
        return -log2(multiply(probability, self.total))


@dataclasses.dataclass(frozen=True)
class Distribution:
    """A row, its list of cuts, and what those that have been made keep of it."""

    row: Row
    cuts: tuple[Cut, ...]
    kept: Kept

    def with_kept(self, kept: Kept) -> "Distribution":
        return Distribution(self.row, self.cuts, kept)

    def keeps(self, tokens: Token) -> jax.Array:
        is_kept = self.kept.in_prefix(tokens)
        for cut, border in zip(self.cuts, self.kept.borders, strict=True):
            if isinstance(border, TypicalEnd):
                is_kept &= border.keeps(tokens)
            elif isinstance(cut, DropHead) and isinstance(border, Token):
                is_spared = False if cut.spared_ids is None else self.row.is_listed(tokens.id, cut.spared_ids)
                is_kept &= ~tokens.is_before(border) | is_spared
        return is_kept

    def depths(self, tokens: Token) -> jax.Array:
        """The tokens' depths, with inf for those that are cut."""
        return jnp.where(self.keeps(tokens), self.kept.depth(tokens.logit), INF)

    def masses(self, tokens: Token) -> Weight:
        return mass(self.depths(tokens))

    def counts(self, tokens: Token) -> jax.Array:
        return self.keeps(tokens).astype(np.int32)

    def sums(self, with_moment: bool = False) -> Sums:
        """Takes one pass."""

        def terms(tokens: Token) -> tuple[Weight, ...]:
            depths = self.depths(tokens)
            return (mass(depths), _moment(depths)) if with_moment else (mass(depths),)

        return Sums(*self.row.reduce(terms, *[INT_SUM] * (1 + with_moment)))

    def surprise(self, token: Token) -> jax.Array:
        """`-log2` of a token's probability; inf if it is not kept."""
        return guard(self.depths(token) + log2(self.sums().total))


@jax.jit
def _moment(depth: jax.Array) -> Weight:
    """`depth * 2**(40 - depth)` as an integer. Each step after the first product is exact."""
    depth = jnp.where(depth < MASSLESS_DEPTH, depth, np.float32(0))
    scaled = multiply(multiply(weight(depth), depth), np.float32(2 ** (MASS_BITS - 24)))
    high = scaled.astype(np.int32)
    return Weight(high, ((scaled - high.astype(np.float32)) * np.float32(2**24)).astype(np.int32))
