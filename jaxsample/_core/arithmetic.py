"""Float32 arithmetic that gives the same bits on every backend.

Compilers fuse a product into a sum, reorder sums of constants and bring their own `log` and `exp`. So the
way from logits to token uses only the functions here, integer operations, comparisons and single additions,
and no addition feeds another directly. `docs/draw.md` is the specification. The constants are frozen.

Functions that work on the bits of a float have the gradient of the exact function that they stand for.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _float32(*literals: str) -> tuple[np.float32, ...]:
    return tuple(np.float32(float.fromhex(literal)) for literal in literals)


# log2(1 + t) / t for 1 + t in [sqrt(1/2), sqrt(2)), and (2**-f - 1) / f for f in [0, 1). Lowest power first.
LOG2_SERIES = _float32(
    "0x1.715474p+0", "-0x1.715528p-1", "0x1.ec7724p-2", "-0x1.70e2a8p-2",
    "0x1.25fd34p-2", "-0x1.fdb328p-3", "0x1.df5196p-3", "-0x1.2a9f48p-3",
)  # fmt: skip
EXP2_SERIES = _float32(
    "-0x1.62e3bcp-1", "0x1.ebe392p-3", "-0x1.c4fef8p-5", "0x1.2da7d6p-7", "-0x1.ef66d2p-11"
)
(LOG2_E,) = _float32("0x1.715476p+0")
SQRT_HALF_BITS = 0x3F3504F3
RECIPROCAL_BITS = 0x7EF311C7
SMALLEST_NORMAL = np.float32(2.0**-126)

# A kernel is traced inside `with in_kernel(True):`, since Mosaic GPU cannot lower a custom gradient.
in_kernel = jax.make_user_context(False)


_Function = Callable[[jax.Array], jax.Array]


def _with_gradient(rule: Callable[..., jax.Array]) -> Callable[[_Function], _Function]:
    """Gives a function the tangent `rule(tangent, result, x)`, except in a kernel."""

    def decorate(f: _Function) -> _Function:
        differentiable = jax.custom_jvp(f)
        differentiable.defjvps(rule)
        return lambda x: f(x) if in_kernel.value else differentiable(x)

    return decorate


# For a function that only rounds or converts.
_as_identity = _with_gradient(lambda tangent, result, _: tangent.astype(result.dtype))


def to_bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def from_bits(bits: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


@_as_identity
@jax.jit
def flush(x: jax.Array) -> jax.Array:
    """Makes -0.0 and subnormals 0.0. Being a `where`, it also parts `x` from the arithmetic that made it."""
    return jnp.where(jnp.abs(x) < SMALLEST_NORMAL, np.float32(0), x)


@_as_identity
def widen(x: jax.Array) -> jax.Array:
    """Converts logits to float32, keeping the rounding to 16 bits that XLA would otherwise skip."""
    if x.dtype == jnp.bfloat16:
        return from_bits(lax.bitcast_convert_type(x, jnp.uint16).astype(jnp.int32) << 16)
    if x.dtype == jnp.float16:
        bits = lax.bitcast_convert_type(x, jnp.uint16).astype(jnp.int32)
        size = bits & 0x7FFF
        normal = (size << 13) + jnp.where(size >= 0x7C00, np.int32(224 << 23), np.int32(112 << 23))
        subnormal = jnp.maximum(to_bits(size.astype(jnp.float32)) - (24 << 23), 0)
        return from_bits(jnp.where(size < 0x400, subnormal, normal) | (bits >> 15 << 31))
    return x.astype(jnp.float32)


@_as_identity
def guard(x: jax.Array) -> jax.Array:
    """Clears the lowest mantissa bit, which no compiler can see through."""
    return from_bits(to_bits(x) & ~1)


def multiply(a: jax.Array | np.float32, b: jax.Array | np.float32) -> jax.Array:
    """The guarded product. Even a factor of 1 changes half of all values."""
    return guard(jnp.multiply(a, b))


def _series(coefficients: tuple[np.float32, ...], t: jax.Array) -> jax.Array:
    total = multiply(t, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = multiply(t, total + coefficient)
    return total


def _split(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The `exponent` and `t` for which `x = 2**exponent * (1 + t)`."""
    exponent = (to_bits(x) - SQRT_HALF_BITS) >> 23
    return exponent, from_bits(to_bits(x) - (exponent << 23)) - np.float32(1)


def _log2(exponent: jax.Array, t: jax.Array) -> jax.Array:
    return guard(exponent.astype(jnp.float32) + _series(LOG2_SERIES, t))


@jax.jit
def log2(x: jax.Array) -> jax.Array:
    """The logarithm of a positive normal number, with a relative error under 1e-6."""
    return _log2(*_split(x))


@jax.jit
def exponential(bits: jax.Array) -> jax.Array:
    """`-log2(1 - u)` for `u = (bits + 1/2) / 2**32`, as accurate near 0 as in the far tail."""
    signed = lax.bitcast_convert_type(bits, jnp.int32)
    upper = signed < 0
    nearest_end = jnp.where(upper, ~signed, signed).astype(jnp.float32) + np.float32(0.5)
    distance = multiply(nearest_end, np.float32(2.0**-32))
    exponent, t = _split(jnp.where(upper, distance, np.float32(1) - distance))
    return -_log2(exponent, jnp.where(exponent == 0, -distance, t))


def exp2_of_negated(f: jax.Array) -> jax.Array:
    """`2**-f` for `f` in [0, 1). It is exactly 1 at 0."""
    return _series(EXP2_SERIES, f) + np.float32(1)


@_with_gradient(lambda tangent, result, _: -tangent * result * result)
@jax.jit
def reciprocal(x: jax.Array) -> jax.Array:
    """`1 / x` for `x` in [2**-100, 2**100], by three Newton steps."""
    y = from_bits(RECIPROCAL_BITS - to_bits(x))
    for _ in range(3):
        y = multiply(y, np.float32(2) - multiply(x, y))
    return y


def fixed_point(x: jax.Array) -> jax.Array:
    """`floor(x * 2**24)` as int32, for `x` in [0, 1]."""
    bits = to_bits(x) & 0x7FFFFFFF
    return ((bits & 0x7FFFFF | 0x800000) << 1) >> jnp.clip(127 - (bits >> 23), 0, 31)
