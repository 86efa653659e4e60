"""Drawing without replacement: the first few runners of the race that `draw` takes the winner of."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxsample._draw import implementations
from jaxsample._draw.arithmetic import flush
from jaxsample._draw.draw import read_key, read_settings, run_draw
from jaxsample._draw.filters import Filters
from jaxsample._draw.inputs import as_array
from jaxsample._draw.mesh import Axes, AxisNames, as_axes
from jaxsample._draw.noise import BlockNoise
from jaxsample._draw.result import Result
from jaxsample._draw.seam import DrawInputs, Randomness
from jaxsample._draw.shard import BLOCK, Shard
from jaxsample._draw.status import check_top
from jaxsample._draw.xla.lockstep import repeat
from jaxsample._draw.xla.row import Row, Survey, top_k
from jaxsample._params.config import MAX_VOCAB_SIZE, Implementation, SamplerConfig
from jaxsample._params.errors import ParameterError
from jaxsample._params.internal import parse_field
from jaxsample._tokens import PAD

_SPARE_BLOCKS = 16  # A trip scores this many blocks more than twice `k`, and one trip is usually enough.
_WORST = np.finfo(np.float32).max  # Stands for a kept token's infinite score. No finite one reaches it.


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
    def draw_rows(inputs: DrawInputs, shard: Shard) -> Result:
        logits, status, filters = inputs.logits.values, inputs.status, inputs.filters
        if given.keys() != {"temperature"} or implementation is not None:
            asked = dataclasses.replace(inputs, randomness=Randomness(), with_kept=True)
            drawn = implementations.draw(asked, shard, implementation)
            assert drawn.kept is not None
            logits, status = jnp.where(drawn.kept, logits, -jnp.inf), drawn.status
        survey = Survey.of(logits, shard)
        status = check_top(status, survey.first.logit)

        def draw_row(
            index: jax.Array, own: Survey, filters: Filters, key: Any, is_ok: jax.Array
        ) -> jax.Array:
            row = Row(survey.logits, index, own, shard, is_ok & filters.is_random)
            ids = _race(row, filters, BlockNoise(key), min(count, shard.vocab_size))
            ids = jnp.pad(ids, (0, count - len(ids)), constant_values=PAD)
            return ids.at[0].set(jnp.where(row.active, ids[0], jnp.where(is_ok, row.first.id, 0)))

        indices = jnp.arange(len(status), dtype=jnp.int32)
        return Result(
            jax.vmap(draw_row)(indices, survey, filters, inputs.randomness.key, status == 0), status
        )

    return run_draw(draw_rows, key, lax.stop_gradient(logits), given, vocab_axes)


class _Runners(NamedTuple):
    """Tokens and their scores, `[n]`. The least score wins, and inf marks an empty place."""

    scores: jax.Array
    ids: jax.Array

    def best(self, count: int) -> "_Runners":
        scores, ids = lax.sort((self.scores.reshape(-1), self.ids.reshape(-1)), num_keys=2)
        return _Runners(scores[:count], ids[:count])


def _race(row: Row, filters: Filters, noise: BlockNoise, count: int) -> jax.Array:
    """The first `count` runners, or -1. Blocks are visited by their best possible score, while it matters."""
    first_block, offsets = row.shard.first_block, jnp.arange(BLOCK, dtype=jnp.int32)[None]
    per_trip = min(2 * count + _SPARE_BLOCKS, len(row.maxima))

    def scores_of(logits: jax.Array, noises: jax.Array) -> jax.Array:
        scores = flush(filters.depth(logits, row.first.logit) + noises)
        return jnp.where(logits > -jnp.inf, jnp.minimum(scores, _WORST), jnp.inf)

    def could_place(state: tuple[_Runners, jax.Array]) -> jax.Array:
        leaders, bounds = state
        return bounds.min() <= jnp.minimum(leaders.scores[-1], _WORST)

    def visit(row: Row, state: tuple[_Runners, jax.Array]) -> tuple[_Runners, jax.Array]:
        leaders, bounds = state
        blocks = jnp.sort(
            top_k(-bounds, per_trip)[1]
        )  # So that equal scores stand in the order of their ids.
        tokens = row.read(blocks)
        scores = scores_of(tokens.logit, noise.log2(first_block + blocks[:, None], offsets))
        scores = jnp.where(
            bounds[blocks][:, None] < jnp.inf, scores, jnp.inf
        )  # The last trip may repeat some.
        negated, places = top_k(-scores.reshape(-1), min(count, scores.size))
        found = _Runners(-negated, tokens.id.reshape(-1)[places])
        joined = _Runners(*map(jnp.concatenate, zip(leaders, found, strict=True)))
        return joined.best(count), bounds.at[blocks].set(jnp.inf)

    nobody = _Runners(jnp.full(count, jnp.inf, jnp.float32), jnp.full(count, PAD, jnp.int32))
    bounds = scores_of(row.maxima, noise.floor(first_block + jnp.arange(len(row.maxima), dtype=jnp.int32)))
    leaders, _ = repeat(row, could_place, visit, (nobody, bounds))
    if row.shard.axes:
        leaders = _Runners(*map(row.shard.gather, leaders)).best(count)
    return jnp.where(leaders.scores < jnp.inf, leaders.ids, PAD)
