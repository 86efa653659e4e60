"""Fixed-capacity buffers of token ids."""

from collections.abc import Sequence
from typing import Any, Self

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxsample._core.errors import ParameterError
from jaxsample._core.pytrees import serializable

PAD = -1


def round_up_to_power_of_two(count: int) -> int:
    """The capacity for `count` items. Rounding keeps the number of distinct shapes small."""
    return 1 << max(count - 1, 0).bit_length()


@serializable
@flax.struct.dataclass
class Tokens:
    """Token histories: a batch `[B, capacity]`, or, as a processor sees it, one row `[capacity]`.

    Attributes:
        ids: int32 `[..., capacity]`, padded on the right with -1.
        length: int32 `[...]`, the number of ids in use.

    Examples:
        >>> Tokens.from_lists([[5, 9], [7]]).ids.tolist()
        [[5, 9], [7, -1]]
    """

    ids: jax.Array
    length: jax.Array

    @classmethod
    def from_lists(cls, rows: Sequence[Sequence[int]], capacity: int | None = None) -> Self:
        """Packs `B` lists of ids. `capacity` defaults to the next power of two that holds them."""
        arrays = [token_array("rows", row) for row in rows]
        lengths = [len(array) for array in arrays]
        longest = max(lengths, default=0)
        if capacity is None:
            capacity = round_up_to_power_of_two(longest)
        if not isinstance(capacity, int | np.integer) or longest > capacity:
            rule = f"must be an integer from {longest}, the longest row's length. Or leave it out."
            raise ParameterError("capacity", capacity, rule)
        ids = np.full((len(arrays), max(capacity, 1)), PAD, np.int32)
        for padded, array in zip(ids, arrays, strict=True):
            padded[: len(array)] = array
        return cls(jnp.asarray(ids), jnp.asarray(np.array(lengths, np.int32)))

    @classmethod
    def from_padded(cls, ids: ArrayLike, mask: ArrayLike) -> Self:
        """Packs ids that are padded on either side, as a tokenizer gives them. It works under `jit`.

        Args:
            ids: Integers `[..., capacity]`.
            mask: The attention mask, of the same shape: 0 or False for padding, wherever that stands.

        Examples:
            >>> Tokens.from_padded([[0, 5, 9], [7, 0, 0]], [[0, 1, 1], [1, 0, 0]]).ids.tolist()
            [[5, 9, -1], [7, -1, -1]]
        """
        check_fits_32_bits("ids", ids)
        ids, mask = _padded_array("ids", ids, "iu"), _padded_array("mask", mask, "biu")
        if mask.shape != ids.shape:
            raise ParameterError(
                "mask", ..., f"has the shape {mask.shape}. Pass that of the ids, {ids.shape}."
            )
        is_padding = mask == 0
        _, packed = jax.lax.sort((is_padding, jnp.where(is_padding, PAD, to_int32(ids))), is_stable=True)
        return cls(packed, (~is_padding).sum(-1, dtype=jnp.int32))

    @property
    def mask(self) -> jax.Array:
        """bool `[..., capacity]`: which entries of `ids` are tokens."""
        check_fits_32_bits("length", self.length)
        length = jnp.asarray(self.length)[..., None]
        return (
            jnp.expand_dims(jnp.arange(self.ids.shape[-1], dtype=length.dtype), range(length.ndim - 1))
            < length
        )

    def append(self, tokens: ArrayLike, where: ArrayLike = True) -> Self:
        """A copy with more tokens at the end of each row. It works under `jit`.

        A row that overflows loses the new ids but counts them, so that `sample` gives it `INVALID_SETTINGS`.

        Args:
            tokens: Integers `[...]`, one a row, or `[..., n]`, as `verify` gives. -1 is passed over.
            where: bool `[...]`: the rows that take their tokens, such as `result.status == 0`.

        Examples:
            >>> Tokens.from_lists([[5], [], [7]], capacity=2).append([9, 3, -1]).ids.tolist()
            [[5, 9], [3, -1], [7, -1]]
        """
        check_fits_32_bits("tokens", (tokens, self.ids, self.length))
        ids, length, new, wanted = map(jnp.asarray, (self.ids, self.length, tokens, where))
        rows = length.shape
        if rows not in (new.shape, new.shape[:-1]) or not jnp.issubdtype(new.dtype, jnp.integer):
            rule = f"has the type {jax.typeof(new)}. Pass an integer, or a list of them, for each of {rows}."
            raise ParameterError("tokens", ..., rule)
        if wanted.shape not in ((), rows) or wanted.dtype != bool:
            rule = f"has the type {jax.typeof(wanted)}. Pass one bool, or one for each of {rows}."
            raise ParameterError("where", ..., rule)
        new = to_int32(new[..., None] if new.shape == rows else new).astype(ids.dtype)
        is_token = (new >= 0) & jnp.broadcast_to(wanted, rows)[..., None]
        places = length[..., None] + jnp.cumsum(is_token, axis=-1, dtype=length.dtype) - 1
        columns = jnp.expand_dims(jnp.arange(ids.shape[-1], dtype=length.dtype), range(new.ndim))
        lands = is_token[..., None] & (places[..., None] == columns)
        written = jnp.where(lands, new[..., None], 0).sum(-2, dtype=ids.dtype)
        return type(self)(
            jnp.where(lands.any(-2), written, ids), length + is_token.sum(-1, dtype=length.dtype)
        )


