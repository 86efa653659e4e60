"""The rows after their cuts, for the reports on them."""

import dataclasses
from collections.abc import Callable
from typing import Self, TypeVar

import jax
import jax.numpy as jnp

from jaxsample._core.branching import select
from jaxsample._kernels.cuts import Cut
from jaxsample._kernels.rules.cutting import needs_sums
from jaxsample._kernels.rules.distribution import Distribution
from jaxsample._kernels.rules.kept import Kept, keeps_a_prefix
from jaxsample._kernels.rules.tokens import Token
from jaxsample._kernels.xla.row import ArrayRow
from jaxsample._kernels.xla.table import Table
from jaxsample._kernels.xla.whole_rows import for_rows

A = TypeVar("A")
T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class KeptRows:
    """A table, its rows' cuts and what they keep.

    Attributes:
        head: The rows' first tokens, if they have been found.
        is_in_head: bool `[R]`: the rows whose kept tokens are all in the head. None if that is not known.
    """

    table: Table
    cuts: tuple[Cut, ...]
    kept: Kept
    head: Token | None = None
    is_in_head: jax.Array | None = None

    @classmethod
    def uncut(cls, table: Table, head: Token | None = None) -> Self:
        """All tokens, at a temperature of 1."""
        first = Token(table.top, jnp.zeros_like(table.index))  # With no cut, only its logit is read.
        return cls(table, (), jax.vmap(lambda first: Kept.everything(first, ()))(first), head)

    @property
    def are_often_wide(self) -> bool:
        """Whether most rows are likely to keep more than a head."""
        return not any(map(needs_sums, self.cuts))

    def each(
        self,
        is_wanted: jax.Array,
        f: Callable[[Distribution, A], T],
        arguments: A,
        otherwise: T,
        *,
        is_certain: bool = False,
    ) -> T:
        """`f(a row's distribution, its arguments)`, as in `for_rows`. The head serves where it can."""

        def of_row(row: ArrayRow, own: tuple[tuple[Cut, ...], Kept, A]) -> T:
            return f(Distribution(row, *own[:2]), own[2])

        own = self.cuts, self.kept, arguments
        if self.head is not None and self.is_in_head is not None:
            of_heads = jax.vmap(lambda head, own: of_row(ArrayRow.of_head(head, self.table.vocab_size), own))
            otherwise = select(is_wanted & self.is_in_head, of_heads(self.head, own), otherwise)
            is_wanted, is_certain = is_wanted & ~self.is_in_head, False
        return for_rows(
            self.table,
            is_wanted,
            of_row,
            own,
            otherwise,
            is_common=self.are_often_wide,
            is_certain=is_certain,
        )

    def whole(self) -> jax.Array:
        """The logits, float32 `[R, W]`, with -inf for the tokens that are cut."""
        table = self.table

        def of_row(logits: jax.Array, cuts: tuple[Cut, ...], kept: Kept) -> jax.Array:
            row = table.row_of(logits)
            return jnp.where(Distribution(row, cuts, kept).keeps(row.tokens), row.tokens.logit, -jnp.inf)

        logits = jnp.tile(table.logits, (len(table.index) // len(table.logits), 1))
        return jax.vmap(of_row)(logits, self.cuts, self.kept).reshape(logits.shape)

    def find(self, ids: jax.Array) -> Token:
        """The tokens with some ids `[R, n]`, with -inf for those that are cut."""
        return self._cut(self.table.find(ids))

    def first_tokens(self, count: int) -> Token:
        """The first of the kept tokens, `[R, count]`, and then others at -inf. They must be a prefix."""
        if self.head is not None and count <= self.head.id.shape[1]:
            return self._cut(Token(self.head.logit[:, :count], self.head.id[:, :count]))
        return self._cut(self.table.head(count))

    def as_prefix(self) -> "KeptRows":
        """The same distributions, in rows whose first tokens are the kept ones. That may take a copy."""
        if keeps_a_prefix(self.cuts):
            return self
        table = Table.of(self.whole(), self.table.vocab_size, len(self.table.index))
        rows = KeptRows.uncut(table)
        kept = rows.kept._replace(temperature=self.kept.temperature, scale=self.kept.scale)
        return dataclasses.replace(rows, kept=kept)

    def _cut(self, tokens: Token) -> Token:
        def of_row(tokens: Token, cuts: tuple[Cut, ...], kept: Kept) -> jax.Array:
            left = Distribution(ArrayRow(tokens, self.table.vocab_size), cuts, kept)
            return jnp.where(left.keeps(tokens), tokens.logit, -jnp.inf)

        return Token(jax.vmap(of_row)(tokens, self.cuts, self.kept), tokens.id)
