"""Exact sums of the tokens' masses, in int32 digits that are small enough to add over 2**20 ids."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._draw.filters import mass
from jaxsample._draw.pallas.row import INT_SUM, ZERO

# A number in base 2**10, lowest digit first. Digits may exceed the base, so numbers add digit by digit.
Digits = tuple[Any, ...]

_BITS = 10
_DIGIT = 2**_BITS - 1
NO_MASS: Digits = (ZERO,) * 4
MASS_SUM = (INT_SUM,) * len(NO_MASS)


def mass_digits(depth: jax.Array) -> Digits:
    """The mass of each token, which is 0 at an infinite depth."""
    high, low = mass(depth)
    return low & _DIGIT, (low >> _BITS) & _DIGIT, (low >> 2 * _BITS) | ((high & 63) << 4), high >> 6


def only(where: jax.Array, digits: Digits) -> Digits:
    return tuple(jnp.where(where, digit, ZERO) for digit in digits)


def add(a: Digits, b: Digits) -> Digits:
    return tuple(x + y for x, y in zip(a, b, strict=True))


@jax.jit
def reaches(part: Digits, total: Digits, numerator: jax.Array, strictly: Any) -> jax.Array:
    """Whether `part` is at least `total * numerator / 2**24` or, if `strictly`, more than that."""
    digits, carry = [], ZERO
    for digit in (*total, ZERO, ZERO, ZERO):
        digits.append((digit + carry) & _DIGIT)
        carry = (digit + carry) >> _BITS
    # Both sides are multiplied by 2**30, or three whole digits. Only the sign of their difference is kept.
    factors = (numerator << 6) & _DIGIT, (numerator >> 4) & _DIGIT, numerator >> 14
    left = (ZERO, ZERO, ZERO, *part, ZERO, ZERO)
    difference = jnp.where(strictly, np.int32(-1), ZERO)
    for place, digit in enumerate(left):
        right = sum(
            factor * digits[place - i] for i, factor in enumerate(factors) if 0 <= place - i < len(digits)
        )
        difference = (difference + digit - right) >> _BITS
    return difference >= 0
