"""The order of tokens: by falling logit, and then by rising id."""

from typing import NamedTuple, cast

import jax
import numpy as np


def constant(value: float) -> jax.Array:
    """A bool, int32 or float32 scalar that a kernel can close over."""
    dtype = np.bool_ if isinstance(value, bool) else np.int32 if isinstance(value, int) else np.float32
    return cast(jax.Array, dtype(value))


INF, ZERO, ONE, NO_ID = map(constant, (np.inf, 0, 1, 2**30))


class Token(NamedTuple):
    """A place in the order, or an array of them."""

    logit: jax.Array
    id: jax.Array

    def is_before(self, other: "Token") -> jax.Array:
        return (self.logit > other.logit) | ((self.logit == other.logit) & (self.id < other.id))

    def next(self) -> "Token":
        """The place just after this one."""
        return Token(self.logit, self.id + ONE)


# No token is before the start, and all those above -inf are before the end.
START, END = Token(INF, ZERO), Token(-INF, ZERO)


def ordinal(bits: jax.Array) -> jax.Array:
    """Turns a float's bits into an integer that is ordered as the float is, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)
