"""Where each row's noise comes from at this step."""

import jax

from jaxsample._core.keys import step_key
from jaxsample._kernels.interface import Randomness
from jaxsample._kernels.vllm_noise import vllm_words
from jaxsample._sampler.batch import seeds_of
from jaxsample._sampler.rows import Rows


def step_keys(rows: Rows) -> jax.Array:
    """uint32 `[R, 2]`: each row's key at its position."""
    seeds = seeds_of(rows.batch)
    assert seeds is not None
    return step_key(*seeds, rows.step)


def randomness_of(rows: Rows) -> Randomness:
    context, seeds = rows.context, seeds_of(rows.batch)
    if seeds is None:
        return Randomness()
    if rows.uniform is not None:
        return Randomness(uniform=rows.uniform)
    if context.config.noise == "vllm":
        place = context.prompt.length + context.position - 1
        return Randomness(vllm_words=vllm_words(seeds.words, seeds.sample_index, place))
    return Randomness(key=step_keys(rows))
