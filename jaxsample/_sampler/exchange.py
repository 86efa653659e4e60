"""Turning shards of the vocabulary into whole rows, and returning the results. It runs inside a `shard_map`.

One all-to-all turns each device's `[B, V / N]` into `[B / N, V]`, and one all-gather returns all results. No
code in between knows of meshes, so no collective can stand in a loop or a branch.
"""

import dataclasses
import functools
import itertools
import math
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

Axes = tuple[str, ...]

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Exchange:
    """How the `num_rows` rows that some devices have in common are dealt out among them.

    Where the rows do not divide evenly, rows of zeros are added, and their results are dropped.

    Attributes:
        num_rows: The length of the first axis of each device's part.
        row_axes: The mesh axes along which devices have different rows from the start.
        copy_axes: Those along which they have the same columns of the same rows, and are to share them out.
        vocab_axes: Those along which they have different columns of the same rows.
        checked_axes: The vocabulary's axes over which a caller's `shard_map` must see equal results.
    """

    num_rows: int
    row_axes: Axes
    copy_axes: Axes
    vocab_axes: Axes
    checked_axes: frozenset[str]

    def whole_rows(self, shard: jax.Array) -> jax.Array:
        """From a shard of logits `[B, ..., V / N]`, this device's rows `[B / N, ..., V]`."""
        shard = _own_part(self._padded(shard), self.copy_axes)
        return _all_to_all(shard, self.vocab_axes, 0, shard.ndim - 1) if self.vocab_axes else shard

    def own_rows(self, tree: T) -> T:
        """The same rows of some arrays `[B, ...]`, which every device has."""
        return jax.tree.map(lambda x: _own_part(self._padded(x), self.copy_axes + self.vocab_axes), tree)

    def shards(self, rows: jax.Array) -> jax.Array:
        """The inverse of `whole_rows`."""
        shard = _all_to_all(rows, self.vocab_axes, rows.ndim - 1, 0) if self.vocab_axes else rows
        shard = lax.all_gather(shard, self.copy_axes, tiled=True) if self.copy_axes else shard
        return shard[: self.num_rows]

    def gathered(self, results: T) -> T:
        """Gives every device the results of all rows."""
        if not (axes := self.row_axes + self.copy_axes + self.vocab_axes):
            return results
        leaves, tree = jax.tree.flatten(results)
        groups = lax.axis_size(self.row_axes)

        def without_padding(x: jax.Array) -> jax.Array:
            real = x.reshape(groups, len(x) // groups, *x.shape[1:])[:, : self.num_rows]
            return real.reshape(groups * self.num_rows, *x.shape[1:])

        return jax.tree.unflatten(tree, map(without_padding, _all_gather(leaves, axes, self.checked_axes)))

    def _padded(self, x: jax.Array) -> jax.Array:
        missing = -self.num_rows % lax.axis_size(self.copy_axes + self.vocab_axes)
        return jnp.concatenate([x, jnp.zeros((missing, *x.shape[1:]), x.dtype)]) if missing else x


def _own_part(x: jax.Array, axes: Axes) -> jax.Array:
    size = len(x) // lax.axis_size(axes)
    return lax.dynamic_slice_in_dim(x, lax.axis_index(axes) * size, size) if axes else x


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def _all_to_all(x: jax.Array, axes: Axes, split: int, join: int) -> jax.Array:
    """Floats travel as integers of their own size, since XLA would widen bfloat16 on some backends."""
    bits = x.view(f"uint{8 * x.dtype.itemsize}")
    return lax.all_to_all(bits, axes, split, join, tiled=True).view(x.dtype)


@_all_to_all.defjvp
def _all_to_all_jvp(
    axes: Axes, split: int, join: int, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return _all_to_all(*primals, axes, split, join), lax.all_to_all(*tangents, axes, split, join, tiled=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _all_gather(leaves: list[jax.Array], axes: Axes, checked_axes: frozenset[str]) -> list[jax.Array]:
    """Gathers arrays `[R, ...]` of any types in one collective, as the columns of one table of words."""
    words = [_to_words(leaf) for leaf in leaves]
    table = lax.all_gather(jnp.concatenate(words, axis=1), axes, tiled=True, to="invarying")
    ends = list(itertools.accumulate(part.shape[1] for part in words))
    return list(map(_from_words, jnp.split(table, ends[:-1], axis=1), leaves))


@_all_gather.defjvp
def _all_gather_jvp(
    axes: Axes,
    checked_axes: frozenset[str],
    primals: tuple[list[jax.Array]],
    tangents: tuple[list[jax.Array]],
) -> tuple[list[jax.Array], list[jax.Array]]:
    def gather(result: jax.Array, tangent: jax.Array) -> jax.Array:
        if tangent.dtype == jax.dtypes.float0 or not tangent.size:
            return jax.custom_derivatives.zero_from_primal(result)
        for axis in reversed(axes):
            kind = "invarying" if axis in checked_axes else "varying"
            tangent = lax.all_gather(tangent, axis, tiled=True, to=kind)
        return tangent

    results = _all_gather(*primals, axes, checked_axes)
    return results, list(map(gather, results, *tangents))


def _to_words(x: jax.Array) -> jax.Array:
    """The bits of `[R, ...]` as uint32 `[R, n]`. A narrower item takes a whole word."""
    x = jax.random.key_data(x) if _is_key(x) else x
    return x.reshape(len(x), math.prod(x.shape[1:])).view(_word_type(x)).astype(jnp.uint32)


def _from_words(words: jax.Array, like: jax.Array) -> jax.Array:
    if _is_key(like):
        data = _from_words(words, jax.random.key_data(like))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(like))
    return words.astype(_word_type(like)).view(like.dtype).reshape(len(words), *like.shape[1:])


def _word_type(x: jax.Array) -> str:
    return f"uint{8 * min(x.dtype.itemsize, 4)}"


def _is_key(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
