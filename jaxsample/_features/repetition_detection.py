"""Ending an output that repeats itself."""

import flax.struct
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxsample._draw.id_lists import IdLists
from jaxsample._draw.implementations import ends_in_copies
from jaxsample._features.feature import Feature, count
from jaxsample._params.admission import Request
from jaxsample._params.config import Implementation, SamplerConfig
from jaxsample._pytrees import serializable


@serializable
@flax.struct.dataclass
class RepetitionDetection:
    """Ends a request whose output ends with `min_count` copies of a pattern, once it has `min_tokens`."""

    min_size: ArrayLike
    max_size: ArrayLike
    min_count: ArrayLike
    min_tokens: ArrayLike

    def is_met(
        self, output: IdLists, is_wanted: jax.Array, implementation: Implementation | None
    ) -> jax.Array:
        """Whether each output is in a loop, `[R]`. False where the answer is not wanted."""
        length, min_count = output.length, jnp.maximum(self.min_count, 1)
        max_size = jnp.minimum(self.max_size, length // min_count)
        max_size = jnp.where(is_wanted & (length >= self.min_tokens), max_size, 0)
        return ends_in_copies(output, jnp.maximum(self.min_size, 1), max_size, min_count, implementation)


class RepetitionDetectionFeature(Feature[RepetitionDetection]):
    field = pin = "repetition_detection"

    def pack(self, request: Request) -> RepetitionDetection | None:
        rule = request.params.repetition_detection
        if rule is None or not rule.max_pattern_size:
            return None
        values = rule.min_pattern_size, rule.max_pattern_size, rule.min_count, request.params.min_tokens
        return RepetitionDetection(*map(count, values))

    def pinned(self, config: SamplerConfig) -> RepetitionDetection:
        return RepetitionDetection(*[count(0)] * 4)


REPETITION_DETECTION = RepetitionDetectionFeature()
