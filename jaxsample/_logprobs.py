"""Logprobs and ranks. Values are ordinary floats, which may differ in the last bits between backends."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import flax.struct
import jax
import jax.numpy as jnp

from jaxsample._draw.draw import Logprobs
from jaxsample._draw.row import Row
from jaxsample._draw.schedule import select
from jaxsample._draw.truncation import HEAD, rank
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._processors import feature
from jaxsample._processors.feature import Feature
from jaxsample._tokens import PAD


@flax.struct.dataclass
class TopLogprobs(Feature):
    """Asks for the first `count` tokens. `width` is the most that any row may ask for."""

    count: Any
    width: int = flax.struct.field(pytree_node=False)

    field = pin = "logprobs"

    @classmethod
    def of(cls, count: int, vocab_size: int) -> Self:
        count = vocab_size if count == -1 else min(count, vocab_size)
        return cls(feature.count(count), count)

    @classmethod
    def pack(cls, request: Request) -> Self | None:
        params = request.params
        if params.logprobs is None or params.logprob_token_ids:
            return None
        return cls.of(params.logprobs, request.config.vocab_size)

    @classmethod
    def room(cls, config: SamplerConfig) -> Self:
        return cls.of(config.max_logprobs, config.vocab_size)

    @classmethod
    def fit(cls, rows: Sequence[Self]) -> Self:
        return max(rows, key=lambda row: row.width)

    def padded(self, shapes: Self) -> Self:
        return type(self)(self.count, shapes.width)

    def describe(self) -> str:
        return f"room for {self.width}"


@flax.struct.dataclass
class ListedLogprobs(Feature):
    """Asks for some ids, padded with -1."""

    ids: Any

    field = pin = "logprob_token_ids"
    limit = "max_logprob_token_ids"

    @classmethod
    def pack(cls, request: Request) -> Self | None:
        ids = request.params.logprob_token_ids
        return cls(feature.ids(ids)) if ids else None

    @classmethod
    def room(cls, config: SamplerConfig) -> Self | None:
        return (
            cls(feature.room_for_ids(config.max_logprob_token_ids)) if config.max_logprob_token_ids else None
        )

    @classmethod
    def fit(cls, rows: Sequence[Self]) -> Self:
        return max(rows, key=lambda row: len(row.ids))


def width(top: TopLogprobs | None, listed: ListedLogprobs | None) -> int:
    """The number of columns after the chosen token's."""
    return max(top.width if top else 0, len(listed.ids) if listed else 0)


def nothing(width: int) -> Logprobs:
    """Columns that nobody asked for."""
    return Logprobs(
        jnp.full(width, PAD, jnp.int32), jnp.full(width, -jnp.inf, jnp.float32), jnp.zeros(width, jnp.int32)
    )


def scorer(row: Row, temperature: jax.Array, normalize: bool) -> Callable[[jax.Array], jax.Array]:
    """The function from a row's logits to their reported values."""
    if not normalize:
        return lambda logits: logits / temperature
    top = row.first.logit
    log_total = jnp.log(row.shard.sum(jnp.exp((row.read_all().logit - top) / temperature).sum()))
    return lambda logits: (logits - top) / temperature - log_total


def report(
    row: Row,
    token_id: jax.Array,
    score: Callable[[jax.Array], jax.Array],
    top: TopLogprobs | None,
    listed: ListedLogprobs | None,
) -> Logprobs:
    """The chosen token's column, and then a row's listed ids if it has any, or else its top tokens."""
    columns = nothing(width(top, listed))
    if top is not None and top.width:
        # A pin may have room for every logprob, which takes a sort. A row that asks for few does without.
        few = min(top.width, HEAD)
        columns = row.when(
            top.count > 0, lambda row: _top(row, top.count, few, columns), columns, likely=True
        )
        if top.width > few:
            columns = row.when(top.count > few, lambda row: _top(row, top.count, top.width, columns), columns)
    if listed is not None:
        columns = _listed(row, listed.ids, columns)

    chosen = row.find(token_id)
    known = jnp.where(columns.token_ids == token_id, columns.ranks, 0).max(initial=0)
    first = Logprobs(token_id, chosen.logit, row.when(known == 0, lambda row: rank(row, chosen) + 1, known))
    columns = jax.tree.map(lambda one, rest: jnp.concatenate([one[None], rest]), first, columns)
    return Logprobs(columns.token_ids, score(columns.values), columns.ranks)


def _top(row: Row, count: jax.Array, width: int, columns: Logprobs) -> Logprobs:
    head, ranks = row.head(width), jnp.arange(1, width + 1, dtype=jnp.int32)
    top = select(
        (ranks <= count) & (head.logit > -jnp.inf), Logprobs(head.id, head.logit, ranks), nothing(width)
    )
    return jax.tree.map(lambda old, new: old.at[:width].set(new), columns, top)


def _listed(row: Row, ids: jax.Array, columns: Logprobs) -> Logprobs:
    """Each rank takes a pass over the row, so only as many are made as the row has ids."""

    def score_next(row: Row, state: tuple[jax.Array, Logprobs]) -> tuple[jax.Array, Logprobs]:
        place, columns = state
        token = row.find(ids[place])
        column = Logprobs(token.id, token.logit, rank(row, token) + 1)
        return place + 1, jax.tree.map(lambda old, new: old.at[place].set(new), columns, column)

    count = (ids != PAD).sum(dtype=jnp.int32)
    return row.repeat(lambda state: state[0] < count, score_next, (jnp.int32(0), columns))[1]
