"""Multiplying hidden states by a head, a piece at a time, so that the logits are never all in memory."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsample._draw.manual_axes import vary_like
from jaxsample._draw.shard import BLOCK, NO_ID, Shard
from jaxsample._training.softmax import Summary, sums

_NUM_CHUNKS = 64  # Of the vocabulary. A few arrays of one chunk's logits are alive at a time.
_SLAB = 8  # The most hidden dimensions that are read at a time, for kept ids.

_Gradients = tuple[jax.Array, jax.Array, jax.Array]  # For the head, the hidden states and the temperature.


def summarize(
    hidden: jax.Array, head: jax.Array, tokens: jax.Array, divisor: jax.Array, shard: Shard
) -> Summary:
    """The summary `[...]` of `hidden @ head`, for one device's columns of the head."""
    start = jnp.asarray(shard.start, jnp.int32)
    rows = hidden.reshape(-1, hidden.shape[-1]), tokens.reshape(-1), divisor.reshape(-1)
    operands = (head, start, *rows)
    summary = _summarize(shard.vocab_size, *vary_like(operands, operands))
    return jax.tree.map(lambda x: x.reshape(tokens.shape), summary)


class _Chunks:
    """A head's columns in chunks of one width. The last chunk overlaps the one before it, if it must."""

    def __init__(self, head: jax.Array, start: jax.Array, vocab_size: int) -> None:
        self._head, self._start, self._vocab_size = head, start, vocab_size
        self.width = min(-(-head.shape[1] // (_NUM_CHUNKS * BLOCK)) * BLOCK, head.shape[1])
        self.count = -(-head.shape[1] // self.width)

    def offset(self, index: jax.Array) -> jax.Array:
        return jnp.minimum(index * self.width, self._head.shape[1] - self.width)

    def columns(self, index: jax.Array) -> jax.Array:
        return lax.dynamic_slice_in_dim(self._head, self.offset(index), self.width, axis=1)

    def logits(self, hidden: jax.Array, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A chunk's logits `[R, width]` and ids `[1, width]`. Overlap and padding have -inf and no id."""
        places = self.offset(index) + jnp.arange(self.width, dtype=jnp.int32)[None]
        ids = self._start + places
        counts = (places >= index * self.width) & (ids < self._vocab_size)
        logits = _product(hidden, self.columns(index))
        return jnp.where(counts, logits, -jnp.inf), jnp.where(counts, ids, NO_ID)


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.matmul(a, b, preferred_element_type=jnp.float32)


def _summarize_chunks(
    vocab_size: int,
    head: jax.Array,
    start: jax.Array,
    hidden: jax.Array,
    tokens: jax.Array,
    divisor: jax.Array,
) -> Summary:
    chunks = _Chunks(head, start, vocab_size)

    def add(summary: Summary, index: jax.Array) -> tuple[Summary, None]:
        return summary.join(Summary.of(*chunks.logits(hidden, index), tokens, divisor), divisor), None

    zeros = jnp.zeros_like(divisor)
    empty = Summary(zeros - jnp.inf, jnp.full_like(tokens, NO_ID), zeros, zeros)
    return lax.scan(add, vary_like(empty, head), jnp.arange(chunks.count, dtype=jnp.int32))[0]


def _forward(vocab_size: int, *operands: jax.Array) -> tuple[Summary, Any]:
    summary = _summarize_chunks(vocab_size, *operands)
    return summary, (operands, summary.top)


def _backward(vocab_size: int, saved: Any, cotangent: Summary) -> tuple[jax.Array | None, ...]:
    """Makes each chunk's logits again. Autodiff would add up a whole `[D, V]` for every chunk."""
    (head, start, hidden, tokens, divisor), top = saved
    chunks = _Chunks(head, start, vocab_size)
    # Products in bfloat16 stay so, for an accelerator's sake. In float16, small gradients would underflow.
    dtype = jnp.bfloat16 if hidden.dtype == head.dtype == jnp.bfloat16 else jnp.float32

    def add(gradients: _Gradients, index: jax.Array) -> tuple[_Gradients, None]:
        d_head, d_hidden, d_divisor = gradients
        logits, ids = chunks.logits(hidden, index)
        _, pull_back = jax.vjp(lambda x, own: sums(x, ids, tokens, own, top), logits, divisor)
        d_logits, own_d_divisor = pull_back((cotangent.total, cotangent.chosen))
        d_logits = d_logits.astype(dtype)
        d_columns = _product(hidden.T, d_logits).astype(head.dtype)
        return (
            lax.dynamic_update_slice_in_dim(d_head, d_columns, chunks.offset(index), axis=1),
            d_hidden + _product(d_logits, chunks.columns(index).T),
            d_divisor + own_d_divisor,
        ), None

    zeros = jnp.zeros_like(head), jnp.zeros_like(hidden, jnp.float32), jnp.zeros_like(divisor)
    # In reverse, so that the zeros of the last chunk's overlap are written over.
    indices = jnp.arange(chunks.count, dtype=jnp.int32)
    (d_head, d_hidden, d_divisor), _ = lax.scan(add, vary_like(zeros, head), indices, reverse=True)
    return d_head, None, d_hidden.astype(hidden.dtype), None, d_divisor


_summarize = jax.custom_vjp(_summarize_chunks, nondiff_argnums=(0,))
_summarize.defvjp(_forward, _backward)


def at_columns(hidden: jax.Array, head: jax.Array, columns: jax.Array) -> jax.Array:
    """`hidden @ head` at some columns `[..., K]`, in float32.

    All the columns at once would be `[..., K, D]`, so the sum over `D` is taken a slab at a time.
    """
    depth, width = head.shape
    slab = max(size for size in range(1, _SLAB + 1) if depth % size == 0)
    rows, flat = hidden.reshape(-1, depth // slab, slab), columns.reshape(-1, columns.shape[-1])

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def product(own_hidden: jax.Array, own_head: jax.Array) -> jax.Array:
        picked = own_head.astype(jnp.float32).T.at[flat].get(mode="promise_in_bounds")
        return (picked * own_hidden.astype(jnp.float32)[:, None]).sum(-1)

    zeros = vary_like(jnp.zeros(flat.shape, jnp.float32), (hidden, head, columns))
    slabs = rows.swapaxes(0, 1), head.reshape(-1, slab, width)
    return lax.scan(lambda total, own: (total + product(*own), None), zeros, slabs)[0].reshape(columns.shape)
