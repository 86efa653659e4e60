"""Top-k: a fixed number of the likeliest tokens."""

from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxsample._core.pytrees import pytree_dataclass
from jaxsample._kernels.cuts import KeepCount
from jaxsample._stages.context import Context, Values
from jaxsample._stages.filter import Filter


@pytree_dataclass
class TopK(Filter):
    """Keeps exactly a scalar `top_k` of tokens, the lower id first among ties. 0 turns it off.

    Examples:
        >>> TopK(2)(None, None, jnp.array([1.0, 2.0, 1.0])).tolist()
        [1.0, 2.0, -inf]
    """

    top_k: Values

    field = "top_k"
    request_fields: ClassVar = {"top_k": "top_k"}

    def is_valid(self, context: Context) -> jax.Array:
        return jnp.ones_like(context.used)

    def cut(self, context: Context) -> KeepCount:
        count = context.scalars(self.top_k, jnp.int32)
        return KeepCount((count > 0) & (count < context.vocab_size), count)
