"""XTC, "exclude top choices", which sometimes takes the obvious tokens away."""

from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxsample._draw.keys import Tag, uniform
from jaxsample._features.context import Context, Values
from jaxsample._features.feature import number
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._processors.method import Method, MethodFeature
from jaxsample._pytrees import pytree_dataclass


@pytree_dataclass
class XTC(Method):
    """At some steps, masks all tokens whose probability reaches `threshold` but the least likely of them.

    Its coin needs a key, so it runs only in a request's `logits_processors`.

    Attributes:
        probability: Scalar: the chance that it acts at a step. 0 turns it off.
        threshold: Scalar. Over 0.5 it does nothing.

    Examples:
        >>> import jaxsample as js
        >>> params = js.SamplingParams(seed=0, logits_processors=[XTC(1.0, threshold=0.2)])
        >>> batch = js.compile_params([params], js.SamplerConfig(vocab_size=3))
        >>> js.process([[2.0, 1.0, 0.0]], batch, position=0).tolist()
        [[-inf, 1.0, 0.0]]
    """

    takes_key: ClassVar[bool] = True

    probability: Values
    threshold: Values = 0.1

    _checked_as: ClassVar[dict[str, str]] = {"probability": "xtc_probability", "threshold": "xtc_threshold"}

    def settings(self, context: Context) -> dict[str, jax.Array]:
        probability, threshold = context.scalars(self.probability), context.scalars(self.threshold)
        acts, is_valid = uniform(context.key, Tag.XTC) < probability, (probability >= 0) & (threshold >= 0)
        return {"xtc_threshold": jnp.where(is_valid, jnp.where(acts, threshold, jnp.inf), jnp.nan)}


class XTCFeature(MethodFeature[XTC]):
    field = "xtc_probability"
    pin = "xtc"

    def pack(self, request: Request) -> XTC | None:
        params = request.params
        if not params.xtc_probability:
            return None
        return XTC(number(params.xtc_probability), number(params.xtc_threshold))

    def pinned(self, config: SamplerConfig) -> XTC:
        return XTC(number(0), number(0))


EXCLUDE_TOP_CHOICES = XTCFeature()
