"""A cost for every token that has been generated."""

from typing import Any, Self

import jax
import numpy as np

from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._processors.transform import Context, Transform, number
from jaxsample._pytrees import pytree_dataclass


@pytree_dataclass
class PresencePenalty(Transform):
    """Lowers a token's logit by `penalty` if the output holds it, however often.

    Attributes:
        penalty: Scalar. 0 turns it off, and negative values favour repeats.

    Examples:
        >>> from jaxsample import Tokens
        >>> output = Tokens(ids=jnp.array([1, 1, 0, -1]), length=jnp.array(3))
        >>> PresencePenalty(0.5)(None, output, jnp.ones(3)).tolist()
        [0.5, 0.5, 1.0]
    """

    penalty: Any

    field = "presence_penalty"
    pin = "penalties"
    is_sparse = True

    @classmethod
    def pack(cls, request: Request) -> Self | None:
        penalty = request.params.presence_penalty
        return cls(np.array(penalty, np.float32)) if penalty else None

    @classmethod
    def room(cls, config: SamplerConfig) -> Self:
        return cls(np.array(0, np.float32))

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        def penalize(new: jax.Array, places: jax.Array) -> jax.Array:
            return context.edit(
                new, context.output.at(places), lambda old: old - number(self.penalty), logits
            )

        return context.output.fold(penalize, logits)
