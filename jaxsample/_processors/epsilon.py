"""Epsilon sampling (Hewitt et al., 2022)."""

from typing import ClassVar

import jax

from jaxsample._features.context import Context, Values
from jaxsample._features.feature import number
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._processors.method import Method, MethodFeature
from jaxsample._pytrees import pytree_dataclass


@pytree_dataclass
class Epsilon(Method):
    """Keeps the tokens whose probability is at least `cutoff`, or the likeliest if there are none.

    Attributes:
        cutoff: Scalar. 0 turns it off.

    Examples:
        >>> Epsilon(0.1)(None, None, jnp.array([2.0, 1.0, 0.0])).tolist()
        [2.0, 1.0, -inf]
    """

    cutoff: Values

    _checked_as: ClassVar[dict[str, str]] = {"cutoff": "epsilon_cutoff"}

    def settings(self, context: Context) -> dict[str, jax.Array]:
        return {"epsilon_cutoff": context.scalars(self.cutoff)}


class EpsilonFeature(MethodFeature[Epsilon]):
    field = "epsilon_cutoff"
    pin = "epsilon"

    def pack(self, request: Request) -> Epsilon | None:
        cutoff = request.params.epsilon_cutoff
        return Epsilon(number(cutoff)) if cutoff > 0 else None

    def pinned(self, config: SamplerConfig) -> Epsilon:
        return Epsilon(number(0))


EPSILON = EpsilonFeature()
