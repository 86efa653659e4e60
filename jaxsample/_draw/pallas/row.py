"""Reading one row inside the kernel: by tiles, by single blocks, or from a copy of its best blocks."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxsample._draw.arithmetic import flush
from jaxsample._draw.shard import BLOCK

T = TypeVar("T")
# A Pallas reference: memory that is read with `ref[index]`, and written by assigning to that.
Ref = Any

TILE = 32  # The blocks that a pass reads at once.
MIN_WIDTH = TILE * BLOCK
MAX_GATHERED = 128  # The blocks that fit in on-chip memory.
WARPS = 4  # A program works on this many blocks side by side.
_LOADS_IN_FLIGHT = 8

INF = np.float32(np.inf)
# A kernel cannot close over a JAX array, so NumPy's scalars stand in for constants.
ZERO, ONE = cast(jax.Array, np.int32(0)), cast(jax.Array, np.int32(1))
NO_ID = np.int32(2**30)


class Layouts(Protocol):
    """How a launcher spreads arrays over its threads. It changes no value."""

    def assign(self, x: jax.Array) -> jax.Array:
        """Gives a layout to a new array, `[n * BLOCK]` or `[n * WARPS, BLOCK]`."""

    def load(self, ref: Ref, shape: tuple[int, ...]) -> jax.Array:
        """Reads a whole reference as an array of one of those shapes."""

    def load_column(self, ref: Ref) -> jax.Array:
        """Reads a reference `[n * WARPS]`, and repeats it to `[n * WARPS, BLOCK]`."""


class Scratch(NamedTuple):
    """A program's on-chip memory.

    Attributes:
        maxima: float32 `[blocks]`: each block's greatest logit.
        blocks: int32 `[MAX_GATHERED]`: the numbers of the gathered blocks.
        gathered: float32 `[MAX_GATHERED * BLOCK]`: their logits.
    """

    maxima: Ref
    blocks: Ref
    gathered: Ref

    @classmethod
    def types(cls, vocab_size: int) -> Self:
        return cls(
            jax.ShapeDtypeStruct((-(-vocab_size // BLOCK**2) * BLOCK,), np.float32),
            jax.ShapeDtypeStruct((MAX_GATHERED,), np.int32),
            jax.ShapeDtypeStruct((MAX_GATHERED * BLOCK,), np.float32),
        )


class Token(NamedTuple):
    """One token or an array of them. Tokens are ordered by falling logit, and then by rising id."""

    logit: Any
    id: Any

    def is_before(self, other: "Token") -> jax.Array:
        return (self.logit > other.logit) | ((self.logit == other.logit) & (self.id < other.id))


# The tokens before this one are all those above -inf.
END = Token(-INF, ZERO)


class View(NamedTuple):
    """The blocks from `start` to `stop`, of the row or of those that were gathered from it."""

    is_gathered: Any
    start: Any
    stop: Any


class Head(NamedTuple):
    """The blocks that were gathered: how many, and a place before which they hold every token."""

    size: Any
    horizon: Token


class Reduction(NamedTuple):
    combine: Callable[[jax.Array, jax.Array], jax.Array]
    along: Callable[[jax.Array, tuple[int, ...]], jax.Array]
    identity: ArrayLike

    def __call__(self, x: jax.Array) -> jax.Array:
        """Reduces to a scalar, one axis at a time, as Mosaic GPU requires."""
        while x.ndim:
            x = self.along(x, (x.ndim - 1,))
        return x


INT_SUM = Reduction(jnp.add, lax.reduce_sum, ZERO)
INT_MIN = Reduction(jnp.minimum, lax.reduce_min, np.int32(2**31 - 1))
INT_MAX = Reduction(jnp.maximum, lax.reduce_max, np.int32(-(2**31)))
FLOAT_SUM = Reduction(jnp.add, lax.reduce_sum, np.float32(0))
FLOAT_MIN = Reduction(jnp.minimum, lax.reduce_min, INF)
FLOAT_MAX = Reduction(jnp.maximum, lax.reduce_max, -INF)


def select(condition: jax.Array, if_true: T, if_false: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def window(ref: Ref, start: Any, size: int) -> Ref:
    return ref.at[jax.ds(start, size)]


@dataclasses.dataclass(frozen=True)
class Row:
    """A row in device memory, of at least `MIN_WIDTH` columns.

    No read goes past the row's end. One that would is moved back, and the ids that it repeats get -inf.
    """

    logits: Ref
    vocab_size: int
    scratch: Scratch
    layouts: Layouts

    @property
    def num_blocks(self) -> int:
        return -(-self.vocab_size // BLOCK)

    @property
    def whole(self) -> View:
        return View(False, ZERO, np.int32(self.num_blocks))

    def view(self, head: Head, is_enough: jax.Array) -> View:
        """The gathered blocks if they are enough, or else the whole row."""
        return View(is_enough, ZERO, jnp.where(is_enough, head.size, self.whole.stop))

    def survey(self) -> Token:
        """Records each block's greatest logit, and gives the first token. NaN counts as +inf."""

        def healthy(logits: jax.Array) -> jax.Array:
            return jnp.where(logits < INF, logits, INF)

        whole_blocks = self.vocab_size // BLOCK

        def survey_tile(tile: jax.Array, _: None) -> None:
            start = jnp.minimum(tile * TILE, np.int32(self._span // BLOCK - TILE))
            logits = self.layouts.load(window(self.logits, start * BLOCK, TILE * BLOCK), (TILE, BLOCK))
            maxima = lax.reduce_max(healthy(logits.astype(np.float32)), (1,))
            window(self.scratch.maxima, start, TILE)[...] = maxima

        lax.fori_loop(ZERO, np.int32(-(-whole_blocks // TILE)), survey_tile, None)
        if whole_blocks < self.num_blocks:
            self.scratch.maxima[whole_blocks] = FLOAT_MAX(healthy(self.block(np.int32(whole_blocks)).logit))
        top, block = _best(self.maxima())
        tokens = self.block(block)
        return Token(top, INT_MIN(jnp.where(tokens.logit == top, tokens.id, NO_ID)))

    def maxima(self) -> Token:
        """For each block, its greatest logit and its number, from the last `survey`."""
        shape = self.scratch.maxima.shape
        blocks, maxima = self._iota(shape, 0), self.layouts.load(self.scratch.maxima, shape)
        return Token(jnp.where(blocks < self.num_blocks, flush(maxima), -INF), blocks)

    def logit_of(self, token_id: jax.Array) -> jax.Array:
        return flush(self.logits[token_id].astype(np.float32))

    def block(self, block: Any) -> Token:
        return self._read(block, (BLOCK,))

    def gather(self, count: Any) -> Head:
        """Copies the `count` best blocks on chip, which hold at least the first `count` tokens.

        They are chosen from the maxima alone, so no load waits for an earlier one. Blocks that hold only -inf
        are left out, and so are those past `MAX_GATHERED`.
        """
        maxima, blocks = self.maxima()
        count = jnp.minimum(count, np.int32(MAX_GATHERED))

        def choose(state: tuple[jax.Array, jax.Array, Token]) -> tuple[jax.Array, jax.Array, Token]:
            size, left, best = state
            self.scratch.blocks[size] = best.id
            left = jnp.where(blocks == best.id, -INF, left)
            return size + ONE, left, _best(Token(left, blocks))

        size, _, passed_over = lax.while_loop(
            lambda state: (state[0] < count) & (state[2].logit > -INF),
            choose,
            (ZERO, maxima, _best(Token(maxima, blocks))),
        )

        def copy(group: jax.Array, _: None) -> None:
            slots = [jnp.minimum(group * _LOADS_IN_FLIGHT + i, size - ONE) for i in range(_LOADS_IN_FLIGHT)]
            loaded = [self.block(self.scratch.blocks[slot]).logit for slot in slots]
            for slot, logits in zip(slots, loaded, strict=True):
                window(self.scratch.gathered, slot * BLOCK, BLOCK)[...] = logits

        lax.fori_loop(ZERO, _steps(size, _LOADS_IN_FLIGHT), copy, None)
        return Head(size, Token(passed_over.logit, passed_over.id * BLOCK))

    def fold(self, view: View, step: Callable[[T, Token], T], initial: T, tile: int = TILE) -> T:
        """Folds over a view's tokens, `[tile, BLOCK]` at a time. Spare places have -inf and `NO_ID`."""

        def fold_tile(index: jax.Array, carry: T) -> T:
            start = view.start + index * tile
            if view.is_gathered is True:
                return step(carry, self._read_gathered(start, view.stop, tile))
            if view.is_gathered is False:
                return step(carry, self._read(start, (tile, BLOCK)))
            tokens = lax.cond(
                view.is_gathered,
                lambda: self._read_gathered(start, view.stop, tile),
                lambda: self._read(start, (tile, BLOCK)),
            )
            return step(carry, tokens)

        return lax.fori_loop(ZERO, _steps(view.stop - view.start, tile), fold_tile, initial)

    def reduce(
        self, view: View, terms: Callable[[Token], tuple[jax.Array, ...]], *reductions: Reduction
    ) -> tuple[jax.Array, ...]:
        """Reduces each of some functions of a view's tokens, in one pass."""

        def add(totals: list[jax.Array], tokens: Token) -> list[jax.Array]:
            # Threads exchange nothing until the end.
            return [
                reduction.combine(total, reduction.along(term.reshape(-1, WARPS, BLOCK), (0,)))
                for reduction, total, term in zip(reductions, totals, terms(tokens), strict=True)
            ]

        initial = [self.layouts.assign(jnp.full((WARPS, BLOCK), each.identity)) for each in reductions]
        totals = self.fold(view, add, initial)
        return tuple(reduction(total) for reduction, total in zip(reductions, totals, strict=True))

    @property
    def _span(self) -> int:
        """The columns that may be read."""
        return max(self.vocab_size, MIN_WIDTH)

    def _iota(self, shape: tuple[int, ...], axis: int) -> jax.Array:
        return self.layouts.assign(lax.broadcasted_iota(np.int32, shape, axis))

    def _read(self, block: Any, shape: tuple[int, ...]) -> Token:
        size = int(np.prod(shape))
        start = jnp.minimum(block * BLOCK, np.int32(self._span - size))
        logits = flush(self.layouts.load(window(self.logits, start, size), shape).astype(np.float32))
        ids = start + self._iota(shape, len(shape) - 1)
        if len(shape) == 2:
            ids += self._iota(shape, 0) * BLOCK
        if self.vocab_size % size == 0:
            return Token(logits, ids)
        return select(
            (ids >= block * BLOCK) & (ids < self.vocab_size), Token(logits, ids), Token(-INF, NO_ID)
        )

    def _read_gathered(self, slot: jax.Array, stop: jax.Array, tile: int) -> Token:
        shape = (tile, BLOCK)
        logits = self.layouts.load(window(self.scratch.gathered, slot * BLOCK, tile * BLOCK), shape)
        blocks = self.layouts.load_column(window(self.scratch.blocks, slot, tile))
        ids = jnp.minimum(blocks * BLOCK, np.int32(self._span - BLOCK)) + self._iota(shape, 1)
        return select(slot + self._iota(shape, 0) < stop, Token(logits, ids), Token(-INF, NO_ID))


def _best(tokens: Token) -> Token:
    top = FLOAT_MAX(tokens.logit)
    return Token(top, INT_MIN(jnp.where(tokens.logit == top, tokens.id, NO_ID)))


def _steps(count: Any, size: int) -> jax.Array:
    """`ceil(count / size)`, for a power of two."""
    return (count + np.int32(size - 1)) >> np.int32(size.bit_length() - 1)
