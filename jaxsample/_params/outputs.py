"""Giving each output of a request the processors that it must not share."""

from typing import TypeVar

T = TypeVar("T")


def for_one_output(processor: T) -> T:
    """A processor for one more output. Those of `on_host`, alone or in a chain, may hold a state to copy."""
    copy = getattr(processor, "for_one_output", None)
    return processor if copy is None else copy()
