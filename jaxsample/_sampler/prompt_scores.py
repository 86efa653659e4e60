"""Scoring tokens that are already known, such as a prompt's."""

import dataclasses
import functools

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxsample._core.arithmetic import flush, widen
from jaxsample._core.errors import ParameterError
from jaxsample._core.pytrees import serializable
from jaxsample._core.result import Logprobs
from jaxsample._core.status import Status, fail
from jaxsample._core.tokens import PAD, to_int32
from jaxsample._kernels import queries
from jaxsample._kernels.edits import EditedLogits
from jaxsample._kernels.interface import RankingQuery, logprobs_of
from jaxsample._params.config import Implementation, SamplerConfig, check_config
from jaxsample._sampler.inputs import as_array, checked_logits
from jaxsample._sampler.mesh import AxisNames, Operands, full_width, replicate, run_sharded


@serializable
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
    """Scores one chunk of a prompt. No processor applies, ranks are true, and values have gradients.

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
        implementation=config.implementation,
    )


def check_width(logits: jax.Array, vocab_size: int, vocab_axis: AxisNames) -> None:
    """Refuses an array that is not `[rows, V]`, for a `V` that holds the vocabulary."""
    if checked_logits(logits, vocab_axis).ndim != 2 or full_width(logits, vocab_axis) < vocab_size:
        rule = f"has the shape {logits.shape}. Pass rows of at least vocab_size={vocab_size} columns."
        raise ParameterError("logits", ..., rule)


@functools.partial(
    jax.jit, static_argnames=("count", "vocab_size", "vocab_axis", "normalize", "implementation")
)
def _score(
    logits: jax.Array,
    token_ids: jax.Array,
    candidates: jax.Array | None,
    *,
    count: int,
    vocab_size: int,
    vocab_axis: AxisNames,
    normalize: bool,
    implementation: Implementation | None,
) -> ScoredPrompt:
    check_width(logits, vocab_size, vocab_axis)
    token_ids = _ids("token_ids", token_ids, 1, len(logits))
    candidates = None if candidates is None else _ids("candidates", candidates, 2, len(logits))
    max_count = min(count, vocab_size)

    def score_rows(part: Operands) -> ScoredPrompt:
        (tokens, ids), logits = part.per_row, part.logits[:, :vocab_size]
        status = fail(jnp.int32(Status.OK), tokens == PAD, Status.INACTIVE)
        status = fail(status, (tokens < 0) | (tokens >= vocab_size), Status.INVALID_SETTINGS)
        query = RankingQuery(jnp.full_like(tokens, max_count), None, max_count, False, normalize)
        ranking, status = queries.ranking(
            EditedLogits(part.logits), status, query, vocab_size, implementation, tokens=tokens
        )
        ranked = logprobs_of(ranking, normalize)
        values = _with_gradient(ranked.values, logits, ranked.token_ids, normalize)
        logprobs = Logprobs(ranked.token_ids, values, ranked.ranks)
        if ids is None:
            return ScoredPrompt(logprobs, None, status)
        ids = jnp.where(status[:, None] == 0, ids, PAD)
        own = flush(_columns(widen(jax.lax.stop_gradient(logits)), ids, -np.inf))
        values = logprobs_of(dataclasses.replace(ranking, logits=own), normalize).values
        return ScoredPrompt(logprobs, _with_gradient(values, logits, ids, normalize), status)

    operands = Operands(logits, per_row=replicate((token_ids, candidates), logits))
    return run_sharded(score_rows, operands, vocab_axis=vocab_axis)


def _columns(table: jax.Array, ids: jax.Array, elsewhere: float) -> jax.Array:
    """The entries of `[R, V]` at some ids `[R, n]`, which may be padding."""
    found = jnp.take_along_axis(table, ids, axis=1, mode="clip")
    return jnp.where((ids >= 0) & (ids < table.shape[1]), found, np.float32(elsewhere))


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _with_gradient(values: jax.Array, logits: jax.Array, ids: jax.Array, normalize: bool) -> jax.Array:
    """The values that the draw found for some ids `[R, n]`, as a function of the logits."""
    return values


@_with_gradient.defjvp
def _gradient(
    normalize: bool, primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    (values, logits, ids), change = primals, tangents[1].astype(jnp.float32)
    result = _columns(change, ids, 0)
    if normalize:
        logits = jnp.where(jnp.isfinite(logits), logits.astype(jnp.float32), np.finfo(np.float32).min)
        result -= (jax.nn.softmax(logits) * change).sum(1, keepdims=True)
    return _with_gradient(*primals, normalize), jnp.where(values > -jnp.inf, result, np.float32(0))


def _ids(name: str, ids: jax.Array, rank: int, rows: int) -> jax.Array:
    if jnp.ndim(ids) != rank or len(ids) != rows or (ids.size and not jnp.issubdtype(ids.dtype, jnp.integer)):
        shape = f"[{rows}]" if rank == 1 else f"[{rows}, C]"
        raise ParameterError(name, ..., f"has the type {jax.typeof(ids)}. Pass integer ids {shape}.")
    return to_int32(ids)
