"""Top-p, or nucleus sampling (Holtzman et al., 2020)."""

from typing import ClassVar

from jaxsample._core.pytrees import pytree_dataclass
from jaxsample._kernels.cuts import KeepMass
from jaxsample._kernels.depth import numerator_of
from jaxsample._stages.context import Context, Values
from jaxsample._stages.filter import Filter


@pytree_dataclass
class TopP(Filter):
    """Keeps the fewest first tokens that have a scalar share `top_p` of the mass. 1 turns it off.

    Examples:
        >>> TopP(0.5)(None, None, jnp.zeros(4)).tolist()
        [0.0, 0.0, -inf, -inf]
    """

    top_p: Values

    field = "top_p"
    request_fields: ClassVar = {"top_p": "top_p"}

    def cut(self, context: Context) -> KeepMass:
        share = context.scalars(self.top_p)
        return KeepMass(share < 1, numerator_of(share))
