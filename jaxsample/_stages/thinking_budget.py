"""A limit on the tokens that a reasoning model spends thinking."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp

from jaxsample._core.branching import if_any_or_on_gpu
from jaxsample._core.id_lists import IdLists
from jaxsample._core.pytrees import pytree_dataclass, static_field
from jaxsample._core.tokens import PAD
from jaxsample._kernels.edits import Edit, Operation
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._params.thinking import ThinkingMarkers
from jaxsample._stages.arrays import count
from jaxsample._stages.built_in import EditingProcessor
from jaxsample._stages.context import Context, Values

_FORCED_LOGIT = 1e9


@pytree_dataclass
class ThinkingBudget(EditingProcessor):
    """Once `budget` tokens follow the last `start` with no `natural_end`, forces `forced_end` token by token.

    The forced token's logit becomes 1e9, even if it was masked, and all others -inf.

    Attributes:
        budget: Scalar.
        markers: The model's `ThinkingMarkers`. They are static.

    Examples:
        >>> from jaxsample import ThinkingMarkers, Tokens
        >>> prompt, output = Tokens(jnp.array([0]), jnp.array(1)), Tokens(jnp.array([2, 2]), jnp.array(2))
        >>> ThinkingBudget(2, ThinkingMarkers([0], [1]))(prompt, output, jnp.ones(3)).tolist()
        [-inf, 1000000000.0, -inf]
    """

    budget: Values
    markers: ThinkingMarkers = static_field()

    field = "thinking_token_budget"
    request_fields: ClassVar = {"budget": "thinking_token_budget"}

    @classmethod
    def pack(cls, request: Request) -> Self | None:
        budget, markers = request.params.thinking_token_budget, request.config.thinking
        return None if budget is None or markers is None else cls(count(budget), markers)

    @classmethod
    def pinned(cls, config: SamplerConfig) -> Self | None:
        return None if config.thinking is None else cls(count(0), config.thinking)

    def _check_ranges(self, vocab_size: int) -> None:
        super()._check_ranges(vocab_size)
        if not isinstance(self.markers, ThinkingMarkers):
            raise self._refusal("markers", "must be a ThinkingMarkers.")
        ids = self.markers.start + self.markers.forced_end
        if min(ids) < 0 or max(ids) >= vocab_size:
            raise self._refusal("markers", f"holds an id outside [0, {vocab_size}). Use this model's ids.")
        if (budget := self._known("budget")) is not None and (budget < 0).any():
            raise self._refusal("budget", "must be an integer from 0. For no limit, leave the processor out.")

    def edits(self, context: Context) -> tuple[Edit, ...]:
        history, budget = context.prompt + context.output, context.scalars(self.budget, jnp.int32)
        nothing = jnp.full_like(budget, PAD)
        forced = if_any_or_on_gpu(context.used, lambda: self._forced_token(history, budget), nothing)
        logit = jnp.full((len(forced), 1), _FORCED_LOGIT, jnp.float32)
        return (Edit(Operation.FORCE, IdLists.of(forced[:, None]), context.used & (forced != PAD), logit),)

    def _forced_token(self, history: IdLists, budget: jax.Array) -> jax.Array:
        """int32 `[R]`; -1 where a row is not thinking, or has some budget left."""
        markers, length = self.markers, history.length
        start = history.last_start(jnp.array([markers.start], jnp.int32), length)
        end = history.last_start(jnp.array([markers.natural_end], jnp.int32), length)
        is_spent = (start > end) & (length - start - len(markers.start) >= budget)

        # Go on from the longest proper prefix of the marker that the history ends with.
        marker = jnp.array(markers.forced_end, jnp.int32)
        places = jnp.arange(len(marker), dtype=jnp.int32)[None, None]
        sizes = places.mT
        is_said = history.at(length[:, None, None] - sizes + places) == marker[None, None]
        is_prefix = (is_said | (places >= sizes)).all(2, keepdims=True)
        return jnp.where(is_spent, marker[jnp.where(is_prefix, sizes, 0).max((1, 2))], PAD)
