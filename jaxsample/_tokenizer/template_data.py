"""Reducing what a caller gives a chat template to plain data.

Jinja's sandbox lets a template call any public method of what it is given, and some methods write files.
"""

import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import pathlib
import re
import uuid
from collections.abc import ItemsView, KeysView, Mapping, ValuesView
from typing import Any

from jaxsample._core.errors import ParameterError

_TIMES = (datetime.date, datetime.time, datetime.timedelta)
_WRITTEN_AS_TEXT = (*_TIMES, decimal.Decimal, fractions.Fraction, pathlib.PurePath, uuid.UUID)


def plain_data(name: str, value: object) -> Any:
    """A copy of the argument `name` that holds only JSON's types and tuples.

    Dataclasses and pydantic models become dicts, and the likes of a date become their text. Any other object,
    such as an image, becomes the name of its type in angle brackets, as in transformers, so a template can
    still tell that it is there.
    """
    try:
        return _copy(value)
    except RecursionError:
        raise ParameterError(name, ..., "holds itself, or is nested too deeply. Flatten it.") from None
    except UnicodeEncodeError as error:
        rule = "ends in a lone surrogate, which is not valid Unicode. Remove it, or send the text as UTF-8."
        raise ParameterError(name, error.object[: error.start + 1][-20:], rule) from None


def _copy(value: Any) -> Any:
    if value is None or type(value) in (int, float, bool):
        return value
    # A subclass, such as an enum, may have more methods, and may override those that would convert it.
    if isinstance(value, str):
        str.encode(value)  # A tokenizer takes only what has a UTF-8 form.
        return str.__str__(value)
    if isinstance(value, int):
        return int.__int__(value)
    if isinstance(value, float):
        return float.__float__(value)
    if isinstance(value, enum.Enum):
        return _copy(value.value)
    if isinstance(value, _WRITTEN_AS_TEXT):
        return _copy(str(value))
    if isinstance(value, Mapping):
        return {_key(key): _copy(item) for key, item in value.items()}
    if isinstance(value, list | tuple | collections.deque | KeysView | ValuesView | ItemsView):
        return (tuple if isinstance(value, tuple) else list)(map(_copy, value))
    if isinstance(value, set | frozenset):
        return sorted(map(_copy, value), key=repr)  # Its own order differs between processes.
    if not isinstance(value, type):
        if dataclasses.is_dataclass(value):
            return {field.name: _copy(getattr(value, field.name)) for field in dataclasses.fields(value)}
        if callable(getattr(value, "model_dump", None)):
            return _copy(value.model_dump())
        if getattr(value, "shape", None) == () and hasattr(value, "item"):  # An array's scalar.
            return _copy(value.item())
    return placeholder(value)


def _key(key: object) -> Any:
    if isinstance(key, tuple):
        return tuple(map(_key, key))
    copy = _copy(key)
    return placeholder(key) if isinstance(copy, dict | list) else copy


def placeholder(value: object) -> str:
    """What a template sees in place of an object."""
    return f"<{type(value).__name__}>"


def without_punctuation(data: Any) -> Any:
    """A copy of plain data whose texts, and keys, have a question mark for each mark or symbol."""
    if isinstance(data, dict):
        return {without_punctuation(key): without_punctuation(item) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return type(data)(map(without_punctuation, data))
    return re.sub(r"[^\w\s]", "?", data) if isinstance(data, str) else data
