"""The stored JSON form of parameters, which docs/storing.md specifies."""

import enum
import functools
import json
import math
from typing import Any

from jaxsample._core.errors import ParameterError
from jaxsample._params import processor_json
from jaxsample._params.json_text import JsonObject, parse_json
from jaxsample._params.validated import (
    Validated,
    non_default_fields,
    parse_field,
)

_VERSION = 1
_LARGEST_EXACT_DOUBLE = 2**53


def write(params: Validated) -> str:
    """Strict JSON that `read` turns back into equal parameters."""
    fields = non_default_fields(params)
    document = {
        name: _stored_processors(type(params), value) if name == "logits_processors" else _stored(name, value)
        for name, value in fields.items()
    }
    return json.dumps({"version": _VERSION, **document})


def read(cls: type[Validated], text: JsonObject) -> dict[str, Any]:
    """The arguments of `cls` that a stored document holds."""
    document = parse_json(text, functools.partial(ParameterError, "text", text))
    version = document.pop("version", _VERSION)
    if version not in (_VERSION, str(_VERSION)):
        rule = f"is not {_VERSION}, the format that this release reads. For a later one, upgrade jaxsample."
        raise ParameterError("version", version, rule)
    if (entries := document.get("logits_processors")) is not None:
        document["logits_processors"] = processor_json.read(cls, entries, processor_json.BUILT_IN)
    return {name: parse_field(cls, name, value, strict=False) for name, value in document.items()}


def _stored_processors(cls: type[Validated], processors: tuple[Any, ...]) -> list[dict[str, Any]]:
    entries = _stored("logits_processors", processor_json.write(processors))
    processor_json.read(cls, entries, processor_json.BUILT_IN)  # Refuses now what could not be opened.
    return entries


def _stored(name: str, value: Any) -> Any:
    if name in ("logit_bias", "logit_bias_text"):
        return {str(token): "-inf" if bias == -math.inf else bias for token, bias in value.items()}
    if name == "seed" and abs(value) > _LARGEST_EXACT_DOUBLE:
        return str(value)  # Many JSON readers would round it.
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, Validated):
        value = non_default_fields(value)
    try:
        if json.loads(json.dumps(value, allow_nan=False)) == value:
            return value
    except (TypeError, ValueError):
        pass
    rule = "would not survive JSON. Use pickle, or only string keys, lists, strings and finite numbers."
    raise ParameterError(name, value, rule)
