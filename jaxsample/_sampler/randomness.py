"""Where each row's noise comes from at this step."""

import jax

from jaxsample._draw.keys import step_key
from jaxsample._draw.seam import Randomness
from jaxsample._draw.vllm_noise import vllm_words
from jaxsample._features.watermark import WATERMARK, with_watermark
from jaxsample._params.errors import ParameterError
from jaxsample._sampler.batch import column_of, secret_of, seeds_of
from jaxsample._sampler.rows import Rows


def step_keys(rows: Rows) -> jax.Array:
    """uint32 `[R, 2]`: each row's key at its position."""
    seeds = seeds_of(rows.batch)
    assert seeds is not None
    return step_key(*seeds, rows.context.position)


def randomness_of(rows: Rows) -> Randomness:
    config, context, seeds = rows.batch.config, rows.context, seeds_of(rows.batch)
    watermark, secret = column_of(rows.batch, WATERMARK), secret_of(rows.batch)
    if seeds is None:
        return Randomness()
    if rows.uniform is not None:
        if watermark:
            raise ParameterError("uniforms", ..., "cannot carry a watermark. Leave out one of the two.")
        return Randomness(uniform=rows.uniform)
    if config.noise == "vllm":
        place = context.prompt.length + context.position - 1
        ordinary = Randomness(vllm_words=vllm_words(seeds.words, seeds.sample_index, place))
    else:
        ordinary = Randomness(key=step_keys(rows))
    if watermark is None or config.watermark is None or secret is None:
        return ordinary
    return with_watermark(ordinary, config.watermark, secret, context.only_if(watermark.used))
