"""The noise of the Gumbel-max trick: an independent exponential for every token id."""

from typing import Protocol

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsample._core.arithmetic import exponential, log2, multiply, to_bits
from jaxsample._core.keys import Tag, threefry
from jaxsample._kernels.depth import BLOCK
from jaxsample._kernels.interface import Randomness
from jaxsample._kernels.vllm_noise import VllmNoise


class Noise(Protocol):
    """One row's noise, at one step."""

    def log2(self, blocks: jax.Array, offsets: jax.Array) -> jax.Array:
        """`log2(E)` of the ids `blocks * BLOCK + offsets`. The two broadcast, and have the same rank."""
        ...


@flax.struct.dataclass
class BlockNoise:
    """Our own noise, made block first, so that a block can be ruled out without making its tokens' noise.

    One call of Threefry gives a block's least noise and the id that holds it. Each other id adds an
    exponential of its own. Exponentials have no memory, so all of them are exactly independent.
    """

    key: jax.Array

    @jax.jit
    def log2(self, blocks: jax.Array, offsets: jax.Array) -> jax.Array:
        bits, holder = threefry(self.key, Tag.BLOCK, blocks)
        least = multiply(exponential(bits), np.float32(1 / BLOCK))
        least, holder = lax.optimization_barrier((least, holder.astype(jnp.int32) & (BLOCK - 1)))
        own = exponential(threefry(self.key, Tag.TOKEN, blocks * BLOCK + offsets)[0])
        return log2(least + jnp.where(offsets == holder, np.float32(0), own))

    @jax.jit
    def floor(self, blocks: jax.Array) -> jax.Array:
        """A number that `log2` exceeds at every id of each block."""
        # The least noise is -log2(1 - u) / 128 >= u * log2(e) / 128, and the bits of a float, read as a
        # fixed-point number, are at most its log2. That gives 0.528 - 7 - 31 - 127; the rest is margin.
        below_u = (threefry(self.key, Tag.BLOCK, blocks)[0] >> 1).astype(jnp.int32).astype(jnp.float32)
        return multiply(to_bits(below_u).astype(jnp.float32), np.float32(2.0**-23)) - np.float32(164.5)


def ordinary_noise(randomness: Randomness) -> Noise | None:
    """One row's noise, unless a watermark replaces it."""
    if randomness.vllm_words is not None:
        return VllmNoise(*randomness.vllm_words)
    return None if randomness.key is None else BlockNoise(randomness.key)
