"""The stops that the device can see: stop ids and lengths."""

from typing import Self

import flax.struct
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxsample._core.pytrees import serializable
from jaxsample._core.tokens import PAD
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._stages.arrays import count, empty_id_list, id_list, stop_capacity
from jaxsample._stages.context import Context
from jaxsample._stages.stage import Pin, Stage


@serializable
@flax.struct.dataclass
class Stops(Stage):
    """Ends a request at one of its stop ids, at `max_tokens`, or when it fills the model's length."""

    max_tokens: ArrayLike
    ids: ArrayLike

    field = "stop_token_ids"
    pin = Pin.EVERY

    @classmethod
    def pack(cls, request: Request) -> Self:
        ids, max_tokens = set(request.params.stop_token_ids), request.params.max_tokens
        if request.eos_token_id is not None:
            ids.add(request.eos_token_id)
        return cls(count(2**31 if max_tokens is None else max_tokens), id_list(ids))

    @classmethod
    def pinned(cls, config: SamplerConfig) -> Self:
        return cls(count(0), empty_id_list(stop_capacity(config)))

    def ending_ids(self) -> jax.Array:
        return jnp.asarray(self.ids)

    def is_finished(self, context: Context) -> jax.Array:
        prompt, output = context.given_prompt, context.output
        last, space = output.last(1), context.config.max_model_len - (prompt.length if prompt else 0)
        is_stop = ((last == self.ids) & (last != PAD)).any(1)
        return is_stop | (output.length >= jnp.minimum(self.max_tokens, space))
