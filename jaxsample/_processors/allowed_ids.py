"""Only some tokens may be generated."""

from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._processors import feature
from jaxsample._processors.transform import Context, Transform
from jaxsample._pytrees import pytree_dataclass


@pytree_dataclass
class AllowedIds(Transform):
    """Sets every logit to -inf but those of some ids.

    Attributes:
        ids: int32 `[n]`, padded with -1.

    Examples:
        >>> AllowedIds(jnp.array([0, 2]))(None, None, jnp.ones(3)).tolist()
        [1.0, -inf, 1.0]
    """

    ids: Any

    field = pin = "allowed_token_ids"

    @classmethod
    def pack(cls, request: Request) -> Self | None:
        allowed = request.params.allowed_token_ids
        return None if allowed is None else cls(feature.ids(set(allowed)))

    @classmethod
    def room(cls, config: SamplerConfig) -> Self:
        return cls(feature.room_for_ids(feature.list_room(config)))

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        return context.edit(jnp.full_like(logits, -jnp.inf), self.ids, lambda old: old, source=logits)
