"""Which draws carry the watermark, and with which key."""

import dataclasses
from typing import Self

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._core.arithmetic import flush, log2
from jaxsample._core.errors import ParameterError
from jaxsample._core.pytrees import serializable
from jaxsample._kernels.interface import DrawInputs, Randomness
from jaxsample._kernels.noise import ordinary_noise
from jaxsample._kernels.watermark_noise import WatermarkNoise
from jaxsample._params.config import SamplerConfig
from jaxsample._params.sampling import SamplingParams
from jaxsample._params.watermark import WatermarkConfig
from jaxsample._stages.context import Context
from jaxsample._stages.stage import Pin, Stage


@serializable
@flax.struct.dataclass
class Watermark(Stage):
    """It has no arrays: the key is a leaf of the batch, and the settings are in the config."""

    field = "watermarking"
    pin = Pin.EVERY

    @classmethod
    def is_on(cls, params: SamplingParams) -> bool:
        return bool(params.watermarking)

    @classmethod
    def pinned(cls, config: SamplerConfig) -> Self | None:
        return None if config.watermark is None else cls()

    def amend_draw(self, inputs: DrawInputs, context: Context) -> DrawInputs:
        if inputs.randomness.uniform is not None:
            raise ParameterError("uniforms", ..., "cannot carry a watermark. Leave out one of the two.")
        assert context.config.watermark is not None and context.secret is not None
        randomness = _with_watermark(inputs.randomness, context.config.watermark, context.secret, context)
        return dataclasses.replace(inputs, randomness=randomness)


def _with_watermark(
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
