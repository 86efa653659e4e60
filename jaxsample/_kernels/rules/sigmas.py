"""The logits' standard deviation, from integer sums of their gaps to the greatest."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._core.arithmetic import from_bits, multiply, reciprocal, to_bits
from jaxsample._kernels.depth import TINY, Weight, is_unmasked
from jaxsample._kernels.rules.distribution import Distribution
from jaxsample._kernels.rules.exact_sum import only, to_float
from jaxsample._kernels.rules.row import FLOAT_MAX, FLOAT_MIN, INT_SUM
from jaxsample._kernels.rules.tokens import INF, NO_ID, Token

_STEP_BITS = 20  # The widest gap is between 2**19 and 2**20 steps.


def end_within_sigmas(left: Distribution, sigmas: jax.Array) -> Token:
    """The end of the tokens that lie within so many standard deviations of the first."""
    row, top = left.row, left.kept.first.logit
    is_counted = row.remember(lambda tokens: left.keeps(tokens) & is_unmasked(tokens.logit, top))

    def gaps(tokens: Token) -> jax.Array:
        return jnp.where(is_counted(tokens) & (top - tokens.logit >= TINY), top - tokens.logit, np.float32(0))

    widest, count = row.reduce(
        lambda tokens: (gaps(tokens), is_counted(tokens).astype(np.int32)), FLOAT_MAX, INT_SUM
    )
    exponent, count = (to_bits(jnp.maximum(widest, TINY)) >> 23) - 127, count.astype(np.float32)
    steps_per_unit = from_bits((127 + _STEP_BITS - 1 - exponent) << 23)
    steps = row.remember(lambda tokens: (gaps(tokens) * steps_per_unit).astype(np.int32))

    (total,) = row.reduce(lambda tokens: (Weight(steps(tokens) >> 24, steps(tokens)),), INT_SUM)
    mean = (multiply(to_float(total), reciprocal(count)) + np.float32(0.5)).astype(np.int32)
    (squares,) = row.reduce(
        lambda tokens: (only(is_counted(tokens), _square(jnp.abs(steps(tokens) - mean))),), INT_SUM
    )
    limit = multiply(multiply(sigmas, sigmas), to_float(squares))

    def logits_within(tokens: Token) -> tuple[jax.Array]:
        own = steps(tokens).astype(np.float32)
        is_within = is_counted(tokens) & (multiply(multiply(own, own), count) <= limit)
        return (jnp.where(is_within, tokens.logit, INF),)

    return Token(row.reduce(logits_within, FLOAT_MIN)[0], NO_ID)


def _square(x: jax.Array) -> Weight:
    high, low = x >> 12, x & 0xFFF
    middle = 2 * high * low
    lowest = low * low + ((middle & 0xFFF) << 12)
    return Weight(high * high + (middle >> 12) + (lowest >> 24), lowest & 0xFFFFFF)
