"""The softmax of a row that is seen in parts: a kept set, the chunks of a head, the shards of a vocabulary.

Each part gives a `Summary`, summaries are joined, and every score is read from that of the whole row.
Every `where` that meets -inf or padding has a twin on the way in, since a gradient of 0 times inf is NaN.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsample._core.pytrees import static_field
from jaxsample._core.tokens import PAD
from jaxsample._kernels.depth import HUGE, TINY
from jaxsample._training.invalid import nan_where, one_where
from jaxsample._training.sharding import Shard

T = TypeVar("T")

_ZERO = np.float32(0)
_UNDERFLOW = np.float32(-110)  # Below this, `exp` is 0 in float32.
_NO_ID = np.int32(2**31 - 1)


class Temperature(NamedTuple):
    """Each row's temperature, `[...]`, read as the draw reads it.

    Attributes:
        divisor: The temperature, or 1 for a row that is greedy or invalid.
        is_greedy: Whether the row's first token has all the mass.
        is_invalid: Whether the draw gives this value an error status.
    """

    divisor: jax.Array
    is_greedy: jax.Array
    is_invalid: jax.Array

    @classmethod
    def of(cls, value: jax.Array) -> Self:
        is_greedy, is_invalid = value < TINY, ~(value <= HUGE)
        return cls(jnp.where(is_greedy, np.float32(1), one_where(is_invalid, value)), is_greedy, is_invalid)


@flax.struct.dataclass
class Query:
    """What is asked of one device's columns of the logits. Ids count from its first column.

    Attributes:
        ids: `[..., K]`: the ids to score, with -1 for those that the device does not have.
        divisor: `[...]`: that of the temperature.
        num_ids: A scalar. Columns from here on are padding.
        kept_ids: `[..., M]`: each row's set, in any order and with -1 as in `ids`. None keeps every id.
        keeps_all: `[...]`: the rows that keep every id, whatever `kept_ids` says. None if no row can.
        has_entropy: Whether the entropy is wanted.
        num_top: How many of the likeliest ids are wanted.
    """

    ids: jax.Array
    divisor: jax.Array
    num_ids: jax.Array
    kept_ids: jax.Array | None
    keeps_all: jax.Array | None
    has_entropy: bool = static_field()
    num_top: int = static_field()

    def cotangent(self, d_divisor: jax.Array) -> Self:
        """The query's cotangent, as a `custom_vjp` returns it. Only the divisor has a gradient."""
        return dataclasses.replace(jax.tree.map(lambda _: None, self), divisor=d_divisor)


class Part(NamedTuple):
    """Some of each row's logits.

    Attributes:
        logits: float32 `[..., n]`, with -inf for what is not kept.
        ids: Their ids, which broadcast against them. They rise, apart from those of -inf.
        places: `[..., K]`: where the query's ids are among them. One that is in another part has -1, and one
            that is known not to be kept has `n`.
    """

    logits: jax.Array
    ids: jax.Array
    places: jax.Array


class Top(NamedTuple):
    """Candidates `[..., n]` for the likeliest ids. Of equal logits, that of the lower id comes first."""

    logits: jax.Array
    ids: jax.Array

    def best(self, count: int) -> "Top":
        logits, places = lax.top_k(self.logits, count)
        return Top(logits, jnp.take_along_axis(self.ids, places, axis=-1, mode="promise_in_bounds"))


