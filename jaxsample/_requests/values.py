"""Reading the values in a body, where "1" passes for 1 and "false" for False."""

import contextlib
from collections.abc import Collection

from jaxsample._params.fields import plain


def is_one_of(value: object, allowed: Collection[object]) -> bool:
    """`value in allowed`, quoted or not."""
    return _unquoted(value) in map(_unquoted, allowed)


def is_between(value: object, low: float, high: float) -> bool:
    """Whether a value is a number, quoted or not, with `low <= value < high`."""
    number = _unquoted(value)
    return isinstance(number, int | float) and low <= number < high


def clamp(value: object, low: float, high: float) -> object:
    """The nearest number in a range. What is no number is left for validation to refuse."""
    number = _unquoted(value)
    if isinstance(value, bool) or not isinstance(number, int | float):
        return value
    return low if number < low else high if number > high else value


def token_limit(value: object) -> object:
    """A body's limit as `max_tokens` takes it. -1 is no limit, and -2 is the end of the context."""
    return None if is_one_of(value, [-1, -2]) else value


def _unquoted(value: object) -> object:
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return float({"true": "1", "false": "0"}.get(value.strip().lower(), value))
    return plain(value)
