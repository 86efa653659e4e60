"""Which logprobs a request asks for."""

from collections.abc import Sequence

import flax.struct
import numpy as np
from jax.typing import ArrayLike

from jaxsample._features.feature import Feature, count, empty_id_list, id_list
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._pytrees import serializable


@serializable
@flax.struct.dataclass
class TopLogprobs:
    """Asks for the first `count` tokens. `max_count` is the most that any row may ask for."""

    count: ArrayLike
    max_count: int = flax.struct.field(pytree_node=False)


def logprob_count(asked: int, vocab_size: int) -> int:
    """The number of tokens that `logprobs=asked` stands for."""
    return vocab_size if asked == -1 else min(asked, vocab_size)


class TopLogprobsFeature(Feature[TopLogprobs]):
    field = pin = "logprobs"

    def pack(self, request: Request) -> TopLogprobs | None:
        if request.params.logprobs is None or request.params.logprob_token_ids:
            return None
        asked = logprob_count(request.params.logprobs, request.config.vocab_size)
        return TopLogprobs(count(asked), asked)

    def pinned(self, config: SamplerConfig) -> TopLogprobs:
        return TopLogprobs(count(0), logprob_count(config.max_logprobs, config.vocab_size))

    def fit(self, rows: Sequence[TopLogprobs]) -> TopLogprobs:
        return max(rows, key=lambda row: row.max_count)

    def pad(self, row: TopLogprobs, shapes: TopLogprobs) -> TopLogprobs:
        return TopLogprobs(row.count, shapes.max_count)

    def describe(self, rows: TopLogprobs) -> str:
        return f"room for {rows.max_count}"


class ListedLogprobsFeature(Feature[ArrayLike]):
    """A row is the list of ids that it asks for, padded with -1."""

    field = pin = "logprob_token_ids"
    limit = "max_logprob_token_ids"

    def pack(self, request: Request) -> ArrayLike | None:
        ids = request.params.logprob_token_ids
        return id_list(ids) if ids else None

    def pinned(self, config: SamplerConfig) -> ArrayLike | None:
        return empty_id_list(config.max_logprob_token_ids) if config.max_logprob_token_ids else None

    def fit(self, rows: Sequence[ArrayLike]) -> ArrayLike:
        return max(rows, key=np.size)


TOP_LOGPROBS = TopLogprobsFeature()
LISTED_LOGPROBS = ListedLogprobsFeature()
