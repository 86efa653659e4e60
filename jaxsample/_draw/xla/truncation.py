"""Where top-k and top-p cut a row. Each keeps a prefix of the order, so a cut is one `Token`: its end."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._draw.arithmetic import flush, from_bits, to_bits
from jaxsample._draw.branching import select
from jaxsample._draw.filters import ALL_MASS, Filters, Weight, mass
from jaxsample._draw.manual_axes import vary_like
from jaxsample._draw.shard import BLOCK, Shard
from jaxsample._draw.xla import exact_sum
from jaxsample._draw.xla.blocks import sum_blocks
from jaxsample._draw.xla.lockstep import when
from jaxsample._draw.xla.row import Row, Token

# A top-k up to this size is served from the head of the row. Any other is exact too, by another way.
HEAD = 64

# The end of a prefix that holds every token but those at -inf.
NO_END = Token(np.float32(-np.inf), np.int32(0))  # type: ignore[arg-type]

# A share of a row's mass in floats is within this of the exact one. At 2**20 ids each of its two sums errs
# by at most 8,320 additions of 2**-24, 1e-5 for the exponentials, and 1e-6 that the integers round away.
_FLOAT_SUM_ERROR = np.float32(2.0**-9)


@dataclasses.dataclass(frozen=True)
class Truncation:
    """A row's filters.

    Attributes:
        filters: The row's temperature and filters.
        first: Its rank 0.
    """

    filters: Filters
    first: Token

    def depth(self, tokens: Token, end: Token = NO_END) -> jax.Array:
        """The tokens' depth; inf for those that min-p cuts, or that do not come before `end`."""
        depth = self.filters.depth(tokens.logit, self.first.logit)
        return depth if end is NO_END else jnp.where(tokens.is_before(end), depth, jnp.inf)

    @property
    def uses_head(self) -> jax.Array | bool:
        top_k = self.filters.top_k
        return False if top_k is None else (top_k > 0) & (top_k <= HEAD)

    @property
    def uses_large_top_k(self) -> jax.Array | bool:
        return False if self.filters.top_k is None else self.filters.top_k > HEAD

    @property
    def uses_top_p(self) -> jax.Array | bool:
        return False if self.filters.top_p is None else self.filters.top_p < ALL_MASS

    def kept_in_head(self, head: Token) -> jax.Array:
        """Which of the row's first `HEAD` tokens its filters keep, if it `uses_head`."""
        assert self.filters.top_k is not None
        kept = jnp.arange(HEAD, dtype=jnp.int32) < self.filters.top_k
        if self.filters.top_p is None:
            return kept
        sums = exact_sum.running_sums(mass(jnp.where(kept, self.depth(head), jnp.inf)))
        in_nucleus = self._in_nucleus(sums[:, :-1], sums[:, -1])
        return kept & (in_nucleus | ~self.uses_top_p)

    def _limit(self, total: jax.Array) -> jax.Array:
        assert self.filters.top_p is not None
        return nucleus_limit(total, self.filters.top_p)

    def _in_nucleus(self, before: jax.Array, total: jax.Array) -> jax.Array:
        return exact_sum.less(before, self._limit(total))

    def is_in_top_p(self, row: Row, token: Token, top_k_end: Token) -> jax.Array:
        """Whether top-p keeps a token, by one pass over the row in floats unless the call is close."""
        assert self.filters.top_p is not None

        def exactly(row: Row) -> jax.Array:
            tokens = row.read_all()
            masses = mass(self.depth(tokens, top_k_end))
            before = exact_sum.total(exact_sum.restrict(masses, tokens.is_before(token)), row.shard)
            return self._in_nucleus(before, exact_sum.total(masses, row.shard))

        with jax.named_scope("filter"):
            tokens = row.read_all()
            masses = jnp.exp2(-self.depth(tokens, top_k_end))
            before, total = (
                row.shard.sum(jax.lax.optimization_barrier(part.reshape(-1, BLOCK).sum(-1)).sum())
                for part in (jnp.where(tokens.is_before(token), masses, np.float32(0)), masses)
            )
            excess = before / total - self.filters.top_p.astype(jnp.float32) / ALL_MASS
        return when(row, jnp.abs(excess) <= _FLOAT_SUM_ERROR, exactly, excess < 0)

    def large_top_k_end(self, row: Row) -> Token:
        assert self.filters.top_k is not None
        logits = row.read_all().logit
        ones = (logits > -jnp.inf).astype(jnp.int32)
        return search(logits, (jnp.zeros_like(ones), ones), exact_sum.of_count(self.filters.top_k), row.shard)

    def end(self, row: Row) -> Token:
        """The first place in the order that top-k and top-p do not keep."""
        end = NO_END
        if self.filters.top_k is not None:
            end = when(row, self.uses_large_top_k, self.large_top_k_end, end)
        return when(row, self.uses_head | self.uses_top_p, lambda row: self._end_by_head(row, end), end)

    def _end_by_head(self, row: Row, top_k_end: Token) -> Token:
        head, end = row.head(HEAD), top_k_end
        if self.filters.top_k is not None:
            end = _after_last(head, self.kept_in_head(head))
        if self.filters.top_p is None:
            return end
        return when(row, ~jnp.asarray(self.uses_head), lambda row: self._top_p_end(row, head, top_k_end), end)

    def _top_p_end(self, row: Row, head: Token, top_k_end: Token) -> Token:
        masses = mass(self.depth(row.read_all(), top_k_end))
        limit = self._limit(exact_sum.total(masses, row.shard))
        kept = exact_sum.less(exact_sum.running_sums(mass(self.depth(head)))[:, :-1], limit)
        end = _after_last(head, kept)
        return when(row, kept[-1], lambda row: search(row.read_all().logit, masses, limit, row.shard), end)

    def kept(self, row: Row) -> Token:
        """The row's tokens, with the logits of those that any filter cuts at -inf."""
        tokens = row.read_all()
        kept = tokens.is_before(self.end(row)) & self.is_in_min_p(tokens)
        return Token(jnp.where(kept, tokens.logit, -jnp.inf), tokens.id)

    def is_in_min_p(self, tokens: Token) -> jax.Array | bool:
        return True if self.filters.max_depth is None else self.depth(tokens) <= self.filters.max_depth


