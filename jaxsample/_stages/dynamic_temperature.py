"""Dynamic temperature, which is low where the model is sure and high where it is not."""

from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxsample._core.pytrees import pytree_dataclass
from jaxsample._core.status import Status
from jaxsample._kernels.cuts import Rescale
from jaxsample._kernels.depth import HUGE, TINY
from jaxsample._stages.context import Context, Values
from jaxsample._stages.filter import Filter, kept_by, plan_for_copy, with_checked_cut
from jaxsample._stages.plan import Plan
from jaxsample._stages.temperature import Temperature
from jaxsample._stages.temperature_gradient import temperature_with_gradient


@pytree_dataclass
class DynamicTemperature(Filter):
    """Divides the logits by `low + (high - low) * (entropy / ln(count)) ** exponent`.

    `low` is `max(0, temperature - range)`, `high` is `temperature + range`, and `count` is the number of
    logits within 96 of the greatest. With only one, or with a range of 0, it is `Temperature(temperature)`.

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

    field = "dynatemp_range"
    request_fields: ClassVar = {
        "range": "dynatemp_range",
        "exponent": "dynatemp_exponent",
        "temperature": "temperature",
    }

    def is_valid(self, context: Context) -> jax.Array:
        return (context.scalars(self.range) >= 0) & (context.scalars(self.exponent) >= 0)

    def cut(self, context: Context) -> Rescale:
        spread, exponent = (context.scalars(value).clip(max=HUGE) for value in (self.range, self.exponent))
        return Rescale(spread > 0, spread, exponent)

    def plan(self, plan: Plan, context: Context) -> Plan:
        """It takes the place of the fixed temperature. The middle of the range is the plan's own."""
        return with_checked_cut(plan, "temperature", self.cut(context), self.is_valid(context), context)

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        middle, plan = context.scalars(self.temperature), plan_for_copy(logits, context)
        plan = self.plan(Plan.of(plan.start, plan.status, jnp.maximum(middle, TINY)), context)
        temperature = temperature_with_gradient(plan, logits, middle, kept_by(plan, context), context)
        is_valid = plan.status != Status.INVALID_SETTINGS.value
        return Temperature(jnp.where(is_valid, temperature, jnp.nan)).apply(logits, context)