def _padded_array(name: str, value: ArrayLike, kinds: str) -> jax.Array:
    """An argument of `from_padded`. A mask of floats is refused, since 0 marks a token in an additive one."""
    rule = "is not an array of integers [..., capacity]. For rows of different lengths, use from_lists."
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError):
        raise ParameterError(name, value, rule) from None
    if not array.ndim:
        raise ParameterError(name, ..., rule)
    if array.size and array.dtype.kind not in kinds:
        way_out = "Pass booleans that are True at the tokens." if "b" in kinds else "Pass integers."
        raise ParameterError(name, ..., f"has the dtype {array.dtype}. {way_out}")
    return array


def to_int32(integers: ArrayLike) -> jax.Array:
    """Integers of any width as int32. One that does not fit becomes the nearest that does."""
    array = jnp.asarray(integers)
    if array.dtype.kind in "iu" and not np.can_cast(array.dtype, np.int32):
        array = array.clip(max(jnp.iinfo(array.dtype).min, -(2**31)), 2**31 - 1)
    return array.astype(jnp.int32)


def check_fits_32_bits(name: str, value: Any, *, may_be_unsigned: bool = False) -> None:
    """Refuses, by `name`, Python or NumPy integers that JAX would wrap. They may be nested in lists."""
    end = 2**32 if may_be_unsigned else 2**31
    for leaf in jax.tree.leaves(value):
        is_integer = isinstance(leaf, int | np.integer) or (
            isinstance(leaf, np.ndarray) and leaf.dtype.kind in "iu"
        )
        if is_integer and np.size(leaf) and not -(2**31) <= int(np.min(leaf)) <= int(np.max(leaf)) < end:
            rule = (
                f"holds an integer outside [-2**31, 2**{end.bit_length() - 1}). Pass ones that fit 32 bits."
            )
            raise ParameterError(name, value, rule)


def token_array(name: str, ids: Sequence[int], vocab_size: int = 2**31) -> np.ndarray:
    """Copies a list of ids to int32 `[len(ids)]`, refusing by `name` anything that is no token id."""
    rule = "is not a flat list of integer token ids. Tokenize text first, and pass one sequence."
    try:
        array = np.asarray(ids)
    except ValueError:  # Ragged lists.
        raise ParameterError(name, ids, rule) from None
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ParameterError(name, ids, rule)
    outside = array[(array < 0) | (array >= vocab_size)]
    if outside.size:
        rule = f"holds {outside[0]}, which is outside [0, {vocab_size}). Pass real ids only, with no padding."
        raise ParameterError(name, ids, rule)
    return array.astype(np.int32)
