"""Min-p (Nguyen et al., 2024), whose cutoff follows the likeliest token."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._core.arithmetic import log2
from jaxsample._core.pytrees import pytree_dataclass
from jaxsample._kernels.cuts import KeepDepth
from jaxsample._stages.context import Context, Values
from jaxsample._stages.filter import Filter
from jaxsample._stages.plan import Plan


@pytree_dataclass
class MinP(Filter):
    """Masks the tokens that are less than a scalar `min_p` times as likely as the first. 0 turns it off.

    Examples:
        >>> MinP(0.5)(None, None, jnp.array([2.0, 1.5, 1.0])).tolist()
        [2.0, 1.5, -inf]
    """

    min_p: Values

    field = "min_p"
    request_fields: ClassVar = {"min_p": "min_p"}

    def is_valid(self, context: Context) -> jax.Array:
        return ~jnp.isnan(context.scalars(self.min_p))

    def cut(self, context: Context) -> KeepDepth:
        min_p = context.scalars(self.min_p)
        return KeepDepth(min_p > 0, depth=-log2(jnp.where(min_p > 0, min_p, np.float32(1))))

    def plan(self, plan: Plan, context: Context) -> Plan:
        # Past 1, which only a traced value can be, the row is greedy.
        temperature = jnp.where(context.scalars(self.min_p) > 1, np.float32(0), plan.temperature)
        return super().plan(plan.replace(temperature=temperature), context)

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        return Filter.apply(MinP(context.scalars(self.min_p).clip(max=1)), logits, context)
