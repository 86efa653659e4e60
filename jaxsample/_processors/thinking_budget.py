"""A limit on the tokens that a reasoning model spends thinking."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._params.thinking import ThinkingMarkers
from jaxsample._processors import feature
from jaxsample._processors.transform import Context, Transform
from jaxsample._pytrees import pytree_dataclass, static_field

_FORCED_LOGIT = 1e9


@pytree_dataclass
class ThinkingBudget(Transform):
    """Once `budget` tokens follow the last `start` with no `natural_end`, forces `forced_end` token by token.

    The forced token's logit becomes 1e9, even if it was masked, and all others -inf.

    Attributes:
        budget: Scalar.
        markers: The model's `ThinkingMarkers`. They are static.

    Examples:
        >>> from jaxsample import Tokens
        >>> prompt, output = Tokens(jnp.array([0]), jnp.array(1)), Tokens(jnp.array([2, 2]), jnp.array(2))
        >>> ThinkingBudget(2, ThinkingMarkers([0], [1]))(prompt, output, jnp.ones(3)).tolist()
        [-inf, 1000000000.0, -inf]
    """

    budget: Any
    markers: ThinkingMarkers = static_field()

    field = pin = "thinking_token_budget"

    @classmethod
    def pack(cls, request: Request) -> Self | None:
        budget, markers = request.params.thinking_token_budget, request.config.thinking
        return None if budget is None or markers is None else cls(feature.count(budget), markers)

    @classmethod
    def room(cls, config: SamplerConfig) -> Self | None:
        return None if config.thinking is None else cls(feature.count(0), config.thinking)

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        history, markers = context.prompt + context.output, self.markers
        start = history.last_start(jnp.array(markers.start, jnp.int32), history.length)
        end = history.last_start(jnp.array(markers.natural_end, jnp.int32), history.length)
        is_spent = (start > end) & (history.length - start - len(markers.start) >= self.budget)

        # Go on from the longest proper prefix of the marker that the history ends with.
        marker = jnp.array(markers.forced_end, jnp.int32)
        sizes = jnp.arange(len(marker), dtype=jnp.int32)
        said = history.at(history.length - sizes[:, None] + sizes[None]) == marker[None]
        is_prefix = (said | (sizes[None] >= sizes[:, None])).all(1)
        forced = context.shard.ids(len(logits)) == marker[jnp.where(is_prefix, sizes, 0).max()]
        is_healthy = logits < jnp.inf  # What an earlier processor broke stays broken.
        return jnp.where(
            is_spent & is_healthy, jnp.where(forced, np.float32(_FORCED_LOGIT), -jnp.inf), logits
        )
