"""Which logprobs a request asks for."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import flax.struct
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxsample._core.pytrees import serializable
from jaxsample._kernels.interface import DrawInputs, RankingQuery
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._stages.arrays import count, empty_id_list, id_list
from jaxsample._stages.context import Context
from jaxsample._stages.stage import Stage


@serializable
@flax.struct.dataclass
class TopLogprobs(Stage):
    """Asks for the first `count` tokens. `max_count` is the most that any row may ask for."""

    count: ArrayLike
    max_count: int = flax.struct.field(pytree_node=False)

    field = "logprobs"

    @classmethod
    def pack(cls, request: Request) -> Self | None:
        if request.params.logprobs is None or request.params.logprob_token_ids:
            return None
        asked = _logprob_count(request.params.logprobs, request.config.vocab_size)
        return cls(count(asked), asked)

    @classmethod
    def pinned(cls, config: SamplerConfig) -> Self:
        return cls(count(0), _logprob_count(config.max_logprobs, config.vocab_size))

    @classmethod
    def fit(cls, rows: Sequence[Self]) -> Self:
        return max(rows, key=lambda row: row.max_count)

    def pad(self, shapes: Self) -> Self:
        return dataclasses.replace(self, max_count=shapes.max_count)

    def describe(self) -> str:
        return f"room for {self.max_count}"

    def amend_draw(self, inputs: DrawInputs, context: Context) -> DrawInputs:
        return _asking(inputs, context, self.count, max_count=self.max_count)


@serializable
@flax.struct.dataclass
class ListedLogprobs(Stage):
    """Asks for some ids, which are padded with -1."""

    ids: ArrayLike

    field = "logprob_token_ids"
    limit = "max_logprob_token_ids"

    @classmethod
    def pack(cls, request: Request) -> Self | None:
        ids = request.params.logprob_token_ids
        return cls(id_list(ids)) if ids else None

    @classmethod
    def pinned(cls, config: SamplerConfig) -> Self | None:
        return cls(empty_id_list(config.max_logprob_token_ids)) if config.max_logprob_token_ids else None

    @classmethod
    def fit(cls, rows: Sequence[Self]) -> Self:
        return max(rows, key=lambda row: np.size(row.ids))

    def amend_draw(self, inputs: DrawInputs, context: Context) -> DrawInputs:
        return _asking(inputs, context, np.int32(0), listed=jnp.asarray(self.ids))


def _logprob_count(asked: int, vocab_size: int) -> int:
    """The number of tokens that `logprobs=asked` stands for."""
    return vocab_size if asked == -1 else min(asked, vocab_size)


def _asking(inputs: DrawInputs, context: Context, count: ArrayLike, **room: Any) -> DrawInputs:
    """Adds the context's rows to the draw's query, each for its `count` first tokens."""
    mode, nobody = context.config.logprobs_mode, jnp.full(len(context.used), -1, jnp.int32)
    query = inputs.ranking or RankingQuery(
        nobody, None, 0, processed=mode.startswith("processed"), normalize=mode.endswith("logprobs")
    )
    query = dataclasses.replace(query, count=jnp.where(context.used, count, query.count), **room)
    return dataclasses.replace(inputs, ranking=query)
