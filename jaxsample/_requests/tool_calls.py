"""The constraint on tool calls: vLLM's shapes for a forced call, and the model's own for an optional one."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

from jaxsample._core.errors import ParameterError, quote
from jaxsample._params.structured import StructuredOutputsParams, read_constraint
from jaxsample._params.validated import parse_fields
from jaxsample._requests.tool_format import EXAMPLE, Format, ToolFormat

KEYS = ("tools", "tool_choice", "functions", "function_call", "parallel_tool_calls")

_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")  # OpenAI's, Anthropic's and MCP's.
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

    @property
    def is_built_in(self) -> bool:
        """Whether the server defines it, as it does a web search."""
        return self.kind not in ("function", "custom")

    @property
    def called(self) -> object:
        """The name that a call to it has."""
        return self.name or (self.kind if self.is_built_in else None)


def forced_call(given: Mapping[str, Any]) -> tuple[str, str, Any] | None:
    """The key that holds the forced tools, the kind of their constraint, and its value. None for free text.

    A named function gives its arguments alone. "required" gives a list of `{"name", "parameters"}` objects.
    """
    tools = _tools(given)
    keys = [key for key in ("tool_choice", "function_call") if given.get(key, "auto") not in ("auto", "none")]
    if len(keys) > 1 or (keys and "none" in (given.get("tool_choice"), given.get("function_call"))):
        raise ParameterError("function_call", given["function_call"], "contradicts tool_choice. Keep one.")
    if not keys:
        return None
    (key,) = keys
    choice = given[key]

    match choice:
        case "required":
            allowed = tools
        case {"type": "allowed_tools"}:
            mode, allowed = _allowed_tools(key, choice, tools)
            if mode == "auto":
                return None
        case Mapping() if _tool(key, choice).name is not None:
            return _named_call(_find(key, choice, choice, tools))
        case _:
            example = (
                '{"type": "function", "function": {"name": ...}}' if key == "tool_choice" else '{"name": ...}'
            )
            raise ParameterError(key, choice, f'must be "none", "auto", "required" or {example}.')
    functions = _distinct([tool for tool in allowed if tool.kind == "function"])
    if not functions:
        raise ParameterError(key, choice, "forces a call, but no function is offered. List one in tools.")
    if any(tool.kind != "function" for tool in allowed):
        rule = "would rule out the tools that are no functions. Name one tool, or allow only functions."
        raise ParameterError(key, choice, rule)
    return functions[0].key, "json", _list_of_calls(functions, parallel=_allows_parallel_calls(given))


def optional_calls(
    given: Mapping[str, Any], tool_format: ToolFormat | None, constraint: Mapping[str, Any]
) -> tuple[str, Format] | None:
    """The key that holds the tools and their structural tag, if calls are optional but not wholly free.

    `constraint` holds the fields of the request's `structured_outputs` so far, which are for its answer.
    """
    tools, choice = _tools(given), given.get("tool_choice", given.get("function_call", "auto"))
    if not tools or "structural_tag" in constraint or given.get("function_call", "auto") != "auto":
        return None
    mode, allowed = choice, tools
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        mode, allowed = _allowed_tools("tool_choice", choice, tools)
    if mode != "auto":
        return None
    parallel, key = _allows_parallel_calls(given), tools[0].key
    demands = [(t.key, f"has the strict tool {quote(t.name)}") for t in allowed if _is_strict(t)]
    demands += [("parallel_tool_calls", "allows only one call")] * (not parallel)
    demands += [("tool_choice", "allows only some tools")] * (
        {str(t.called) for t in tools} != {str(t.called) for t in allowed}
    )
    if tool_format is None:
        for key, demand in demands:
            rule = (
                f"{demand}, which needs the syntax of the model's calls while they are optional. The server "
                f"must pass it, as in from_request(tool_format={EXAMPLE!r}). Or force a call."
            )
            raise ParameterError(key, ..., rule)
        return None
    answer = _answer(key, constraint, tool_format)  # Alone, that would rule out every call.
    if not demands and answer is None:
        return None
    contents = {str(tool.called): _content(tool) for tool in _distinct(allowed)}
    return key, tool_format.tag(contents, answer, parallel=parallel)


def _answer(key: str, constraint: Mapping[str, Any], tool_format: ToolFormat) -> Format | None:
    """What the output must be if it has no call."""
    if not constraint.keys() & {"json", "json_object", "regex", "choice", "grammar"}:
        return None
    fields = parse_fields(StructuredOutputsParams, constraint)
    kind, value = read_constraint(StructuredOutputsParams(**fields))
    if kind not in ("json", "json_object"):
        rule = f"cannot be optional beside a {kind} constraint. Use a JSON schema, or set tool_choice."
        raise ParameterError(key, ..., rule)
    if tool_format.trigger.startswith("{"):
        rule = (
            "cannot be optional beside a JSON answer, since this model's calls begin alike. Set tool_choice."
        )
        raise ParameterError(key, ..., rule)
    return {"type": "json_schema", "json_schema": value if kind == "json" else {"type": "object"}}


def _content(tool: _Tool) -> Format:
    """What stands for `{arguments}` in an optional call."""
    if not re.fullmatch(r"[\w .:/-]+", str(tool.called)):
        rule = f"has the tool {quote(tool.called)}, whose name could be misread. Use letters, digits or _."
        raise ParameterError(tool.key, ..., rule)
    if tool.kind != "custom" and not _is_strict(tool):
        return {"type": "json_schema", "json_schema": {"type": "object"}}
    match _named_call(tool):
        case _, "json", schema:
            return {"type": "json_schema", "json_schema": schema}
        case _, "regex", pattern:
            return {"type": "regex", "pattern": pattern}
        case _, "grammar", text:
            return {"type": "grammar", "grammar": text, "syntax": "lark"}
    return {"type": "any_text"}


def note_on_tool(given: Mapping[str, Any]) -> dict[str, str]:
    """For `sent_as`: the name of the one tool that a request forces, which its constraint does not hold."""
    names = [_tool(key, given[key]).name for key in ("tool_choice", "function_call") if key in given]
    return next(({"tool": name} for name in names if isinstance(name, str)), {})


def tool_at(
    constraint: StructuredOutputsParams, path: tuple[str | int, ...]
) -> tuple[str | None, tuple[str | int, ...]]:
    """The tool that a place in a forced call's schema comes from, if any, and the place in its parameters."""
    notes, schema = constraint._request_keys, constraint.json
    if notes.get("json") not in ("tools", "functions"):
        return None, path
    match path:
        case _ if "tool" in notes:
            return notes["tool"], path
        case ("items", "anyOf", int(index), "properties", "parameters", *inner):
            pass
        case ("$defs", str(place), *inner):
            index = int(place.removeprefix("tool_"))
        case _:
            return None, path
    assert isinstance(schema, Mapping)
    return schema["items"]["anyOf"][index]["properties"]["name"]["enum"][0], tuple(inner)


