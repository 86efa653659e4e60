"""Eta sampling (Hewitt et al., 2022), whose cutoff falls as the entropy rises."""

from typing import ClassVar

import numpy as np

from jaxsample._core.arithmetic import log2, multiply
from jaxsample._core.pytrees import pytree_dataclass
from jaxsample._kernels.cuts import KeepDepth
from jaxsample._stages.context import Context, Values
from jaxsample._stages.filter import Filter


@pytree_dataclass
class Eta(Filter):
    """Keeps the tokens whose probability is at least `min(cutoff, sqrt(cutoff) * exp(-entropy))`.

    Attributes:
        cutoff: Scalar. 0 turns it off.

    Examples:
        >>> Eta(0.3)(None, None, jnp.array([2.0, 1.0, 0.0])).tolist()
        [2.0, 1.0, -inf]
    """

    cutoff: Values

    field = "eta_cutoff"
    request_fields: ClassVar = {"cutoff": "eta_cutoff"}

    def cut(self, context: Context) -> KeepDepth:
        cutoff = context.scalars(self.cutoff).clip(max=1)
        return KeepDepth(cutoff > 0, probability=cutoff, past_mean=multiply(-log2(cutoff), np.float32(0.5)))
