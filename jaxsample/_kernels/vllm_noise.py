"""The noise of vLLM's own seeded draw."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._core.arithmetic import exponential, log2
from jaxsample._core.keys import rotate, unsigned
from jaxsample._kernels.depth import BLOCK


def murmur3(*words: jax.Array) -> jax.Array:
    """MurmurHash3 (x86, 32 bits, seed 0) of some uint32 words."""
    state = jnp.uint32(0)
    for word in words:
        state ^= rotate(word * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593)
        state = rotate(state, 13) * np.uint32(5) + np.uint32(0xE6546B64)
    state ^= np.uint32(4 * len(words))
    state = (state ^ (state >> 16)) * np.uint32(0x85EBCA6B)
    state = (state ^ (state >> 13)) * np.uint32(0xC2B2AE35)
    return state ^ (state >> 16)


def vllm_words(seed: jax.Array, sample_index: jax.Array, place: jax.Array) -> jax.Array:
    """`VllmNoise`'s fields as `[R, 3]`, from seeds `[R, 2]`. vLLM gives child `i` the seed `seed + i`."""
    low = seed[:, 0] + unsigned(sample_index)
    return jnp.stack([low, seed[:, 1] + (low < seed[:, 0]).astype(jnp.uint32), unsigned(place)], axis=-1)


@dataclasses.dataclass(frozen=True)
class VllmNoise:
    """A hash of the 64-bit seed, the place of the newest token in prompt and output together, and the id."""

    low: jax.Array
    high: jax.Array
    place: jax.Array

    def log2(self, blocks: jax.Array, offsets: jax.Array) -> jax.Array:
        return log2(exponential(murmur3(self.low, self.high, self.place, unsigned(blocks * BLOCK + offsets))))
