"""The softmax over the tokens that are left, in exact arithmetic."""

import dataclasses
import functools
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._draw.arithmetic import log2, multiply, reciprocal
from jaxsample._draw.filters import MASS_BITS, MASSLESS_DEPTH, Weight, depth_below, mass, weight
from jaxsample._draw.shard import Shard
from jaxsample._draw.xla import exact_sum
from jaxsample._draw.xla.row import Token, lowest


@dataclasses.dataclass(frozen=True)
class Distribution:
    """One row's distribution. Each property is worked out when it is first read.

    Attributes:
        tokens: This shard's aligned row, with -inf for the tokens that are cut.
        first: The first of those that are left, on any shard.
        scale: `log2(e) / temperature`.
        shard: Which ids the row's columns are.
    """

    tokens: Token
    first: Token
    scale: jax.Array
    shard: Shard

    @classmethod
    def of(cls, logits: jax.Array, scale: jax.Array, shard: Shard) -> Self:
        top, ids = shard.max(logits.max()), shard.aligned_ids()
        return cls(Token(logits, ids), Token(top, shard.min(lowest(ids, logits == top))), scale, shard)

    @functools.cached_property
    def depths(self) -> jax.Array:
        return depth_below(self.first.logit, self.tokens.logit, self.scale)

    @functools.cached_property
    def masses(self) -> Weight:
        return mass(self.depths)

    @functools.cached_property
    def total_mass(self) -> jax.Array:
        """A wide number; see `exact_sum`."""
        return exact_sum.total(self.masses, self.shard)

    @functools.cached_property
    def total(self) -> jax.Array:
        """The sum of `2**-depth`, which is the reciprocal of the first token's probability."""
        return multiply(exact_sum.to_float(self.total_mass), np.float32(2.0**-MASS_BITS))

    @functools.cached_property
    def mean_depth(self) -> jax.Array:
        """The entropy in bits, less the first token's surprise."""
        moments = exact_sum.total(_moment(self.depths), self.shard)
        return multiply(exact_sum.to_float(moments), reciprocal(exact_sum.to_float(self.total_mass)))

    def depth_of(self, probability: jax.Array) -> jax.Array:
        """The depth of a token with this probability, which is a positive normal number."""
        return -log2(multiply(probability, self.total))

    def no_deeper_than(self, limit: jax.Array) -> jax.Array:
        """Which tokens are within a depth. The first token always counts."""
        return (self.depths <= limit) | (self.tokens.id == self.first.id)


@jax.jit
def _moment(depth: jax.Array) -> Weight:
    """`depth * 2**(40 - depth)` as an integer. Each step after the guarded product is exact."""
    depth = jnp.where(depth < MASSLESS_DEPTH, depth, np.float32(0))
    scaled = multiply(weight(depth), depth) * np.float32(2 ** (MASS_BITS - 24))
    high = scaled.astype(jnp.int32)
    return high, ((scaled - high.astype(jnp.float32)) * np.float32(2**24)).astype(jnp.int32)
