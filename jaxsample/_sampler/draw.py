"""Arrays in, tokens out."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxsample._core.errors import ParameterError
from jaxsample._core.keys import Tag, derive, key_words
from jaxsample._core.manual_axes import varying_axes
from jaxsample._core.result import Result
from jaxsample._core.status import Status
from jaxsample._kernels import implementations
from jaxsample._kernels.depth import is_uniform
from jaxsample._kernels.edits import EditedLogits
from jaxsample._kernels.interface import DrawInputs, Randomness
from jaxsample._params.config import MAX_VOCAB_SIZE, Implementation, SamplerConfig
from jaxsample._params.sampling import SamplingParams
from jaxsample._params.validated import parse_field
from jaxsample._sampler.inputs import as_array, checked_logits, per_row
from jaxsample._sampler.mesh import AxisNames, Operands, as_axes, full_width, mesh_of, replicate, run_sharded
from jaxsample._stages.context import Context
from jaxsample._stages.plan import Plan, places_of
from jaxsample._stages.registry import BATCH_FILTERS


def draw(
    key: jax.Array | None,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    uniforms: ArrayLike | None = None,
    vocab_axis: AxisNames = None,
    implementation: Implementation | None = None,
    stats: bool = False,
    max_kept: int | None = None,
    filter_order: Iterable[str] | None = None,
) -> Result:
    """Draws one token from each row. Each setting is a scalar or one value a row, and may be traced.

    Args:
        key: One PRNG key for each row, `[...]`, or a single key, which is folded with each row's index.
        logits: `[..., V]`, in float32, bfloat16 or float16.
        temperature: Under 2**-60 is greedy. NaN, or over 2**60, gives an error status.
        top_k: Keeps exactly this many tokens. It is off at 0 or less, and from `V`.
        top_p: Keeps the fewest tokens that have this share of the mass, and at least one. It is off from 1.
        min_p: Keeps the tokens that are at least this fraction as likely as the first. It is off at 0.
        uniforms: Numbers in [0, 1], one a row, to draw by inverse CDF instead. The key must then be None.
        vocab_axis: The mesh axis, or axes, that the vocabulary is sharded over.
        implementation: `"xla"`, `"native"` or `"pallas"`. By default, the fastest that can serve the call.
        stats: Whether to return the statistics of each draw.
        max_kept: The room for kept ids in the statistics. A larger set has `kept_logmass` in their place.
        filter_order: The filters to run first, as in `SamplingParams`. Here it is static. The default order
            is `"temperature"`, `"min_p"`, `"top_k"`, `"top_p"`.

    Returns:
        `tokens` and `status`, both int32 `[...]`, and `stats` if asked for. None of them has a gradient.

    Examples:
        >>> logits = jnp.array([[0.0, 3.0, 1.0], [2.0, 2.0, 0.0]])
        >>> draw(jax.random.key(0), logits, temperature=0.8, top_k=1).tokens.tolist()
        [1, 0]
    """
    if (key is None) == (uniforms is None):
        rule = "and key are two sources of randomness. Pass exactly one, and None for the other."
        raise ParameterError("uniforms", uniforms, rule)
    given = read_settings(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, uniforms=uniforms)
    logits = as_array("logits", logits)
    if implementation is not None:
        implementation = parse_field(SamplerConfig, "implementation", implementation)
    if stats is not False or max_kept is not None:
        config = SamplerConfig(vocab_size=MAX_VOCAB_SIZE, stats=stats, max_kept=max_kept)
        stats, max_kept = config.stats, config.max_kept
    order = () if filter_order is None else tuple(parse_field(SamplingParams, "filter_order", filter_order))
    return _draw(read_key(key), logits, given, as_axes(vocab_axis), implementation, stats, max_kept, order)


def read_key(key: Any) -> jax.Array | None:
    """A caller's key, as an argument of `jit`."""
    if key is None or isinstance(key, jax.Array):
        return key
    return key_words(key.copy() if isinstance(key, np.ndarray) else key)


def read_settings(**settings: Any) -> dict[str, Any]:
    """Those of a caller's settings that are given, as arguments of `jit`."""
    return {
        name: as_array(name, _clipped(value) if name == "top_k" else value)
        for name, value in settings.items()
        if value is not None or name == "temperature"
    }


