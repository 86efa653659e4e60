"""Turning a conversation into a prompt with a model's chat template, as transformers does."""

import contextlib
import itertools
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from jaxsample._core.errors import ParameterError
from jaxsample._core.one_line import one_line
from jaxsample._tokenizer.chat_tools import (
    Message,
    as_object,
    as_text,
    calls_of,
    with_arguments,
    with_only_calls,
)
from jaxsample._tokenizer.template_data import placeholder, plain_data, without_punctuation
from jaxsample._tokenizer.template_environment import compile_template, literals
from jaxsample._tokenizer.traced_text import marks_of, own

_Render = Callable[[list[Message]], str]

# Arguments of transformers that shape a batch of ids.
_BATCH_OPTIONS = (
    "padding",
    "truncation",
    "max_length",
    "return_tensors",
    "return_dict",
    "return_assistant_tokens_mask",
    "tokenizer_kwargs",
)
_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
KNOWN_ROLES = (*_USUAL_ROLES, "function", "ipython", "observation", "environment", "model")
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
# Markers are digits and brackets, which a template's filters leave alone. This one ends in a space, so that
# its fate shows whether the template trims.
_END_MARKER = "(8150927364) "
_TRANSFORMERS_END_MARKER = "CONTINUE_FINAL_MESSAGE_TAG "  # Some templates look for it.
_PART_MARKER = "(4637290518"


class Chat:
    """A conversation in the form that its template reads.

    Args:
        templates: The `chat_template` of a tokenizer's config: one template, or several with names.
        messages: The conversation.
        special_tokens: Such as `bos_token`, for the template to read.
        options: The keyword arguments of `Tokenizer.apply_chat_template` that concern the text.

    Attributes:
        literals: The strings that are written out in the template.
    """

    def __init__(
        self,
        templates: object,
        messages: Iterable[object],
        special_tokens: Mapping[str, str],
        options: Mapping[str, Any],
    ) -> None:
        self._given = _read_messages(messages)
        self._special_tokens: dict[str, str] = plain_data("tokenizer_config", special_tokens)
        variables = _read_variables(options)
        chosen = variables.pop("chat_template", None)
        self._continued = continued = variables.pop("continue_final_message", False)
        variables = {"tools": None, "documents": None, "add_generation_prompt": not continued} | variables
        if continued and variables["add_generation_prompt"]:
            rule = (
                "cannot be combined with add_generation_prompt=True, which starts a new message. Remove one."
            )
            raise ParameterError("continue_final_message", continued, rule)
        self._variables = variables
        self._source = _choose(templates, chosen, has_tools=variables["tools"] is not None)
        self._template = compile_template(self._source)
        self.literals = literals(self._source)

        self._conversation = _in_best_form(self._given, self._render)
        # Tools that select a template of their own have had their effect.
        is_for_tools = self._source == named_templates(templates).get("tool_use")
        self._check_all_is_read(["documents"] if is_for_tools else ["tools", "documents"])

    def text(self) -> str:
        """The prompt."""
        return self._finish(self._render)

    def traced_text(self) -> str:
        """The prompt, with a mark on each character that the template wrote itself."""
        return self._finish(self._tracer(self._variables))

    def check_traced(self, tokens: Collection[str]) -> None:
        """Refuses a template that writes one of these control tokens in a way that loses its marks.

        Such a token is still in the prompt once the caller's texts have no punctuation to spell it with.
        """
        try:
            text = self._tracer(without_punctuation(self._variables))(without_punctuation(self._conversation))
        except ParameterError:
            return
        unmarked = "".join("\0" if mark else c for c, mark in zip(text, marks_of(text), strict=True))
        for token in tokens:
            if token in unmarked and token != without_punctuation(token):
                rule = (
                    f"passes its own {token!r} through an operation after which that cannot be told from a "
                    "message's text. For messages that you trust, pass sanitize_control_tokens=False."
                )
                raise ParameterError("chat_template", ..., rule)

    def _tracer(self, given: dict[str, Any]) -> _Render:
        def word(value: Any, known: Collection[str] = ()) -> Any:
            """A template may build a token from a role or a setting that it knows, as in `<|user|>`."""
            is_word = isinstance(value, str) and value.isidentifier()
            return own(value) if is_word and (value in known or value in self.literals) else value

        template = compile_template(self._source, tracing=True)
        variables = {name: own(text) for name, text in self._special_tokens.items()}
        variables |= {name: word(value) for name, value in given.items()}

        def render(conversation: list[Message]) -> str:
            messages = [m | {"role": word(m["role"], KNOWN_ROLES)} for m in conversation]
            return self._run(template, variables | {"messages": messages})

        return render

    def _finish(self, render: _Render) -> str:
        if not self._continued:
            return render(self._conversation)
        field = self._continued if isinstance(self._continued, str) else "content"
        marker = _TRANSFORMERS_END_MARKER if _TRANSFORMERS_END_MARKER.strip() in self._source else _END_MARKER
        return _render_unfinished(self._conversation, field, marker, render)

    def _render(self, conversation: list[Message], **changes: Any) -> str:
        variables = self._special_tokens | self._variables | changes
        return self._run(self._template, variables | {"messages": conversation})

    def _run(self, template: Any, variables: dict[str, Any]) -> str:
        try:
            return template.render(variables)
        except Exception as error:  # A template is a program, and can raise anything.
            rule = (
                f"could not be put in the model's chat template: {one_line(error)!r}. "
                "Check the role and the content of each message."
            )
            raise ParameterError("messages", self._given, rule) from error

    def _check_all_is_read(self, names: list[str]) -> None:
        """Refuses tools, documents, calls, results and messages that make no difference to the prompt."""
        conversation = self._conversation
        for name in filter(self._variables.get, names):
            if _same(self._render, conversation, conversation, **{name: None}):
                rule = "is never read by the model's chat template. Put that in a system message instead."
                raise ParameterError(name, self._variables[name], rule)
        if _drops_calls(conversation, self._render):
            rule = "has a call that is never read by the model's chat template. Write it in the content."
            raise ParameterError("messages", ..., rule, part="tool_calls")
        if _drops_results(conversation, self._render):
            rule = "is never read by the model's chat template. Give the result in a user's message."
            raise ParameterError("messages", "tool", rule, part="role")
        if (place := _dropped_for_its_role(conversation, self._render)) is not None:
            rule = (
                f"is never read by the model's chat template at messages[{place}]. Move its text to a first "
                "message with the role 'system', or to a user's message."
            )
            raise ParameterError("messages", conversation[place]["role"], rule, part="role")


