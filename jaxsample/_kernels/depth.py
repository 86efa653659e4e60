"""A token's depth, which is how many bits less likely it is than the first, and its mass."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._core import arithmetic
from jaxsample._core.arithmetic import LOG2_E, multiply

BLOCK = 128  # Noise is made, and rows are read, in blocks of so many ids.

TINY = np.float32(2.0**-60)
HUGE = np.float32(2.0**60)
MASS_BITS = 40
MASSLESS_DEPTH = np.float32(MASS_BITS + 1)
ALL_MASS = 2**24
# Methods that give every token a say, whatever its probability, take a logit for masked if it lies further
# than this below the greatest. It is under 100, since a bias of -100 is the usual way to ban a token.
MASKED_GAP = np.float32(96)


class Weight(NamedTuple):
    """Integers of up to 2**40, as `high * 2**24 + low`."""

    high: jax.Array
    low: jax.Array


def numerator_of(share: jax.Array) -> jax.Array:
    """A share in [0, 1) of the mass, as an integer over `ALL_MASS`."""
    return jnp.maximum(arithmetic.fixed_point(share) - 1, 0)


def scale_of(temperature: jax.Array) -> jax.Array:
    return multiply(arithmetic.reciprocal(temperature), LOG2_E)


def depth_below(top: jax.Array, logits: jax.Array, scale: jax.Array) -> jax.Array:
    gap = top - logits
    return multiply(jnp.where(gap < TINY, np.float32(0), gap), scale)


def is_unmasked(logits: jax.Array, top: jax.Array) -> jax.Array:
    """Which logits are within `MASKED_GAP` of the `top` one."""
    return top - logits <= MASKED_GAP


def weight(depth: jax.Array) -> jax.Array:
    """`2**-depth` as a float, for a depth from 0 to `MASSLESS_DEPTH`."""
    whole = depth.astype(jnp.int32)
    mantissa = arithmetic.exp2_of_negated(depth - whole.astype(jnp.float32))
    return arithmetic.from_bits(arithmetic.to_bits(mantissa) - (whole << 23))


@jax.jit
def mass(depth: jax.Array) -> Weight:
    """`2**-depth` as an integer, of which rank 0 has 2**40."""
    depth = jnp.minimum(depth, MASSLESS_DEPTH)
    whole = depth.astype(jnp.int32)
    mantissa = arithmetic.fixed_point(arithmetic.exp2_of_negated(depth - whole.astype(jnp.float32)))
    left = MASS_BITS - 24 - whole
    low = jnp.where(left > 0, mantissa << jnp.maximum(left, 0), mantissa >> jnp.maximum(-left, 0))
    return Weight(mantissa >> jnp.minimum(24 - left, 31), low & 0xFFFFFF)


def is_uniform(uniform: jax.Array) -> jax.Array:
    """Whether a number can serve a draw by inverse CDF."""
    return (arithmetic.flush(uniform) >= 0) & (uniform <= 1)
