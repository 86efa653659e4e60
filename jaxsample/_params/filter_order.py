"""Which filters a request has, and the order in which they run."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import AfterValidator

from jaxsample._core.errors import quote
from jaxsample._params.fields import List, Ordered, Word
from jaxsample._params.validated import Validated, field_default, field_values

# The names in `filter_order`, in the default order, and the field that turns each filter on.
FILTER_FIELDS = {
    "top_n_sigma": "top_n_sigma",
    "temperature": "temperature",
    "min_p": "min_p",
    "top_k": "top_k",
    "top_p": "top_p",
    "typical": "typical_p",
    "epsilon": "epsilon_cutoff",
    "eta": "eta_cutoff",
    "top_a": "top_a",
    "xtc": "xtc_probability",
}
OFF_WHEN_GREEDY = [*(name for name in FILTER_FIELDS.values() if name != "temperature"), "mirostat"]


def full_filter_order(named: Iterable[str] | None) -> tuple[str, ...]:
    """The filters that a `filter_order` names, and then the others in the default order."""
    return tuple(dict.fromkeys([*(named or ()), *FILTER_FIELDS]))


def _distinct_filters(names: list[str]) -> list[str]:
    for place, name in enumerate(names):
        if name not in FILTER_FIELDS:
            raise ValueError(f"{quote(name)} is no filter")
        if name in names[:place]:
            raise ValueError(f"{quote(name)} is there twice")
    return names


FilterNames = Annotated[Ordered[List[Word]], AfterValidator(_distinct_filters)]


def filters_in_use(params: Validated) -> list[str]:
    """The filters of a request that are on, and its temperature, in the order in which they run."""
    fields = field_values(params)

    def is_on(name: str) -> bool:
        value, off = fields[FILTER_FIELDS[name]], field_default(type(params), FILTER_FIELDS[name])
        return value >= 0 and value != off and (name != "xtc" or fields["xtc_threshold"] <= 0.5)

    order = full_filter_order(fields["filter_order"])
    return [name for name in order if name == "temperature" or is_on(name)]
