"""Dynamic temperature, which is low where the model is sure and high where it is not."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsample._draw import implementations
from jaxsample._draw.edits import EditedLogits
from jaxsample._draw.filters import TINY, Filters
from jaxsample._draw.seam import DrawInputs, Randomness
from jaxsample._draw.status import Status, fail
from jaxsample._features.context import Context, Values
from jaxsample._features.feature import number
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._processors.built_in import with_gradient_of
from jaxsample._processors.filters import Temperature
from jaxsample._processors.method import Method, MethodFeature
from jaxsample._pytrees import pytree_dataclass


@pytree_dataclass
class DynamicTemperature(Method):
    """Divides the logits by `low + (high - low) * (entropy / ln(count)) ** exponent`.

    `low` is `max(0, temperature - range)`, `high` is `temperature + range`, and `count` is the number of
    finite logits. With only one of them, or with a range of 0, it is `Temperature(temperature)`.

    Attributes:
        temperature: Scalar: the middle of the range.
        range: Scalar, from 0.
        exponent: Scalar, from 0. A greater one stays near `low` for longer.

    Examples:
        >>> flat, peaked = jnp.array([3.0, 3.0]), jnp.array([30.0, 0.0])
        >>> [round(DynamicTemperature(1.0, 0.5)(None, None, row)[0].item(), 3) for row in (flat, peaked)]
        [2.0, 60.0]
    """

    temperature: Values
    range: Values
    exponent: Values = 1.0

    _checked_as: ClassVar[dict[str, str]] = {
        "temperature": "temperature",
        "range": "dynatemp_range",
        "exponent": "dynatemp_exponent",
    }

    def settings(self, context: Context) -> dict[str, jax.Array]:
        return {
            "dynatemp_range": context.scalars(self.range),
            "dynatemp_exponent": context.scalars(self.exponent),
        }

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        middle, settings = context.scalars(self.temperature), self.settings(context)
        vocab_size = context.shard.vocab_size
        filters = Filters.of(vocab_size, jnp.maximum(middle, TINY)).with_methods(settings)
        is_dynamic = context.used & filters.is_valid & (settings["dynatemp_range"] > 0)
        status = fail(jnp.int32(Status.OK), ~is_dynamic, Status.INACTIVE)
        inputs = DrawInputs(EditedLogits(logits), status, filters, Randomness(), vocab_size)
        drawn = implementations.draw(inputs, context.shard, context.implementation)
        assert drawn.temperature is not None
        here = context.only_if(drawn.status == 0)
        exact = jnp.where(here.used, drawn.temperature, middle)
        temperature = with_gradient_of(self.in_floats(logits, middle, here), exact)
        return Temperature(jnp.where(filters.is_valid, temperature, jnp.nan)).apply(logits, context)

    def in_floats(self, logits: jax.Array, middle: jax.Array, context: Context) -> jax.Array:
        """Each row's temperature in ordinary floats, for its gradient. An unused row has `middle`."""
        shard, zero, one = context.shard, np.float32(0), np.float32(1)
        spread, exponent = context.scalars(self.range), context.scalars(self.exponent)
        is_finite = context.used[:, None] & (logits > -jnp.inf)
        count = shard.sum(is_finite.sum(1, dtype=jnp.int32))
        is_dynamic = count > 1

        # Every `where` here keeps an infinity or a zero from making the gradient NaN.
        top = shard.max(lax.stop_gradient(jnp.where(is_finite, logits, -jnp.inf)).max(1, keepdims=True))
        is_finite &= logits - top > -jnp.inf
        gaps = jnp.where(is_finite, logits - top, zero)
        weights = jnp.where(is_finite, jnp.exp(gaps), zero)
        total = jnp.maximum(shard.sum(weights.sum(1)), np.float32(0.5))
        entropy = jnp.log(total) - shard.sum((weights * gaps).sum(1)) / total
        ratio = entropy / jnp.log(jnp.maximum(count, 2).astype(jnp.float32))
        has_entropy = is_dynamic & (ratio > TINY)
        power = jnp.where(has_entropy, ratio, one) ** exponent
        power = jnp.where(has_entropy | (exponent == 0), power, zero)
        low = jnp.maximum(middle - spread, zero)
        return jnp.where(is_dynamic, low + (middle + spread - low) * power, middle)


class DynamicTemperatureFeature(MethodFeature[DynamicTemperature]):
    """The middle of the range is the batch's own temperature, so the one that is packed here is not read."""

    field = "dynatemp_range"
    pin = "dynatemp"

    def pack(self, request: Request) -> DynamicTemperature | None:
        params = request.params
        if not params.dynatemp_range:
            return None
        return DynamicTemperature(number(1), number(params.dynatemp_range), number(params.dynatemp_exponent))

    def pinned(self, config: SamplerConfig) -> DynamicTemperature:
        return DynamicTemperature(number(1), number(0), number(1))


DYNAMIC_TEMPERATURE = DynamicTemperatureFeature()
