"""A packed mask of the tokens that a grammar allows next."""

from collections.abc import Iterable
from typing import Any, Self

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._processors.feature import Feature
from jaxsample._processors.transform import Context, Transform
from jaxsample._pytrees import pytree_dataclass

_WORD = 32


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // _WORD)


def pack_ids(ids: Iterable[int], vocab_size: int) -> np.ndarray:
    """The mask int32 `[ceil(V / 32)]` that allows some ids."""
    bits = np.zeros(_WORD * mask_words(vocab_size), bool)
    bits[list(ids)] = True
    return np.packbits(bits, bitorder="little").view("<i4")


@pytree_dataclass
class GrammarMask(Transform):
    """Masks token `t` unless bit `t % 32` of word `t // 32` is set. Ids past the last word are masked.

    Attributes:
        words: int32 `[ceil(V / 32)]`, as llguidance packs them.

    Examples:
        >>> GrammarMask(jnp.array([0b101]))(None, None, jnp.ones(3)).tolist()
        [1.0, -inf, 1.0]
    """

    words: Any

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        places = (context.shard.ids(len(logits)) // _WORD)[::_WORD]
        words = jnp.asarray(self.words).astype(jnp.int32).at[places].get(mode="fill", fill_value=0)
        bits = (words[:, None] >> jnp.arange(_WORD, dtype=jnp.int32)[None]) & 1
        return jnp.where(bits.reshape(-1) == 1, logits, -jnp.inf)


@flax.struct.dataclass
class NeedsMask(Feature):
    """Marks a structured request, which is an error without a mask."""

    field = "structured_outputs"
    pin = None

    @classmethod
    def pack(cls, request: Request) -> Self | None:
        return None if request.params.structured_outputs is None else cls()

    @classmethod
    def room(cls, config: SamplerConfig) -> Self:
        return cls()
