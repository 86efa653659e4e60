"""A packed mask of the tokens that a grammar allows next."""

import jax
import jax.numpy as jnp

from jaxsample._draw.masks import unpack_mask
from jaxsample._features.context import Context, Values
from jaxsample._processors.built_in import BuiltInProcessor
from jaxsample._pytrees import pytree_dataclass


@pytree_dataclass
class GrammarMask(BuiltInProcessor):
    """Masks token `t` unless bit `t % 32` of word `t // 32` is set. Ids past the last word are masked.

    Attributes:
        words: int32 `[ceil(V / 32)]`, as llguidance packs them.

    Examples:
        >>> GrammarMask(jnp.array([0b101]))(None, None, jnp.ones(3)).tolist()
        [1.0, -inf, 1.0]
    """

    words: Values

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        return jnp.where(unpack_mask(context.lists(self.words), context.shard), logits, -jnp.inf)
