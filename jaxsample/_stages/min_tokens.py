"""No stop token until the output is long enough."""

from typing import ClassVar, Self

import jax.numpy as jnp
import numpy as np

from jaxsample._core.errors import ParameterError
from jaxsample._core.id_lists import IdLists
from jaxsample._core.pytrees import pytree_dataclass
from jaxsample._kernels.edits import Edit, Operation
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._stages.arrays import count, empty_id_list, id_list, stop_capacity
from jaxsample._stages.built_in import EditingProcessor
from jaxsample._stages.context import Context, Values


@pytree_dataclass
class MinTokens(EditingProcessor):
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

    min_tokens: Values
    stop_ids: Values
    gives_way: Values = False

    field = "min_tokens"
    request_fields: ClassVar = {"min_tokens": "min_tokens", "stop_ids": "stop_token_ids"}

    @classmethod
    def pack(cls, request: Request) -> Self | None:
        params = request.params
        if not params.min_tokens or not request.all_stop_token_ids:
            return None
        gives_way = np.array(params.structured_outputs is not None)
        return cls(count(params.min_tokens), id_list(request.all_stop_token_ids), gives_way)

    @classmethod
    def pinned(cls, config: SamplerConfig) -> Self:
        return cls(count(0), empty_id_list(stop_capacity(config)), np.array(False))

    @classmethod
    def past_the_pin(cls, size: int, capacity: int) -> ParameterError:
        return ParameterError("stop_token_ids", ..., super().past_the_pin(size, capacity).rule)

    def edits(self, context: Context) -> tuple[Edit, ...]:
        stop_ids, gives_way = IdLists.of(context.lists(self.stop_ids)), context.scalars(self.gives_way, bool)
        is_too_short = context.used & (context.position < context.scalars(self.min_tokens, jnp.int32))
        return (
            Edit(Operation.BAN, stop_ids, is_too_short & ~gives_way),
            Edit(Operation.BAN_UNLESS_LAST, stop_ids, is_too_short & gives_way),
        )
