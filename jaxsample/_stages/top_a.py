"""Top-a, whose cutoff follows the square of the likeliest token's probability."""

from typing import ClassVar

from jaxsample._core.arithmetic import log2
from jaxsample._core.pytrees import pytree_dataclass
from jaxsample._kernels.cuts import KeepDepth
from jaxsample._stages.context import Context, Values
from jaxsample._stages.filter import Filter


@pytree_dataclass
class TopA(Filter):
    """Keeps the tokens whose probability is at least `top_a` times the square of the greatest.

    Attributes:
        top_a: Scalar in [0, 1]. 0 turns it off.

    Examples:
        >>> TopA(0.5)(None, None, jnp.array([2.0, 1.0, 0.0])).tolist()
        [2.0, 1.0, -inf]
    """

    top_a: Values

    field = "top_a"
    request_fields: ClassVar = {"top_a": "top_a"}

    def cut(self, context: Context) -> KeepDepth:
        top_a = context.scalars(self.top_a).clip(max=1)
        # The greatest probability is 1 / total, so a token needs 2**-depth >= top_a / total.
        return KeepDepth(top_a > 0, depth=-log2(top_a), total_power=1)
