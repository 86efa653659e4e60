"""Generating given tokens, to read their logprobs."""

import flax.struct
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxsample._draw.id_lists import IdLists
from jaxsample._features.context import Context
from jaxsample._features.feature import Feature, empty_id_list, id_list
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._pytrees import serializable


@serializable
@flax.struct.dataclass
class TraceReplay:
    """Replaces the drawn token by `ids[position]`, even a masked one. The logits do not change."""

    ids: ArrayLike

    def next_token(self, context: Context) -> jax.Array:
        """int32 `[R]`; -1 where a row has no trace, or is past its end."""
        return IdLists.of(jnp.asarray(self.ids)).at(context.position)


class TraceReplayFeature(Feature[TraceReplay]):
    field = "trace_decode_token_ids"
    pin = "trace_replay"
    in_full_pin = False
    limit = "max_model_len"

    def pack(self, request: Request) -> TraceReplay | None:
        trace = request.params.trace_decode_token_ids
        return None if trace is None else TraceReplay(id_list(trace))

    def pinned(self, config: SamplerConfig) -> TraceReplay:
        return TraceReplay(empty_id_list(config.max_model_len))


TRACE_REPLAY = TraceReplayFeature()
