"""Reading the JSON objects that users send or save."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from jaxsample._core import saved_text
from jaxsample._core.errors import ParameterError

JsonObject = Mapping[str, Any] | str | bytes


def parse_json(document: JsonObject, refuse: Callable[[str], ParameterError]) -> dict[str, Any]:
    """A JSON object from its text or bytes, or from a mapping. `refuse` makes the error for a rule."""
    parsed: Any = document
    if isinstance(document, str | bytes):
        try:
            parsed = json.loads(saved_text.decode(document), parse_float=_float)
        except ValueError as error:
            rule = f"is not valid JSON: {error}. Save it as UTF-8, in double quotes, with no comments."
            raise refuse(rule) from None
        except RecursionError:
            raise refuse("is nested too deeply to read. Flatten it.") from None
    if not isinstance(parsed, Mapping) or not all(isinstance(name, str) for name in parsed):
        way_out = " Pass its to_dict()." if hasattr(parsed, "to_dict") else ""
        raise refuse(f"must be a JSON object, {{...}}, but is a {type(parsed).__name__}.{way_out}")
    return dict(parsed)


def _float(literal: str) -> float:
    """An integer that is written with ".0" stays exact, even where a float would round it."""
    whole, _, fraction = literal.partition(".")
    is_integer = bool(fraction) and not fraction.strip("0")
    return int(whole) if is_integer and int(whole) != float(literal) else float(literal)
