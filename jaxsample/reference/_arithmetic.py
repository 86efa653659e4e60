"""The draw's float32 arithmetic. NumPy rounds every operation once, which is the definition.

The constants are those of docs/draw.md, and not the library's, so that a change to the library's shows.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

# A float32 array, or a float32 scalar.
Floats = Any


def _hexes(text: str) -> tuple[np.float32, ...]:
    return tuple(np.float32(float.fromhex(literal)) for literal in text.split())


LOG2_SERIES = _hexes("0x1.715474p+0 -0x1.715528p-1 0x1.ec7724p-2 -0x1.70e2a8p-2")
LOG2_SERIES += _hexes("0x1.25fd34p-2 -0x1.fdb328p-3 0x1.df5196p-3 -0x1.2a9f48p-3")
EXP2_SERIES = _hexes("-0x1.62e3bcp-1 0x1.ebe392p-3 -0x1.c4fef8p-5 0x1.2da7d6p-7 -0x1.ef66d2p-11")
(LOG2_E,) = _hexes("0x1.715476p+0")
SQRT_HALF_BITS = 0x3F3504F3
RECIPROCAL_BITS = 0x7EF311C7


def floats(x: ArrayLike) -> Floats:
    """Rounds to float32, and makes -0.0 and subnormals 0.0."""
    with np.errstate(over="ignore"):
        x = np.asarray(x).astype(np.float32)
    return np.where(np.abs(x) < 2.0**-126, np.float32(0), x)


def guard(x: Floats) -> Floats:
    """Clears the lowest bit of the mantissa."""
    return (x.view(np.int32) & ~1).view(np.float32)


def multiply(a: Floats, b: Floats) -> Floats:
    return guard(np.multiply(a, b, dtype=np.float32))


def series(coefficients: tuple[np.float32, ...], t: Floats) -> Floats:
    """`c[0] * t + c[1] * t**2 + ...`, by Horner's rule."""
    total = np.float32(0)
    for coefficient in reversed(coefficients):
        total = multiply(t, total + coefficient)
    return total


def log2(x: Floats) -> Floats:
    exponent = (x.view(np.int32) - SQRT_HALF_BITS) >> 23
    t = (x.view(np.int32) - (exponent << 23)).view(np.float32) - 1
    return guard(exponent.astype(np.float32) + series(LOG2_SERIES, t))


def exponential(bits: np.ndarray) -> Floats:
    """`-log2(1 - u)` for `u = (bits + 1/2) / 2**32`, from uint32 bits."""
    is_upper = bits >= 2**31
    distance = multiply(np.where(is_upper, ~bits, bits).astype(np.float32) + 0.5, 2.0**-32)
    rest = np.where(is_upper, distance, 1 - distance)
    is_near_one = rest.view(np.int32) >= SQRT_HALF_BITS
    return np.where(is_near_one, -series(LOG2_SERIES, -distance), -log2(rest))


def reciprocal(x: Floats) -> Floats:
    y = (RECIPROCAL_BITS - x.view(np.int32)).view(np.float32)
    for _ in range(3):
        y = multiply(y, 2 - multiply(x, y))
    return y


def to_float(integer: int | np.integer) -> Floats:
    """An integer of up to 2**60, from its two halves of 30 bits."""
    high, low = np.array(divmod(int(integer), 2**30)).astype(np.float32)
    return guard(multiply(high, 2.0**30) + low)


def weight(depth: Floats) -> Floats:
    """`2**-depth`, for a depth from 0 to 41."""
    whole = np.floor(depth)
    return np.ldexp(series(EXP2_SERIES, depth - whole) + 1, -whole.astype(np.int32))


def mass(depth: Floats) -> np.ndarray:
    """`2**(40 - depth)` as int64."""
    return (weight(np.minimum(depth, 41)) * 2**40).astype(np.int64)
