"""Exact sums of the tokens' weights, in int32 digits that are small enough to add over 2**20 ids."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._core.arithmetic import guard, multiply
from jaxsample._kernels.depth import Weight
from jaxsample._kernels.rules.tokens import ZERO

T = TypeVar("T")

# A number in base 2**10, lowest digit first. Digits may exceed the base, so numbers add digit by digit.
Digits = tuple[jax.Array, ...]

_BITS = 10
_DIGIT = 2**_BITS - 1
NOTHING: Digits = (ZERO,) * 4


def digits_of(weight: Weight) -> Digits:
    """The digits of weights, or of sums of up to 128 of them."""
    high, low = weight
    return low & _DIGIT, (low >> _BITS) & _DIGIT, (low >> 2 * _BITS) + ((high & 63) << 4), high >> 6


def only(where: jax.Array, weights: T) -> T:
    """Counts, weights or digits, with 0 elsewhere."""
    return jax.tree.map(lambda part: jnp.where(where, part, ZERO), weights)


def add(a: Digits, b: Digits) -> Digits:
    return tuple(x + y for x, y in zip(a, b, strict=True))


def _carried(number: Digits) -> list[jax.Array]:
    """Seven digits that are all under the base, for a number of up to 2**60."""
    digits, carry = [], ZERO
    for digit in (*number, ZERO, ZERO, ZERO):
        digits.append((digit + carry) & _DIGIT)
        carry = (digit + carry) >> _BITS
    return digits


@jax.jit
def to_float(number: Digits) -> jax.Array:
    """A number of up to 2**60 as a float32, from its two halves of 30 bits."""
    a, b, c, d, e, f, g = _carried(number)
    high, low = d | e << _BITS | f << 2 * _BITS | g << 3 * _BITS, a | b << _BITS | c << 2 * _BITS
    return guard(multiply(high.astype(np.float32), np.float32(2**30)) + low.astype(np.float32))


@jax.jit
def reaches(part: Digits, total: Digits, numerator: jax.Array, strictly: jax.Array | bool) -> jax.Array:
    """Whether `part` is at least `total * numerator / 2**24` or, if `strictly`, more than that."""
    # Both sides are multiplied by 2**30, or three whole digits. Only the sign of their difference is kept.
    digits = _carried(total)
    factors = (numerator << 6) & _DIGIT, (numerator >> 4) & _DIGIT, numerator >> 14
    difference = jnp.where(strictly, np.int32(-1), ZERO)
    for place, digit in enumerate((ZERO, ZERO, ZERO, *part, ZERO, ZERO)):
        right = sum(
            factor * digits[place - i] for i, factor in enumerate(factors) if 0 <= place - i < len(digits)
        )
        difference = (difference + digit - right) >> _BITS
    return difference >= 0
