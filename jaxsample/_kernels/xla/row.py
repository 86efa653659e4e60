"""The row that the shared rules read here: one array of tokens, under `vmap`."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxsample._core.branching import if_any, select
from jaxsample._core.manual_axes import vary_like
from jaxsample._kernels.depth import BLOCK, Weight
from jaxsample._kernels.rules.exact_sum import Digits, digits_of
from jaxsample._kernels.rules.row import Reduction
from jaxsample._kernels.rules.tokens import Token
from jaxsample._kernels.xla.blocks import sum_blocks

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class ArrayRow:
    """A `rules.row.Row`. Its `tokens` are blocks, `[n, BLOCK]`, or a head, `[1, HEAD]`."""

    tokens: Token
    vocab_size: int

    @classmethod
    def of_head(cls, head: Token, vocab_size: int) -> Self:
        return cls(Token(head.logit[None], head.id[None]), vocab_size)

    @property
    def has_blocks(self) -> bool:
        return self.tokens.id.shape[1] == BLOCK

    def reduce(self, terms: Callable[[Token], tuple[Any, ...]], *reductions: Reduction) -> tuple[Any, ...]:
        """Its two steps bound the error of a sum of floats, and keep weights from overflowing."""
        values = terms(self.tokens)
        return lax.platform_dependent(
            cpu=lambda: tuple(map(_reduce_alone, values, reductions)),
            default=lambda: _reduce_together(values, reductions),
        )

    def remember(self, f: Callable[[Token], T]) -> Callable[[Token], T]:
        values = lax.optimization_barrier(f(self.tokens))
        return lambda tokens: values if tokens is self.tokens else f(tokens)

    def bisect(self, search: Callable[[int], T]) -> T:
        """An accelerator pays for each pass, and a CPU for each sum."""
        return lax.platform_dependent(cpu=lambda: search(1), default=lambda: search(3))

    def when(self, is_wanted: jax.Array, f: Callable[[], T], otherwise: T) -> T:
        """All rows under the `vmap` take the branch if any of them wants it."""
        return if_any(is_wanted, lambda: select(is_wanted, f(), otherwise), otherwise, like=self.tokens)

    def is_listed(self, ids: jax.Array, listed: jax.Array) -> jax.Array:
        if ids.size <= BLOCK:
            return (ids[..., None] == jnp.expand_dims(listed, range(ids.ndim))).any(-1)
        found = jnp.zeros(ids.size, bool).at[listed].set(True, mode="drop", wrap_negative_indices=False)
        return found.reshape(ids.shape)


def block_sums(weight: Weight) -> Digits:
    """The exact sum of each row of weights `[n, BLOCK]`, or of the one row of a head."""
    if weight.low.shape[1] < BLOCK:
        return digits_of(Weight(*(part.sum(1, dtype=jnp.int32) for part in weight)))
    return digits_of(Weight(*map(sum_blocks, weight)))


def _reduce_alone(term: jax.Array | Weight, reduction: Reduction) -> jax.Array | Digits:
    """A CPU vectorizes only a reduction of one array."""
    if isinstance(term, Weight):
        return tuple(jnp.stack(block_sums(term)).sum(1, dtype=jnp.int32))
    return reduction(lax.optimization_barrier(reduction.along(term, (0,))))


def _reduce_together(terms: tuple[Any, ...], reductions: tuple[Reduction, ...]) -> tuple[Any, ...]:
    """An accelerator reads the row once for all terms, and writes none of them out."""

    def along_last_axis(terms: tuple[Any, ...]) -> tuple[Any, ...]:
        leaves, tree = jax.tree.flatten(terms)
        each = [own for term, own in zip(terms, reductions, strict=True) for _ in jax.tree.leaves(term)]

        def combine(a: list[jax.Array], b: list[jax.Array]) -> list[jax.Array]:
            return [own.combine(x, y) for own, x, y in zip(each, a, b, strict=True)]

        identities = vary_like([jnp.asarray(own.identity) for own in each], leaves)
        return jax.tree.unflatten(tree, lax.reduce(leaves, identities, combine, [leaves[0].ndim - 1]))

    of_blocks = lax.optimization_barrier(along_last_axis(terms))
    return along_last_axis(tuple(digits_of(x) if isinstance(x, Weight) else x for x in of_blocks))
