"""A factor against every token that the prompt or the output holds."""

from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxsample._core.arithmetic import reciprocal
from jaxsample._core.pytrees import pytree_dataclass
from jaxsample._kernels.edits import Edit, Operation
from jaxsample._params.sampling import SamplingParams
from jaxsample._stages.arrays import number
from jaxsample._stages.built_in import EditingProcessor, with_gradient_of
from jaxsample._stages.context import Context, Values


@pytree_dataclass
class RepetitionPenalty(EditingProcessor):
    """Divides the positive logits of tokens seen so far by `penalty`, and multiplies the others by it.

    Attributes:
        penalty: Scalar in [1e-6, 1e6]. 1 turns it off. It applies once, however often a token was seen.

    Examples:
        >>> from jaxsample import Tokens
        >>> seen = Tokens(ids=jnp.array([0, 1]), length=jnp.array(2))
        >>> [round(x, 3) for x in RepetitionPenalty(2.0)(seen, seen, jnp.array([1.0, -1.0, 1.0])).tolist()]
        [0.5, -2.0, 1.0]
    """

    penalty: Values

    field = "repetition_penalty"
    request_fields: ClassVar = {"penalty": "repetition_penalty"}

    @classmethod
    def is_on(cls, params: SamplingParams) -> bool:
        return number(params.repetition_penalty) != 1

    def edits(self, context: Context) -> tuple[Edit, ...]:
        penalty, seen = context.scalars(self.penalty), context.prompt + context.output
        factors = jnp.stack([reciprocal(penalty), penalty], axis=1)
        return (Edit(Operation.SCALE, seen, context.used, factors),)

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        # A guarded product changes some logits even if its factor is 1. A request packs no such penalty.
        scaled, is_off = super().apply(logits, context), context.scalars(self.penalty) == 1
        return jnp.where(is_off[:, None], with_gradient_of(scaled, logits), scaled)
