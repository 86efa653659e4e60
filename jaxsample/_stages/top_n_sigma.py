"""Top-n-sigma (Tang et al., 2024), whose cut does not depend on the temperature."""

from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxsample._core.pytrees import pytree_dataclass
from jaxsample._kernels.cuts import KeepSigmas
from jaxsample._params.sampling import SamplingParams
from jaxsample._stages.context import Context, Values
from jaxsample._stages.filter import Filter


@pytree_dataclass
class TopNSigma(Filter):
    """Keeps the logits that are within `n` standard deviations of the greatest.

    The deviation is the population's, over the logits within 96 of the greatest. The others count as masked.

    Attributes:
        n: Scalar. Any value up to 0 turns it off.

    Examples:
        >>> TopNSigma(1.0)(None, None, jnp.array([4.0, 3.0, 1.0, 0.0])).tolist()
        [4.0, 3.0, -inf, -inf]
    """

    n: Values

    field = "top_n_sigma"
    request_fields: ClassVar = {"n": "top_n_sigma"}

    @classmethod
    def is_on(cls, params: SamplingParams) -> bool:
        return params.top_n_sigma > 0

    def is_valid(self, context: Context) -> jax.Array:
        return ~jnp.isnan(context.scalars(self.n))

    def cut(self, context: Context) -> KeepSigmas:
        n = context.scalars(self.n).clip(max=2**20)
        return KeepSigmas(n > 0, n)
