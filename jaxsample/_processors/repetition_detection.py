"""Ending an output that repeats itself."""

from typing import Any, Self

import flax.struct
import jax
import jax.numpy as jnp
from jax import lax

from jaxsample._draw.manual_axes import vary_like
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._processors import feature
from jaxsample._processors.feature import Feature
from jaxsample._processors.history import History

_TILE = 32


@flax.struct.dataclass
class RepetitionDetection(Feature):
    """Ends a request whose output ends with `min_count` copies of a pattern, once it has `min_tokens`."""

    min_size: Any
    max_size: Any
    min_count: Any
    min_tokens: Any

    field = pin = "repetition_detection"

    @classmethod
    def pack(cls, request: Request) -> Self | None:
        rule = request.params.repetition_detection
        if rule is None or not rule.max_pattern_size:
            return None
        values = (
            max(rule.min_pattern_size, 1),
            rule.max_pattern_size,
            rule.min_count,
            request.params.min_tokens,
        )
        return cls(*map(feature.count, values))

    @classmethod
    def room(cls, config: SamplerConfig) -> Self:
        return cls(*[feature.count(0)] * 4)

    def is_met(self, output: History, is_wanted: jax.Array) -> jax.Array:
        """Tries a tile of sizes at a time, and compares back from the end until none of them is left."""
        max_size = jnp.minimum(self.max_size, output.length // jnp.maximum(self.min_count, 1))
        max_size = jnp.where(is_wanted & (output.length >= self.min_tokens), max_size, 0)
        tile = jnp.arange(_TILE, dtype=jnp.int32)

        def compare(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            first_size, checked, failed, _ = state
            sizes, back = first_size + tile, checked + tile
            spans = jnp.minimum(sizes, max_size) * (self.min_count - 1)
            places = output.length - 1 - back[None]
            differs = (output.at(places) != output.at(places - sizes[:, None])) & (
                back[None] < spans[:, None]
            )
            failed |= differs.any(1) | (sizes > max_size)
            found = (~failed & (spans <= checked + _TILE)).any()
            moves_on = failed.all()
            return (
                jnp.where(moves_on, first_size + _TILE, first_size),
                jnp.where(moves_on, 0, checked + _TILE),
                failed & ~moves_on,
                found,
            )

        start: Any = (jnp.maximum(self.min_size, 1), jnp.int32(0), jnp.zeros(_TILE, bool), jnp.bool_(False))
        start = vary_like(start, (max_size, output.parts))
        return lax.while_loop(lambda state: (state[0] <= max_size) & ~state[3], compare, start)[3]
