"""The softmax of a row that is seen in parts: the chunks of a head, or the shards of a vocabulary.

Every `where` that meets -inf or padding has a twin on the way in, since a gradient of 0 times inf is NaN.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsample._draw.filters import HUGE, TINY
from jaxsample._draw.shard import NO_ID, Shard

_ZERO = np.float32(0)
_UNDERFLOW = np.float32(-110)  # Below this, `exp` is 0 in float32.


class Temperature(NamedTuple):
    """Each row's temperature, `[...]`, read as the draw reads it.

    Attributes:
        divisor: 1 for a greedy row, and NaN for a value that the draw gives an error status.
        is_greedy: Whether the row's first token has all the mass.
    """

    divisor: jax.Array
    is_greedy: jax.Array

    @classmethod
    def of(cls, value: jax.Array) -> Self:
        is_greedy = value < TINY
        return cls(jnp.where(is_greedy, np.float32(1), jnp.where(value <= HUGE, value, np.nan)), is_greedy)


class Summary(NamedTuple):
    """What a token's logprob needs of some of its row's logits. Each field is `[...]`.

    Attributes:
        top: The greatest logit. It only shifts the others, so it has no gradient.
        first: The lowest id that has that logit.
        total: The sum of `exp((logits - top) / temperature)`.
        chosen: The token's logit, or 0 if it is in another part.
    """

    top: jax.Array
    first: jax.Array
    total: jax.Array
    chosen: jax.Array

    @classmethod
    def of(cls, logits: jax.Array, ids: jax.Array, tokens: jax.Array, divisor: jax.Array) -> Self:
        """From float32 logits `[..., n]`, whose `ids` broadcast against them."""
        top = lax.stop_gradient(logits).max(-1)
        first = jnp.where(logits == top[..., None], ids, NO_ID).min(-1)
        return cls(top, first, *sums(logits, ids, tokens, divisor, top))

    def join(self, other: "Summary", divisor: jax.Array) -> "Summary":
        """The summary of two parts together."""
        top = jnp.maximum(self.top, other.top)
        a, b = self._shifted(top, divisor), other._shifted(top, divisor)
        return Summary(top, jnp.minimum(a.first, b.first), a.total + b.total, a.chosen + b.chosen)

    def over_shards(self, shard: Shard, divisor: jax.Array) -> "Summary":
        """The summary of the whole row, from that of each device's columns."""
        if not shard.axes:
            return self
        own = self._shifted(shard.max(lax.stop_gradient(self.top)), divisor)
        return Summary(own.top, shard.min(own.first), shard.sum(own.total), shard.sum(own.chosen))

    def _shifted(self, top: jax.Array, divisor: jax.Array) -> "Summary":
        _, weight = weights(self.top, top, divisor)
        return Summary(top, jnp.where(self.top == top, self.first, NO_ID), self.total * weight, self.chosen)

    def log_prob(self, tokens: jax.Array, is_listed: jax.Array, temperature: Temperature) -> jax.Array:
        """The tokens' logprobs, given a whole row's summary and whether its ids include the token."""
        divisor, is_greedy = temperature
        gap = self.chosen - self.top
        is_possible = is_listed & (self.top != -jnp.inf) & (gap / divisor != -jnp.inf)
        is_possible &= ~is_greedy | (tokens == self.first)
        varies = is_possible & ~is_greedy
        value = jnp.where(varies, gap, _ZERO) / divisor - jnp.log(jnp.where(varies, self.total, 1))
        value = jnp.where(jnp.isnan(self.total), np.nan, jnp.where(is_possible, value, -np.inf))
        return jnp.where(tokens < 0, _ZERO, value)


def weights(logits: jax.Array, top: jax.Array, divisor: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`(logits - top) / divisor` and its exponential. Both are 0 for a token that has no mass."""
    gap = logits - jnp.where(top == -jnp.inf, _ZERO, top)
    has_no_mass = gap < _UNDERFLOW * divisor
    scaled = jnp.where(has_no_mass, _ZERO, gap) / divisor
    return scaled, jnp.where(has_no_mass, _ZERO, jnp.exp(scaled))


def sums(
    logits: jax.Array, ids: jax.Array, tokens: jax.Array, divisor: jax.Array, top: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A summary's `total` and `chosen`, which are the fields that have a gradient."""
    _, weight = weights(logits, top[..., None], divisor[..., None])
    return weight.sum(-1), jnp.where(ids == tokens[..., None], logits, _ZERO).sum(-1)


def entropy_of(logits: jax.Array, temperature: Temperature, shard: Shard) -> jax.Array:
    """The entropy of rows, from each device's float32 logits `[..., n]`. An empty row has none."""
    top = shard.max(lax.stop_gradient(logits).max(-1))
    scaled, weight = weights(logits, top[..., None], temperature.divisor[..., None])
    total, moment = shard.sum(weight.sum(-1)), shard.sum((weight * scaled).sum(-1))
    total = jnp.where(total == 0, 1, total)
    return jnp.where(temperature.is_greedy & ~jnp.isnan(total), _ZERO, jnp.log(total) - moment / total)
