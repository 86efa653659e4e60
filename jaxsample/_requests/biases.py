"""A body's `logit_bias`, in the forms of OpenAI and of llama.cpp."""

import math
import re
from collections.abc import Hashable, Mapping
from typing import Any

from jaxsample._core.errors import ParameterError, blame
from jaxsample._params.validated import Validated, parse_field
from jaxsample._requests.dialects.openai import OPENAI
from jaxsample._requests.dialects.table import Dialect
from jaxsample._requests.values import clamp


def read(cls: type[Validated], given: object, dialect: Dialect) -> dict[str, Any]:
    """The fields `logit_bias` and `logit_bias_text`. A bias of `false` is a ban, and repeated ones add up."""
    if isinstance(given, Mapping):
        entries = [(key, bias, dialect.has_text_biases and _is_text(key)) for key, bias in given.items()]
    elif isinstance(given, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in given):
        entries = [(key, bias, isinstance(key, str)) for key, bias in given]  # Here, even "15" is text.
    else:
        raise ParameterError("logit_bias", given, "must be {id: bias}, or a list of [id or text, bias].")

    sums: dict[str, dict[Any, float]] = {"logit_bias": {}, "logit_bias_text": {}}
    with blame("logit_bias", given):
        for key, bias, is_text in entries:
            name = "logit_bias_text" if is_text else "logit_bias"
            key = key if isinstance(key, Hashable) else str(key)
            bias = -math.inf if bias is False else clamp(bias, -dialect.max_bias, dialect.max_bias)
            ((key, bias),) = parse_field(cls, name, {key: bias}, strict=False).items()
            sums[name][key] = sums[name].get(key, 0.0) + bias
    return {name: biases for name, biases in sums.items() if biases}


def clamped(fields: dict[str, Any]) -> dict[str, Any]:
    """Some arguments of `SamplingParams`, with their biases in OpenAI's range."""
    if not isinstance(given := fields.get("logit_bias"), Mapping):
        return fields
    most = OPENAI.max_bias
    return fields | {"logit_bias": {token: clamp(bias, -most, most) for token, bias in given.items()}}


def _is_text(key: object) -> bool:
    return isinstance(key, str) and not re.fullmatch(r"\s*[+-]?[0-9]+", key)
