"""Top-n-sigma. The logits' deviation comes from integer sums of their gaps to the greatest."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._draw.arithmetic import from_bits, multiply, reciprocal, to_bits
from jaxsample._draw.filters import TINY, Weight
from jaxsample._draw.xla import exact_sum
from jaxsample._draw.xla.row import Row

_STEP_BITS = 20  # The widest gap is between 2**19 and 2**20 steps.
_WIDEST_GAP = np.float32(2.0**100)


def within_sigmas(row: Row, n: jax.Array) -> jax.Array:
    """The aligned logits, with -inf for those over `n` standard deviations under the greatest."""
    logits, shard = row.read_all().logit, row.shard
    is_finite = logits > -jnp.inf
    gaps = jnp.minimum(row.first.logit - logits, _WIDEST_GAP)
    gaps = jnp.where(is_finite & (gaps >= TINY), gaps, np.float32(0))
    exponent = (to_bits(jnp.maximum(shard.max(gaps.max()), TINY)) >> 23) - 127
    steps = (gaps * from_bits((127 + _STEP_BITS - 1 - exponent) << 23)).astype(jnp.int32)

    count = shard.sum(is_finite.sum(dtype=jnp.int32)).astype(jnp.float32)
    total = exact_sum.to_float(exact_sum.total((jnp.zeros_like(steps), steps), shard))
    mean = (multiply(total, reciprocal(count)) + np.float32(0.5)).astype(jnp.int32)
    squares = exact_sum.total(_square(jnp.where(is_finite, jnp.abs(steps - mean), 0)), shard)
    limit = multiply(multiply(n, n), exact_sum.to_float(squares))
    own = steps.astype(jnp.float32)
    return jnp.where(multiply(multiply(own, own), count) <= limit, logits, -jnp.inf)


def _square(x: jax.Array) -> Weight:
    high, low = x >> 12, x & 0xFFF
    middle = 2 * high * low
    lowest = low * low + ((middle & 0xFFF) << 12)
    return high * high + (middle >> 12) + (lowest >> 24), lowest & 0xFFFFFF
