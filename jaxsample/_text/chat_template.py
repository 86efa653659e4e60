"""Turning a conversation into a prompt with a model's chat template, as transformers does."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from jaxsample._params.errors import ParameterError
from jaxsample._text.one_line import one_line
from jaxsample._text.template_environment import compile_template

Message = dict[str, Any]
_Render = Callable[[list[Message]], str]

# Arguments of transformers that concern tokenizing, which is a separate step here.
_TOKENIZING_OPTIONS = (
    "tokenize",
    "padding",
    "truncation",
    "max_length",
    "return_tensors",
    "return_assistant_tokens_mask",
    "sanitize_control_tokens",
    "tokenizer_kwargs",
)
_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
# Markers are digits and brackets, which a template's filters leave alone. This one ends in a space, so that
# its fate shows whether the template trims.
_END_MARKER = "(8150927364) "
_PART_MARKER = "(4637290518"


def render_chat(
    templates: object, messages: Iterable[object], special_tokens: Mapping[str, str], options: dict[str, Any]
) -> str:
    """The prompt for a conversation.

    Args:
        templates: The `chat_template` of a tokenizer's config: one template, or several with names.
        messages: The conversation.
        special_tokens: Such as `bos_token`, for the template to read.
        options: The keyword arguments of `Tokenizer.apply_chat_template`.
    """
    conversation, variables = _read_messages(messages), _plain_data(options)
    chosen = variables.pop("chat_template", None)
    continued = variables.pop("continue_final_message", False)
    variables = {"tools": None, "documents": None, "add_generation_prompt": not continued} | variables
    _check_options(variables, continued)
    template = compile_template(_choose(templates, chosen, has_tools=variables["tools"] is not None))

    def render(conversation: list[Message]) -> str:
        try:
            return template.render({**special_tokens, **variables, "messages": conversation})
        except Exception as error:  # A template is a program, and can raise anything.
            rule = f"could not be put in the model's chat template: {one_line(error)!r}. Try a raw prompt."
            raise ParameterError("messages", messages, rule) from error

    conversation = _with_usable_content(conversation, render)
    conversation = _with_parts_joined(conversation, _roles_that_take_parts(conversation, render))
    if not continued:
        return render(conversation)
    return _render_unfinished(conversation, continued if isinstance(continued, str) else "content", render)


def _plain_data(value: object) -> Any:
    """A copy in which pydantic models, such as the `openai` client's messages, and dataclasses are dicts."""
    if isinstance(value, type):
        return value
    if hasattr(value, "model_dump"):
        value = value.model_dump()
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: _plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_plain_data, value))
    return value


def _read_messages(messages: Iterable[object]) -> list[Message]:
    """Copies of the messages, with no null but `content`, and reasoning under the names templates read."""
    is_list = isinstance(messages, Iterable) and not isinstance(messages, str | bytes | Mapping)
    listed: list[Any] = _plain_data(list(messages)) if is_list else [None]
    if not all(isinstance(message, dict) and isinstance(message.get("role"), str) for message in listed):
        raise ParameterError("messages", messages, 'must be a list like [{"role": "user", "content": "Hi"}].')
    conversation = [
        {key: value for key, value in m.items() if value is not None or key == "content"} for m in listed
    ]
    for message in conversation:
        if reasoning := [message[name] for name in _REASONING_FIELDS if name in message]:
            message["reasoning_content"] = reasoning[0]
            message.setdefault("thinking", reasoning[0])
    return conversation


def _with_usable_content(conversation: list[Message], render: _Render) -> list[Message]:
    """A tool call comes with no content. Some templates test for that, and the others need an empty text."""
    emptied = [
        m | {"content": ""} if m["role"] == "assistant" and m.get("content") is None else m
        for m in conversation
    ]
    if emptied == conversation:
        return conversation

    def printed_nones(messages: list[Message]) -> float:
        try:
            return render(_with_parts_joined(messages, _roles_that_take_parts(messages, render))).count(
                "None"
            )
        except ParameterError:
            return math.inf

    return min(conversation, emptied, key=printed_nones)


def _check_options(variables: dict[str, Any], continued: bool | str) -> None:
    if continued and variables["add_generation_prompt"]:
        rule = "cannot be combined with add_generation_prompt=True, which starts a new message. Remove one."
        raise ParameterError("continue_final_message", continued, rule)
    if isinstance(tools := variables["tools"], list | tuple) and any(map(callable, tools)):
        rule = (
            "holds a Python function. Give its JSON schema, as transformers.utils.get_json_schema makes it."
        )
        raise ParameterError("tools", tools, rule)
    for name in filter(variables.get, _TOKENIZING_OPTIONS):
        warnings.warn(
            f"{name}={variables[name]!r} has no effect, since apply_chat_template returns text. "
            "For its ids, call encode(text, add_special_tokens=False).",
            stacklevel=4,
        )


