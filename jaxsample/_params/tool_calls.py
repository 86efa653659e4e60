"""The constraint that makes a model call a tool, in the shapes that vLLM's servers parse."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxsample._params.errors import ParameterError, quote, warn
from jaxsample._params.structured import StructuredOutputsParams, read_constraint

KEYS = ("tools", "tool_choice", "functions", "function_call", "parallel_tool_calls")

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
# In a schema, these keywords hold data, and these map arbitrary names to schemas.
_DATA_KEYWORDS = ("const", "enum", "default", "examples")
_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")


@dataclasses.dataclass(frozen=True)
class _Tool:
    key: str  # The request's key that lists it.
    kind: object
    name: object
    definition: Mapping[str, Any]


def forced_call(given: Mapping[str, Any]) -> tuple[str, str, Any] | None:
    """The key that holds the forced tools, the kind of their constraint, and its value. None for free text.

    A named function gives its arguments alone. "required" gives a list of `{"name", "parameters"}` objects.
    """
    tools = [_tool(key, entry) for key in ("tools", "functions") for entry in _entries(given.get(key))]
    keys = [key for key in ("tool_choice", "function_call") if given.get(key, "auto") not in ("auto", "none")]
    if len(keys) > 1:
        raise ParameterError("function_call", given["function_call"], "contradicts tool_choice. Keep one.")
    if not keys:
        if given.get("tool_choice", given.get("function_call")) != "none":
            _warn_of_free_calls(tools, given)
        return None
    (key,) = keys
    choice = given[key]

    def find(reference: object) -> _Tool:
        name = _tool(key, reference).name
        found = [tool for tool in tools if tool.name == name]
        if not found or not isinstance(name, str):
            source = "tools" if key == "tool_choice" else "functions"
            raise ParameterError(
                key, choice, f"names {quote(name)}, which is not in {source}. List it there."
            )
        return _distinct(found)[0]

    match choice:
        case "required":
            allowed = tools
        case {"type": "allowed_tools"}:
            match choice.get("allowed_tools", choice):
                case {"mode": "required", "tools": [*references]}:
                    allowed = [find(reference) for reference in references]
                case {"mode": "auto", "tools": [*references]}:
                    if len({find(reference).name for reference in references}) < len(tools):
                        warn(
                            f"{key} cannot limit the tools in mode auto. Put only those tools in the prompt."
                        )
                    _warn_of_free_calls(tools, given)
                    return None
                case _:
                    raise ParameterError(key, choice, 'needs "tools", and the "mode" auto or required.')
        case Mapping() if _tool(key, choice).name is not None:
            return _named_call(find(choice))
        case _:
            example = (
                '{"type": "function", "function": {"name": ...}}' if key == "tool_choice" else '{"name": ...}'
            )
            raise ParameterError(key, choice, f'must be "none", "auto", "required" or {example}.')
    functions = _distinct([tool for tool in allowed if tool.kind == "function"])
    if not functions:
        raise ParameterError(key, choice, "forces a call, but no function is offered. List one in tools.")
    if any(tool.kind != "function" for tool in allowed):
        warn(f"{key} forces a call to a function, so the tools of other types cannot be called.")
    return functions[0].key, "json", _list_of_calls(functions, parallel=_allows_parallel_calls(given))


def _entries(tools: object) -> list[object]:
    return list(tools) if isinstance(tools, list | tuple) else []


def _tool(key: str, entry: object) -> _Tool:
    """A chat nests the definition under its type. `functions` and the Responses API do not."""
    outer = entry if isinstance(entry, Mapping) else {}
    kind = outer.get("type") or "function"
    inner = outer.get(kind) if isinstance(kind, str) else None
    definition = inner if isinstance(inner, Mapping) else outer
    return _Tool(key, kind, definition.get("name"), definition)


def _distinct(tools: list[_Tool]) -> list[_Tool]:
    by_name: dict[str, _Tool] = {}
    for tool in tools:
        if not isinstance(tool.name, str) or not tool.name:
            raise ParameterError(tool.key, tool.definition, "is a function without a name. Give it one.")
        if by_name.setdefault(tool.name, tool).definition != tool.definition:
            raise ParameterError(tool.key, ..., f"has two tools named {quote(tool.name)}. Rename one.")
    return list(by_name.values())


def _allows_parallel_calls(given: Mapping[str, Any]) -> bool:
    return str(given.get("parallel_tool_calls")).lower() not in ("false", "0")


def _warn_of_free_calls(tools: list[_Tool], given: Mapping[str, Any]) -> None:
    """Where the model chooses whether to call, it writes calls in its own syntax, which is unknown here."""
    way_out = "Force a call with tool_choice, or describe the model's calls in a structural_tag."
    if any(_is_a_structural_tag(given, key) for key in ("response_format", "structured_outputs")):
        return
    for tool in tools:
        if tool.definition.get("strict") or _custom_grammar(tool):
            warn(f"{tool.key} has a strict tool, which is not enforced while calls are optional. {way_out}")
    if tools and not _allows_parallel_calls(given):
        warn(f"parallel_tool_calls=false is not enforced while calls are optional. {way_out}")


def _is_a_structural_tag(given: Mapping[str, Any], key: str) -> bool:
    value = given[key] if isinstance(given.get(key), Mapping) else {}
    return bool(
        given.get("structural_tag") or value.get("structural_tag") or value.get("type") == "structural_tag"
    )


def _custom_grammar(tool: _Tool) -> Any:
    match tool.definition.get("format"):
        case {"type": "grammar", **form}:
            return form.get("grammar", form)
    return None


def _named_call(tool: _Tool) -> tuple[str, str, Any] | None:
    if tool.kind == "function":
        return tool.key, "json", _parameters(tool)
    match tool.kind, _custom_grammar(tool):
        case "custom", None:  # Its input is free text.
            return None
        case "custom", {"syntax": "lark" | "regex" as syntax, "definition": str() as text}:
            return tool.key, "regex" if syntax == "regex" else "grammar", text
    rule = f"has the tool {quote(tool.name)}, which is no function and has no lark or regex grammar."
    raise ParameterError(tool.key, ..., rule)


def _parameters(tool: _Tool) -> dict[str, Any]:
    given = tool.definition.get("parameters") or _NO_PARAMETERS
    try:
        _, schema = read_constraint(StructuredOutputsParams(json=given))
    except ParameterError as error:
        raise ParameterError(
            tool.key, ..., f"has a schema for {quote(tool.name)} that {error.rule}"
        ) from None
    return {"type": "object", **schema} if "properties" in schema else schema


def _list_of_calls(functions: list[_Tool], *, parallel: bool) -> dict[str, Any]:
    calls, definitions = [], {}
    for index, tool in enumerate(functions):
        schema = _parameters(tool)
        own_id, place = schema.get("$id"), f"tool_{index}"
        schema = {keyword: value for keyword, value in schema.items() if keyword not in ("$id", "$schema")}
        # A schema with references gets a place of its own, so two tools may use one name for two things.
        if (moved := _moved(schema, place, own_id)) != schema:
            definitions[place], schema = moved, {"$ref": f"#/$defs/{place}"}
        properties = {"name": {"type": "string", "enum": [tool.name]}, "parameters": schema}
        calls.append({"properties": properties, "required": [*properties], "additionalProperties": False})
    calls_schema = {"type": "array", "minItems": 1, "items": {"type": "object", "anyOf": calls}}
    return (
        calls_schema | ({} if parallel else {"maxItems": 1}) | ({"$defs": definitions} if definitions else {})
    )


def _moved(schema: Any, place: str, own_id: object) -> Any:
    """The schema as it must read at `#/$defs/<place>`, for its references to keep their meaning."""
    if isinstance(schema, list | tuple):
        return [_moved(item, place, own_id) for item in schema]
    if not isinstance(schema, Mapping) or "$id" in schema:  # References below an $id are relative to that.
        return schema
    moved = {}
    for keyword, value in schema.items():
        if keyword == "$ref" and isinstance(value, str):
            document, _, fragment = value.partition("#")
            if document in ("", own_id):
                is_pointer = not fragment or fragment.startswith("/")
                value = f"#/$defs/{place}{fragment}" if is_pointer else f"#{place}.{fragment}"
        elif keyword == "$anchor":
            value = f"{place}.{value}"
        elif keyword in _NAMED_SCHEMAS and isinstance(value, Mapping):
            value = {name: _moved(item, place, own_id) for name, item in value.items()}
        elif keyword not in _DATA_KEYWORDS:
            value = _moved(value, place, own_id)
        moved[keyword] = value
    return moved
