"""Reading vLLM's own parameter objects, without importing vLLM."""

from typing import Any

from jaxsample._core.errors import ParameterError
from jaxsample._params.validated import (
    Validated,
    field_names,
)

_NESTED = ("structured_outputs", "repetition_detection")
_DERIVED = (
    "output_text_buffer_length",
    "sampling_type",
    "num_logprobs",
    "eos_token_id",
    "all_stop_token_ids",
)


def read(cls: type[Validated], params: Any) -> dict[str, Any]:
    """The arguments of `cls` that a vLLM object holds."""
    if not hasattr(params, "temperature"):
        raise ParameterError("params", params, "is not a vLLM SamplingParams. For a dict, use from_request.")
    values = _attributes(params) | {
        name: getattr(params, name) for name in field_names(cls) if hasattr(params, name)
    }
    for name in _NESTED:
        if values.get(name) is not None and not isinstance(values[name], dict):
            values[name] = _attributes(values[name])
    return {
        name: value
        for name, value in values.items()
        if name not in _DERIVED and (value is not None or name == "max_tokens")
    }


def _attributes(source: Any) -> dict[str, Any]:
    """The public fields of a msgspec struct or a plain object, without those that are unset."""
    names = getattr(source, "__struct_fields__", None) or vars(source)
    values = {name: getattr(source, name) for name in names if not name.startswith("_")}
    return {
        name: value
        for name, value in values.items()
        if value is not None and (value is not False or name == "json_object")
    }
