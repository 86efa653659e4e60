"""Packed masks, as llguidance makes them: bit `t % 32` of word `t // 32` allows token `t`."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

_WORD = 32


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // _WORD)


def pack_ids(ids: Iterable[int], vocab_size: int) -> np.ndarray:
    """The mask int32 `[ceil(V / 32)]` that allows some ids."""
    bits = np.zeros(_WORD * mask_words(vocab_size), bool)
    bits[list(ids)] = True
    return np.packbits(bits, bitorder="little").view("<i4")


def unpack_mask(mask: jax.Array, width: int) -> jax.Array:
    """int32 `[R, words]` to bool `[R, width]`. Ids past the last word are not allowed."""
    words = jnp.pad(mask, [(0, 0), (0, max(mask_words(width) - mask.shape[1], 0))])[:, : mask_words(width)]
    bits = (words[..., None] >> jnp.arange(_WORD, dtype=jnp.int32)[None, None]) & 1
    return bits.reshape(len(mask), -1)[:, :width] == 1
