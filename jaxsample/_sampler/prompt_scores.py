"""Scoring tokens that are already known, such as a prompt's."""

import functools
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxsample import _logprobs
from jaxsample._draw.draw import Logprobs
from jaxsample._draw.inputs import as_array, checked_logits
from jaxsample._draw.mesh import full_width, map_rows, replicate
from jaxsample._draw.row import Row
from jaxsample._draw.schedule import select, take
from jaxsample._draw.status import Status, check_top, fail
from jaxsample._params.config import SamplerConfig, check_config
from jaxsample._params.errors import ParameterError
from jaxsample._tokens import PAD


@flax.struct.dataclass
class ScoredPrompt:
    """What `score_prompt` returns. A position whose status is not `OK` has ids of -1 and values of -inf.

    Attributes:
        logprobs: Each `[T, 1 + N]`: the prompt's own token, then the top `N`.
        candidates: float32 `[T, C]`, the candidates' values; None if there were none.
        status: int32 `[T]`, each a `Status`.
    """

    logprobs: Logprobs
    candidates: jax.Array | None
    status: jax.Array


def score_prompt(
    logits: ArrayLike,
    token_ids: ArrayLike,
    config: SamplerConfig,
    *,
    num_logprobs: int = 0,
    candidates: ArrayLike | None = None,
) -> ScoredPrompt:
    """Scores one chunk of a prompt. The logits are never processed, and ranks are true.

    Args:
        logits: `[T, V]`, the model's output at `T` positions.
        token_ids: int32 `[T]`, the token that *follows* each position. -1 marks padding.
        config: Its `logprobs_mode` chooses between logprobs and logits.
        num_logprobs: How many top tokens to report, as in `prompt_logprobs`; -1 for all. Static.
        candidates: int32 `[T, C]` padded with -1: more ids to score, as in `prompt_logprob_token_ids`.

    Examples:
        >>> logits = jnp.log(jnp.array([[0.2, 0.5, 0.3]]))
        >>> scored = score_prompt(logits, [2], SamplerConfig(vocab_size=3), num_logprobs=1).logprobs
        >>> scored.token_ids.tolist(), scored.ranks.tolist()
        ([[2, 1]], [[2, 1]])
    """
    check_config(config)
    limit = config.vocab_size if config.max_logprobs == -1 else config.max_logprobs
    count = config.vocab_size if num_logprobs == -1 else num_logprobs
    if not isinstance(count, int | np.integer) or not 0 <= count <= limit:
        rule = f"must be an integer that asks for 0 to {limit}. For more, raise the config's max_logprobs."
        raise ParameterError("num_logprobs", num_logprobs, rule)
    return _score(
        as_array("logits", logits),
        as_array("token_ids", token_ids),
        None if candidates is None else as_array("candidates", candidates),
        count=int(count),
        vocab_size=config.vocab_size,
        vocab_axis=config.vocab_axis,
        normalize=config.logprobs_mode.endswith("logprobs"),
    )


def check_width(logits: jax.Array, vocab_size: int, vocab_axis: Any) -> None:
    """Refuses an array that is not `[rows, V]`, for a `V` that holds the vocabulary."""
    if checked_logits(logits, vocab_axis).ndim != 2 or full_width(logits, vocab_axis) < vocab_size:
        rule = f"has the shape {logits.shape}. Pass rows of at least vocab_size={vocab_size} columns."
        raise ParameterError("logits", ..., rule)


@functools.partial(jax.jit, static_argnames=("count", "vocab_size", "vocab_axis", "normalize"))
def _score(
    logits: jax.Array,
    token_ids: jax.Array,
    candidates: jax.Array | None,
    *,
    count: int,
    vocab_size: int,
    vocab_axis: Any,
    normalize: bool,
) -> ScoredPrompt:
    check_width(logits, vocab_size, vocab_axis)
    token_ids = _ids("token_ids", token_ids, 1, len(logits))
    candidates = None if candidates is None else _ids("candidates", candidates, 2, len(logits))
    top = _logprobs.TopLogprobs.of(count, vocab_size)

    def score_row(row: Row, index: jax.Array, per_row: Any, _: None) -> ScoredPrompt:
        token, ids = take(per_row, index)
        status = fail(jnp.int32(Status.OK), token == PAD, Status.INACTIVE)
        status = fail(status, (token < 0) | (token >= vocab_size), Status.INVALID_SETTINGS)
        status = check_top(status, row.first.logit)
        row = row.only_if(status == 0)
        score = _logprobs.scorer(row, jnp.float32(1), normalize)
        logprobs = select(
            row.active, _logprobs.report(row, token, score, top, None), _logprobs.nothing(1 + top.width)
        )
        if ids is None:
            return ScoredPrompt(logprobs, None, status)
        own = row.read_all().logit.at[row.shard.columns(ids)].get(mode="fill", fill_value=-jnp.inf)
        return ScoredPrompt(logprobs, jnp.where(row.active, score(row.shard.max(own)), -jnp.inf), status)

    per_row = replicate((token_ids, candidates), logits)
    return map_rows(score_row, logits, per_row, vocab_size=vocab_size, vocab_axis=vocab_axis)


def _ids(name: str, ids: jax.Array, rank: int, rows: int) -> jax.Array:
    if jnp.ndim(ids) != rank or len(ids) != rows or not jnp.issubdtype(ids.dtype, jnp.integer):
        shape = f"[{rows}]" if rank == 1 else f"[{rows}, C]"
        raise ParameterError(name, ..., f"has the type {jax.typeof(ids)}. Pass integer ids {shape}.")
    return ids.astype(jnp.int32)
