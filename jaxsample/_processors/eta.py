"""Eta sampling (Hewitt et al., 2022), whose cutoff falls as the entropy rises."""

from typing import ClassVar

import jax

from jaxsample._features.context import Context, Values
from jaxsample._features.feature import number
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._processors.method import Method, MethodFeature
from jaxsample._pytrees import pytree_dataclass


@pytree_dataclass
class Eta(Method):
    """Keeps the tokens whose probability is at least `min(cutoff, sqrt(cutoff) * exp(-entropy))`.

    Attributes:
        cutoff: Scalar. 0 turns it off.

    Examples:
        >>> Eta(0.3)(None, None, jnp.array([2.0, 1.0, 0.0])).tolist()
        [2.0, 1.0, -inf]
    """

    cutoff: Values

    _checked_as: ClassVar[dict[str, str]] = {"cutoff": "eta_cutoff"}

    def settings(self, context: Context) -> dict[str, jax.Array]:
        return {"eta_cutoff": context.scalars(self.cutoff)}


class EtaFeature(MethodFeature[Eta]):
    field = "eta_cutoff"
    pin = "eta"

    def pack(self, request: Request) -> Eta | None:
        cutoff = request.params.eta_cutoff
        return Eta(number(cutoff)) if cutoff > 0 else None

    def pinned(self, config: SamplerConfig) -> Eta:
        return Eta(number(0))


ETA = EtaFeature()
