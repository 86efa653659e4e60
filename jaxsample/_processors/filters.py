"""The settings of the draw as processors, for an order of your own. The race applies a request's own."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxsample._draw.arithmetic import flush, multiply, reciprocal
from jaxsample._draw.filters import HUGE, TINY, Filters
from jaxsample._draw.truncation import Truncation
from jaxsample._processors.transform import Context, Transform, number
from jaxsample._pytrees import pytree_dataclass


def _keep(logits: jax.Array, context: Context, **filters: jax.Array) -> jax.Array:
    """The logits that a filter keeps. A bad row passes unchanged, and a bad setting makes the row NaN."""
    row = context.row.with_logits(logits)
    settings = Filters.of(context.shard.vocab_size, jnp.float32(1), **filters)
    truncation = Truncation(settings, row.first)
    is_healthy = jnp.isfinite(truncation.first.logit)
    kept = truncation.kept(row.only_if(is_healthy)).logit
    return jnp.where(settings.is_valid, jnp.where(is_healthy, kept, logits), jnp.nan)


@pytree_dataclass
class Temperature(Transform):
    """Divides the logits by a scalar `temperature`. 0 keeps the first token alone, unscaled.

    Examples:
        >>> [round(x, 3) for x in Temperature(0.5)(None, None, jnp.array([1.0, 3.0])).tolist()]
        [2.0, 6.0]
    """

    temperature: Any

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        temperature = number(self.temperature)
        scaled = jnp.where(temperature == 1, logits, multiply(logits, reciprocal(temperature)))
        scaled = jnp.where(temperature <= HUGE, scaled, jnp.nan)
        return jnp.where(temperature < TINY, _keep(logits, context, top_k=jnp.int32(1)), flush(scaled))


@pytree_dataclass
class MinP(Transform):
    """Masks the tokens that are less than a scalar `min_p` times as likely as the first. 0 turns it off.

    Examples:
        >>> MinP(0.5)(None, None, jnp.array([2.0, 1.5, 1.0])).tolist()
        [2.0, 1.5, -inf]
    """

    min_p: Any

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        return _keep(logits, context, min_p=number(self.min_p).clip(max=1))


@pytree_dataclass
class TopK(Transform):
    """Keeps exactly a scalar `top_k` of tokens, the lower id first among ties. 0 turns it off.

    Examples:
        >>> TopK(2)(None, None, jnp.array([1.0, 2.0, 1.0])).tolist()
        [1.0, 2.0, -inf]
    """

    top_k: Any

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        return _keep(logits, context, top_k=jnp.asarray(self.top_k, jnp.int32))


@pytree_dataclass
class TopP(Transform):
    """Keeps the fewest first tokens that have a scalar share `top_p` of the mass. 1 turns it off.

    Examples:
        >>> TopP(0.5)(None, None, jnp.zeros(4)).tolist()
        [0.0, 0.0, -inf, -inf]
    """

    top_p: Any

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        return _keep(logits, context, top_p=number(self.top_p))
