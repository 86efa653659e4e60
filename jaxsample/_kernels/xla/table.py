"""A batch of logits, and the one pass over it that lets most later work read only a few blocks of a row."""

import dataclasses
import functools
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxsample._core.arithmetic import flush, widen
from jaxsample._core.branching import take
from jaxsample._kernels.depth import BLOCK
from jaxsample._kernels.rules.tokens import NO_ID, Token
from jaxsample._kernels.xla.blocks import block_maxima, gather, read_blocks, without_padding
from jaxsample._kernels.xla.row import ArrayRow
from jaxsample._kernels.xla.selection import first_tokens

# A row's head is its first tokens, up to so many. Most requests need no others.
HEAD = 64


@dataclasses.dataclass(frozen=True)
class Table:
    """The logits of `R` rows. Its methods that take an `index` are for one row, under `vmap`.

    Attributes:
        logits: `[S, W]` in whole blocks, in the dtype that they came in. Several rows may share one of them.
        vocab_size: Columns from here on are padding.
        index: int32 `[R]`: where each row's logits are.
        maxima: float32 `[R, blocks]`: each block's greatest logit, or +inf if it holds NaN.
        top: float32 `[R]`: the greatest of those, which is -inf if nothing is left.
    """

    logits: jax.Array
    vocab_size: int
    index: jax.Array
    maxima: jax.Array
    top: jax.Array

    @classmethod
    def of(cls, logits: jax.Array, vocab_size: int, num_rows: int) -> Self:
        """Row `r` reads the logits `r % S`."""
        logits = jnp.pad(logits, [(0, 0), (0, -logits.shape[1] % BLOCK)])
        index = jnp.arange(num_rows, dtype=jnp.int32) % len(logits)
        maxima = block_maxima(logits, vocab_size)
        maxima = maxima if num_rows == len(logits) else take(maxima, index)
        return cls(logits, vocab_size, index, maxima, maxima.max(1))

    def first(self) -> Token:
        """Each row's first token, `[R]`."""

        def first_id(index: jax.Array, maxima: jax.Array, top: jax.Array) -> jax.Array:
            tokens = self.read(index, lax.argmax(maxima, 0, jnp.int32)[None])
            return jnp.where(tokens.logit == top, tokens.id, NO_ID).min()

        return Token(self.top, jax.vmap(first_id)(self.index, self.maxima, self.top))

    def head(self, count: int = HEAD) -> Token:
        """Each row's first tokens in order, `[R, count]`."""

        def of_row(index: jax.Array, maxima: jax.Array) -> Token:
            return first_tokens(maxima, functools.partial(self.read, index), count)

        return jax.vmap(of_row)(self.index, self.maxima)

    def find(self, ids: jax.Array) -> Token:
        """The tokens with some ids `[R, n]`. Padding finds the logit of id 0."""
        logits = gather(self.logits, self.index[:, None], ids.clip(0, self.vocab_size - 1))
        return Token(flush(logits), ids)

    def read(self, index: jax.Array, blocks: jax.Array, size: int = BLOCK) -> Token:
        """The tokens `[n, size]` of some blocks `[n]`. Their size may also be a divisor of the usual one."""
        ids = blocks[:, None] * size + jnp.arange(size, dtype=jnp.int32)[None]
        return self._tokens(read_blocks(self.logits, index, blocks, size), ids)

    def row(self, index: jax.Array) -> ArrayRow:
        return self.row_of(gather(self.logits, index))

    def row_of(self, logits: jax.Array) -> ArrayRow:
        """From one row of the table, `[W]`."""
        ids = jnp.arange(len(logits), dtype=jnp.int32).reshape(-1, BLOCK)
        return ArrayRow(self._tokens(widen(logits).reshape(-1, BLOCK), ids), self.vocab_size)

    def _tokens(self, logits: jax.Array, ids: jax.Array) -> Token:
        return Token(without_padding(flush(logits), ids, self.vocab_size, self.logits.shape[1]), ids)
