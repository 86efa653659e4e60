"""The error that every refusal raises, and the warning for what cannot take effect."""

import contextlib
import inspect
import reprlib
import warnings
from collections.abc import Iterator
from typing import Any

_LINE = 100


class ParameterError(ValueError):
    """A refused request or setting. The message gives the field, its value, the rule and a way out.

    Attributes:
        parameter: The name of the field at fault or, after `from_request`, the key that the request used
            for it. A fault inside `structured_outputs` or `repetition_detection` goes by that name, and
            the message says which part.
        rule: The message without the field and its value.
    """

    def __init__(self, parameter: str, value: object, rule: str, *, part: str | None = None) -> None:
        """Pass `...` as the value where it is secret or beside the point."""
        self.parameter = parameter
        self.rule = rule
        names = ".".join(quote_name(name) for name in (parameter, part) if name is not None)
        super().__init__(f"{names}={'...' if value is ... else quote(value)} {rule}")

    def __reduce__(self) -> tuple[Any, ...]:
        return ValueError.__new__, (type(self), *self.args), self.__dict__


@contextlib.contextmanager
def blame(key: str, value: object) -> Iterator[None]:
    """Makes a refusal name the key that the user wrote, where the field has another name."""
    try:
        yield
    except ParameterError as error:
        raise ParameterError(key, value, error.rule) from None


def quote(value: object) -> str:
    """A value as a message shows it: at most one line, however large the value is."""
    try:
        return shorten(reprlib.repr(value))
    except ValueError:  # Python does not print an integer of over 4,300 digits.
        return "..."


def quote_name(name: str) -> str:
    """A key as a message shows it. An unknown one is the user's own text, so it may be anything."""
    return shorten(name) if name.isidentifier() else quote(name)


def shorten(text: str) -> str:
    """The start of `text`, as one printable line."""
    line = "".join(character if character.isprintable() else " " for character in text[:_LINE])
    return line + "..." if len(text) > _LINE else line


def warn(message: str) -> None:
    """Warns at the line of the user's program that called jaxsample.

    Python remembers each distinct message, so a server's memory stays flat only if requests' values are
    left out of it.
    """
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("jaxsample", "pydantic"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
