"""What a sweep varies: a field of the request, or an argument of a processor."""

import inspect
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxsample._core.errors import ParameterError
from jaxsample._params.filter_order import OFF_WHEN_GREEDY
from jaxsample._params.sampling import Processor, SamplingParams
from jaxsample._params.validated import field_default
from jaxsample._stages.built_in import BuiltInProcessor
from jaxsample._stages.custom.chain import flatten
from jaxsample.plot._settings import Settings, processor_name, processor_settings

# The values that switch a field to another behaviour, and so are no point on its curve. A value that is
# merely neutral, such as a temperature of 1 or a penalty of 0, does lie on the curve.
_FILTERS_OFF = {name: {field_default(SamplingParams, name): "off"} for name in OFF_WHEN_GREEDY}
_SPECIAL: dict[str, dict[float, str]] = _FILTERS_OFF | {
    "temperature": {0: "greedy"},
    "top_k": {0: "off", -1: "off"},
    "thinking_token_budget": {-1: "off"},
    "no_repeat_ngram_size": {0: "off"},
    "dry_penalty_last_n": {0: "off", -1: "all"},
    "penalty_last_n": {0: "off", -1: "all"},
}


class Swept(NamedTuple):
    """The name of what varies, and for each value its request and its special meaning, if any.

    `fixed` has the other values of a processor that is swept.
    """

    name: str
    requests: list[SamplingParams]
    special: list[str]
    fixed: Settings


def sweep_field(field: str, values: Sequence[float], params: SamplingParams) -> Swept:
    requests = [params.clone(**{field: value}) for value in values]  # type: ignore[arg-type]
    return Swept(field, requests, _special(field, values), {})


def sweep_processor(make: Callable[..., Processor], values: Sequence[float], params: SamplingParams) -> Swept:
    """Puts `make(value)` last in the request's processors."""
    argument = _only_argument(make)
    made = [flatten([make(value)]) for value in values]
    requests = [params.clone(logits_processors=[*params.logits_processors, *parts]) for parts in made]

    settings = [_qualified_settings(parts) for parts in made]
    columns = {name: [each.get(name) for each in settings] for name in settings[0]}
    name = next((name for name, column in columns.items() if column == list(values)), argument)
    fixed = {
        key: settings[0][key] for key, column in columns.items() if key != name and len(set(column)) == 1
    }
    fields = {
        f"{processor_name(part)}.{attribute}": field
        for part in made[0]
        for attribute, field in part.request_fields.items()
        if field == part.field
    }
    return Swept(name, requests, _special(fields.get(name, ""), values), fixed)


def _special(field: str, values: Sequence[float]) -> list[str]:
    if field == "top_n_sigma":  # Every negative value is off too.
        values = [max(value, 0) for value in values]
    return [_SPECIAL.get(field, {}).get(value, "") for value in values]


def _only_argument(make: Callable[..., Processor]) -> str:
    try:
        (name,) = inspect.signature(make).bind(None).arguments
    except (TypeError, ValueError):
        rule = (
            "is neither a field's name nor a function from one value to a processor. "
            'Pass one, such as "top_p" or lambda k: processors.TopK(k).'
        )
        raise ParameterError("setting", make, rule) from None
    return name


def _qualified_settings(parts: Sequence[BuiltInProcessor]) -> Settings:
    return {
        f"{processor_name(part)}.{name}": value
        for part in parts
        for name, value in processor_settings(part).items()
    }
