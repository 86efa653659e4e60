"""A factor against every token that the prompt or the output holds."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._draw.arithmetic import multiply, reciprocal
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._processors.transform import Context, Transform, number
from jaxsample._pytrees import pytree_dataclass


@pytree_dataclass
class RepetitionPenalty(Transform):
    """Divides the positive logits of tokens seen so far by `penalty`, and multiplies the others by it.

    Attributes:
        penalty: Scalar in [1e-6, 1e6]. 1 turns it off. It applies once, however often a token was seen.

    Examples:
        >>> from jaxsample import Tokens
        >>> seen = Tokens(ids=jnp.array([0, 1]), length=jnp.array(2))
        >>> [round(x, 3) for x in RepetitionPenalty(2.0)(seen, seen, jnp.array([1.0, -1.0, 1.0])).tolist()]
        [0.5, -2.0, 1.0]
    """

    penalty: Any

    field = "repetition_penalty"
    pin = "penalties"
    is_sparse = True

    @classmethod
    def pack(cls, request: Request) -> Self | None:
        penalty = request.params.repetition_penalty
        return None if penalty == 1 else cls(np.array(penalty, np.float32))

    @classmethod
    def room(cls, config: SamplerConfig) -> Self:
        return cls(np.array(1, np.float32))

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        penalty, seen = number(self.penalty), context.prompt + context.output
        inverse = reciprocal(penalty)

        def penalize(old: jax.Array) -> jax.Array:
            return jnp.where(penalty == 1, old, multiply(old, jnp.where(old > 0, inverse, penalty)))

        return seen.fold(lambda new, places: context.edit(new, seen.at(places), penalize, logits), logits)
