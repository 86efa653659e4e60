"""Scoring tokens again, with gradients, under the distribution that they were drawn from."""

import dataclasses
import functools
import math
from typing import NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxsample._core.pytrees import serializable
from jaxsample._core.result import Stats
from jaxsample._core.tokens import PAD
from jaxsample._sampler.inputs import as_array, checked_logits
from jaxsample._sampler.mesh import Axes, AxisNames, as_axes, full_width
from jaxsample._training import arguments
from jaxsample._training.arguments import Rows
from jaxsample._training.projection import Projection
from jaxsample._training.sharding import Shard, on_head, on_logits
from jaxsample._training.softmax import Query, Temperature
from jaxsample._training.sources import Logits, Source, summarize


@serializable
@flax.struct.dataclass
class Scores:
    """What `scores_from_hidden` returns. The floats are float32, in nats, and have gradients.

    Attributes:
        logprobs: `[..., K]`: those of the given ids, each as `log_prob` would give it.
        entropy: `[...]`.
        top_ids: int32 `[..., num_top]`: the likeliest ids, by falling logit and then rising id. Where too few
            can be drawn, they are padded with -1. None if `num_top` is 0.
        top_logprobs: `[..., num_top]`: their logprobs, padded with -inf. None if `num_top` is 0.
    """

    logprobs: jax.Array
    entropy: jax.Array
    top_ids: jax.Array | None = None
    top_logprobs: jax.Array | None = None


def log_prob(
    logits: ArrayLike,
    tokens: ArrayLike,
    temperature: ArrayLike = 1.0,
    kept_ids: ArrayLike | None = None,
    *,
    stats: Stats | None = None,
    vocab_size: int | None = None,
    vocab_axis: AxisNames = None,
) -> jax.Array:
    """Each token's logprob, with gradients for the logits and the temperature.

    Args:
        logits: `[..., V]`, in float32, bfloat16 or float16. A masked token may be at -inf.
        tokens: Integers `[...]`. A negative one is padding, and scores 0 whatever its logits hold.
        temperature: A scalar or one value a row, where an axis of size 1 is repeated. At 0 the likeliest
            token has all the mass.
        kept_ids: Integers `[..., M]`, padded with -1. The softmax is then taken over these ids alone. A row
            of -2, which stands for a set that did not fit, gives NaN. To score it, pass `stats` instead.
        stats: The statistics of the tokens' draws, made with `max_kept`. A token is scored within its kept
            set. If the set did not fit, it is scored over the whole vocabulary, less `kept_logmass`.
            They do not hold the draw's temperature, so pass that too.
        vocab_size: Columns from here on are padding, and may hold anything. It is static.
        vocab_axis: The axis, or axes, over which your own `shard_map` has split the vocabulary.

    Returns:
        float32 `[...]`, in nats. A token that is masked, or outside a set that fits, scores -inf with a
        gradient of zero.

    Examples:
        >>> logits = jnp.log(jnp.array([[0.1, 0.3, 0.6]]))
        >>> [f"{jnp.exp(log_prob(logits, [1], kept_ids=ids))[0]:.2f}" for ids in (None, [[1, 0, -1]])]
        ['0.30', '0.75']
    """
    array = checked_logits(as_array("logits", logits), vocab_axis)
    shape = array.shape[:-1]
    rows = arguments.read_rows(shape, arguments.read_tokens(tokens, shape), temperature, kept_ids, stats)
    return _log_prob(array, rows, _Vocabulary.of(array, vocab_size, vocab_axis))


def entropy(
    logits: ArrayLike,
    temperature: ArrayLike = 1.0,
    kept_ids: ArrayLike | None = None,
    *,
    stats: Stats | None = None,
    vocab_size: int | None = None,
    vocab_axis: AxisNames = None,
) -> jax.Array:
    """Each row's entropy, with gradients. The arguments are those of `log_prob`.

    Returns:
        float32 `[...]`, in nats. It is 0 for a greedy row, and for one that has no token left. Under `stats`,
        a row whose set did not fit has the entropy of the whole vocabulary.

    Examples:
        >>> f"{entropy(jnp.array([1.0, 1.0, -jnp.inf])):.3f}"
        '0.693'
    """
    array = checked_logits(as_array("logits", logits), vocab_axis)
    shape = array.shape[:-1]
    rows = arguments.read_rows(shape, arguments.read_ids(None, shape), temperature, kept_ids, stats)
    return _entropy(array, rows, _Vocabulary.of(array, vocab_size, vocab_axis))


