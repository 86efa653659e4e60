"""Top-n-sigma (Tang et al., 2024), whose cut does not depend on the temperature."""

from typing import ClassVar

import jax

from jaxsample._features.context import Context, Values
from jaxsample._features.feature import number
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._processors.method import Method, MethodFeature
from jaxsample._pytrees import pytree_dataclass


@pytree_dataclass
class TopNSigma(Method):
    """Keeps the logits that are within `n` standard deviations of the greatest.

    The deviation is the population's, over the finite logits.

    Attributes:
        n: Scalar. Any value up to 0 turns it off.

    Examples:
        >>> TopNSigma(1.0)(None, None, jnp.array([4.0, 3.0, 1.0, 0.0])).tolist()
        [4.0, 3.0, -inf, -inf]
    """

    n: Values

    _checked_as: ClassVar[dict[str, str]] = {"n": "top_n_sigma"}

    def settings(self, context: Context) -> dict[str, jax.Array]:
        return {"top_n_sigma": context.scalars(self.n)}


class TopNSigmaFeature(MethodFeature[TopNSigma]):
    field = "top_n_sigma"
    pin = "top_n_sigma"

    def pack(self, request: Request) -> TopNSigma | None:
        n = request.params.top_n_sigma
        return TopNSigma(number(n)) if n > 0 else None

    def pinned(self, config: SamplerConfig) -> TopNSigma:
        return TopNSigma(number(0))


TOP_N_SIGMA = TopNSigmaFeature()