def _read_variables(options: Mapping[str, Any]) -> dict[str, Any]:
    variables = dict(options)
    for name in _BATCH_OPTIONS:
        if variables.pop(name, None):
            rule = "is not offered. Leave it out: tokenize=True gives the whole prompt as one list of ids."
            raise ParameterError(name, options[name], rule)
    for name in ("tools", "documents"):
        if _is_list(variables.get(name)):
            variables[name] = list(variables[name])
    if isinstance(tools := variables.get("tools"), list) and any(map(callable, tools)):
        rule = (
            "holds a Python function. Give its JSON schema, as transformers.utils.get_json_schema makes it."
        )
        raise ParameterError("tools", tools, rule)
    if not isinstance(source := variables.get("chat_template"), str | None):
        raise ParameterError("chat_template", source, "is not a Jinja template. Give its text as one string.")
    return {name: plain_data(name, value) for name, value in variables.items()}


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _read_messages(messages: Iterable[object]) -> list[Message]:
    """Copies of the messages, with no null but `content`, and reasoning under the names templates read."""
    given = list(messages) if _is_list(messages) else [None]
    listed: list[Any] = plain_data("messages", given)
    if not all(isinstance(message, dict) and isinstance(message.get("role"), str) for message in listed):
        raise ParameterError("messages", messages, 'must be a list like [{"role": "user", "content": "Hi"}].')
    for original, message in zip(given, listed, strict=True):
        content = (
            original.get("content") if isinstance(original, Mapping) else getattr(original, "content", "")
        )
        if not isinstance(content, str) and message.get("content") == placeholder(content):
            rule = "is neither text nor a list of parts. Convert it to a str."
            raise ParameterError("messages", content, rule, part="content")
    conversation = [
        {key: value for key, value in m.items() if value is not None or key == "content"} for m in listed
    ]
    for message in conversation:
        if reasoning := [message[name] for name in _REASONING_FIELDS if name in message]:
            message["reasoning_content"] = reasoning[0]
            message.setdefault("thinking", reasoning[0])
    return conversation


def _in_best_form(given: list[Message], render: _Render) -> list[Message]:
    """The conversation in the form that the template renders best, which is found by trying each.

    Most templates take a call's arguments as an object, and some as JSON text. Beside a call, some test for
    a content of None, and the others need an empty text.
    """
    forms: list[list[Message]] = []
    for convert in (as_object, as_text):
        converted = with_arguments(given, convert)
        emptied = [
            m | {"content": ""} if m["role"] == "assistant" and m.get("content") is None else m
            for m in converted
        ]
        nulled = [m | {"content": None} if calls_of(m) and not m.get("content") else m for m in converted]
        for form in (converted, emptied, nulled):
            if form not in forms:
                forms.append(form)
    texts = [call.get("arguments") for message in given for call in calls_of(message)]
    objects = [as_object(text) for text in texts if isinstance(text, str)]
    pythonic = ["None", *map(str, [value for value in objects if value][:8])]  # A few calls are enough.

    def joined(form: list[Message]) -> list[Message]:
        return _with_parts_joined(form, _roles_that_take_parts(form, render))

    def faults(form: list[Message]) -> tuple[float, int]:
        """Whether the calls are lost, and how often a value is printed as Python prints it."""
        try:
            form = joined(form)
            text = render(form)
        except ParameterError:
            return math.inf, 0
        return _drops_calls(form, render), sum(text.count(printed) for printed in pythonic)

    return joined(min(forms, key=faults) if len(forms) > 1 else forms[0])


