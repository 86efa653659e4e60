"""The one `structured_outputs` that a request body's several spellings of it add up to."""

from collections.abc import Mapping
from typing import Any

from jaxsample._params import tool_calls
from jaxsample._params.errors import ParameterError, blame, warn
from jaxsample._params.other_samplers import is_one_of
from jaxsample._params.structured import StructuredOutputsParams

_GUIDED = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "guided_whitespace_pattern": "whitespace_pattern",
    "structural_tag": "structural_tag",
    # llama.cpp
    "grammar": "grammar",
    "json_schema": "json",
}
_FORMAT_KEYS = ("response_format", "text", "format")  # The second is the Responses API's, the third Ollama's.
_FLAGS = ("disable_any_whitespace", "disable_additional_properties")
_OPTIONS = {*_FLAGS, "whitespace_pattern"}
KEYS = ("structured_outputs", *_GUIDED, *_FORMAT_KEYS, *tool_calls.KEYS)


def read(given: Mapping[str, Any]) -> Any:
    """The value of `structured_outputs`. Its later refusals name the keys that the request used."""
    explicit = given.get("structured_outputs", {})
    if not isinstance(explicit, Mapping):
        if _spellings(given):
            raise ParameterError("structured_outputs", explicit, "is not the only constraint. Keep one.")
        return explicit
    merged = {
        name: value
        for name, value in explicit.items()
        if value is not None and not (name in _FLAGS and value is False)
    }
    sent_as: dict[str, str] = {}
    for key, name, value in _spellings(given):
        with blame(key, given[key]):
            value = StructuredOutputsParams._parse(name, value, strict=False)
        rivals = [other for other in merged if other != name and not _OPTIONS & {name, other}]
        if name in merged and StructuredOutputsParams._parse(name, merged[name], strict=False) != value:
            rivals.append(name)
        if rivals:
            rival = sent_as.get(rivals[0], "structured_outputs")
            raise ParameterError(key, given[key], f"contradicts the constraint in {rival}. Keep one.")
        merged[name], sent_as[name] = value, key
    if not sent_as:
        return merged or None
    if merged.keys() <= _OPTIONS:
        (key,) = sent_as.values()
        raise ParameterError(key, given[key], "has no JSON constraint to act on. Add one, or remove it.")
    fields = StructuredOutputsParams._parse_all(merged, strict=False)
    return StructuredOutputsParams(**fields)._sent_as(sent_as)


def _spellings(given: Mapping[str, Any]) -> list[tuple[str, str, Any]]:
    """The request's key, the field of `StructuredOutputsParams` and its value, for each other spelling."""
    found = [(key, name, given[key]) for key, name in _GUIDED.items() if key in given]
    formats = [
        (key, *part) for key in _FORMAT_KEYS if key in given for part in _format(key, given[key]).items()
    ]
    if call := tool_calls.forced_call(given):
        for key, _, _ in formats:
            warn(f"{key} is not applied, because the request forces a tool call and so gets no message.")
        return [*found, call]
    return [*found, *formats]


def _format(key: str, given: Any) -> dict[str, Any]:
    if key == "format":
        if not (isinstance(given, Mapping) or is_one_of(given, ["json"])):
            raise ParameterError(key, given, 'must be "json" or a JSON schema. Leave it out for free text.')
        return {"json": given} if isinstance(given, Mapping) else {"json_object": True}
    value = (given.get("format") or {}) if key == "text" and isinstance(given, Mapping) else given
    match value:
        case {"type": "text"}:
            return {}
        case {"type": "json_object"} if value.get("schema") is None and value.get("json_schema") is None:
            return {"json_object": True}
        case {"type": "json_schema" | "json_object", "json_schema": {"schema": Mapping() | str() as schema}}:
            return {"json": schema}
        case {"type": "json_schema" | "json_object", "schema": Mapping() | str() as schema}:
            return {"json": schema}
        case {"type": "structural_tag"}:
            return {"structural_tag": value}
        case Mapping() if not value:
            return {}
    rule = (
        'must have the "type" text, json_object, json_schema or structural_tag. '
        'A schema goes in {"type": "json_schema", "json_schema": {"schema": {...}}}.'
    )
    if isinstance(value, Mapping) and value.get("type") == "json_schema":
        rule = 'has no schema. It goes in {"type": "json_schema", "json_schema": {"schema": {...}}}.'
    if key == "text":
        rule = 'must be like {"format": {"type": "json_schema", "schema": {...}}}. A prompt goes in prompt.'
    raise ParameterError(key, given, rule)
