"""Giving each output of a request the host processors that it must not share."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def with_host_processors(processor: T, change: Callable[[Any], Any]) -> T:
    """The processor with `change` made to each `OnHost` in it. One that has none is returned as it is."""
    method = getattr(processor, "with_host_processors", None)
    return processor if method is None else method(change)


def for_one_output(processor: T) -> T:
    """A processor for one more output, with a clone of each host object that has that method."""
    return with_host_processors(processor, lambda host: host.for_one_output())


def check_fit_for_several(processor: object) -> None:
    """Refuses a processor whose state several outputs would share, even after `for_one_output`."""
    with_host_processors(processor, lambda host: host.checked_for_several())


def wrap_host_functions(processor: T, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> T:
    """The processor with `wrap(f)` for each host function `f`. The wrapper is called as `f` would be."""
    return with_host_processors(processor, lambda host: host.wrapped(wrap))