def _drops_calls(conversation: list[Message], render: _Render) -> bool:
    """Whether some calls make no difference to the prompt. Those whose names do not show are the suspects."""
    if not any(map(calls_of, conversation)):
        return False
    trial, places = plain_data("messages", conversation), itertools.count()
    for call in (call for message in trial for call in calls_of(message)):
        call["name"] = f"{_PART_MARKER}{next(places)})"
    shown, places = _markers_shown(trial, render), itertools.count()
    others = [with_only_calls(m, [next(places) in shown for _ in calls_of(m)]) for m in conversation]
    return others != conversation and _same(render, conversation, others)


def _drops_results(conversation: list[Message], render: _Render) -> bool:
    """The same for the messages that hold the calls' results."""
    results = {place for place, message in enumerate(conversation) if message["role"] == "tool"}
    if not results:
        return False
    unseen = results - _markers_shown(_with_markers(conversation, results), render)
    others = [message for place, message in enumerate(conversation) if place not in unseen]
    return bool(unseen) and _same(render, conversation, others)


def _dropped_for_its_role(conversation: list[Message], render: _Render) -> int | None:
    """The place of a message whose content makes no difference to the prompt, though a user's would.

    Many templates leave out the text beside a call, and some read only the last message. Those do not count.
    """
    places = {
        place
        for place, message in enumerate(conversation)
        if message["role"] != "user" and message.get("content") and not calls_of(message)
    }
    unseen = places and places - _markers_shown(_with_markers(conversation, places), render)
    if not unseen or not _same(render, conversation, _with_markers(conversation, unseen)):
        return None
    as_users = _with_markers(conversation, unseen, role="user")
    return min(unseen & _markers_shown(as_users, render), default=None)


def _with_markers(conversation: list[Message], places: Collection[int], **changes: str) -> list[Message]:
    """A copy in which the messages at these places have a numbered marker as their content."""
    trial = list(conversation)
    for place in places:
        marker = f"{_PART_MARKER}{place})"
        content = [{"type": "text", "text": marker}] if _parts(trial[place]) else marker
        trial[place] = trial[place] | {"content": content} | changes
    return trial


def _markers_shown(trial: list[Message], render: _Render) -> set[int]:
    """The numbers of the markers that reach the prompt. None does if the template fails on them."""
    with contextlib.suppress(ParameterError):
        return set(map(int, re.findall(rf"{re.escape(_PART_MARKER)}(\d{{1,9}})\)", render(trial))))
    return set()


def _same(
    render: Callable[..., str], conversation: list[Message], other: list[Message], **changes: Any
) -> bool:
    """Whether another conversation, with these changes to the variables, gives the same prompt."""
    text = render(conversation)
    with contextlib.suppress(ParameterError):
        return render(other, **changes) == text
    return False


def _choose(templates: Any, chosen: str | None, *, has_tools: bool) -> str:
    """The source of the template to use. `chosen` is the name of one of the model's, or a template itself."""
    named = named_templates(templates)
    if chosen is not None:
        source = named.get(chosen, chosen)
        if chosen not in named and re.fullmatch(r"[\w./-]+", chosen):  # It would be the whole prompt.
            names = [name for name in named if named[name]]
            rule = f"names no template that was loaded. Give one of {one_line(names)}, or a template's text."
            raise ParameterError("chat_template", chosen, rule)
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
        trial, markers = plain_data("messages", conversation), list[str]()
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


def _render_unfinished(conversation: list[Message], field: str, marker: str, render: _Render) -> str:
    """The prompt up to the end of the last message's `field`, without what the template closes it with."""

    def refusal(fault: str) -> ParameterError:
        return ParameterError("continue_final_message", True if field == "content" else field, fault)

    last = plain_data("messages", conversation[-1]) if conversation else {}
    if texts := [part for part in _parts(last) or () if _is_text(part) and field == "content"]:
        texts[-1]["text"] += marker
    elif isinstance(value := last.get(field), str):
        for name in _REASONING_FIELDS if field in _REASONING_FIELDS else [field]:
            if last.get(name) == value:
                last[name] += marker
    else:
        raise refusal(f"needs a last message with text in its {one_line(field)}. Add one, or leave this out.")
    text, found, rest = render([*conversation[:-1], last]).rpartition(marker.strip())
    if not found:
        raise refusal("cannot be done, since the chat template drops that text. Try a raw prompt.")
    text = text.replace(marker, "").replace(marker.strip(), "")  # A template may repeat a text.
    return text if rest.startswith(" ") else text.rstrip()