def log_prob_from_hidden(
    hidden: ArrayLike,
    head: ArrayLike,
    tokens: ArrayLike,
    temperature: ArrayLike = 1.0,
    kept_ids: ArrayLike | None = None,
    *,
    stats: Stats | None = None,
    vocab_size: int | None = None,
    soft_cap: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    vocab_axis: AxisNames = None,
) -> jax.Array:
    """`log_prob(hidden @ head, ...)`, without ever holding all the logits, forward or backward.

    Args:
        hidden: `[..., D]`: the model's last hidden states.
        head: `[D, V]`. The products are summed in float32, and are not rounded to the inputs' dtype.
        tokens: As for `log_prob`.
        temperature: As for `log_prob`.
        kept_ids: As for `log_prob`. Only these columns of the head are multiplied.
        stats: As for `log_prob`. If every set fits, only the sets' columns are multiplied.
        vocab_size: As for `log_prob`.
        soft_cap: A positive scalar `c`. A logit `x` becomes `c * tanh(x / c)`, after the bias and before the
            temperature.
        bias: `[V]`, added to the products. It has a gradient too.
        vocab_axis: The mesh axis, or axes, that the head's columns are sharded over, unless its type says so.

    Examples:
        >>> head = jnp.log(jnp.array([[0.1, 0.3, 0.6]]))
        >>> f"{jnp.exp(log_prob_from_hidden(jnp.ones((1, 1)), head, [2]))[0]:.2f}"
        '0.60'
    """
    hidden, head, bias = arguments.read_head(hidden, head, bias)
    shape = hidden.shape[:-1]
    ids = arguments.read_tokens(tokens, shape)
    rows = arguments.read_rows(shape, ids, temperature, kept_ids, stats, soft_cap)
    return _log_prob_from_hidden(hidden, head, bias, rows, _Vocabulary.of(head, vocab_size, vocab_axis))


def scores_from_hidden(
    hidden: ArrayLike,
    head: ArrayLike,
    ids: ArrayLike | None,
    temperature: ArrayLike = 1.0,
    num_top: int = 0,
    *,
    kept_ids: ArrayLike | None = None,
    stats: Stats | None = None,
    vocab_size: int | None = None,
    soft_cap: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    vocab_axis: AxisNames = None,
) -> Scores:
    """The logprobs of several ids a row, the entropy and the likeliest ids, from one pass over the head.

    Like `log_prob_from_hidden`, it never holds all the logits, and its other arguments are the same. All the
    results describe one distribution, which `stats` or `kept_ids` may narrow.

    Args:
        ids: Integers `[..., K]`, which may repeat. A negative one is padding, and scores 0. None is no ids.
        num_top: How many of the likeliest ids to find. It is static.

    Examples:
        >>> head = jnp.log(jnp.array([[0.1, 0.3, 0.6]]))
        >>> scores = scores_from_hidden(jnp.ones(1), head, [0, 1], num_top=2)
        >>> [f"{p:.2f}" for p in jnp.exp(scores.logprobs)], f"{scores.entropy:.3f}", scores.top_ids.tolist()
        (['0.10', '0.30'], '0.898', [2, 1])
    """
    hidden, head, bias = arguments.read_head(hidden, head, bias)
    shape, vocabulary = hidden.shape[:-1], _Vocabulary.of(head, vocab_size, vocab_axis)
    rows = arguments.read_rows(shape, arguments.read_ids(ids, shape), temperature, kept_ids, stats, soft_cap)
    num_top = arguments.read_count("num_top", num_top, 0, vocabulary.size)
    return _scores_from_hidden(hidden, head, bias, rows, vocabulary, num_top)


class _Vocabulary(NamedTuple):
    """How many columns are tokens, and the mesh axes that the caller has named for them."""

    size: int
    axes: Axes

    @classmethod
    def of(cls, array: jax.Array, vocab_size: int | None, vocab_axis: AxisNames) -> "_Vocabulary":
        return cls(arguments.read_vocab_size(vocab_size, full_width(array, vocab_axis)), as_axes(vocab_axis))


@functools.partial(jax.jit, static_argnums=2)
def _log_prob(logits: jax.Array, rows: Rows, vocabulary: _Vocabulary) -> jax.Array:
    return _of_logits(logits, rows, vocabulary, has_entropy=False).logprobs[..., 0]


@functools.partial(jax.jit, static_argnums=2)
def _entropy(logits: jax.Array, rows: Rows, vocabulary: _Vocabulary) -> jax.Array:
    return _of_logits(logits, rows, vocabulary, has_entropy=True).entropy


