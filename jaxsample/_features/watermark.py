"""Which draws carry the watermark, and with which key."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._draw.arithmetic import flush, log2
from jaxsample._draw.noise import ordinary_noise
from jaxsample._draw.seam import Randomness
from jaxsample._draw.watermark_noise import WatermarkNoise
from jaxsample._features.context import Context
from jaxsample._features.feature import Feature
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._params.watermark import WatermarkConfig


def with_watermark(
    ordinary: Randomness, config: WatermarkConfig, secret: jax.Array, context: Context
) -> Randomness:
    """Adds the watermark's noise for this step, from the keys' words `[R, keys, 2]`.

    A step is not marked until there is a whole context, nor after a context that came before: the same noise
    again would make the text loop.
    """
    output, width = context.output, config.context_width
    last = output.last(width)
    is_marked = context.used & (output.length >= width)
    if config.deduplicate_contexts != "none":
        history = context.prompt + output if config.deduplicate_contexts == "all" else output
        newest = history.length - width
        reach = min(config.deduplicate_contexts_max_history or 2**30, 2**30)
        is_marked &= history.last_start(last, before=newest) < jnp.maximum(newest - reach, 0)
    key = secret[:, 0]
    if config.algorithm == "dual_key_gumbel":
        key = jnp.where(
            jax.vmap(lambda own: _picks_key_a(own, config.alpha))(ordinary)[:, None], key, secret[:, 1]
        )
    words = jax.vmap(lambda key, last: WatermarkNoise.of(key, last).words())(key, last)
    return dataclasses.replace(ordinary, watermark_words=words, is_marked=is_marked)


def _picks_key_a(ordinary: Randomness, alpha: float) -> jax.Array:
    """Races keys A and B as ids 0 and 1, with one row's ordinary noise."""
    noise, shares = ordinary_noise(ordinary), flush(jnp.array([1 - alpha, alpha], np.float32))
    assert noise is not None
    depths = jnp.where(shares > 0, -log2(shares), jnp.inf)
    scores = depths + noise.log2(jnp.zeros(1, jnp.int32), jnp.arange(2, dtype=jnp.int32))
    return scores[0] <= scores[1]


class WatermarkFeature(Feature[tuple[()]]):
    """It has no arrays: the key is a leaf of the batch, and the settings are in the config."""

    field = "watermarking"
    pin = None

    def pack(self, request: Request) -> tuple[()] | None:
        return () if request.params.watermarking else None

    def pinned(self, config: SamplerConfig) -> tuple[()] | None:
        return None if config.watermark is None else ()


WATERMARK = WatermarkFeature()
