"""Multiplying hidden states by a head, a piece at a time, so that the logits are never all in memory."""

import functools
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsample._core.manual_axes import vary_like
from jaxsample._core.tokens import PAD
from jaxsample._training import kept
from jaxsample._training.invalid import finite, times
from jaxsample._training.softmax import Part, Query, Summary

T = TypeVar("T")

_NUM_CHUNKS = 64  # Of the vocabulary. A few arrays of one chunk's logits are alive at a time.
_LANES = 128  # A chunk's width is a multiple of this, for an accelerator's sake.
_LARGEST = np.finfo(np.float32).max
_SLAB = 8  # The most hidden dimensions that are read at a time, for kept ids.


class Projection(NamedTuple):
    """The source for logits that are never made whole: `hidden @ head + bias`, under a soft cap.

    Attributes:
        hidden: `[R, D]`.
        head: `[D, width]`.
        bias: float32 `[width]`, or None.
        soft_cap: float32 `[R]`, or None.
    """

    hidden: jax.Array
    head: jax.Array
    bias: jax.Array | None
    soft_cap: jax.Array | None

    @property
    def most_ids_to_pick(self) -> int:
        return self.head.shape[1] // 96

    def at(self, ids: jax.Array) -> jax.Array:
        bias = None if self.bias is None else self.bias.at[ids].get(mode="promise_in_bounds")
        return _as_logits(_products_at(self.hidden, self.head, ids), bias, self.soft_cap)

    def summarize(self, query: Query) -> Summary:
        chunks = _Chunks(self, query)

        def add(summary: Summary, index: jax.Array) -> tuple[Summary, None]:
            part = chunks.part(index, chunks.terms(index), query.ids)
            return vary_like(summary.add(part, query), query), None

        return lax.scan(add, vary_like(Summary.empty(query), query), chunks.indices)[0]

    def pull_back(self, query: Query, summary: Summary, cotangent: Summary) -> tuple["Projection", jax.Array]:
        """Makes each chunk's logits again. Autodiff would add up a whole `[D, V]` for every chunk."""
        chunks = _Chunks(self, query)
        # Products in bfloat16 stay so, for an accelerator's sake. In float16, small gradients underflow.
        dtype = jnp.bfloat16 if self.hidden.dtype == self.head.dtype == jnp.bfloat16 else jnp.float32
        # A row that the loss leaves out has zeros for `d_products`, and they must meet no NaN.
        finite_hidden = finite(self.hidden)

        def add(so_far: _Gradients, index: jax.Array) -> tuple[_Gradients, None]:
            (d_hidden, d_head, d_bias, d_soft_cap), d_divisor = so_far
            (d_products, own_d_bias, own_d_soft_cap), own_d_divisor = summary.pull_back(
                cotangent, functools.partial(chunks.part, index), chunks.terms(index), query
            )
            d_products = d_products.astype(dtype)
            d_columns = _product(finite_hidden.T, d_products).astype(d_head.dtype)
            d_head, d_bias = chunks.write((d_head, d_bias), (d_columns, own_d_bias), index)
            d_hidden += _product(d_products, finite(chunks.read(self.head, index)).T)
            d_soft_cap = jax.tree.map(jnp.add, d_soft_cap, own_d_soft_cap)
            return (Projection(d_hidden, d_head, d_bias, d_soft_cap), d_divisor + own_d_divisor), None

        like = self._replace(hidden=self.hidden.astype(jnp.float32)), query.divisor
        zeros = vary_like(jax.tree.map(jnp.zeros_like, like), query)
        # In reverse, so that the zeros of the last chunk's overlap are written over.
        (d_self, d_divisor), _ = lax.scan(add, zeros, chunks.indices, reverse=True)
        return d_self._replace(hidden=d_self.hidden.astype(self.hidden.dtype)), d_divisor


_Gradients = tuple[Projection, jax.Array]  # For the source and for the divisor.
_Terms = tuple[jax.Array, jax.Array | None, jax.Array | None]  # The arguments of `_as_logits`.


def _as_logits(products: jax.Array, bias: jax.Array | None, soft_cap: jax.Array | None) -> jax.Array:
    logits = products if bias is None else products + bias
    if soft_cap is None:
        return logits
    # The derivatives of the cap must meet neither NaN nor an infinity. NaN passes by, and so still shows.
    is_nan, cap = jnp.isnan(logits), soft_cap[:, None]
    bounded = jnp.where(is_nan, np.float32(0), logits).clip(-_LARGEST, _LARGEST)
    return jnp.where(is_nan, logits, cap * jnp.tanh(bounded / cap))


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, preferred_element_type=jnp.float32)


