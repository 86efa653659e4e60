"""The gradient of the temperature that a row was cut at. A kernel gives only its exact value."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsample._kernels.cuts import Rescale
from jaxsample._kernels.depth import TINY, is_unmasked
from jaxsample._kernels.queries import KeptSet
from jaxsample._stages.built_in import with_gradient_of
from jaxsample._stages.context import Context
from jaxsample._stages.filter import kept_by
from jaxsample._stages.plan import Plan


def temperature_with_gradient(
    plan: Plan, logits: jax.Array, fixed: jax.Array, found: KeptSet, context: Context
) -> jax.Array:
    """The `fixed` temperature or, where it is dynamic, the one that was `found` for the edited `logits`."""
    rescale = plan.cuts["temperature"]
    if rescale.used is None:
        return fixed
    assert isinstance(rescale, Rescale)
    is_dynamic = rescale.used & (plan.temperature >= TINY) & (found.status == 0)
    is_left = jnp.arange(logits.shape[1])[None] < context.vocab_size
    if len((earlier := plan.before_temperature()).cuts) > 1:
        is_left = kept_by(earlier, context).kept
    model = _in_floats(jnp.where(is_left, logits, -jnp.inf), fixed, rescale, is_dynamic)
    return with_gradient_of(model, jnp.where(is_dynamic, found.temperature, fixed))


def _in_floats(logits: jax.Array, middle: jax.Array, rescale: Rescale, used: jax.Array) -> jax.Array:
    """The dynamic temperature in ordinary floats. An unused row has `middle`."""
    zero, one, spread, exponent = np.float32(0), np.float32(1), rescale.spread, rescale.exponent
    assert spread is not None and exponent is not None
    top = lax.stop_gradient(logits).max(1, keepdims=True)
    is_counted = used[:, None] & is_unmasked(logits, top)
    count = is_counted.sum(1, dtype=jnp.int32)
    is_dynamic = count > 1

    # Every `where` here keeps an infinity or a zero from making the gradient NaN.
    gaps = jnp.where(is_counted, logits - top, zero)
    weights = jnp.where(is_counted, jnp.exp(gaps), zero)
    total = jnp.maximum(weights.sum(1), np.float32(0.5))
    entropy = jnp.log(total) - (weights * gaps).sum(1) / total
    ratio = entropy / jnp.log(jnp.maximum(count, 2).astype(jnp.float32))
    has_entropy = is_dynamic & (ratio > TINY)
    power = jnp.where(has_entropy, ratio, one) ** exponent
    power = jnp.where(has_entropy | (exponent == 0), power, zero)
    low = jnp.maximum(middle - spread, zero)
    return jnp.where(is_dynamic, low + (middle + spread - low) * power, middle)
