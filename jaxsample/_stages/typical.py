"""Locally typical sampling (Meister et al., 2023)."""

from typing import ClassVar

from jaxsample._core.pytrees import pytree_dataclass
from jaxsample._kernels.cuts import KeepTypical
from jaxsample._kernels.depth import numerator_of
from jaxsample._stages.context import Context, Values
from jaxsample._stages.filter import Filter


@pytree_dataclass
class Typical(Filter):
    """Keeps the tokens whose surprise is nearest the entropy: the fewest that have a share of the mass.

    It can cut the likeliest token. Among ties, the lower id comes first.

    Attributes:
        typical_p: Scalar: the share. 1 turns it off.

    Examples:
        >>> Typical(0.5)(None, None, jnp.array([1.0, 0.0, 0.0, 0.0, 0.0])).tolist()
        [-inf, 0.0, 0.0, 0.0, 0.0]
    """

    typical_p: Values

    field = "typical_p"
    request_fields: ClassVar = {"typical_p": "typical_p"}

    def cut(self, context: Context) -> KeepTypical:
        share = context.scalars(self.typical_p)
        return KeepTypical(share < 1, numerator_of(share))
