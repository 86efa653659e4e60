"""Ending an output that repeats itself."""

from typing import Self

import flax.struct
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxsample._core.pytrees import serializable
from jaxsample._kernels.implementations import ends_in_copies
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._stages.arrays import count
from jaxsample._stages.context import Context
from jaxsample._stages.stage import Stage


@serializable
@flax.struct.dataclass
class RepetitionDetection(Stage):
    """Ends a request whose output ends with `min_count` copies of a pattern, once it has `min_tokens`."""

    min_size: ArrayLike
    max_size: ArrayLike
    min_count: ArrayLike
    min_tokens: ArrayLike

    field = "repetition_detection"

    @classmethod
    def pack(cls, request: Request) -> Self | None:
        rule = request.params.repetition_detection
        if rule is None or not rule.max_pattern_size:
            return None
        values = rule.min_pattern_size, rule.max_pattern_size, rule.min_count, request.params.min_tokens
        return cls(*map(count, values))

    @classmethod
    def pinned(cls, config: SamplerConfig) -> Self:
        return cls(*[count(0)] * 4)

    def is_finished(self, context: Context) -> jax.Array:
        output, min_count = context.output, jnp.maximum(self.min_count, 1)
        max_size = jnp.minimum(self.max_size, output.length // min_count)
        max_size = jnp.where(context.used & (output.length >= self.min_tokens), max_size, 0)
        min_size = jnp.maximum(self.min_size, 1)
        return ends_in_copies(output, min_size, max_size, min_count, context.config.implementation)
