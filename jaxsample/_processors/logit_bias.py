"""Constants added to some logits."""

from typing import Any, Self

import jax
import numpy as np

from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._processors import feature
from jaxsample._processors.transform import Context, Transform, number
from jaxsample._pytrees import pytree_dataclass


@pytree_dataclass
class LogitBias(Transform):
    """Adds a bias to the logits of some ids. A masked token stays masked.

    Attributes:
        ids: int32 `[n]`, distinct, padded with -1.
        biases: float32 `[n]`.

    Examples:
        >>> LogitBias(jnp.array([2]), jnp.array([0.5]))(None, None, jnp.ones(3)).tolist()
        [1.0, 1.0, 1.5]
    """

    ids: Any
    biases: Any

    field = pin = "logit_bias"
    is_sparse = True

    @classmethod
    def pack(cls, request: Request) -> Self | None:
        bias = request.params.logit_bias
        return cls(feature.ids(bias), np.fromiter(bias.values(), np.float32)) if bias else None

    @classmethod
    def room(cls, config: SamplerConfig) -> Self:
        size = feature.list_room(config)
        return cls(feature.room_for_ids(size), np.empty(size, np.float32))

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        return context.edit(logits, self.ids, lambda old: old + number(self.biases))
