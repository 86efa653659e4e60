"""Summarizing one device's logits, whether they are given or made from hidden states.

A source can be read in two ways: at each row's kept ids alone, or whole. The first is far quicker, but it
cannot serve a row whose set did not fit. Whether there is such a row is known only when the program runs.
"""

from typing import NamedTuple, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsample._core.arithmetic import widen
from jaxsample._core.branching import any_row
from jaxsample._core.manual_axes import vary_like
from jaxsample._core.tokens import PAD
from jaxsample._training import kept
from jaxsample._training.softmax import Part, Query, Summary


class Source(Protocol):
    """A pytree that stands for logits `[..., width]`."""

    @property
    def most_ids_to_pick(self) -> int:
        """The size of a kept set up to which `at` is quicker than `summarize`."""

    def at(self, ids: jax.Array) -> jax.Array:
        """The float32 logits at some ids `[..., M]`, none of which is -1."""

    def summarize(self, query: Query) -> Summary:
        """Reads all the logits. If the query has kept ids, it has `keeps_all` too."""

    def pull_back(self, query: Query, summary: Summary, cotangent: Summary) -> tuple[Self, jax.Array]:
        """The gradients of `summarize`, for the source and the divisor, given its result."""


S = TypeVar("S", bound=Source)


class Logits(NamedTuple):
    """The source for logits that the caller has."""

    values: jax.Array

    @property
    def most_ids_to_pick(self) -> int:
        return self.values.shape[-1] // 32

    def at(self, ids: jax.Array) -> jax.Array:
        return widen(jnp.take_along_axis(self.values, ids, axis=-1, mode="clip"))

    def summarize(self, query: Query) -> Summary:
        return Summary.empty(query).add(self._part(query.ids, query), query)

    def pull_back(self, query: Query, summary: Summary, cotangent: Summary) -> tuple["Logits", jax.Array]:
        return summary.pull_back(cotangent, lambda own, ids: own._part(ids, query), self, query)

    def _part(self, ids: jax.Array, query: Query) -> Part:
        width = self.values.shape[-1]
        all_ids = jnp.expand_dims(jnp.arange(width, dtype=jnp.int32), range(self.values.ndim - 1))
        is_kept = all_ids < query.num_ids
        if query.kept_ids is not None and query.keeps_all is not None:
            is_kept &= query.keeps_all[..., None] | kept.as_mask(query.kept_ids, width)
        return Part(jnp.where(is_kept, widen(self.values), -np.inf), all_ids, ids)


def summarize(source: Source, query: Query, *, may_branch: bool = True) -> Summary:
    """The summary of a source's kept logits, by the quickest way that serves every row."""
    source, query = vary_like((source, query), (source, query))
    if query.kept_ids is not None:
        if query.keeps_all is None:
            return Summary.empty(query).add(_read_kept(source, query), query)
        if may_branch and query.kept_ids.shape[-1] <= source.most_ids_to_pick:
            summary, part = _read_all_or_kept(source, query)
            return summary.add(part, query)
    # Autodiff serves given logits well, and unlike a `custom_vjp` it allows `jax.jvp`.
    return source.summarize(query) if isinstance(source, Logits) else _read_all(source, query)


def _read_kept(source: Source, query: Query) -> Part:
    assert query.kept_ids is not None
    ids, places = kept.as_set_with_places(query.kept_ids, query.ids)
    return Part(_logits_at(source, ids), ids, places)


def _logits_at(source: Source, ids: jax.Array) -> jax.Array:
    return jnp.where(ids == PAD, -np.inf, source.at(jnp.maximum(ids, 0)))


@jax.custom_vjp
def _read_all(source: Source, query: Query) -> Summary:
    return source.summarize(query)


def _all_forward(source: S, query: Query) -> tuple[Summary, tuple[S, Query, Summary]]:
    summary = source.summarize(query)
    return summary, (source, query, summary)


def _all_backward(saved: tuple[S, Query, Summary], cotangent: Summary) -> tuple[S, Query]:
    source, query, summary = saved
    d_source, d_divisor = source.pull_back(query, summary, cotangent)
    return d_source, query.cotangent(d_divisor)


_read_all.defvjp(_all_forward, _all_backward)


# Autodiff would make each branch return the residuals of both, some of which are as large as the source.
@jax.custom_vjp
def _read_all_or_kept(source: Source, query: Query) -> tuple[Summary, Part]:
    """The summary of all the logits and an empty part, or an empty summary and the kept logits."""

    def read_all() -> tuple[Summary, Part]:
        assert query.kept_ids is not None
        no_ids, no_places = jnp.full_like(query.kept_ids, PAD), jnp.full_like(query.ids, PAD)
        nothing = Part(jnp.full_like(no_ids, -np.inf, jnp.float32), no_ids, no_places)
        return vary_like((source.summarize(query), nothing), query)

    def read_kept() -> tuple[Summary, Part]:
        return vary_like((Summary.empty(query), _read_kept(source, query)), query)

    return lax.cond(any_row(query.keeps_all), read_all, read_kept)


def _either_forward(
    source: S, query: Query
) -> tuple[tuple[Summary, Part], tuple[S, Query, Summary, jax.Array]]:
    summary, part = _read_all_or_kept.fun(source, query)
    return (summary, part), (source, query, summary, part.ids)


def _either_backward(
    saved: tuple[S, Query, Summary, jax.Array], cotangents: tuple[Summary, Part]
) -> tuple[S, Query]:
    source, query, summary, kept_ids = saved
    d_summary, d_part = cotangents

    def through_all() -> tuple[S, jax.Array]:
        return vary_like(source.pull_back(query, summary, d_summary), query)

    def through_kept() -> tuple[S, jax.Array]:
        (d_source,) = jax.vjp(lambda own: _logits_at(own, kept_ids), source)[1](d_part.logits)
        return vary_like((d_source, jnp.zeros_like(query.divisor)), query)

    d_source, d_divisor = lax.cond(any_row(query.keeps_all), through_all, through_kept)
    return d_source, query.cotangent(d_divisor)


_read_all_or_kept.defvjp(_either_forward, _either_backward)
