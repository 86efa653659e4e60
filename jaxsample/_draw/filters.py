"""Temperature, min-p, top-k and top-p, in the exact form that the draw uses."""

from typing import Self

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._draw import arithmetic
from jaxsample._draw.arithmetic import LOG2_E, SMALLEST_NORMAL, multiply

TINY = np.float32(2.0**-60)
HUGE = np.float32(2.0**60)
MASS_BITS = 40
ALL_MASS = 2**24

# Each filter's value when it is off, in the dtype that it is given in.
FILTERS_OFF = {"min_p": np.float32(0), "top_k": np.int32(0), "top_p": np.float32(1)}

# An integer of up to 2**40, as `high * 2**24 + low`.
Weight = tuple[jax.Array, jax.Array]


@flax.struct.dataclass
class Filters:
    """One value for each row. A filter that no row can use is None, and adds nothing to the program.

    Attributes:
        is_valid: Whether the values that these were made from have a meaning.
        is_random: False for a greedy row, which is neither scaled nor filtered.
        temperature: 1 for a greedy row.
        scale: `log2(e) / temperature`.
        max_depth: Min-p keeps the tokens that are no deeper. It is inf if that is off.
        top_k: 0 if it is off.
        top_p: The numerator `P` over 2**24; `ALL_MASS` if it is off.
    """

    is_valid: jax.Array
    is_random: jax.Array
    temperature: jax.Array
    scale: jax.Array
    max_depth: jax.Array | None
    top_k: jax.Array | None
    top_p: jax.Array | None

    @classmethod
    def of(
        cls,
        vocab_size: int,
        temperature: jax.Array,
        min_p: jax.Array | None = None,
        top_k: jax.Array | None = None,
        top_p: jax.Array | None = None,
        max_kept: int | None = None,
    ) -> Self:
        """From float32 and int32 arrays of one shape. A row that could keep over `max_kept` is invalid."""
        temperature, min_p, top_p = jax.lax.stop_gradient((temperature, min_p, top_p))
        is_valid, is_random = temperature <= HUGE, temperature >= TINY
        max_depth = None
        if min_p is not None:
            is_valid &= ~jnp.isnan(min_p)
            is_random &= min_p <= 1  # Past 1 only rank 0 is kept.
            is_on = is_random & (min_p >= SMALLEST_NORMAL)
            max_depth = jnp.where(is_on, -arithmetic.log2(jnp.where(is_on, min_p, np.float32(1))), jnp.inf)
        if top_k is not None:
            top_k = jnp.where(is_random & (top_k > 0) & (top_k < vocab_size), top_k, 0)
        if top_p is not None:
            is_valid &= arithmetic.flush(top_p) >= 0
            numerator = jnp.maximum(arithmetic.fixed_point(top_p) - 1, 0)
            top_p = jnp.where(is_random & (top_p < 1), numerator, ALL_MASS)
        if max_kept is not None and max_kept < vocab_size:
            is_valid &= ~is_random if top_k is None else ~is_random | ((top_k > 0) & (top_k <= max_kept))
        is_random &= is_valid
        temperature = jnp.where(is_random, temperature, np.float32(1))
        scale = multiply(arithmetic.reciprocal(temperature), LOG2_E)
        return jax.lax.optimization_barrier(
            cls(is_valid, is_random, temperature, scale, max_depth, top_k, top_p)
        )

    @jax.jit
    def depth(self, logits: jax.Array, top: jax.Array) -> jax.Array:
        """How many bits less likely than the `top` logit each one is; inf if min-p cuts it."""
        gap = top - logits
        depth = multiply(jnp.where(gap < TINY, np.float32(0), gap), self.scale)
        return depth if self.max_depth is None else jnp.where(depth <= self.max_depth, depth, jnp.inf)


@jax.jit
def mass(depth: jax.Array) -> Weight:
    """`2**-depth` as an integer, of which rank 0 has 2**40."""
    depth = jnp.minimum(depth, np.float32(MASS_BITS + 1))
    whole = depth.astype(jnp.int32)
    mantissa = arithmetic.fixed_point(arithmetic.exp2_of_negated(depth - whole.astype(jnp.float32)))
    left = MASS_BITS - 24 - whole
    low = jnp.where(left > 0, mantissa << jnp.maximum(left, 0), mantissa >> jnp.maximum(-left, 0))
    return mantissa >> jnp.minimum(24 - left, 31), low & 0xFFFFFF


def is_uniform(uniform: jax.Array) -> jax.Array:
    """Whether a number can serve a draw by inverse CDF."""
    return (arithmetic.flush(uniform) >= 0) & (uniform <= 1)
