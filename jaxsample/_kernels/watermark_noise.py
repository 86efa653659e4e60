"""The noise of a watermark: vLLM's pseudorandom function of a secret key, the last tokens and the id."""

import dataclasses
import hashlib
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsample._core.arithmetic import from_bits, log2, to_bits
from jaxsample._core.keys import unsigned
from jaxsample._kernels.depth import BLOCK
from jaxsample._params.watermark import WatermarkConfig

Words = tuple[jax.Array, ...]

_CONTEXT_TAG = 0x574D4358
_TOKEN_TAG = np.uint32(0x574D544B)


def secret_words(config: WatermarkConfig) -> np.ndarray:
    """uint32 `[keys, 2]`: the low and high half of the key or, in the dual scheme, of keys A and B."""
    keys = [config.key]
    if config.algorithm == "dual_key_gumbel":
        digests = (hashlib.sha256(name + config.key.to_bytes(8)).digest() for name in (b"key_a", b"key_b"))
        keys = [int.from_bytes(digest[:8]) for digest in digests]
    return np.array([[key & 0xFFFFFFFF, key >> 32] for key in keys], np.uint32)


def _product(constant: int, x: jax.Array) -> Words:
    """The high and the low word, from halves. A sharded program cannot hold `lax.mulhi`."""
    high, low = np.uint32(constant >> 16), np.uint32(constant & 0xFFFF)
    x_high, x_low = x >> 16, x & 0xFFFF
    middle = high * x_low + (low * x_low >> 16)
    carry = (low * x_high + (middle & 0xFFFF)) >> 16
    return high * x_high + (middle >> 16) + carry, np.uint32(constant) * x


def philox(counter: Words, k0: jax.Array, k1: jax.Array) -> Words:
    """Philox4x32 with 10 rounds."""
    c0, c1, c2, c3 = counter
    for _ in range(10):
        (high0, low0), (high1, low1) = _product(0xD2511F53, c0), _product(0xCD9E8D57, c2)
        c0, c1, c2, c3 = high1 ^ c1 ^ k0, low1, high0 ^ c3 ^ k1, low0
        k0, k1 = k0 + np.uint32(0x9E3779B9), k1 + np.uint32(0xBB67AE85)
    return c0, c1, c2, c3


@dataclasses.dataclass(frozen=True)
class WatermarkNoise:
    """The noise after one context: `E = -log2(U)`."""

    key: jax.Array
    state: Words

    @classmethod
    def of(cls, key: jax.Array, context: jax.Array) -> Self:
        """From a key's words `[2]` and the ids `[context_width]` before the token."""
        width = len(context)
        state = tuple(map(unsigned, (_CONTEXT_TAG, width, 0, 0)))
        for offset in range(0, width, 4):
            lanes = (
                unsigned(context[offset + i] if offset + i < width else 0xFFFFFFFF - i) for i in range(4)
            )
            counter = tuple(word ^ lane for word, lane in zip(state, lanes, strict=True))
            state = lax.optimization_barrier(philox(counter, key[0] ^ np.uint32(offset), key[1]))
        return cls(key, state)

    @classmethod
    def of_words(cls, words: jax.Array) -> Self:
        """The inverse of `words`."""
        return cls(words[:2], tuple(words[2:]))

    def words(self) -> jax.Array:
        """The key and the state, as uint32 `[6]`."""
        return jnp.concatenate([self.key, jnp.stack(self.state)])

    def uniforms(self, ids: jax.Array) -> jax.Array:
        """`U` in (0, 1), for each id."""
        s0, s1, s2, s3 = self.state
        words = philox((unsigned(ids >> 2), s0, s1, s2), self.key[0] ^ s3, self.key[1] ^ _TOKEN_TAG)
        is_odd = ids & 1 == 1  # Mosaic GPU cannot select among four.
        first, second = jnp.where(is_odd, words[1], words[0]), jnp.where(is_odd, words[3], words[2])
        steps = (jnp.where(ids & 2 == 0, first, second) >> 8).astype(jnp.int32) + 1
        # Rounded to float32, steps / (2**24 + 1) is always the float just under steps / 2**24.
        return from_bits(to_bits(steps.astype(jnp.float32)) - (24 << 23) - 1)

    def log2(self, blocks: jax.Array, offsets: jax.Array) -> jax.Array:
        return log2(-log2(self.uniforms(blocks * BLOCK + offsets)))
