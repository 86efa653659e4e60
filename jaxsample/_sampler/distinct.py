"""Drawing without replacement: the first few runners of the race that `draw` takes the winner of."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxsample._core.errors import ParameterError
from jaxsample._core.result import Result
from jaxsample._core.status import check_top
from jaxsample._core.tokens import PAD
from jaxsample._kernels import implementations
from jaxsample._kernels.interface import DrawInputs, Randomness
from jaxsample._kernels.xla.distinct import first_runners
from jaxsample._kernels.xla.table import Table
from jaxsample._params.config import MAX_VOCAB_SIZE, Implementation, SamplerConfig
from jaxsample._params.validated import parse_field
from jaxsample._sampler.draw import read_key, read_settings, run_draw
from jaxsample._sampler.inputs import as_array
from jaxsample._sampler.mesh import Axes, AxisNames, as_axes


def draw_distinct(
    key: jax.Array,
    logits: ArrayLike,
    k: int,
    temperature: ArrayLike = 1.0,
    *,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    vocab_axis: AxisNames = None,
    implementation: Implementation | None = None,
) -> Result:
    """Draws `k` different tokens from each row. The first is `draw`'s token, given the same arguments.

    Each later token is a sample from what the earlier ones leave. The filters are applied once, before any
    token is drawn. `k` is static, and the other arguments are those of `draw`.

    Returns:
        `tokens`, int32 `[..., k]`, padded with -1 where fewer are kept, and `status` `[...]`. A greedy row
        keeps one token. A row that fails has token 0, and then padding.

    Examples:
        >>> logits = jnp.array([0.0, 50.0, -jnp.inf, 25.0])
        >>> draw_distinct(jax.random.key(0), logits, 4).tokens.tolist()
        [1, 3, 0, -1]
    """
    if key is None:
        raise ParameterError("key", None, "is the source of the noise. Pass jax.random.key(...).")
    if isinstance(k, bool) or not isinstance(k, int | np.integer) or not 1 <= k <= MAX_VOCAB_SIZE:
        rule = f"must be an integer in [1, {MAX_VOCAB_SIZE}]. It sets a shape, so under jit make it static."
        raise ParameterError("k", ... if isinstance(k, jax.Array) else k, rule)
    if implementation is not None:
        implementation = parse_field(SamplerConfig, "implementation", implementation)
    given = read_settings(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    logits = as_array("logits", logits)
    return _draw_distinct(read_key(key), logits, given, int(k), as_axes(vocab_axis), implementation)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _draw_distinct(
    key: jax.Array,
    logits: jax.Array,
    given: dict[str, Any],
    count: int,
    vocab_axes: Axes,
    implementation: Implementation | None,
) -> Result:
    def draw_rows(inputs: DrawInputs) -> Result:
        logits, status, filters = inputs.logits.values, inputs.status, inputs.filters
        if given.keys() != {"temperature"} or implementation is not None:
            asked = dataclasses.replace(inputs, randomness=Randomness(), with_kept=True)
            drawn = implementations.draw(asked, implementation)
            assert drawn.kept is not None
            logits, status = jnp.where(drawn.kept, logits, -jnp.inf), drawn.status
        table = Table.of(logits, inputs.vocab_size, len(status))
        status = check_top(status, table.top)
        is_random, key = (status == 0) & filters.is_random, inputs.randomness.key
        assert key is not None
        scale = jax.lax.optimization_barrier(filters.scale)  # Or XLA works it out again for every token.
        ids = first_runners(table, scale, key, is_random, min(count, inputs.vocab_size))
        ids = jnp.pad(ids, [(0, 0), (0, count - ids.shape[1])], constant_values=PAD)
        first = jnp.where(is_random, ids[:, 0], jnp.where(status == 0, table.first().id, 0))
        return Result(ids.at[:, 0].set(first), status)

    return run_draw(draw_rows, key, lax.stop_gradient(logits), given, vocab_axes)
