"""Reading one row inside the kernel: by tiles, by single blocks, or from a copy of its best blocks."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsample._core.arithmetic import flush
from jaxsample._core.branching import select
from jaxsample._kernels.depth import BLOCK, Weight
from jaxsample._kernels.rules.exact_sum import digits_of
from jaxsample._kernels.rules.row import FLOAT_MAX, INT_MIN, Reduction
from jaxsample._kernels.rules.tokens import INF, NO_ID, ONE, ZERO, Token

T = TypeVar("T")
# A Pallas reference: memory that is read with `ref[index]`, and written by assigning to that.
Ref = Any

TILE = 32  # The blocks that a pass reads at once.
SMALL_TILE = 8  # For a pass with much arithmetic, which takes many registers and is unrolled over the tile.
MIN_WIDTH = TILE * BLOCK
MAX_GATHERED = 128  # The blocks that fit in on-chip memory.
WARPS = 4  # A program works on this many blocks side by side.
_LOADS_IN_FLIGHT = 8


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


class View(NamedTuple):
    """The blocks from `start` to `stop`, of the row or of those that were gathered from it."""

    is_gathered: Any
    start: Any
    stop: Any


class Head(NamedTuple):
    """The blocks that were gathered: how many, and a place before which they hold every token."""

    size: Any
    complete_until: Token


def window(ref: Ref, start: Any, size: int) -> Ref:
    return ref.at[jax.ds(start, size)]


@dataclasses.dataclass(frozen=True)
class Row:
    """A row in device memory, of at least `MIN_WIDTH` columns. It is a `rules.row.Row` over its `view`.

    No read goes past the row's end. One that would is moved back, and the ids that it repeats get -inf.
    """

    logits: Ref
    vocab_size: int
    scratch: Scratch
    layouts: Layouts
    view: View
    tile: int = TILE

    @classmethod
    def of(cls, logits: Ref, vocab_size: int, scratch: Scratch, layouts: Layouts) -> Self:
        return cls(logits, vocab_size, scratch, layouts, View(False, ZERO, np.int32(-(-vocab_size // BLOCK))))

    @property
    def num_blocks(self) -> int:
        return -(-self.vocab_size // BLOCK)

    def over(self, view: View) -> Self:
        return dataclasses.replace(self, view=view)

    def in_small_tiles(self) -> Self:
        return dataclasses.replace(self, tile=SMALL_TILE)

    def whole(self, logits: Ref | None = None) -> Self:
        """All of this row, or of another that is as wide."""
        return self.of(self.logits if logits is None else logits, self.vocab_size, self.scratch, self.layouts)

    def view_of(self, head: Head, is_enough: jax.Array) -> View:
        """The gathered blocks if they are enough, or else the whole row."""
        return View(is_enough, ZERO, jnp.where(is_enough, head.size, np.int32(self.num_blocks)))

    def record_maxima(self) -> Token:
        """Records each block's greatest logit, and gives the first token. NaN counts as +inf."""

        def healthy(logits: jax.Array) -> jax.Array:
            return jnp.where(logits < INF, logits, INF)

        whole_blocks = self.vocab_size // BLOCK

        def record_tile(tile: jax.Array, _: None) -> None:
            start = jnp.minimum(tile * TILE, np.int32(self._span // BLOCK - TILE))
            logits = self.layouts.load(window(self.logits, start * BLOCK, TILE * BLOCK), (TILE, BLOCK))
            maxima = lax.reduce_max(healthy(logits.astype(np.float32)), (1,))
            window(self.scratch.maxima, start, TILE)[...] = maxima

        lax.fori_loop(ZERO, np.int32(-(-whole_blocks // TILE)), record_tile, None)
        if whole_blocks < self.num_blocks:
            self.scratch.maxima[whole_blocks] = FLOAT_MAX(healthy(self.block(np.int32(whole_blocks)).logit))
        top, block = _best(self.maxima())
        tokens = self.block(block)
        return Token(top, INT_MIN(jnp.where(tokens.logit == top, tokens.id, NO_ID)))

    def maxima(self) -> Token:
        """For each block, its greatest logit and its number, from the last `record_maxima`."""
        shape = self.scratch.maxima.shape
        blocks, maxima = self._iota(shape, 0), self.layouts.load(self.scratch.maxima, shape)
        return Token(jnp.where(blocks < self.num_blocks, flush(maxima), -INF), blocks)

    def find(self, token_id: jax.Array) -> Token:
        return Token(flush(self.logits[token_id].astype(np.float32)), token_id)

    def block(self, block: Any) -> Token:
        return self._read(block, (BLOCK,))

    def gather(self, count: Any, is_wanted: Callable[[Token], jax.Array]) -> Head:
        """Copies the `count` best blocks on chip, which hold at least the first `count` tokens.

        They are chosen from the maxima alone, so no load waits for an earlier one. It stops early at
        `MAX_GATHERED`, or at a place in the order that is not wanted. No later place may be wanted either.
        """
        maxima, blocks = self.maxima()
        count = jnp.minimum(count, np.int32(MAX_GATHERED))

        def start_of(block: Token) -> Token:
            return Token(block.logit, block.id * BLOCK)

        def choose(state: tuple[jax.Array, jax.Array, Token]) -> tuple[jax.Array, jax.Array, Token]:
            size, left, best = state
            self.scratch.blocks[size] = best.id
            left = jnp.where(blocks == best.id, -INF, left)
            return size + ONE, left, _best(Token(left, blocks))

        size, _, passed_over = lax.while_loop(
            lambda state: (state[0] < count) & is_wanted(start_of(state[2])),
            choose,
            (ZERO, maxima, _best(Token(maxima, blocks))),
        )

        def copy(group: jax.Array, _: None) -> None:
            slots = [jnp.minimum(group * _LOADS_IN_FLIGHT + i, size - ONE) for i in range(_LOADS_IN_FLIGHT)]
            loaded = [self.block(self.scratch.blocks[slot]).logit for slot in slots]
            for slot, logits in zip(slots, loaded, strict=True):
                window(self.scratch.gathered, slot * BLOCK, BLOCK)[...] = logits

        lax.fori_loop(ZERO, _steps(size, _LOADS_IN_FLIGHT), copy, None)
        return Head(size, start_of(passed_over))

    def fold(self, step: Callable[[T, Token], T], initial: T) -> T:
        """Folds over the view's tokens, `[tile, BLOCK]` at a time. Spare places have -inf and `NO_ID`."""
        view, tile = self.view, self.tile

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

    def fold_beside(self, other: Self, step: Callable[[T, Token, Token], T], initial: T) -> T:
        """Folds over the whole of two rows together."""

        def fold_tile(index: jax.Array, carry: T) -> T:
            return step(carry, *(row._read(index * TILE, (TILE, BLOCK)) for row in (self, other)))

        return lax.fori_loop(ZERO, _steps(np.int32(self.num_blocks), TILE), fold_tile, initial)

    def reduce(self, terms: Callable[[Token], tuple[Any, ...]], *reductions: Reduction) -> tuple[Any, ...]:
        def parts(tokens: Token) -> tuple[Any, ...]:
            return tuple(digits_of(term) if isinstance(term, Weight) else term for term in terms(tokens))

        def each(f: Callable[..., jax.Array], *trees: tuple[Any, ...]) -> tuple[Any, ...]:
            groups = zip(reductions, *trees, strict=True)
            return tuple(jax.tree.map(functools.partial(f, reduction), *own) for reduction, *own in groups)

        def start(reduction: Reduction, _: object) -> jax.Array:
            return self.layouts.assign(jnp.full((WARPS, BLOCK), reduction.identity))

        def add(reduction: Reduction, total: jax.Array, part: jax.Array) -> jax.Array:
            # Threads exchange nothing until the end.
            return reduction.combine(total, reduction.along(part.reshape(-1, WARPS, BLOCK), (0,)))

        initial = each(start, jax.eval_shape(parts, Token(INF, ZERO)))
        return each(Reduction.__call__, self.fold(lambda totals, x: each(add, totals, parts(x)), initial))

    def remember(self, f: Callable[[Token], T]) -> Callable[[Token], T]:
        return f

    def bisect(self, search: Callable[[int], T]) -> T:
        return search(1)

    def when(self, is_wanted: jax.Array, f: Callable[[], T], otherwise: T) -> T:
        return lax.cond(is_wanted, f, lambda: otherwise)

    def is_listed(self, ids: jax.Array, listed: Ref) -> jax.Array:
        def compare(index: jax.Array, least: jax.Array) -> jax.Array:
            return jnp.minimum(least, jnp.abs(ids - listed[index]))

        return lax.fori_loop(ZERO, np.int32(listed.shape[0]), compare, ids + ONE) == 0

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
