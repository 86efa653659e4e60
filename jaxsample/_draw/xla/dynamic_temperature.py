"""Dynamic temperature, which rises with a row's entropy."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._draw.arithmetic import flush, guard, log2, multiply, reciprocal
from jaxsample._draw.filters import HUGE, MASSLESS_DEPTH, TINY, Filters, scale_of, weight
from jaxsample._draw.xla.distribution import Distribution
from jaxsample._draw.xla.row import Row


def dynamic_temperature(row: Row, filters: Filters) -> jax.Array:
    methods, zero, one = filters.methods, np.float32(0), np.float32(1)
    assert methods is not None and methods.dynatemp_range is not None
    spread, exponent = methods.dynatemp_range, methods.dynatemp_exponent
    assert exponent is not None

    plain = Distribution(row.read_all(), row.first, scale_of(jnp.float32(1)), row.shard)
    count = row.shard.sum((plain.tokens.logit > -jnp.inf).sum(dtype=jnp.int32))
    entropy = guard(log2(plain.total) + plain.mean_depth)
    ratio = jnp.minimum(multiply(entropy, reciprocal(log2(count.astype(jnp.float32)))), one)
    depth = flush(multiply(-log2(ratio), exponent))
    power = jnp.where(depth < MASSLESS_DEPTH, weight(depth), zero)
    power = jnp.where(ratio > 0, power, (exponent == 0).astype(jnp.float32))

    low = guard(jnp.maximum(flush(filters.temperature - spread), zero))
    high = guard(filters.temperature + spread)
    return jnp.where(count > 1, (low + multiply(high - low, power)).clip(TINY, HUGE), filters.temperature)
