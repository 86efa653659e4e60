"""A cost for each time that a token has been generated."""

from jaxsample._draw.edits import Edit, Operation
from jaxsample._features.context import Context, Values
from jaxsample._features.feature import Feature, number
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._processors.built_in import EditingProcessor
from jaxsample._pytrees import pytree_dataclass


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

    def edits(self, context: Context) -> tuple[Edit, ...]:
        amounts = -context.scalars(self.penalty)[:, None]
        return (Edit(Operation.ADD_PER_OCCURRENCE, context.output, context.used, amounts),)


class FrequencyPenaltyFeature(Feature[FrequencyPenalty]):
    field = "frequency_penalty"
    pin = "penalties"

    def pack(self, request: Request) -> FrequencyPenalty | None:
        penalty = request.params.frequency_penalty
        return FrequencyPenalty(number(penalty)) if penalty else None

    def pinned(self, config: SamplerConfig) -> FrequencyPenalty:
        return FrequencyPenalty(number(0))


FREQUENCY_PENALTY = FrequencyPenaltyFeature()
