"""What the rules need of a row."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxsample._kernels.rules.tokens import INF, NO_ID, ZERO, Token

T = TypeVar("T")


class Reduction(NamedTuple):
    """A way to reduce an array: two at a time, or along some axes."""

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


class Row(Protocol):
    """A row's tokens, or at least all those that are still kept. Spare places have a logit of -inf."""

    @property
    def vocab_size(self) -> int: ...

    def reduce(self, terms: Callable[[Token], tuple[Any, ...]], *reductions: Reduction) -> tuple[Any, ...]:
        """Reduces each of some functions of the tokens to a scalar, in one pass.

        Under `INT_SUM`, a term may also be a `Weight`. Its exact sum comes back as `Digits`.
        """

    def remember(self, f: Callable[[Token], T]) -> Callable[[Token], T]:
        """A function that several passes will call. The row may store its values."""

    def bisect(self, search: Callable[[int], T]) -> T:
        """Runs a search, telling it how many times to halve its range in one pass."""

    def when(self, is_wanted: jax.Array, f: Callable[[], T], otherwise: T) -> T:
        """`f()` if it is wanted, and else `otherwise`."""

    def is_listed(self, ids: jax.Array, listed: jax.Array) -> jax.Array:
        """Which of some tokens' ids are in a list `[n]`."""


def first_where(row: Row, is_counted: Callable[[Token], jax.Array]) -> Token:
    """The first of some tokens."""
    (logit,) = row.reduce(lambda tokens: (jnp.where(is_counted(tokens), tokens.logit, -INF),), FLOAT_MAX)
    (lowest_id,) = row.reduce(
        lambda tokens: (jnp.where(is_counted(tokens) & (tokens.logit == logit), tokens.id, NO_ID),), INT_MIN
    )
    return Token(logit, lowest_id)


def last_where(row: Row, is_counted: Callable[[Token], jax.Array]) -> Token:
    """The last of some tokens."""
    (logit,) = row.reduce(lambda tokens: (jnp.where(is_counted(tokens), tokens.logit, INF),), FLOAT_MIN)
    (highest_id,) = row.reduce(
        lambda tokens: (jnp.where(is_counted(tokens) & (tokens.logit == logit), tokens.id, ZERO),), INT_MAX
    )
    return Token(logit, highest_id)
