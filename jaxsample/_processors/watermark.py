"""Which draws carry the watermark, and with which key."""

from typing import Self

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._draw.arithmetic import log2
from jaxsample._draw.noise import Noise
from jaxsample._draw.watermark_noise import WatermarkNoise
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._params.watermark import WatermarkConfig
from jaxsample._processors.feature import Feature
from jaxsample._processors.transform import Context, number


@flax.struct.dataclass
class Watermark(Feature):
    """Marks a watermarked request. The key is a leaf of the batch, and its settings are in the config."""

    field = "watermarking"
    pin = None

    @classmethod
    def pack(cls, request: Request) -> Self | None:
        return cls() if request.params.watermarking else None

    @classmethod
    def room(cls, config: SamplerConfig) -> Self | None:
        return None if config.watermark is None else cls()


def marked_noise(
    config: WatermarkConfig, secret: jax.Array, ordinary: Noise, context: Context
) -> tuple[jax.Array, WatermarkNoise]:
    """Whether this step is marked, and its noise if so.

    A step is not marked until there is a whole context, nor after a context that came before: the same noise
    again would make the text loop.
    """
    output, width = context.output, config.context_width
    last = output.at(output.length - width + jnp.arange(width, dtype=jnp.int32))
    is_marked = output.length >= width
    if config.deduplicate_contexts != "none":
        history = context.prompt + output if config.deduplicate_contexts == "all" else output
        newest = history.length - width
        reach = min(config.deduplicate_contexts_max_history or 2**30, 2**30)
        is_marked &= history.last_start(last, before=newest) < jnp.maximum(newest - reach, 0)
    key = secret[0]
    if config.algorithm == "dual_key_gumbel":
        scores = key_depths(config.alpha) + ordinary.log2(
            jnp.zeros(1, jnp.int32), jnp.arange(2, dtype=jnp.int32)
        )
        key = jnp.where(scores[0] <= scores[1], secret[0], secret[1])
    return is_marked, WatermarkNoise.of(key, last)


def key_depths(alpha: float) -> jax.Array:
    """The depths of keys A and B, in the race that chooses between them."""
    shares = number(np.array([1 - alpha, alpha], np.float32))
    return jnp.where(shares > 0, -log2(shares), jnp.inf)
