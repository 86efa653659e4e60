"""Generating given tokens, to read their logprobs."""

import dataclasses
from typing import Self

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxsample._core.id_lists import IdLists
from jaxsample._core.pytrees import serializable
from jaxsample._kernels.interface import DrawInputs
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._stages.arrays import empty_id_list, id_list, stop_capacity
from jaxsample._stages.context import Context
from jaxsample._stages.stage import Pin, Stage
from jaxsample._stages.stops import Stops


@serializable
@flax.struct.dataclass
class TraceReplay(Stage):
    """Replaces the drawn token by `ids[position]`, even a masked one. The logits do not change.

    A replay stops at no id. Its `end_ids` are those at which it otherwise would: the methods that spare them
    must do so here too, or a replay's logprobs would differ from the original's.
    """

    ids: ArrayLike
    end_ids: ArrayLike

    field = "trace_decode_token_ids"
    pin = Pin.NAMED
    limit = "max_model_len"

    @classmethod
    def pack(cls, request: Request) -> Self | None:
        trace = request.params.trace_decode_token_ids
        return None if trace is None else cls(id_list(trace), id_list(request.end_token_ids))

    @classmethod
    def pinned(cls, config: SamplerConfig) -> Self:
        return cls(empty_id_list(config.max_model_len), empty_id_list(stop_capacity(config)))

    def pad(self, shapes: Self) -> Self:
        if (size := np.size(self.end_ids)) > (capacity := np.size(shapes.end_ids)):
            raise Stops.past_the_pin(size, capacity)
        return super().pad(shapes)

    def ending_ids(self) -> jax.Array:
        return jnp.asarray(self.end_ids)

    def amend_draw(self, inputs: DrawInputs, context: Context) -> DrawInputs:
        # It is -1 where a row has no trace, or is past its end.
        return dataclasses.replace(inputs, forced=IdLists.of(jnp.asarray(self.ids)).at(context.position))
