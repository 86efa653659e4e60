"""The one `structured_outputs` that a request body's several spellings of it add up to."""

from collections.abc import Collection, Mapping
from typing import Any

from jaxsample._core.errors import ParameterError, blame, quote, warn
from jaxsample._params.structured import StructuredOutputsParams
from jaxsample._params.validated import (
    parse_field,
    parse_fields,
    sent_as,
)
from jaxsample._requests import tool_calls
from jaxsample._requests.tool_format import ToolFormat
from jaxsample._requests.values import is_one_of

GUIDED = {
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
KEYS = ("structured_outputs", *GUIDED, *_FORMAT_KEYS, *tool_calls.KEYS)


def read(given: Mapping[str, Any], tool_format: ToolFormat | None) -> Any:
    """The value of `structured_outputs`. Its later refusals name the keys that the request used."""
    explicit = given.get("structured_outputs", {})
    if not isinstance(explicit, Mapping):
        if _spellings(given) or tool_calls.optional_calls(given, tool_format, {}):
            raise ParameterError("structured_outputs", explicit, "is not the only constraint. Keep one.")
        return explicit
    merged = {
        name: value
        for name, value in explicit.items()
        if value is not None and not (name in _FLAGS and value is False)
    }
    keys_used: dict[str, str] = {}
    for key, name, value in _spellings(given):
        with blame(key, given[key]):
            value = parse_field(StructuredOutputsParams, name, value, strict=False)
        rivals = [other for other in merged if other != name and not _OPTIONS & {name, other}]
        if name in merged and parse_field(StructuredOutputsParams, name, merged[name], strict=False) != value:
            rivals.append(name)
        if rivals:
            rival = keys_used.get(rivals[0], "structured_outputs")
            raise ParameterError(key, given[key], f"contradicts the constraint in {rival}. Keep one.")
        merged[name], keys_used[name] = value, key
    if calls := tool_calls.optional_calls(given, tool_format, merged):
        merged = {name: value for name, value in merged.items() if name in _OPTIONS}
        keys_used["structural_tag"], merged["structural_tag"] = calls
    if not keys_used:
        return merged or None
    if merged.keys() <= _OPTIONS:
        (key,) = keys_used.values()
        raise ParameterError(key, given[key], "has no JSON constraint to act on. Add one, or remove it.")
    fields = parse_fields(StructuredOutputsParams, merged)
    return sent_as(StructuredOutputsParams(**fields), keys_used | tool_calls.note_on_tool(given))


def _spellings(given: Mapping[str, Any]) -> list[tuple[str, str, Any]]:
    """The request's key, the field of `StructuredOutputsParams` and its value, for each other spelling."""
    found = [(key, name, given[key]) for key, name in GUIDED.items() if key in given]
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
    value = given
    if key == "text" and isinstance(given, Mapping):
        _check_parts(key, given, given, ("format", "verbosity"))
        value = given.get("format") or {}
    if isinstance(value, Mapping) and value.get("type") in ("text", "json_object", "json_schema"):
        schemas = () if value["type"] == "text" else ("json_schema", "schema")
        _check_parts(key, given, value, ("type", "name", "description", "strict", *schemas))
    match value:
        case {"type": "text"}:
            return {}
        case {"type": "json_object"} if value.get("schema") is None and value.get("json_schema") is None:
            return {"json_object": True}
        case {"json_schema": {"schema": inner}, "schema": outer} if (
            None not in (inner, outer) and inner != outer
        ):
            raise ParameterError(key, given, "has two different schemas. Keep one.")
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


def _check_parts(key: str, given: object, parts: Mapping[str, Any], read: Collection[str]) -> None:
    for part, value in parts.items():
        if part not in read and value is not None:
            rule = f"has the key {quote(part)}, which would have no effect. It may have {', '.join(read)}."
            raise ParameterError(key, given, rule)
