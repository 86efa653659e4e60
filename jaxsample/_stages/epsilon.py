"""Epsilon sampling (Hewitt et al., 2022)."""

from typing import ClassVar

from jaxsample._core.pytrees import pytree_dataclass
from jaxsample._kernels.cuts import KeepDepth
from jaxsample._stages.context import Context, Values
from jaxsample._stages.filter import Filter


@pytree_dataclass
class Epsilon(Filter):
    """Keeps the tokens whose probability is at least `cutoff`, or the likeliest if there are none.

    Attributes:
        cutoff: Scalar. 0 turns it off.

    Examples:
        >>> Epsilon(0.1)(None, None, jnp.array([2.0, 1.0, 0.0])).tolist()
        [2.0, 1.0, -inf]
    """

    cutoff: Values

    field = "epsilon_cutoff"
    request_fields: ClassVar = {"cutoff": "epsilon_cutoff"}

    def cut(self, context: Context) -> KeepDepth:
        cutoff = context.scalars(self.cutoff).clip(max=1)
        return KeepDepth(cutoff > 0, probability=cutoff)