def _choose(templates: Any, chosen: str | None, *, has_tools: bool) -> str:
    """The source of the template to use. `chosen` is the name of one of the model's, or a template itself."""
    named = named_templates(templates)
    if chosen is not None:
        source = named.get(chosen, chosen) if isinstance(chosen, str) else chosen
    else:
        source = named.get("tool_use" if has_tools and "tool_use" in named else "default")
    if isinstance(source, str) and source:
        return source
    if source:
        raise ParameterError("chat_template", source, "is not a Jinja template. Give its text as one string.")
    if others := [name for name in named if name != "default"]:
        raise ParameterError("chat_template", None, f"has no default. Name one of {one_line(others)}.")
    raise ParameterError("chat_template", None, "is missing from this model. Give it a raw prompt.")


def named_templates(templates: Any) -> dict[str, Any]:
    """The `chat_template` of a tokenizer's config by name, in whichever of its forms it was saved."""
    if isinstance(templates, list) and all(isinstance(entry, Mapping) for entry in templates):
        return {str(entry.get("name")): entry.get("template") for entry in templates}
    return dict(templates) if isinstance(templates, Mapping) else {"default": templates}


def _parts(message: Message) -> list[dict[str, Any]] | None:
    """A message's content, if it is a list of parts such as `{"type": "text", "text": "Hi"}`."""
    content = message.get("content")
    if isinstance(content, list | tuple) and all(isinstance(p, dict) and "type" in p for p in content):
        return list(content)
    return None


def _is_text(part: dict[str, Any]) -> bool:
    return isinstance(part.get("text"), str)


def _roles_that_take_parts(conversation: list[Message], render: _Render) -> Collection[str]:
    """The roles whose lists of parts the template reads as such.

    A template that needs a string may fail on a list, drop it, or print it as Python does. So this tries the
    template with markers for the texts, and looks at what comes out.
    """

    def takes_parts(roles: Collection[str]) -> bool:
        trial, markers = _plain_data(conversation), list[str]()
        for message in trial:
            if message["role"] in roles:
                for part in filter(_is_text, _parts(message) or ()):
                    part["text"] = f"{_PART_MARKER}{len(markers)})"
                    markers.append(part["text"])
            elif (parts := _parts(message)) is not None:
                message["content"] = "\n".join(part["text"] for part in parts if _is_text(part))
        with contextlib.suppress(ParameterError):
            text = render(trial)
            shown = {piece.partition(")")[0] for piece in text.split(_PART_MARKER)[1:]}
            return len(shown) == len(markers) and f"'text': '{_PART_MARKER}" not in text.lower()
        return False

    roles = list(dict.fromkeys(message["role"] for message in conversation if _parts(message)))
    if not roles or takes_parts(roles):
        return roles
    return [role for role in _USUAL_ROLES if role in roles and takes_parts([role])]


def _with_parts_joined(conversation: list[Message], roles_left_alone: Collection[str]) -> list[Message]:
    """Joins the text parts of each message with newlines, as vLLM does."""
    joined = []
    for message in conversation:
        parts = None if message["role"] in roles_left_alone else _parts(message)
        for part in parts or ():
            if not _is_text(part):
                rule = "is not text, and the model's chat template takes only text. Remove that part."
                raise ParameterError("messages", part, rule, part="content")
        joined.append(
            message if parts is None else message | {"content": "\n".join(p["text"] for p in parts)}
        )
    return joined


def _render_unfinished(conversation: list[Message], field: str, render: _Render) -> str:
    """The prompt up to the end of the last message's `field`, without what the template closes it with."""

    def refusal(fault: str) -> ParameterError:
        return ParameterError("continue_final_message", True if field == "content" else field, fault)

    last = conversation[-1] if conversation else {}
    if texts := [part for part in _parts(last) or () if _is_text(part) and field == "content"]:
        texts[-1]["text"] += _END_MARKER
    elif isinstance(value := last.get(field), str):
        for name in _REASONING_FIELDS if field in _REASONING_FIELDS else [field]:
            if last.get(name) == value:
                last[name] += _END_MARKER
    else:
        raise refusal(f"needs a last message with text in its {one_line(field)}. Add one, or leave this out.")
    text, found, rest = render(conversation).rpartition(_END_MARKER.strip())
    if not found:
        raise refusal("cannot be done, since the chat template drops that text. Try a raw prompt.")
    text = text.replace(_END_MARKER, "").replace(_END_MARKER.strip(), "")  # A template may repeat a text.
    return text if rest.startswith(" ") else text.rstrip()
