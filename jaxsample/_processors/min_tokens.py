"""No stop token until the output is long enough."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._params.errors import ParameterError
from jaxsample._processors import feature
from jaxsample._processors.transform import Context, Transform
from jaxsample._pytrees import pytree_dataclass
from jaxsample._tokens import PAD


@pytree_dataclass
class MinTokens(Transform):
    """Masks the stop ids while the output has fewer than `min_tokens` tokens.

    Attributes:
        min_tokens: Scalar.
        stop_ids: int32 `[n]`, padded with -1.
        gives_way: Whether they stay if nothing else is left, as at the end of a grammar.

    Examples:
        >>> from jaxsample import Tokens
        >>> output = Tokens(ids=jnp.array([1, -1]), length=jnp.array(1))
        >>> MinTokens(2, stop_ids=jnp.array([0]))(None, output, jnp.ones(3)).tolist()
        [-inf, 1.0, 1.0]
    """

    min_tokens: Any
    stop_ids: Any
    gives_way: Any = False

    field = pin = "min_tokens"
    is_sparse = True

    @classmethod
    def pack(cls, request: Request) -> Self | None:
        params = request.params
        if not params.min_tokens or not request.all_stop_token_ids:
            return None
        stop_ids = feature.ids(request.all_stop_token_ids)
        return cls(
            feature.count(params.min_tokens), stop_ids, np.array(params.structured_outputs is not None)
        )

    @classmethod
    def room(cls, config: SamplerConfig) -> Self:
        stop_ids = feature.room_for_ids(config.max_list_ids + len(config.eos_token_ids))
        return cls(feature.count(0), stop_ids, np.array(False))

    def past_the_pin(self, size: int, room: int) -> ParameterError:
        return ParameterError("stop_token_ids", ..., super().past_the_pin(size, room).rule)

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        stop_ids = jnp.asarray(self.stop_ids, jnp.int32)
        too_short = context.position < self.min_tokens
        only_stops_are_left = context.row.when(
            too_short & self.gives_way,
            lambda row: row.with_logits(context.ban(logits, stop_ids)).first.logit == -jnp.inf,
            jnp.bool_(False),
        )
        return context.ban(logits, jnp.where(too_short & ~only_stops_are_left, stop_ids, PAD))
