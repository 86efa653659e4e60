"""The temperature as a processor. A request's own is a part of every plan."""

from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxsample._core.arithmetic import reciprocal
from jaxsample._core.pytrees import pytree_dataclass
from jaxsample._kernels.depth import HUGE, TINY
from jaxsample._kernels.xla.edits import scale
from jaxsample._stages.built_in import BuiltInProcessor, with_gradient_of
from jaxsample._stages.context import Context, Values
from jaxsample._stages.top_k import TopK


@pytree_dataclass
class Temperature(BuiltInProcessor):
    """Divides the logits by a scalar `temperature` in [0, 2]. 0 keeps the first token alone, unscaled.

    Examples:
        >>> [round(x, 3) for x in Temperature(0.5)(None, None, jnp.array([1.0, 3.0])).tolist()]
        [2.0, 6.0]
    """

    temperature: Values

    field = "temperature"
    request_fields: ClassVar = {"temperature": "temperature"}

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        temperature = context.scalars(self.temperature)
        is_greedy = temperature < TINY
        first = TopK(jnp.ones(len(logits), jnp.int32)).apply(logits, context.only_if(is_greedy))
        factor = reciprocal(jnp.where(is_greedy, 1, temperature))[:, None]
        # A guarded product changes some logits even if its factor is 1, but its gradient is right there too.
        scaled = scale(logits, factor)
        scaled = jnp.where(temperature[:, None] == 1, with_gradient_of(scaled, logits), scaled)
        return jnp.where(is_greedy[:, None], first, jnp.where(temperature[:, None] <= HUGE, scaled, jnp.nan))
