"""The tool calls in a conversation, in the forms that chat templates take them."""

import functools
import json
from collections.abc import Callable
from typing import Any

from jaxsample._core.errors import ParameterError
from jaxsample._params.json_text import parse_json

Message = dict[str, Any]
_CALL_FIELDS = ("tool_calls", "function_call")


def calls_of(message: Message) -> list[dict[str, Any]]:
    """The `{"name", "arguments"}` of each call, whether it is nested under `function` or not."""
    listed = message.get("tool_calls")
    calls = [*(listed if isinstance(listed, list | tuple) else ()), message.get("function_call")]
    functions = [call.get("function") or call for call in calls if isinstance(call, dict)]
    return [f for f in functions if isinstance(f, dict) and f.keys() & {"name", "arguments"}]


def with_only_calls(message: Message, keep: list[bool]) -> Message:
    """A copy without those of `calls_of(message)` for which `keep` is False."""
    if all(keep):
        return message
    kept, others = iter(keep), {key: value for key, value in message.items() if key not in _CALL_FIELDS}

    def stays(call: Any) -> bool:
        return bool(calls_of({"function_call": call})) and next(kept)

    listed = message.get("tool_calls")
    if calls := list(filter(stays, listed if isinstance(listed, list | tuple) else ())):
        others["tool_calls"] = calls
    if stays(message.get("function_call")):
        others["function_call"] = message["function_call"]
    return others


def with_arguments(conversation: list[Message], convert: Callable[[Any], Any]) -> list[Message]:
    """A copy in which each call's arguments are converted."""

    def converted(call: Any) -> Any:
        if isinstance(call, list | tuple):
            return list(map(converted, call))
        if isinstance(call, dict) and isinstance(call.get("function"), dict):
            return call | {"function": converted(call["function"])}
        if isinstance(call, dict) and call.keys() & {"name", "arguments"}:
            return call | {"arguments": convert(call.get("arguments"))}
        return call

    return [m | {field: converted(m[field]) for field in _CALL_FIELDS if field in m} for m in conversation]


def as_object(arguments: Any) -> Any:
    """Arguments as most templates take them. OpenAI's clients send JSON text, which may be empty for none."""
    if arguments is None or (isinstance(arguments, str) and arguments.strip() in ("", "null")):
        return {}
    if not isinstance(arguments, str):
        return arguments
    return parse_json(arguments, functools.partial(ParameterError, "messages", arguments, part="arguments"))


def as_text(arguments: Any) -> str:
    """Arguments for a template that writes them into the prompt as they are."""
    parsed = as_object(arguments)
    return arguments if parsed and isinstance(arguments, str) else json.dumps(parsed, ensure_ascii=False)
