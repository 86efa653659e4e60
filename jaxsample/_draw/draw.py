"""Arrays in, tokens out."""

import functools
import math
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxsample._draw import inverse_cdf, race
from jaxsample._draw.filters import Filters
from jaxsample._draw.inputs import as_array, checked_logits, per_row
from jaxsample._draw.keys import Tag, derive, key_words
from jaxsample._draw.manual_axes import varying_axes
from jaxsample._draw.mesh import AxisNames, as_axes, full_width, map_rows, mesh_of, replicate
from jaxsample._draw.noise import BlockNoise
from jaxsample._draw.row import Row
from jaxsample._draw.schedule import take
from jaxsample._draw.status import Status, check_top, fail
from jaxsample._draw.truncation import Truncation
from jaxsample._params.config import MAX_VOCAB_SIZE
from jaxsample._params.errors import ParameterError


@flax.struct.dataclass
class Logprobs:
    """Each row's chosen token, then its top `N` tokens or its `logprob_token_ids`.

    A column that the row did not ask for, or that no token with any mass is left to fill, has id -1,
    value -inf and rank 0.

    Attributes:
        token_ids: int32 `[..., 1 + N]`.
        values: float32 `[..., 1 + N]`: logprobs or logits, as the config's `logprobs_mode` says.
        ranks: int32 `[..., 1 + N]`: each token's place from 1, by falling logit and then rising id.
    """

    token_ids: jax.Array
    values: jax.Array
    ranks: jax.Array


@flax.struct.dataclass
class Result:
    """What `draw`, `sample`, `step` and `verify` return.

    Attributes:
        tokens: int32 `[B]`; with drafts `[B, K + 1]`, padded with -1.
        status: int32 `[B]`, each a `Status`.
        logprobs: None unless some request, or the pin, asks for them.
        finished: bool `[B]`, from `step` and `verify`: whether these tokens end the request.
    """

    tokens: jax.Array
    status: jax.Array
    logprobs: Logprobs | None = None
    finished: jax.Array | None = None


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

    Returns:
        `tokens` and `status`, both int32 `[...]`.

    Examples:
        >>> logits = jnp.array([[0.0, 3.0, 1.0], [2.0, 2.0, 0.0]])
        >>> draw(jax.random.key(0), logits, temperature=0.8, top_k=1).tokens.tolist()
        [1, 0]
    """
    if (key is None) == (uniforms is None):
        rule = "and key are two sources of randomness. Pass exactly one, and None for the other."
        raise ParameterError("uniforms", uniforms, rule)
    optional = {"top_k": _clipped(top_k), "top_p": top_p, "min_p": min_p, "uniforms": uniforms}
    given = {name: as_array(name, value) for name, value in optional.items() if value is not None}
    given["temperature"] = as_array("temperature", temperature)
    if key is not None and not isinstance(key, jax.Array):
        key = key_words(key.copy() if isinstance(key, np.ndarray) else key)
    return _draw(key, as_array("logits", logits), given, as_axes(vocab_axis))


def _clipped(top_k: Any) -> Any:
    """Limits the host's integers, which would wrap on their way to 32 bits."""

    def clip(count: Any) -> Any:
        return min(max(count, 0), MAX_VOCAB_SIZE) if type(count) is int else count

    return jax.tree.map(
        lambda x: jax.tree.map(clip, x.tolist() if isinstance(x, np.ndarray | np.integer) else x), top_k
    )


@functools.partial(jax.jit, static_argnums=3)
def _draw(
    key: jax.Array | None, logits: jax.Array, given: dict[str, Any], vocab_axes: tuple[str, ...]
) -> Result:
    logits = checked_logits(logits, vocab_axes)
    shape, vocab_size = logits.shape[:-1], full_width(logits, vocab_axes)
    given = {
        name: per_row(name, value, shape, jnp.int32 if name == "top_k" else jnp.float32)
        for name, value in replicate(given, logits).items()
    }
    uniforms = given.pop("uniforms", None)
    keys = None if key is None else _row_keys(replicate(key_words(key), logits), logits, vocab_axes)
    rows = (keys, uniforms, Filters.of(vocab_size, **given))
    if not shape:
        logits, rows = jax.tree.map(lambda x: x[None], (logits, rows))

    def draw_row(row: Row, index: jax.Array, rows: Any, _: None) -> Result:
        flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[logits.ndim - 1 :]), rows)
        key, uniform, settings = take(flat, index)
        truncation = Truncation(settings, row.first)
        valid = settings.is_valid if uniform is None else settings.is_valid & inverse_cdf.is_uniform(uniform)
        status = check_top(
            fail(jnp.int32(Status.OK), ~valid, Status.INVALID_SETTINGS), truncation.first.logit
        )
        row = row.only_if(status == 0)
        if uniform is None:
            token = race.winner(row, truncation, BlockNoise(key))
        else:
            token = inverse_cdf.invert(row, truncation, uniform)
        return Result(jnp.where(row.active, token, 0), status)

    result = map_rows(draw_row, logits, rows, vocab_size=vocab_size, vocab_axis=vocab_axes)
    return result if shape else take(result, 0)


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
