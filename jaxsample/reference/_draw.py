"""`draw` in NumPy."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxsample._core.errors import ParameterError
from jaxsample._core.result import Result
from jaxsample._core.status import Status
from jaxsample._params.config import MAX_VOCAB_SIZE
from jaxsample.reference._arithmetic import Floats, floats
from jaxsample.reference._filters import FIELDS, Filters, stats_of, status_of
from jaxsample.reference._noise import Key, Tag, block_noise, derive, key_of


def draw(
    key: jax.Array | np.ndarray | None,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    uniforms: ArrayLike | None = None,
    vocab_axis: str | tuple[str, ...] | None = None,
    implementation: str | None = None,
    stats: bool = False,
    max_kept: int | None = None,
    filter_order: Sequence[str] | None = None,
) -> Result:
    """`jaxsample.draw` in NumPy: logits `[..., V]` to int32 `tokens` and `status`, both `[...]`.

    Neither `vocab_axis` nor `implementation` changes a token, so they have no effect here.

    Examples:
        >>> draw(jax.random.key(0), [[0.0, 3.0, 1.0], [2.0, 2.0, 0.0]], top_k=1).tokens.tolist()
        [1, 0]
    """
    if (key is None) == (uniforms is None):
        rule = "and key are two sources of randomness. Pass exactly one, and None for the other."
        raise ParameterError("uniforms", uniforms, rule)
    if top_k is not None and np.asarray(top_k).dtype.kind not in "iuO":
        raise ParameterError("top_k", top_k, "is not integral. Pass integers.")
    order = _checked_order(filter_order)
    logits = checked_logits(logits)
    shape = logits.shape[:-1]
    temperature = per_row("temperature", floats(temperature), shape)
    min_p = per_row("min_p", floats(0 if min_p is None else min_p), shape)
    top_k = per_row("top_k", np.array(0 if top_k is None else top_k, object), shape)
    top_p = per_row("top_p", floats(1 if top_p is None else top_p), shape)
    uniforms = per_row("uniforms", floats(0 if uniforms is None else uniforms), shape)
    keys = None if key is None else _row_keys(key, shape)

    results = []
    for index, row in enumerate(logits.reshape(-1, logits.shape[-1])):
        filters = Filters(temperature[index], min_p[index], top_k[index], top_p[index], order=order)
        is_valid = filters.is_valid and 0 <= uniforms[index] <= 1
        status = status_of(row) if is_valid else Status.INVALID_SETTINGS
        if status != Status.OK:
            token = None
        elif keys is None:
            token = filters.invert(row, uniforms[index])
        else:
            token = filters.race(row, block_noise(keys[index]))
        arrays: Any = np.int32(token or 0), np.int32(status)
        results.append(
            Result(
                arrays[0], arrays[1], stats=stats_of(filters, row, row, token, max_kept) if stats else None
            )
        )
    return jax.tree.map(lambda *rows: np.stack(rows).reshape(shape + rows[0].shape), *results)


def _checked_order(filter_order: Sequence[str] | None) -> list[str]:
    names = [] if filter_order is None else list(filter_order)
    if not all(name in FIELDS and names.count(name) == 1 for name in names):
        rule = f"must be a list of filters, each named once. Choose from {', '.join(FIELDS)}."
        raise ParameterError("filter_order", filter_order, rule)
    return names


def checked_logits(logits: ArrayLike) -> Floats:
    logits = np.asarray(logits)
    is_float = jax.dtypes.issubdtype(logits.dtype, np.floating)
    if not (is_float and logits.ndim and logits.size and logits.shape[-1] <= MAX_VOCAB_SIZE):
        rule = f"is {logits.dtype}{list(logits.shape)}. Pass floats [..., V], V from 1 to {MAX_VOCAB_SIZE}."
        raise ParameterError("logits", ..., rule)
    return floats(logits)


def per_row(name: str, value: np.ndarray, shape: tuple[int, ...]) -> list[Any]:
    """A scalar, or one value a row, as a flat list of Python numbers."""
    if value.ndim and (
        value.ndim != len(shape) or any(a not in (1, b) for a, b in zip(value.shape, shape, strict=True))
    ):
        rule = f"has the shape {value.shape}. Pass a scalar, or one value for each row: {shape}."
        raise ParameterError(name, ..., rule)
    return np.broadcast_to(value, shape).ravel().tolist()


def _row_keys(key: Any, shape: tuple[int, ...]) -> list[Key]:
    is_typed = isinstance(key, jax.Array) and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
    words = np.asarray(jax.random.key_data(key) if is_typed else key)
    if words.dtype != np.uint32 or words.ndim == 0 or words.shape[-1] < 2:
        raise ParameterError("key", key, "is not a PRNG key. Make one with jax.random.key(seed).")
    if words.shape[:-1] == shape:
        return [key_of(row) for row in words.reshape(-1, words.shape[-1])]
    if words.ndim > 1:
        rule = f"has the batch shape {words.shape[:-1]}. Pass one key, or one for each row: {shape}."
        raise ParameterError("key", ..., rule)
    return [derive(key_of(words), Tag.ROW, index) for index in range(np.prod(shape))]
