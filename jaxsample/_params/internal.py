"""What jaxsample's other packages may do with parameter objects, beyond their public members.

These are functions, so that the public classes gain no members.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

from jaxsample._params.errors import ParameterError
from jaxsample._params.sampling import SamplingParams
from jaxsample._params.structured import StructuredOutputsParams
from jaxsample._params.validated import Validated
from jaxsample._params.watermark import WatermarkConfig

_Params = TypeVar("_Params", bound=Validated)


def field_names(params: Validated | type[Validated]) -> tuple[str, ...]:
    """The names of the fields, in the order of their declaration."""
    return tuple(params._fields)


def non_default_fields(params: Validated) -> dict[str, Any]:
    """The fields that differ from their defaults, by name."""
    return params._non_default()


def unchecked_clone(params: _Params, /, **changes: object) -> _Params:
    """`clone` for values that are known to be valid and frozen, at a fraction of the cost."""
    return params._unchecked(**changes)


def parse_field(cls: type[Validated], name: str, value: object, *, strict: bool = True) -> Any:
    """One field's checked value. Unless `strict`, "50" and 50.0 pass for 50, as JSON needs."""
    return cls._parse(name, value, strict=strict)


def parse_fields(cls: type[Validated], values: Mapping[str, object], *, strict: bool) -> dict[str, Any]:
    """`parse_field` for each entry, where None means unset."""
    return cls._parse_all(values, strict=strict)


def refusal(params: Validated, name: str, rule: str) -> ParameterError:
    """The error that refuses one of the fields, with its value and its full name."""
    return params._refusal(name, getattr(params, name), rule)


def scores_prompt(params: SamplingParams) -> bool:
    """Whether the request asks for any logprobs of its prompt."""
    return params._scores_prompt


def constraint_kind(constraint: StructuredOutputsParams) -> str:
    """The name of the one constraint that is set, such as `"json"` or `"regex"`."""
    (kind,) = constraint._kinds()
    return kind


def without_key(watermark: WatermarkConfig) -> WatermarkConfig:
    """The same settings without the secret, safe to keep in a compiled function's cache key."""
    return watermark._without_key()
