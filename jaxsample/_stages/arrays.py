"""The NumPy scalars and lists that requests are packed into, and their sizes under a pin."""

from collections.abc import Iterable, Sequence

import numpy as np

from jaxsample._core.tokens import PAD
from jaxsample._params.config import SamplerConfig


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


def is_pinned(name: str, config: SamplerConfig) -> bool:
    """Whether a pin asks for something by name."""
    return isinstance(config.pin, frozenset) and name in config.pin


def list_capacity(config: SamplerConfig) -> int:
    """The capacity under a pin of a list that may span the vocabulary."""
    return config.vocab_size if is_pinned("wide_lists", config) else config.max_list_ids


def stop_capacity(config: SamplerConfig) -> int:
    """The capacity under a pin of a list of stop ids, which the EOS ids join."""
    return config.max_list_ids + len(config.eos_token_ids)