@functools.partial(jax.jit, static_argnums=4)
def _log_prob_from_hidden(
    hidden: jax.Array, head: jax.Array, bias: jax.Array | None, rows: Rows, vocabulary: _Vocabulary
) -> jax.Array:
    return _of_hidden(hidden, head, bias, rows, vocabulary, has_entropy=False).logprobs[..., 0]


@functools.partial(jax.jit, static_argnums=(4, 5))
def _scores_from_hidden(
    hidden: jax.Array,
    head: jax.Array,
    bias: jax.Array | None,
    rows: Rows,
    vocabulary: _Vocabulary,
    num_top: int,
) -> Scores:
    scores = _of_hidden(hidden, head, bias, rows, vocabulary, has_entropy=True, num_top=num_top)
    return dataclasses.replace(scores, logprobs=scores.logprobs[..., : rows.ids.shape[-1]])


def _of_logits(logits: jax.Array, rows: Rows, vocabulary: _Vocabulary, has_entropy: bool) -> Scores:
    def score(logits: jax.Array, rows: Rows, shard: Shard) -> Scores:
        return _score(Logits(logits), rows, shard, has_entropy)

    return on_logits(score, jnp.asarray(logits), rows.broadcast(logits.shape[:-1]), *vocabulary)


def _of_hidden(
    hidden: jax.Array,
    head: jax.Array,
    bias: jax.Array | None,
    rows: Rows,
    vocabulary: _Vocabulary,
    has_entropy: bool,
    num_top: int = 0,
) -> Scores:
    def score(hidden: jax.Array, head: jax.Array, bias: jax.Array | None, rows: Rows, shard: Shard) -> Scores:
        shape = hidden.shape[:-1]
        hidden, rows = jax.tree.map(
            lambda x: x.reshape(math.prod(shape), *x.shape[len(shape) :]), (hidden, rows)
        )
        scores = _score(Projection(hidden, head, bias, rows.soft_cap), rows, shard, has_entropy, num_top)
        return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), scores)

    hidden, head = jnp.asarray(hidden), jnp.asarray(head)
    bias = None if bias is None else jnp.asarray(bias).astype(jnp.float32)
    return on_head(score, hidden, head, bias, rows.broadcast(hidden.shape[:-1]), *vocabulary)


def _score(source: Source, rows: Rows, shard: Shard, has_entropy: bool, num_top: int = 0) -> Scores:
    """The scores of whole rows, from each device's columns. An entropy that is not wanted is 0."""
    rows = _marking_unscorable(rows)
    temperature = Temperature.of(rows.temperature)
    query = Query(
        ids=shard.own(rows.ids),
        divisor=temperature.divisor,
        num_ids=shard.num_ids,
        kept_ids=None if rows.kept_ids is None else shard.own(rows.kept_ids),
        keeps_all=None if rows.kept_logmass is None else rows.does_not_fit,
        has_entropy=has_entropy,
        num_top=num_top,
    )
    summary = summarize(source, query, may_branch=shard.may_branch).over_shards(shard, query)

    def logprobs_of(ids: jax.Array, logits: jax.Array) -> jax.Array:
        logprobs = summary.logprobs(ids, logits, temperature)
        if rows.kept_logmass is None:
            return logprobs
        return logprobs - jnp.where(rows.does_not_fit, lax.stop_gradient(rows.kept_logmass), 0)[..., None]

    chosen = jnp.where(rows.ids < shard.vocab_size, summary.chosen, -np.inf)
    logprobs = jnp.where(rows.ids < 0, 0, logprobs_of(rows.ids, chosen))
    entropy = summary.entropy(temperature) if has_entropy else jnp.zeros_like(summary.total)
    if summary.top is None:
        return Scores(logprobs, entropy)
    top_logprobs = logprobs_of(summary.top.ids, summary.top.logits)
    return Scores(logprobs, entropy, jnp.where(top_logprobs > -np.inf, summary.top.ids, PAD), top_logprobs)


def _marking_unscorable(rows: Rows) -> Rows:
    """Gives a temperature of NaN to each row whose set is lost, or whose traced soft cap is invalid."""
    if rows.kept_ids is not None and rows.kept_logmass is None:
        # Such a row reads id 0, so that its NaN reaches the gradients too.
        rows = rows._replace(
            temperature=jnp.where(rows.does_not_fit, np.nan, rows.temperature),
            kept_ids=jnp.where(rows.does_not_fit[..., None], 0, rows.kept_ids),
        )
    if rows.soft_cap is not None:
        is_valid = (rows.soft_cap > 0) & (rows.soft_cap < np.inf)
        rows = rows._replace(temperature=jnp.where(is_valid, rows.temperature, np.nan))
    return rows
