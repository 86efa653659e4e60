"""Locally typical sampling (Meister et al., 2023)."""

from typing import ClassVar

import jax

from jaxsample._features.context import Context, Values
from jaxsample._features.feature import number
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._processors.method import Method, MethodFeature
from jaxsample._pytrees import pytree_dataclass


@pytree_dataclass
class Typical(Method):
    """Keeps the tokens whose surprise is nearest the entropy: the fewest that have a share of the mass.

    It can cut the likeliest token. Among ties, the lower id comes first.

    Attributes:
        typical_p: Scalar: the share. 1 turns it off.

    Examples:
        >>> Typical(0.5)(None, None, jnp.array([1.0, 0.0, 0.0, 0.0, 0.0])).tolist()
        [-inf, 0.0, 0.0, 0.0, 0.0]
    """

    typical_p: Values

    _checked_as: ClassVar[dict[str, str]] = {"typical_p": "typical_p"}

    def settings(self, context: Context) -> dict[str, jax.Array]:
        return {"typical_p": context.scalars(self.typical_p)}


class TypicalFeature(MethodFeature[Typical]):
    field = "typical_p"
    pin = "typical"

    def pack(self, request: Request) -> Typical | None:
        typical_p = request.params.typical_p
        return Typical(number(typical_p)) if typical_p < 1 else None

    def pinned(self, config: SamplerConfig) -> Typical:
        return Typical(number(1))


TYPICAL = TypicalFeature()
