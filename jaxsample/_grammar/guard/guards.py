"""Finding the JSON in an output, for each kind of constraint that has any."""

import itertools
import re
from collections.abc import Sequence
from typing import Any, Protocol

from jaxsample._grammar.guard.validator import Validator, read_json, validators_for
from jaxsample._grammar.guard.work import WorkCount
from jaxsample._grammar.messages import reason
from jaxsample._grammar.schemas import Schema
from jaxsample._grammar.token_table import TokenTable

_SPACE = re.compile(r"[ \t\n\r]*")
_CAPTURE = "jaxsample_json_"


class Guard(Protocol):
    """Finds the JSON in an answer, and checks it against its schema."""

    def fault(self, text: str, matcher: Any, count: WorkCount, *, is_cut: bool) -> str | None:
        """What is wrong with the JSON in `text`, if anything, as the end of a sentence about it.

        `matcher` has taken the answer. With `is_cut`, a stop string has ended it, where it may be unfinished.
        """


class WholeGuard:
    """For an answer that is one JSON value."""

    def __init__(self, schema: Schema) -> None:
        (self._validator,) = validators_for([schema])

    def fault(self, text: str, matcher: Any, count: WorkCount, *, is_cut: bool) -> str | None:
        return fault_of(text, [self._validator], count)


class LarkGuard:
    """For the `%json` parts of a Lark grammar, which llguidance 1.7 and later report as captures."""

    def __init__(self, schemas: Sequence[Schema], table: TokenTable) -> None:
        self._validators = {f"{_CAPTURE}{i}": one for i, one in enumerate(validators_for(schemas))}
        self._eos = table.size

    @staticmethod
    def captured(schema: Schema, index: int) -> str:
        """The Lark for the part that follows the schema with this index."""
        return f'%lark {{ start[capture="{_CAPTURE}{index}"]: %json {schema.text}\n}}'

    def fault(self, text: str, matcher: Any, count: WorkCount, *, is_cut: bool) -> str | None:
        if not hasattr(matcher, "get_captures"):
            return None
        if matcher.is_accepting():
            matcher = matcher.deep_copy()
            matcher.consume_token(self._eos)  # A number at the very end is captured only now.
        parts: dict[bytes, list[Validator]] = {}  # Alternatives can take the same text, and one is enough.
        for name, part in dict.fromkeys(matcher.get_captures()):
            if name in self._validators:
                parts.setdefault(part, []).append(self._validators[name])
        faults = (fault_of(part.decode(errors="replace"), some, count) for part, some in parts.items())
        return next(filter(None, faults), None)


def answer_fault(
    guard: Guard,
    tokens: Sequence[int],
    table: TokenTable,
    matcher: Any,
    stop: str | None,
    keeps_stop: bool,
    shares: int,
) -> str | None:
    """Why an answer fails, if it does.

    `stop` is the stop string that its last token has completed. `shares` outputs may end in the same step.
    """
    text = _text_of(tokens, table)
    if stop is not None:
        earliest = len(text) - len(_text_of(tokens[-1:], table)) - len(stop) + 1
        if (place := text.find(stop, max(earliest, 0))) >= 0:  # Or else it began in the thought.
            text = text[: place + keeps_stop * len(stop)]
    if not (fault := guard.fault(text, matcher, WorkCount(len(text), shares), is_cut=stop is not None)):
        return None
    return reason(
        f"the output {fault}" if stop is None else f"cut at the stop string {stop!r}, the output {fault}"
    )


def _text_of(tokens: Sequence[int], table: TokenTable) -> str:
    """The text that a grammar has taken. A special token stands as its name."""
    names = {token: name.encode() for name, token in table.special.items()}
    runs = (
        b"".join(map(names.__getitem__, run)) if is_special else table.tokenizer.decode_bytes([*run])
        for is_special, run in itertools.groupby(tokens, names.__contains__)
    )
    return b"".join(runs).decode(errors="replace")


def fault_of(text: str, validators: Sequence[Validator], count: WorkCount) -> str | None:
    """None if the whole text is JSON that one of the validators accepts."""
    try:
        value = read_json(text, after_space(text, 0))
    except ValueError as error:
        return str(error)
    if after_space(text, value.end) < len(text):
        return f"is followed by other text, at character {value.end}"
    fault = None
    for validator in validators:
        if not (fault := validator.fault(value, count)):
            break
    return fault


def after_space(text: str, start: int) -> int:
    """Where the white space that begins at `start` ends."""
    space = _SPACE.match(text, start)
    return space.end() if space else start
