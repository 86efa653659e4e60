"""What the stages build between them: each row's distribution, described for a kernel to work out."""

import dataclasses
import functools
import itertools
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxsample._core.status import Status, fail
from jaxsample._kernels.cuts import Cut, Filters, Rescale
from jaxsample._kernels.depth import HUGE
from jaxsample._kernels.edits import Edit, EditedLogits
from jaxsample._params.filter_order import FILTER_FIELDS, full_filter_order

Places = dict[str, Any]
"""For each filter's field, its place in the order: an int, or int32 `[R]` if the rows have their own."""


def places_of(filter_order: tuple[str, ...]) -> Places:
    return {FILTER_FIELDS[name]: place for place, name in enumerate(full_filter_order(filter_order))}


_DEFAULT_PLACES = places_of(())
_LAST = len(_DEFAULT_PLACES)  # The place of a cut that `filter_order` cannot move.


@dataclasses.dataclass(frozen=True)
class Plan:
    """The edits and the cuts of `R` rows, each under the field of the stage that added it.

    Attributes:
        start: The logits to begin from, with their mask.
        status: int32 `[R]`: what is known so far.
        temperature: float32 `[R]`. Under 2**-60, a row is greedy.
        edits: They are made in this order, and all before the first cut.
        cuts: They are made in the order of `places`. The temperature is one of them.
        places: The order of the filters.
        states: Those of the stages that have one.
        raw: If a stage has made `start` a changed copy, the logits that it was copied from.
    """

    start: EditedLogits
    status: jax.Array
    temperature: jax.Array
    edits: dict[str, tuple[Edit, ...]] = dataclasses.field(default_factory=dict)
    cuts: dict[str, Cut] = dataclasses.field(default_factory=lambda: {"temperature": Rescale()})
    places: Places = dataclasses.field(default_factory=_DEFAULT_PLACES.copy)
    states: dict[str, Any] = dataclasses.field(default_factory=dict)
    raw: EditedLogits | None = None

    @classmethod
    def of(cls, logits: EditedLogits, status: jax.Array, temperature: jax.Array) -> Self:
        """With no edit and no filter."""
        return cls(logits, status, temperature).failing(~(temperature <= HUGE))

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def failing(self, rows: jax.Array, reason: Status = Status.INVALID_SETTINGS) -> Self:
        return self.replace(status=fail(self.status, rows, reason))

    def with_edits(self, field: str, edits: tuple[Edit, ...]) -> Self:
        return self.replace(edits=self.edits | {field: edits})

    def with_cut(self, field: str, cut: Cut) -> Self:
        return self.replace(cuts=self.cuts | {field: cut})

    def logits(self) -> EditedLogits:
        return dataclasses.replace(self.start, edits=tuple(itertools.chain(*self.edits.values())))

    def filters(self) -> Filters:
        """The cuts as a list, with each row's order if the rows have their own."""
        is_static = isinstance(self.places["temperature"], int)
        listed = self.places if is_static else _DEFAULT_PLACES
        fields = sorted(self.cuts, key=lambda field: listed.get(field, _LAST))
        order = None
        if not is_static and len(fields) > 1:
            order = _argsort(jnp.stack(jnp.broadcast_arrays(*map(self._place, fields)), axis=1))
        return Filters.of(self.temperature, tuple(self.cuts[field] for field in fields), order)

    def before_temperature(self) -> Self:
        """With only the cuts that come before the temperature."""
        cuts: dict[str, Cut] = {"temperature": Rescale()}
        for field, cut in self.cuts.items():
            is_earlier = self._place(field) < self._place("temperature")
            if field != "temperature" and is_earlier is not False:
                cuts[field] = dataclasses.replace(cut, used=cut.used & is_earlier)
        return self.replace(cuts=cuts)

    def _place(self, field: str) -> Any:
        return self.places.get(field, _LAST)


def _argsort(places: jax.Array) -> jax.Array:
    """For a few distinct places `[R, n]`. Unlike a sort, it fuses with the work around it."""
    columns = jnp.split(places, places.shape[1], axis=1)
    ranks = functools.reduce(jnp.add, [(column < places).astype(jnp.int32) for column in columns])
    indices = jnp.arange(places.shape[1], dtype=jnp.int32)
    is_at = ranks[:, None, :] == indices[None, :, None]
    return jnp.where(is_at, indices[None, None, :], 0).sum(2, dtype=jnp.int32)
