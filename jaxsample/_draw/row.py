"""One row of logits, read by blocks, with the control flow that suits its schedule."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxsample._draw.arithmetic import flush, widen
from jaxsample._draw.blocks import block_maxima, read_blocks, read_rows
from jaxsample._draw.manual_axes import vary_like
from jaxsample._draw.schedule import Schedule, select, take
from jaxsample._draw.shard import BLOCK, NO_ID, Shard

T = TypeVar("T")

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


def first_token(table: jax.Array, index: jax.Array, maxima: jax.Array, shard: Shard) -> Token:
    """Rank 0 of one row of a table."""
    top, tokens = shard.max(maxima.max()), _read(table, index, lax.argmax(maxima, 0, jnp.int32)[None], shard)
    return Token(top, shard.min(lowest(tokens.id, tokens.logit == top)))


@dataclasses.dataclass(frozen=True)
class Row:
    """A row of logits, and the maxima of its blocks. Most work reads a few blocks and never copies the row.

    Attributes:
        table: Aligned logits `[R, W]`, as they were given.
        index: Which row of the table this is.
        whole: That row `[W]`, if it is at hand without a copy.
        maxima: float32 `[num_blocks]`.
        first: Rank 0. Its logit is +inf if the row holds NaN or +inf, and -inf if nothing is left.
        shard: Which ids the columns are.
        schedule: How this row shares the device with others.
        active: Whether the result is wanted. In lockstep a row also runs branches that only others need,
            and this flag keeps it from prolonging them.
    """

    table: jax.Array
    index: jax.Array
    whole: jax.Array | None
    maxima: jax.Array
    first: Token
    shard: Shard
    schedule: Schedule
    active: jax.Array

    @classmethod
    def of(cls, logits: jax.Array, shard: Shard, schedule: Schedule, active: jax.Array) -> Self:
        """Makes a row from aligned logits `[W]`."""
        table, index = logits[None], jnp.int32(0)
        maxima = block_maxima(table, shard)[0]
        return cls(
            table, index, logits, maxima, first_token(table, index, maxima, shard), shard, schedule, active
        )

    def with_logits(self, logits: jax.Array) -> "Row":
        return Row.of(vary_like(logits, self.table), self.shard, self.schedule, self.active)

    def only_if(self, wanted: jax.Array) -> "Row":
        return dataclasses.replace(self, active=self.active & wanted)

    def when(
        self,
        wanted: jax.Array | bool,
        f: Callable[["Row"], T],
        otherwise: T,
        *,
        likely: bool = False,
        is_neutral: bool = False,
    ) -> T:
        """`f(self)` if it is wanted, else `otherwise`. A Python bool decides while tracing.

        If it is `likely` that some row wants it, lockstep does without a branch, which makes a GPU wait. If
        `f` `is_neutral`, it returns `otherwise` for an inactive row, and lockstep need not select.
        """
        if isinstance(wanted, bool):
            return f(self) if wanted else otherwise
        row, otherwise = self.only_if(wanted), vary_like(otherwise, self.table)

        def run() -> T:
            result = vary_like(f(row), self.table)
            return (
                select(row.active, result, otherwise) if self.schedule.lockstep and not is_neutral else result
            )

        if likely and self.schedule.lockstep:
            return run()
        return lax.cond(self.schedule.some_row(row.active), run, lambda: otherwise)

    def either(self, needed: jax.Array, general: Callable[["Row"], T], simple: Callable[["Row"], T]) -> T:
        """`general(self)`, which is right for any row, if it is needed; else `simple(self)`."""
        return lax.cond(
            self.schedule.some_row(self.active & needed),
            lambda: vary_like(general(self), self.table),
            lambda: vary_like(simple(self), self.table),
        )

    def repeat(
        self, unfinished: Callable[[T], jax.Array], f: Callable[["Row", T], T], state: T, likely: bool = False
    ) -> T:
        """`while unfinished(state): state = f(self, state)`. The first trip may be `likely`, as in `when`."""

        def body(state: T) -> T:
            if not self.schedule.lockstep:
                return vary_like(f(self, state), self.table)
            row = self.only_if(unfinished(state))
            return vary_like(select(row.active, f(row, state), state), self.table)

        def condition(state: T) -> jax.Array:
            return self.schedule.some_row(self.active & unfinished(state))

        state = vary_like(state, self.table)
        return lax.while_loop(condition, body, body(state) if likely and self.schedule.lockstep else state)

    def read(self, blocks: jax.Array) -> Token:
        """The tokens `[n, BLOCK]` of some of this shard's blocks `[n]`."""
        return _read(self.table, self.index, blocks, self.shard)

    def read_all(self) -> Token:
        """All of this shard's tokens, `[W]`."""
        ids = self.shard.ids(self.table.shape[1])
        logits = read_rows(self.table, self.index) if self.whole is None else widen(self.whole)
        return Token(self.shard.mask(flush(logits), ids), ids)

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
