"""One row of logits, read by blocks."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxsample._draw.arithmetic import flush, widen
from jaxsample._draw.branching import take
from jaxsample._draw.manual_axes import vary_like
from jaxsample._draw.shard import BLOCK, NO_ID, Shard
from jaxsample._draw.xla.blocks import block_maxima, read_blocks

_GROUP = 16  # Two selections among few tokens are quicker than one among many.


class Token(NamedTuple):
    """A place in the order of tokens: logit falling, then id rising. The fields may be arrays."""

    logit: jax.Array
    id: jax.Array

    @jax.jit
    def is_before(self, other: "Token") -> jax.Array:
        return (self.logit > other.logit) | ((self.logit == other.logit) & (self.id < other.id))


def lowest(ids: jax.Array, where: jax.Array) -> jax.Array:
    """The lowest of the ids at which `where` holds, or `NO_ID`."""
    return jnp.where(where, ids, NO_ID).min()


@functools.partial(jax.jit, static_argnames="shard")
def _read(table: jax.Array, index: jax.Array, blocks: jax.Array, shard: Shard) -> Token:
    ids = (shard.first_block + blocks[:, None]) * BLOCK + jnp.arange(BLOCK, dtype=jnp.int32)[None]
    return Token(shard.mask(flush(read_blocks(table, index, blocks)), ids), ids)


def _first_token(table: jax.Array, index: jax.Array, maxima: jax.Array, shard: Shard) -> Token:
    top, tokens = shard.max(maxima.max()), _read(table, index, lax.argmax(maxima, 0, jnp.int32)[None], shard)
    return Token(top, shard.min(lowest(tokens.id, tokens.logit == top)))


class Survey(NamedTuple):
    """What one pass over the logits finds. For a batch, each field has a first axis `[R]`.

    Attributes:
        logits: The aligned row `[W]`, in the dtype that it was given in.
        maxima: float32 `[num_blocks]`: each block's greatest logit.
        first: Rank 0. Its logit is +inf if the row holds NaN or +inf, and -inf if nothing is left.
    """

    logits: jax.Array
    maxima: jax.Array
    first: Token

    @classmethod
    def of(cls, logits: jax.Array, shard: Shard) -> Self:
        """Surveys a shard's columns, `[R, width]`."""
        return cls.of_aligned(shard.align(logits), shard)

    @classmethod
    def of_aligned(cls, table: jax.Array, shard: Shard) -> Self:
        maxima, indices = block_maxima(table, shard), jnp.arange(len(table), dtype=jnp.int32)
        return cls(
            table, maxima, jax.vmap(lambda i, own: _first_token(table, i, own, shard))(indices, maxima)
        )


@dataclasses.dataclass(frozen=True)
class Row:
    """A row of logits. Most work reads a few of its blocks from the batch's table, and never copies it.

    Attributes:
        table: Aligned logits `[R, W]`.
        index: Which row of the table this is.
        survey: The row's own part of the table's survey.
        shard: Which ids the columns are.
        active: Whether the result is wanted; see `lockstep`.
    """

    table: jax.Array
    index: jax.Array
    survey: Survey
    shard: Shard
    active: jax.Array

    @property
    def maxima(self) -> jax.Array:
        return self.survey.maxima

    @property
    def first(self) -> Token:
        return self.survey.first

    def with_logits(self, logits: jax.Array) -> "Row":
        """This row with other aligned logits, `[W]`."""
        table = vary_like(logits, self.table)[None]
        survey = jax.tree.map(lambda x: x[0], Survey.of_aligned(table, self.shard))
        return Row(table, jnp.int32(0), survey, self.shard, self.active)

    def only_if(self, wanted: jax.Array) -> "Row":
        return dataclasses.replace(self, active=self.active & wanted)

    def read(self, blocks: jax.Array) -> Token:
        """The tokens `[n, BLOCK]` of some of this shard's blocks `[n]`."""
        return _read(self.table, self.index, blocks, self.shard)

    def read_all(self) -> Token:
        """All of this shard's tokens, `[W]`."""
        ids = self.shard.aligned_ids()
        return Token(self.shard.mask(flush(widen(self.survey.logits)), ids), ids)

    def find(self, token_id: jax.Array) -> Token:
        """The token with this id."""
        block = jnp.clip((token_id >> 7) - self.shard.first_block, 0, len(self.maxima) - 1)
        tokens = self.read(block[None])
        return Token(self.shard.max(jnp.where(tokens.id == token_id, tokens.logit, -jnp.inf).max()), token_id)

    def head(self, count: int) -> Token:
        """The first `count` tokens in order. They lie in the `count` first blocks."""
        tokens = _narrow(self.maxima, self.read, count) if count < len(self.maxima) else self.read_all()
        if _GROUP < count < tokens.id.size // _GROUP:
            groups = jax.tree.map(lambda x: x.reshape(-1, _GROUP), tokens)
            tokens = _narrow(groups.logit.max(-1), functools.partial(take, groups), count)
        tokens = _first(tokens, count)
        return _first_of_shards(tokens, count, self.shard) if self.shard.axes else tokens


def top_k(x: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """`lax.top_k`. The barrier keeps a slice of its result from turning it into a full sort."""
    values, places = lax.top_k(x, count)
    # One barrier around both crashes XLA's compiler when the program is sharded.
    return lax.optimization_barrier(values), lax.optimization_barrier(places)


def _narrow(maxima: jax.Array, read: Callable[[jax.Array], Token], count: int) -> Token:
    """The `count` best groups of consecutive ids, in id order. The `count` first tokens lie in them."""
    best, groups = top_k(maxima, count)
    logits, ids = read(jnp.sort(groups))
    return Token(jnp.where(logits >= best[-1], logits, -jnp.inf), ids)  # That spares a CPU's heap some work.


@functools.partial(jax.jit, static_argnames="count")
def _first(tokens: Token, count: int) -> Token:
    """The first `count` of some tokens, among which equal logits stand in the order of their ids."""
    logits, places = top_k(tokens.logit.reshape(-1), min(count, tokens.id.size))
    return Token(logits, take(tokens.id.reshape(-1), places))


def _first_of_shards(own: Token, count: int, shard: Shard) -> Token:
    """Merges the shards' heads. Every shard's logits travel, but only the ids that are chosen."""
    logits, places = top_k(shard.gather(own.logit).reshape(-1), count)
    places -= lax.axis_index(shard.axes) * len(own.id)
    ids = own.id.at[places].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return Token(logits, shard.sum(ids))
