"""Ending an output that repeats itself."""

from typing import NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxsample._draw.branching import select
from jaxsample._draw.id_lists import IdLists
from jaxsample._draw.manual_axes import vary_like
from jaxsample._features.feature import Feature, count
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._pytrees import serializable

_TILE = 32


class _Search(NamedTuple):
    """Each row tries a tile of pattern sizes at a time, from `first_size`, and compares back from the end."""

    first_size: jax.Array
    num_compared: jax.Array
    has_failed: jax.Array
    is_found: jax.Array


@serializable
@flax.struct.dataclass
class RepetitionDetection:
    """Ends a request whose output ends with `min_count` copies of a pattern, once it has `min_tokens`."""

    min_size: ArrayLike
    max_size: ArrayLike
    min_count: ArrayLike
    min_tokens: ArrayLike

    def is_met(self, output: IdLists, is_wanted: jax.Array) -> jax.Array:
        """Whether each output is in a loop, `[R]`. False where the answer is not wanted."""
        length, min_count = output.length, jnp.maximum(self.min_count, 1)
        max_size = jnp.minimum(self.max_size, length // min_count)
        max_size = jnp.where(is_wanted & (length >= self.min_tokens), max_size, 0)
        tile = jnp.arange(_TILE, dtype=jnp.int32)[None]

        def is_searching(search: _Search) -> jax.Array:
            return (search.first_size <= max_size) & ~search.is_found

        def compare(search: _Search) -> _Search:
            sizes, back = search.first_size[:, None] + tile, search.num_compared[:, None] + tile
            spans = jnp.minimum(sizes, max_size[:, None]) * (min_count[:, None] - 1)
            places = (length[:, None] - 1 - back)[:, None]
            differs = output.at(places) != output.at(places - sizes[..., None])
            has_failed = search.has_failed | (differs & (back[:, None] < spans[..., None])).any(2)
            has_failed |= sizes > max_size[:, None]
            moves_on, num_compared = has_failed.all(1), search.num_compared + _TILE
            advanced = _Search(
                jnp.where(moves_on, search.first_size + _TILE, search.first_size),
                jnp.where(moves_on, 0, num_compared),
                has_failed & ~moves_on[:, None],
                (~has_failed & (spans <= num_compared[:, None])).any(1),
            )
            return select(is_searching(search), advanced, search)

        nowhere = jnp.zeros((len(length), _TILE), bool)
        start = _Search(jnp.maximum(self.min_size, 1), jnp.zeros_like(length), nowhere, nowhere[:, 0])
        start = vary_like(start, (max_size, output))
        return lax.while_loop(lambda search: is_searching(search).any(), compare, start).is_found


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
