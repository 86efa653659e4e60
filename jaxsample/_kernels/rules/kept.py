"""The set of tokens that a row's cuts keep, as a few scalars. So no cut has to write to the row."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._core.arithmetic import LOG2_E, to_bits
from jaxsample._core.branching import select
from jaxsample._kernels.cuts import Cut, DropHead, KeepDepth, KeepTypical
from jaxsample._kernels.depth import depth_below
from jaxsample._kernels.rules.tokens import END, INF, NO_ID, START, Token, constant

# `scale_of(1)`. The guarded reciprocal of 1 is exact.
SCALE_OF_ONE = constant(float((LOG2_E.view(np.int32) & ~1).view(np.float32)))
LEAST_NEARNESS = constant(-0x7F800000)


class DepthLimit(NamedTuple):
    """Keeps the token that was `first` when the cut was made, and those within a depth of it."""

    first: Token
    scale: jax.Array
    limit: jax.Array

    def keeps(self, tokens: Token) -> jax.Array:
        is_near = depth_below(self.first.logit, tokens.logit, self.scale) <= self.limit
        return is_near | tokens.is_before(self.first.next())


class TypicalEnd(NamedTuple):
    """Keeps the tokens before a place in the order of falling `nearness` to the mean, then rising id."""

    top: jax.Array
    scale: jax.Array
    mean_depth: jax.Array
    end: Token

    def nearness(self, tokens: Token) -> jax.Array:
        """An int32 from `LEAST_NEARNESS` to 0."""
        return -to_bits(jnp.abs(depth_below(self.top, tokens.logit, self.scale) - self.mean_depth))

    def keeps(self, tokens: Token) -> jax.Array:
        return Token(self.nearness(tokens), tokens.id).is_before(self.end)


# What a cut adds to `Kept.end`. For `DropHead` it is the first token that is kept without being spared.
Border = DepthLimit | TypicalEnd | Token | None


class Kept(NamedTuple):
    """A row after some of its cuts.

    Attributes:
        first: The first token that is kept. Depths count from it.
        temperature: 1 until the row is rescaled.
        scale: `log2(e) / temperature`.
        end: Only tokens before it are kept.
        borders: One for each cut. That of a cut that has not been made keeps every token.
    """

    first: Token
    temperature: jax.Array
    scale: jax.Array
    end: Token
    borders: tuple[Border, ...]

    @classmethod
    def everything(cls, first: Token, cuts: tuple[Cut, ...]) -> Self:
        def border(cut: Cut) -> Border:
            if isinstance(cut, KeepDepth):
                return DepthLimit(first, SCALE_OF_ONE, INF)
            if isinstance(cut, KeepTypical):
                return TypicalEnd(first.logit, SCALE_OF_ONE, constant(0.0), Token(LEAST_NEARNESS, NO_ID))
            return START if isinstance(cut, DropHead) else None

        return cls(first, constant(1.0), SCALE_OF_ONE, END, tuple(map(border, cuts)))

    def with_border(self, place: int, border: Border) -> Self:
        return self._replace(borders=(*self.borders[:place], border, *self.borders[place + 1 :]))

    def ending_by(self, end: Token) -> Self:
        return self._replace(end=select(end.is_before(self.end), end, self.end))

    def in_prefix(self, tokens: Token) -> jax.Array:
        """Which tokens pass the cuts that keep a prefix. If a block's first token fails, so do its others."""
        passes = tokens.is_before(self.end)
        for border in self.borders:
            if isinstance(border, DepthLimit):
                passes &= border.keeps(tokens)
        return passes

    def depth(self, logits: jax.Array) -> jax.Array:
        return depth_below(self.first.logit, logits, self.scale)


def keeps_a_prefix(cuts: tuple[Cut, ...]) -> bool:
    """Whether the kept tokens are always the first ones of the row."""
    return not any(isinstance(cut, KeepTypical | DropHead) for cut in cuts)
