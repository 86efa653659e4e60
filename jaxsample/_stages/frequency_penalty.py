"""A cost for each time that a token has been generated."""

from typing import ClassVar

from jaxsample._core.pytrees import pytree_dataclass
from jaxsample._kernels.edits import Edit, Operation
from jaxsample._stages.built_in import EditingProcessor
from jaxsample._stages.context import Context, Values


@pytree_dataclass
class FrequencyPenalty(EditingProcessor):
    """Lowers a token's logit by `penalty` for each time that the output holds it.

    Attributes:
        penalty: Scalar. 0 turns it off, and negative values favour repeats.

    Examples:
        >>> from jaxsample import Tokens
        >>> output = Tokens(ids=jnp.array([1, 1, 0, -1]), length=jnp.array(3))
        >>> FrequencyPenalty(0.5)(None, output, jnp.ones(3)).tolist()
        [0.5, 0.0, 1.0]
    """

    penalty: Values

    field = "frequency_penalty"
    request_fields: ClassVar = {"penalty": "frequency_penalty"}

    def edits(self, context: Context) -> tuple[Edit, ...]:
        amounts = -context.scalars(self.penalty)[:, None]
        return (Edit(Operation.ADD_PER_OCCURRENCE, context.output, context.used, amounts),)
