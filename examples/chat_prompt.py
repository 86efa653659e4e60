"""From the body of an OpenAI chat request to the ids of its prompt."""

import contextlib
import functools
import json
from typing import Any

import jaxsample as js
from examples.tool_format import write_call

Message = dict[str, Any]
# Arguments of `apply_chat_template` that are the server's to choose, and no variables of a template.
RESERVED = {"chat_template", "max_model_len", "messages", "sanitize_control_tokens", "self", "tokenize"}
TOOLS_HEADING = "You can call these functions:"


def chat_ids(
    body: dict[str, Any], tokenizer: js.Tokenizer, max_model_len: int, tool_format: str
) -> list[int]:
    """The prompt, in which nothing that the client sent is a control token."""
    messages, variables = body.get("messages"), body.get("chat_template_kwargs") or {}
    if not (messages and isinstance(messages, list) and all(isinstance(m, dict) for m in messages)):
        raise js.ParameterError("messages", messages, "must be a list of at least one message.")
    if not isinstance(variables, dict) or any(key in RESERVED or key.endswith("_token") for key in variables):
        raise js.ParameterError("chat_template_kwargs", ..., "must be an object of the template's variables.")
    names = ("tools", "add_generation_prompt", "continue_final_message")
    options = variables | {name: body[name] for name in names if body.get(name) is not None}
    ids = functools.partial(tokenizer.apply_chat_template, tokenize=True, max_model_len=max_model_len)
    try:
        return ids(messages, **options)
    except js.ParameterError as error:
        uses_tools = options.get("tools") or any(
            m.get("tool_calls") or m.get("role") == "tool" for m in messages
        )
        if error.parameter not in ("tools", "messages") or not uses_tools or knows_tools(tokenizer):
            raise

    # The template lacks a place for some of it, so write as little as it needs into the messages.
    tools, plain = options.pop("tools", None), [without_tool_fields(m, tool_format) for m in messages]
    form = write_call(tool_format, "NAME", "{...}")
    described = (
        tools and f"{TOOLS_HEADING}\n{json.dumps(tools, ensure_ascii=False)}\nWrite a call as:\n{form}"
    )
    for attempt in (messages, plain):
        with contextlib.suppress(js.ParameterError):
            return ids(with_tools(attempt, described, "system"), **options)
    return ids(with_tools(plain, described, "user"), **options)  # Some templates have no system role.


@functools.cache
def knows_tools(tokenizer: js.Tokenizer) -> bool:
    """Whether the model's template takes tools, calls to them, and their results."""
    parameters = {"type": "object", "properties": {}}
    tool = {"type": "function", "function": {"name": "now", "description": "Time", "parameters": parameters}}
    call = {"id": "123456789", "type": "function", "function": {"name": "now", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "What time is it?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "name": "now", "content": "Noon"},
    ]
    with contextlib.suppress(js.ParameterError):
        return bool(tokenizer.apply_chat_template(messages, tools=[tool]))
    return False


def with_tools(messages: list[Message], description: str | None, role: str) -> list[Message]:
    """The messages, with a description of the tools at the end of a first message of `role`."""
    if not description:
        return messages
    if messages[0].get("role") == role:
        return [with_text(messages[0], description), *messages[1:]]
    return [{"role": role, "content": description}, *messages]


def without_tool_fields(message: Message, tool_format: str) -> Message:
    """A call as the assistant's text, and a result as the user's."""
    if message.get("role") == "tool":
        return message | {"role": "user"}
    calls = message.get("tool_calls")
    for call in calls if isinstance(calls, list) else ():
        match call:
            case {"function": {"name": str() as name, "arguments": str() as arguments}}:
                call = write_call(tool_format, name, arguments or "{}")
        text = call if isinstance(call, str) else json.dumps(call, ensure_ascii=False)
        message = with_text(message, text) | {"tool_calls": None}
    return message


def with_text(message: Message, text: str) -> Message:
    content = message.get("content")
    if isinstance(content, list):
        return message | {"content": [*content, {"type": "text", "text": text}]}
    return message | {"content": f"{content}\n\n{text}" if content else text}