def _clipped(top_k: Any) -> Any:
    """Limits the host's integers, which would wrap on their way to 32 bits."""

    def clip(count: Any) -> Any:
        return min(max(count, 0), MAX_VOCAB_SIZE) if type(count) is int else count

    return jax.tree.map(
        lambda x: jax.tree.map(clip, x.tolist() if isinstance(x, np.ndarray | np.integer) else x), top_k
    )


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6, 7))
def _draw(
    key: jax.Array | None,
    logits: jax.Array,
    given: dict[str, Any],
    vocab_axes: tuple[str, ...],
    implementation: Implementation | None,
    with_stats: bool,
    max_kept: int | None,
    filter_order: tuple[str, ...],
) -> Result:
    def draw_rows(inputs: DrawInputs) -> Result:
        inputs = dataclasses.replace(inputs, with_stats=with_stats, max_kept=max_kept)
        drawn = implementations.draw(inputs, implementation)
        return Result(drawn.tokens, drawn.status, stats=drawn.stats)

    return run_draw(draw_rows, key, logits, given, vocab_axes, filter_order)


def run_draw(
    f: Callable[[DrawInputs], Result],
    key: jax.Array | None,
    logits: jax.Array,
    given: dict[str, Any],
    vocab_axes: tuple[str, ...],
    filter_order: tuple[str, ...] = (),
) -> Result:
    """Checks and shards logits `[..., V]` and their settings, and calls `f` on each device's inputs."""
    logits = checked_logits(logits, vocab_axes)
    shape, vocab_size = logits.shape[:-1], full_width(logits, vocab_axes)
    given = {
        name: per_row(name, value, shape, jnp.int32 if name == "top_k" else jnp.float32)
        for name, value in replicate(given, logits).items()
    }
    uniforms = given.pop("uniforms", None)
    keys = None if key is None else _row_keys(replicate(key_words(key), logits), logits, vocab_axes)
    operands = Operands(logits, per_row=(given, Randomness(keys, uniform=uniforms)))
    if not shape:
        operands = jax.tree.map(lambda x: x[None], operands)

    def on_device(part: Operands) -> Result:
        given, randomness = jax.tree.map(
            lambda x: x.reshape(-1, *x.shape[max(len(shape), 1) :]), part.per_row
        )
        context = Context(jnp.ones(len(part.logits), bool), SamplerConfig(vocab_size=vocab_size))
        plan = Plan.of(EditedLogits(part.logits), jnp.int32(Status.OK), given["temperature"])
        if randomness.uniform is not None:
            plan = plan.failing(~is_uniform(randomness.uniform))
        for stage in BATCH_FILTERS:
            if stage.field in given:
                plan = stage(given[stage.field]).plan(plan, context)
        plan = plan.replace(places=places_of(filter_order))
        return f(DrawInputs(plan.logits(), plan.status, plan.filters(), randomness, vocab_size))

    result = run_sharded(on_device, operands, vocab_axis=vocab_axes)
    return result if shape else jax.tree.map(lambda x: x[0], result)


def _row_keys(words: jax.Array, logits: jax.Array, vocab_axes: tuple[str, ...]) -> jax.Array:
    shape = logits.shape[:-1]
    if words.shape[:-1] == shape:
        return words
    if words.ndim > 1:
        rule = f"has the batch shape {words.shape[:-1]}. Pass one key, or one for each row: {shape}."
        raise ParameterError("key", ..., rule)
    rows = jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)

    # Inside a caller's shard_map, these rows are a part of the batch.
    mesh = mesh_of(logits)
    others = tuple(axis for axis in mesh.manual_axes if axis not in vocab_axes and mesh.shape[axis] > 1)
    if others and not varying_axes(lax.axis_index(others)):
        rule = (
            "is one key, but under check_vma=False the rows' places in the batch are unknown. Pass one a row."
        )
        raise ParameterError("key", ..., rule)
    if row_axes := tuple(axis for axis in others if axis in varying_axes(logits)):
        rows += lax.axis_index(row_axes) * rows.size
    return derive(words, Tag.ROW, rows)
