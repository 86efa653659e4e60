"""Packing: how one of a request's fields becomes arrays of a fixed shape."""

import abc
from collections.abc import Iterable, Sequence
from types import EllipsisType
from typing import Generic, TypeVar

import jax
import numpy as np

from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._params.errors import ParameterError
from jaxsample._tokens import PAD, round_up_to_power_of_two

T = TypeVar("T")

_SHORTEST_LIST = 8


class Feature(abc.ABC, Generic[T]):
    """Packs what a request asks into a pytree `T` of NumPy scalars and flat lists. The maths belongs to `T`.

    A batch stacks one `T` for each row, with its lists padded to a common capacity.

    Attributes:
        field: The request's field, which names the feature in a batch and in refusals.
        pin: The name that asks for it in a pin, or None if every pin has it.
        in_full_pin: Whether `pin=True` has it.
        limit: The config's field that sets the capacity of its lists under a pin.
    """

    field: str
    pin: str | None
    in_full_pin: bool = True
    limit: str = "max_list_ids"

    @abc.abstractmethod
    def pack(self, request: Request) -> T | None:
        """What a request asks, or None if it does not use the feature."""

    @abc.abstractmethod
    def pinned(self, config: SamplerConfig) -> T | None:
        """A row in the shapes that a pin has, or None if the config rules the feature out."""

    def fit(self, rows: Sequence[T]) -> T:
        """A row in shapes that hold each of these."""

        def fit(*leaves: np.ndarray) -> np.ndarray:
            if not leaves[0].ndim:
                return leaves[0]
            return np.empty(round_up_to_power_of_two(max(_SHORTEST_LIST, *map(len, leaves))), leaves[0].dtype)

        return jax.tree.map(fit, *rows)

    def pad(self, row: T, shapes: T) -> T:
        """A row in the shapes of another, or its refusal."""

        def pad(leaf: np.ndarray, like: np.ndarray) -> np.ndarray:
            if leaf.shape == like.shape:
                return leaf
            if len(leaf) > like.shape[0]:
                raise self.past_the_pin(len(leaf), like.shape[0])
            return np.concatenate([leaf, blank(like)[len(leaf) :]])

        return jax.tree.map(pad, row, shapes)

    def describe(self, rows: T) -> str:
        """What is static about a batch's rows of this feature."""
        sizes = [leaf.shape[1] for leaf in jax.tree.leaves(rows) if leaf.ndim > 1]
        return f"room for {max(sizes)}" if sizes else "used"

    def outside_the_pin(self, value: str | EllipsisType = ...) -> ParameterError:
        return ParameterError(self.field, value, f'is not in the pin. Add "{self.pin}" to the config\'s pin.')

    def past_the_pin(self, size: int, capacity: int) -> ParameterError:
        rule = (
            f"has {size} entries, over the pin's {capacity}. Send fewer, or raise the config's {self.limit}."
        )
        return ParameterError(self.field, ..., rule)


def blank(like: np.ndarray, *rows: int) -> np.ndarray:
    """Padding in the shape and type of `like`, or some rows of it: -1 for integers, else 0."""
    return np.full(rows + like.shape, PAD if like.dtype == np.int32 else 0, like.dtype)


def id_list(values: Iterable[int]) -> np.ndarray:
    return np.fromiter(values, np.int32)


def end_to_end(sequences: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """The ids of some sequences in one list, and how many ids of its sequence follow each."""
    remaining = (left for sequence in sequences for left in reversed(range(len(sequence))))
    return id_list(token for sequence in sequences for token in sequence), id_list(remaining)


def count(value: int) -> np.ndarray:
    """An int32 scalar. No length reaches its maximum, so that stands for anything greater."""
    return np.array(min(value, 2**31 - 1), np.int32)


def number(value: float) -> np.ndarray:
    return np.array(value, np.float32)


def empty_id_list(capacity: int) -> np.ndarray:
    return np.empty(capacity, np.int32)


def is_pinned(name: str | None, config: SamplerConfig) -> bool:
    """Whether a pin asks for something by name."""
    return isinstance(config.pin, frozenset) and name in config.pin


def list_capacity(config: SamplerConfig) -> int:
    """The capacity under a pin of a list that may span the vocabulary."""
    return config.vocab_size if is_pinned("wide_lists", config) else config.max_list_ids


def stop_capacity(config: SamplerConfig) -> int:
    """The capacity under a pin of a list of stop ids, which the EOS ids join."""
    return config.max_list_ids + len(config.eos_token_ids)