def nucleus_limit(total: jax.Array, numerator: jax.Array) -> jax.Array:
    """Top-p keeps a token if the mass before it is less than this. It is not 0, so rank 0 is kept."""
    return exact_sum.fraction(total, numerator).at[0].add((numerator == 0).astype(jnp.int32))


def rank(row: Row, token: Token) -> jax.Array:
    """How many tokens come before this one."""
    tokens = row.read_all()
    before = tokens.is_before(token)
    if row.shard.axes:  # A neighbour's ids stand here at -inf, and would tie with a masked token.
        before &= row.shard.owns(tokens.id)
    return row.shard.sum(sum_blocks(before.astype(jnp.int32)).sum(dtype=jnp.int32))


def _after_last(head: Token, kept: jax.Array) -> Token:
    last = jnp.maximum((kept & (head.logit > -jnp.inf)).sum(dtype=jnp.int32) - 1, 0)
    return Token(head.logit[last], head.id[last] + 1)


def _in_order(bits: jax.Array) -> jax.Array:
    """Maps a float's bits to an integer that orders as the float does, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def search(logits: jax.Array, weight: Weight, limit: jax.Array, shard: Shard) -> Token:
    """The end of the tokens that have less than `limit` of weight before them, by bisection of the logit."""
    ordered = _in_order(to_bits(logits))

    def total_from(lowest: jax.Array) -> jax.Array:
        return exact_sum.total(exact_sum.restrict(weight, ordered >= lowest), shard)

    def halve(_: jax.Array, bounds: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        low, high = bounds
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        return select(exact_sum.less(total_from(middle), limit), (low, middle), (middle, high))

    infinity = _in_order(to_bits(jnp.float32(-jnp.inf))), to_bits(jnp.float32(jnp.inf))
    border, above = jax.lax.fori_loop(0, 32, halve, vary_like(infinity, (logits, weight, limit)))
    last = exact_sum.locate(exact_sum.restrict(weight, ordered == border), limit - total_from(above), shard)
    return Token(flush(from_bits(_in_order(border))), last + 1)
