"""A cost for every token that has been generated."""

from jaxsample._draw.edits import Edit, Operation
from jaxsample._features.context import Context, Values
from jaxsample._features.feature import Feature, number
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._processors.built_in import EditingProcessor
from jaxsample._pytrees import pytree_dataclass


@pytree_dataclass
class PresencePenalty(EditingProcessor):
    """Lowers a token's logit by `penalty` if the output holds it, however often.

    Attributes:
        penalty: Scalar. 0 turns it off, and negative values favour repeats.

    Examples:
        >>> from jaxsample import Tokens
        >>> output = Tokens(ids=jnp.array([1, 1, 0, -1]), length=jnp.array(3))
        >>> PresencePenalty(0.5)(None, output, jnp.ones(3)).tolist()
        [0.5, 0.5, 1.0]
    """

    penalty: Values

    def edits(self, context: Context) -> tuple[Edit, ...]:
        amounts = -context.scalars(self.penalty)[:, None]
        return (Edit(Operation.ADD, context.output, context.used, amounts),)


class PresencePenaltyFeature(Feature[PresencePenalty]):
    field = "presence_penalty"
    pin = "penalties"

    def pack(self, request: Request) -> PresencePenalty | None:
        penalty = request.params.presence_penalty
        return PresencePenalty(number(penalty)) if penalty else None

    def pinned(self, config: SamplerConfig) -> PresencePenalty:
        return PresencePenalty(number(0))


PRESENCE_PENALTY = PresencePenaltyFeature()
