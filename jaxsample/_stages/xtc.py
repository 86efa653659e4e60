"""XTC, "exclude top choices", which sometimes takes the obvious tokens away."""

from typing import ClassVar

from jaxsample._core.errors import ParameterError
from jaxsample._core.keys import Tag, uniform
from jaxsample._core.pytrees import pytree_dataclass
from jaxsample._kernels.cuts import DropHead
from jaxsample._kernels.interface import DrawInputs
from jaxsample._stages.context import Context, Values
from jaxsample._stages.filter import Filter


@pytree_dataclass
class XTC(Filter):
    """At some steps, masks all tokens whose probability reaches `threshold` but the least likely of them.

    It spares the tokens that would end the output. Its coin needs a key, so it runs only in a request's
    `logits_processors`.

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

    probability: Values
    threshold: Values = 0.1

    field = "xtc_probability"
    takes_key = True
    request_fields: ClassVar = {"probability": "xtc_probability", "threshold": "xtc_threshold"}

    def cut(self, context: Context) -> DropHead:
        acts = uniform(context.key, Tag.XTC) < context.scalars(self.probability)
        threshold = context.scalars(self.threshold)
        return DropHead(acts & (threshold <= 0.5), threshold, context.end_ids)

    def amend_draw(self, inputs: DrawInputs, context: Context) -> DrawInputs:
        if inputs.randomness.uniform is not None:
            rule = "cannot serve xtc_probability, whose coin needs a key. Leave out one of the two."
            raise ParameterError("uniforms", ..., rule)
        return inputs
