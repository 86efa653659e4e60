"""Dynamic temperature, which rises with a row's entropy."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._core.arithmetic import flush, guard, log2, multiply, reciprocal
from jaxsample._kernels.cuts import Rescale
from jaxsample._kernels.depth import HUGE, MASSLESS_DEPTH, TINY, is_unmasked, weight
from jaxsample._kernels.rules.distribution import Distribution
from jaxsample._kernels.rules.row import INT_SUM


def dynamic_temperature(unscaled: Distribution, middle: jax.Array, cut: Rescale) -> jax.Array:
    spread, exponent = cut.spread, cut.exponent
    assert spread is not None and exponent is not None
    zero, one, top = np.float32(0), np.float32(1), unscaled.kept.first.logit
    (count,) = unscaled.row.reduce(
        lambda tokens: ((unscaled.keeps(tokens) & is_unmasked(tokens.logit, top)).astype(np.int32),), INT_SUM
    )
    sums = unscaled.sums(with_moment=True)
    entropy = guard(log2(sums.total) + sums.mean_depth)
    ratio = jnp.minimum(multiply(entropy, reciprocal(log2(count.astype(np.float32)))), one)
    depth = flush(multiply(-log2(ratio), exponent))
    power = jnp.where(depth < MASSLESS_DEPTH, weight(depth), zero)
    power = jnp.where(ratio > 0, power, jnp.where(exponent == 0, one, zero))

    low, high = guard(jnp.maximum(flush(middle - spread), zero)), guard(middle + spread)
    return jnp.where(count > 1, jnp.clip(low + multiply(high - low, power), TINY, HUGE), middle)