class _Chunks:
    """A head's columns in chunks of one width. The last chunk overlaps the one before it, if it must."""

    def __init__(self, source: Projection, query: Query) -> None:
        self._source, self._query, self._total = source, query, source.head.shape[1]
        # Smaller chunks make room for the kept sets' bits, which take a 32nd of the logits' bytes.
        count = _NUM_CHUNKS if query.kept_ids is None else 2 * _NUM_CHUNKS
        self._width = min(-(-self._total // (count * _LANES)) * _LANES, self._total)
        self.indices = jnp.arange(-(-self._total // self._width), dtype=jnp.int32)
        self._kept_bits = None if query.kept_ids is None else self._pack(query.kept_ids)

    def read(self, array: jax.Array, index: jax.Array) -> jax.Array:
        """A chunk's share of the last axis."""
        return lax.dynamic_slice_in_dim(array, self._offset(index), self._width, axis=-1)

    def write(self, arrays: T, shares: T, index: jax.Array) -> T:
        """The inverse of `read`, for each leaf."""
        update = functools.partial(lax.dynamic_update_slice_in_dim, start_index=self._offset(index), axis=-1)
        return jax.tree.map(update, arrays, shares)

    def terms(self, index: jax.Array) -> _Terms:
        """What a chunk's logits are made from."""
        hidden, head, bias, soft_cap = self._source
        products = _product(hidden, self.read(head, index))
        return products, None if bias is None else self.read(bias, index), soft_cap

    def part(self, index: jax.Array, terms: _Terms, ids: jax.Array) -> Part:
        """A chunk's logits, and the places of some ids. Its overlap counts as a part of the chunk before."""
        query, (products, bias, soft_cap) = self._query, terms
        own_ids = self._offset(index) + jnp.arange(self._width, dtype=jnp.int32)[None]
        is_kept = (own_ids >= index * self._width) & (own_ids < query.num_ids)
        if self._kept_bits is not None and query.keeps_all is not None:
            bits = lax.dynamic_slice_in_dim(self._kept_bits, index // 8 * self._width, self._width, axis=1)
            is_kept &= query.keeps_all[:, None] | (bits & _bit(index) != 0)
        logits = _as_logits(products, None if bias is None else bias[None], soft_cap)
        places = jnp.where(ids // self._width == index, ids - self._offset(index), PAD)
        return Part(jnp.where(is_kept, logits, -np.inf), own_ids, places)

    def _offset(self, index: jax.Array) -> jax.Array:
        return jnp.minimum(index * self._width, self._total - self._width)

    def _pack(self, kept_ids: jax.Array) -> jax.Array:
        """The kept sets at one bit an id. Eight chunks share a row of bytes, so each reads it in order."""
        ids = kept.as_set(kept_ids)
        index = ids // self._width
        places = jnp.where(ids == PAD, PAD, index // 8 * self._width + ids - self._offset(index))
        zeros = jnp.zeros(-(-len(self.indices) // 8) * self._width, jnp.uint8)

        def mark(places: jax.Array, bits: jax.Array) -> jax.Array:
            return zeros.at[places].add(bits, mode="drop", wrap_negative_indices=False)

        return jax.vmap(mark)(places, _bit(index))


def _bit(index: jax.Array) -> jax.Array:
    return (1 << index % 8).astype(jnp.uint8)


def _products_at(hidden: jax.Array, head: jax.Array, ids: jax.Array) -> jax.Array:
    """`hidden @ head` at some ids `[R, M]`, in float32.

    All those columns at once would be `[R, M, D]`, so the sum over `D` is taken a slab at a time.
    """
    depth, width = head.shape
    slab = max(size for size in range(1, _SLAB + 1) if depth % size == 0)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def product(own_hidden: jax.Array, own_head: jax.Array) -> jax.Array:
        picked = own_head.astype(jnp.float32).T.at[ids].get(mode="promise_in_bounds")
        return times(picked, own_hidden.astype(jnp.float32)[:, None]).sum(-1)

    zeros = vary_like(jnp.zeros(ids.shape, jnp.float32), (hidden, head, ids))
    slabs = hidden.reshape(-1, depth // slab, slab).swapaxes(0, 1), head.reshape(-1, slab, width)
    return lax.scan(lambda total, own: (total + product(*own), None), zeros, slabs)[0]