def _tools(given: Mapping[str, Any]) -> list[_Tool]:
    return [tool for key in ("tools", "functions") for tool in _listed(key, given.get(key))]


def _listed(key: str, entries: object) -> Iterator[_Tool]:
    """The tools in a list. Those in a namespace are named `namespace.tool`."""
    for entry in _entries(entries):
        if (tool := _tool(key, entry)).kind != "namespace":
            yield tool
            continue
        for member in (_tool(key, one) for one in _entries(tool.definition.get("tools"))):
            yield dataclasses.replace(member, name=member.name and f"{tool.name}.{member.name}")


def _find(key: str, choice: object, reference: object, tools: list[_Tool]) -> _Tool:
    name = _tool(key, reference).called
    found = [tool for tool in tools if tool.called == name]
    if not found or not isinstance(name, str):
        source = "tools" if key == "tool_choice" else "functions"
        raise ParameterError(key, choice, f"names {quote(name)}, which is not in {source}. List it there.")
    return _distinct(found)[0]


def _allowed_tools(key: str, choice: Mapping[str, Any], tools: list[_Tool]) -> tuple[str, list[_Tool]]:
    """The mode and the tools of an `allowed_tools` choice."""
    match choice.get("allowed_tools", choice):
        case {"mode": "auto" | "required" as mode, "tools": [*references]}:
            return mode, [_find(key, choice, reference, tools) for reference in references]
    raise ParameterError(key, choice, 'needs "tools", and the "mode" auto or required.')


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
        if not isinstance(tool.called, str):
            raise ParameterError(tool.key, tool.definition, "is a function without a name. Give it one.")
        first = by_name.setdefault(tool.called, tool)
        if first.definition != tool.definition and not (first.is_built_in and tool.is_built_in):
            raise ParameterError(tool.key, ..., f"has two tools named {quote(tool.called)}. Rename one.")
    return list(by_name.values())


def _allows_parallel_calls(given: Mapping[str, Any]) -> bool:
    return str(given.get("parallel_tool_calls")).lower() not in ("false", "0")


def _is_strict(tool: _Tool) -> bool:
    return str(tool.definition.get("strict")).lower() in ("true", "1") or bool(_custom_grammar(tool))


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
    given = next(filter(None, map(tool.definition.get, _SCHEMA_KEYS)), _NO_PARAMETERS)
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