class Summary(NamedTuple):
    """What the scores need of some of each row's logits. `scaled` is `(logits - peak) / temperature`.

    Attributes:
        peak: `[...]`: the greatest logit. It only shifts the others, so it has no gradient.
        first: `[...]`: the lowest id that has that logit.
        is_invalid: `[...]`: whether a logit is NaN or +inf. The other fields then describe stand-ins.
        total: `[...]`: the sum of `exp(scaled)`.
        moment: `[...]`: the sum of `scaled * exp(scaled)`, if the entropy is wanted.
        chosen: `[..., K]`: the logits of the query's ids, with 0 for those that are in another part.
        top: The likeliest ids, if any are wanted.
    """

    peak: jax.Array
    first: jax.Array
    is_invalid: jax.Array
    total: jax.Array
    moment: jax.Array | None
    chosen: jax.Array
    top: Top | None

    @classmethod
    def empty(cls, query: Query) -> Self:
        """The summary of no logits."""
        shape = query.divisor.shape
        zeros, top_shape = jnp.zeros(shape, jnp.float32), (*shape, query.num_top)
        top = Top(jnp.full(top_shape, -np.inf, jnp.float32), jnp.full(top_shape, PAD, jnp.int32))
        return cls(
            peak=zeros - np.inf,
            first=jnp.full(shape, _NO_ID),
            is_invalid=jnp.zeros(shape, bool),
            total=zeros,
            moment=zeros if query.has_entropy else None,
            chosen=jnp.zeros(query.ids.shape, jnp.float32),
            top=top if query.num_top else None,
        )

    def add(self, part: Part, query: Query) -> "Summary":
        """The summary of these logits and those of a part with higher ids."""
        own_peak = lax.stop_gradient(jnp.where(jnp.isnan(part.logits), np.inf, part.logits)).max(-1)
        is_invalid = own_peak == np.inf
        logits = one_where(is_invalid[..., None], part.logits)
        peak = jnp.maximum(self.peak, one_where(is_invalid, own_peak))
        before = self._shifted(peak, query.divisor)
        first = jnp.minimum(before.first, jnp.where(logits == peak[..., None], part.ids, _NO_ID).min(-1))
        sums = _sums(logits, part.places, peak, query.divisor, query.has_entropy)
        total, moment, chosen = jax.tree.map(jnp.add, before._sums, sums)
        top = self.top
        if top is not None:
            candidates = Top(logits, jnp.broadcast_to(part.ids, logits.shape))
            top = jax.tree.map(lambda *both: jnp.concatenate(both, -1), top, candidates).best(query.num_top)
        return Summary(peak, first, self.is_invalid | is_invalid, total, moment, chosen, top)

    def over_shards(self, shard: Shard, query: Query) -> "Summary":
        """The summary of the whole row, from that of each device's columns."""
        if not shard.axes:
            return self
        own = self._shifted(shard.max(lax.stop_gradient(self.peak)), query.divisor)
        first = shard.min(jnp.where(own.first == _NO_ID, _NO_ID, own.first + shard.start))
        is_invalid = shard.max(own.is_invalid.astype(jnp.int32)) > 0
        total, moment, chosen = shard.sum(own._sums)
        top = self.top
        if top is not None:
            top = jax.tree.map(shard.concatenate, Top(top.logits, top.ids + shard.start)).best(query.num_top)
        return Summary(own.peak, first, is_invalid, total, moment, chosen, top)

    def pull_back(
        self, cotangent: "Summary", read: Callable[[T, jax.Array], Part], operands: T, query: Query
    ) -> tuple[T, jax.Array]:
        """The gradients, for `operands` and the divisor, that pass through one part of this summary.

        `read(operands, ids)` makes the part again, with the places of these ids.
        """
        ids, d_chosen = query.ids, cotangent.chosen
        if self.top is not None and cotangent.top is not None:
            ids = jnp.concatenate([ids, self.top.ids], -1)
            d_chosen = jnp.concatenate([d_chosen, cotangent.top.logits], -1)

        def sums(operands: T, divisor: jax.Array) -> "_Sums":
            part = read(operands, ids)
            logits = one_where(self.is_invalid[..., None], part.logits)
            peak = one_where(self.is_invalid, self.peak)
            return _sums(logits, part.places, peak, divisor, query.has_entropy)

        d_operands, d_divisor = jax.vjp(sums, operands, query.divisor)[1]((*cotangent._sums[:2], d_chosen))
        return d_operands, d_divisor

    def logprobs(self, ids: jax.Array, logits: jax.Array, temperature: Temperature) -> jax.Array:
        """The logprobs of some ids `[..., K]`, given their logits and the whole row's summary."""
        per_row = *temperature, self.peak, self.first, jnp.log(self._nonzero_total)
        divisor, is_greedy, is_invalid, peak, first, log_total = (x[..., None] for x in per_row)
        is_invalid = jnp.broadcast_to(is_invalid | self.is_invalid[..., None], ids.shape)
        gap = logits - peak
        is_possible = (peak != -np.inf) & (gap / divisor != -np.inf) & (~is_greedy | (ids == first))
        varies = is_possible & ~is_greedy
        value = jnp.where(varies, gap, _ZERO) / divisor - jnp.where(varies | is_invalid, log_total, _ZERO)
        return nan_where(is_invalid, jnp.where(is_possible | is_invalid, value, -np.inf))

    def entropy(self, temperature: Temperature) -> jax.Array:
        """The entropy `[...]`, given the whole row's summary. An empty row has none."""
        assert self.moment is not None
        is_invalid, total = self.is_invalid | temperature.is_invalid, self._nonzero_total
        value = jnp.where(temperature.is_greedy & ~is_invalid, _ZERO, jnp.log(total) - self.moment / total)
        return nan_where(is_invalid, value)

    @property
    def _nonzero_total(self) -> jax.Array:
        return jnp.where(self.total == 0, np.float32(1), self.total)

    @property
    def _sums(self) -> "_Sums":
        return self.total, self.moment, self.chosen

    def _shifted(self, peak: jax.Array, divisor: jax.Array) -> "Summary":
        """The same summary, measured from a peak that may be higher."""
        shift, weight = _weights(self.peak, peak, divisor)
        return self._replace(
            peak=peak,
            first=jnp.where(self.peak == peak, self.first, _NO_ID),
            total=self.total * weight,
            moment=None if self.moment is None else (self.moment + shift * self.total) * weight,
        )


_Sums = tuple[jax.Array, jax.Array | None, jax.Array]  # A summary's total, moment and chosen logits.


def _sums(
    logits: jax.Array, places: jax.Array, peak: jax.Array, divisor: jax.Array, has_entropy: bool
) -> _Sums:
    scaled, weight = _weights(logits, peak[..., None], divisor[..., None])
    return weight.sum(-1), (weight * scaled).sum(-1) if has_entropy else None, _at(logits, places)


def _weights(logits: jax.Array, peak: jax.Array, divisor: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`(logits - peak) / divisor` and its exponential. Both are 0 for a token that has no mass."""
    gap = logits - jnp.where(peak == -np.inf, _ZERO, peak)
    has_no_mass = gap < _UNDERFLOW * divisor
    scaled = jnp.where(has_no_mass, _ZERO, gap) / divisor
    return scaled, jnp.where(has_no_mass, _ZERO, jnp.exp(scaled))


def _at(logits: jax.Array, places: jax.Array) -> jax.Array:
    """The logits at a part's places."""
    if places.shape[-1] == 1:  # A comparison fuses with the other sums, and its gradient is no scatter.
        is_chosen = lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1) == places
        chosen = jnp.where(is_chosen, logits, _ZERO).sum(-1, keepdims=True)
    else:
        chosen = jnp.take_along_axis(
            logits, places, axis=-1, mode="fill", fill_value=0, wrap_negative_indices=False
        )
    return jnp.where(places == logits.shape[-1], -np.inf, chosen)
