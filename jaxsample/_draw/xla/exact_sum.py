"""Exact sums of token weights, in 32-bit limbs. No order of summation can change them.

A *weight* is a pair of int32 arrays, `high * 2**24 + low`, of at most 2**40. A *wide* number is int32
`[LIMBS, ...]`: digits of base 2**12, the lowest first, of which two lie after the point. Digits may
exceed the base, so wide numbers add and subtract as plain arrays, and sums over 2**20 ids cannot overflow.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._draw.arithmetic import guard, multiply
from jaxsample._draw.filters import Weight
from jaxsample._draw.shard import BLOCK, Shard
from jaxsample._draw.xla.blocks import sum_blocks

LIMBS = 6
_BITS = 12
_DIGIT = 2**_BITS - 1


@jax.jit
def of(weight: Weight) -> jax.Array:
    """Weights, or sums of up to a block of them, as wide numbers."""
    high, low = weight
    high = high + (low >> 2 * _BITS)
    zero = jnp.zeros_like(low)
    return jnp.stack([zero, zero, low & _DIGIT, (low >> _BITS) & _DIGIT, high & _DIGIT, high >> _BITS])


def of_count(count: jax.Array) -> jax.Array:
    return of((jnp.zeros_like(count), count))


def restrict(weight: Weight, where: jax.Array) -> Weight:
    return jnp.where(where, weight[0], 0), jnp.where(where, weight[1], 0)


@jax.jit
def block_sums(weight: Weight) -> jax.Array:
    """The sum over each block of an aligned row, `[LIMBS, num_blocks]`."""
    return of((sum_blocks(weight[0]), sum_blocks(weight[1])))


def total(weight: Weight, shard: Shard) -> jax.Array:
    """The sum over the vocabulary."""
    return shard.sum(block_sums(weight).sum(-1, dtype=jnp.int32))


@jax.jit
def sums_before(numbers: jax.Array) -> jax.Array:
    """For each number of `[LIMBS, n]`, the sum of those before it."""
    return jnp.cumsum(numbers, axis=1, dtype=jnp.int32) - numbers


@jax.jit
def running_sums(weight: Weight) -> jax.Array:
    """The sums of the first 0, 1, ..., n of up to a block of weights, `[LIMBS, n + 1]`."""
    parts = jnp.stack(jax.lax.optimization_barrier(weight))  # Or each use would compute the weights again.
    high, low = jnp.cumsum(parts, axis=1, dtype=jnp.int32)
    return jnp.pad(of((high, low)), [(0, 0), (1, 0)])


def _digits(whole: jax.Array) -> list[jax.Array]:
    """The five digits of an integer, after their carries."""
    digits, carry = [], jnp.zeros_like(whole[0])
    for limb in whole[2:]:
        digits.append((limb + carry) & _DIGIT)
        carry = (limb + carry) >> _BITS
    return [*digits, carry]


@jax.jit
def to_float(whole: jax.Array) -> jax.Array:
    """An integer of at most 2**60 as a float32, from its two halves of 30 bits."""
    a, b, c, d, e = _digits(whole)
    high, low = c >> 6 | d << 6 | e << 18, a | b << _BITS | (c & 63) << 24
    return guard(multiply(high.astype(jnp.float32), np.float32(2**30)) + low.astype(jnp.float32))


@jax.jit
def fraction(whole: jax.Array, numerator: jax.Array) -> jax.Array:
    """`whole * numerator / 2**24`, for an integer `whole` of at most 2**60 and a numerator under 2**24."""
    digits, zero = _digits(whole), jnp.zeros_like(numerator)
    return jnp.stack([*digits, zero]) * (numerator & _DIGIT) + jnp.stack([zero, *digits]) * (
        numerator >> _BITS
    )


@jax.jit
def less(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a < b`, broadcasting over all but the limbs."""
    difference = a[0] - b[0]
    for limb in range(1, LIMBS):
        difference = a[limb] - b[limb] + (difference >> _BITS)
    return difference < 0


@functools.partial(jax.jit, static_argnames="shard")
def locate(weight: Weight, limit: jax.Array, shard: Shard) -> jax.Array:
    """The last id that has some weight, and less than `limit` of it at lower ids; or -1."""

    def last(numbers: jax.Array, limit: jax.Array) -> tuple[jax.Array, jax.Array]:
        before = sums_before(numbers)
        fits = less(before, limit) & (numbers != 0).any(0)
        index = jnp.where(fits, jnp.arange(len(fits), dtype=jnp.int32), -1).max()
        return index, limit - before[:, jnp.maximum(index, 0)]

    blocks = block_sums(weight)
    if shard.axes:
        earlier = sums_before(shard.gather(blocks.sum(-1, dtype=jnp.int32)).T)
        limit = limit - earlier[:, jax.lax.axis_index(shard.axes)]
    block, limit = last(blocks, limit)
    high, low = (part.reshape(-1, BLOCK)[jnp.maximum(block, 0)] for part in weight)
    offset, _ = last(of((high, low)), limit)
    return shard.max(jnp.where(block < 0, -1, (shard.first_block + block) * BLOCK + offset))
