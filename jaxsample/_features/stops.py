"""The stops that the device can see: stop ids and lengths."""

import flax.struct
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxsample._draw.id_lists import IdLists
from jaxsample._features.feature import Feature, count, empty_id_list, id_list, stop_capacity
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._pytrees import serializable
from jaxsample._tokens import PAD


@serializable
@flax.struct.dataclass
class Stops:
    """Ends a request at one of its stop ids, at `max_tokens`, or when it fills the model's length."""

    max_tokens: ArrayLike
    ids: ArrayLike

    def is_met(self, output: IdLists, space: jax.Array | int) -> jax.Array:
        """Whether each output is over, `[R]`. `space` is how many tokens fit after the prompt."""
        last = output.last(1)
        is_stop = ((last == self.ids) & (last != PAD)).any(1)
        return is_stop | (output.length >= jnp.minimum(self.max_tokens, space))


class StopsFeature(Feature[Stops]):
    field = "stop_token_ids"
    pin = None

    def pack(self, request: Request) -> Stops:
        ids, max_tokens = set(request.params.stop_token_ids), request.params.max_tokens
        if request.eos_token_id is not None:
            ids.add(request.eos_token_id)
        return Stops(count(2**31 if max_tokens is None else max_tokens), id_list(ids))

    def pinned(self, config: SamplerConfig) -> Stops:
        return Stops(count(0), empty_id_list(stop_capacity(config)))


STOPS = StopsFeature()
