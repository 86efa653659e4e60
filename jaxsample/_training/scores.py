"""Scoring tokens again, with gradients, under the distribution that they were drawn from."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxsample._draw.arithmetic import widen
from jaxsample._draw.inputs import as_array, checked_logits, per_row
from jaxsample._draw.mesh import Axes, AxisNames, as_axes
from jaxsample._draw.shard import Shard
from jaxsample._params.errors import ParameterError
from jaxsample._tokens import PAD, Tokens
from jaxsample._training import projection
from jaxsample._training.sharding import on_head, on_logits
from jaxsample._training.softmax import Summary, Temperature, entropy_of


def log_prob(
    logits: ArrayLike,
    tokens: ArrayLike,
    temperature: ArrayLike = 1.0,
    kept_ids: ArrayLike | None = None,
    *,
    vocab_axis: AxisNames = None,
) -> jax.Array:
    """Each token's logprob, with gradients for the logits and the temperature.

    Args:
        logits: `[..., V]`, in float32, bfloat16 or float16. A masked token may be at -inf.
        tokens: Integers `[...]`. A negative one is padding, and scores 0 whatever its logits hold.
        temperature: A scalar or one value a row, where an axis of size 1 is repeated. At 0 the likeliest
            token has all the mass.
        kept_ids: Integers `[..., K]`, padded with -1, such as `stats.kept_ids`. The softmax is then taken
            over these ids alone.
        vocab_axis: The axis, or axes, over which your own `shard_map` has split the vocabulary.

    Returns:
        float32 `[...]`, in nats. A token that could not be drawn scores -inf, with a gradient of zero.

    Examples:
        >>> logits = jnp.log(jnp.array([[0.1, 0.3, 0.6]]))
        >>> [f"{jnp.exp(log_prob(logits, [1], kept_ids=ids))[0]:.2f}" for ids in (None, [[1, 0, -1]])]
        ['0.30', '0.75']
    """
    given = _Given(_read_tokens(tokens), *_read_distribution(temperature, kept_ids))
    return _log_prob(as_array("logits", logits), given, as_axes(vocab_axis))


def entropy(
    logits: ArrayLike,
    temperature: ArrayLike = 1.0,
    kept_ids: ArrayLike | None = None,
    *,
    vocab_axis: AxisNames = None,
) -> jax.Array:
    """Each row's entropy, with gradients. The arguments are those of `log_prob`.

    Returns:
        float32 `[...]`, in nats. It is 0 for a greedy row, and for one that has no token left.

    Examples:
        >>> f"{entropy(jnp.array([1.0, 1.0, -jnp.inf])):.3f}"
        '0.693'
    """
    given = _Given(None, *_read_distribution(temperature, kept_ids))
    return _entropy(as_array("logits", logits), given, as_axes(vocab_axis))


def log_prob_from_hidden(
    hidden: ArrayLike,
    head: ArrayLike,
    tokens: ArrayLike,
    temperature: ArrayLike = 1.0,
    kept_ids: ArrayLike | None = None,
    *,
    vocab_axis: AxisNames = None,
) -> jax.Array:
    """`log_prob(hidden @ head, ...)`, without ever holding all the logits, forward or backward.

    Args:
        hidden: `[..., D]`: the model's last hidden states.
        head: `[D, V]`. The products are summed in float32, and are not rounded to the inputs' dtype.
        tokens: As for `log_prob`.
        temperature: As for `log_prob`.
        kept_ids: As for `log_prob`. Only these columns of the head are multiplied.
        vocab_axis: The mesh axis, or axes, that the head's columns are sharded over, unless its type says so.

    Examples:
        >>> head = jnp.log(jnp.array([[0.1, 0.3, 0.6]]))
        >>> f"{jnp.exp(log_prob_from_hidden(jnp.ones((1, 1)), head, [2]))[0]:.2f}"
        '0.60'
    """
    given = _Given(_read_tokens(tokens), *_read_distribution(temperature, kept_ids))
    return _from_hidden(as_array("hidden", hidden), as_array("head", head), given, as_axes(vocab_axis))


class _Given(NamedTuple):
    """The arguments that have a value, or a list, for each row."""

    tokens: Any
    temperature: jax.Array
    kept_ids: jax.Array | None

    def checked(self, shape: tuple[int, ...]) -> "_Given":
        """In 32 bits and the rows' shape, or a refusal."""
        tokens, temperature, kept_ids = self
        if tokens is not None:
            if tokens.shape != shape:
                rule = f"has the shape {tokens.shape}. Pass one token for each row: {shape}."
                raise ParameterError("tokens", ..., rule)
            tokens = per_row("tokens", tokens, shape, jnp.int32)
        if kept_ids is not None:
            if kept_ids.shape[:-1] != shape or not kept_ids.ndim or not kept_ids.size:
                rule = f"has the shape {kept_ids.shape}. Pass ids, padded with -1, for each of {shape}."
                raise ParameterError("kept_ids", ..., rule)
            kept_ids = per_row("kept_ids", kept_ids, kept_ids.shape, jnp.int32)
        return _Given(tokens, per_row("temperature", temperature, shape, jnp.float32), kept_ids)

    def read_temperature(self) -> Temperature:
        """That of a padding row is not read."""
        return Temperature.of(
            self.temperature if self.tokens is None else self.unless_padding(self.temperature)
        )

    def unless_padding(self, x: jax.Array) -> jax.Array:
        """`[...]` or `[..., n]`, with zeros in the padding rows. Their NaN then reaches no gradient."""
        return jnp.where(jnp.expand_dims(self.tokens >= 0, range(self.tokens.ndim, x.ndim)), x, 0)


def _read_tokens(tokens: ArrayLike) -> jax.Array:
    if isinstance(tokens, Tokens):
        raise ParameterError("tokens", ..., "is a Tokens, and not an array. Pass its ids.")
    return as_array("tokens", tokens)


def _read_distribution(temperature: ArrayLike, kept_ids: ArrayLike | None) -> tuple[Any, Any]:
    return as_array("temperature", temperature), None if kept_ids is None else as_array("kept_ids", kept_ids)


@functools.partial(jax.jit, static_argnums=2)
def _log_prob(logits: jax.Array, given: _Given, vocab_axes: Axes) -> jax.Array:
    def score(logits: jax.Array, given: _Given, shard: Shard) -> jax.Array:
        if given.kept_ids is not None:
            ids = _as_set(given.kept_ids, shard)
            return _log_prob_among(_joined(_own_columns(logits, ids, shard), ids, shard), ids, given)
        ids, temperature = (
            jnp.expand_dims(shard.column_ids(), range(logits.ndim - 1)),
            given.read_temperature(),
        )
        summary = Summary.of(given.unless_padding(widen(logits)), ids, given.tokens, temperature.divisor)
        return _log_prob_of_all(summary, given, shard)

    logits = checked_logits(jnp.asarray(logits), vocab_axes)
    return on_logits(score, logits, given.checked(logits.shape[:-1]), vocab_axes)


@functools.partial(jax.jit, static_argnums=2)
def _entropy(logits: jax.Array, given: _Given, vocab_axes: Axes) -> jax.Array:
    def score(logits: jax.Array, given: _Given, shard: Shard) -> jax.Array:
        if given.kept_ids is None:
            return entropy_of(widen(logits), given.read_temperature(), shard)
        ids = _as_set(given.kept_ids, shard)
        kept = _joined(_own_columns(logits, ids, shard), ids, shard)
        return entropy_of(kept, given.read_temperature(), Shard(ids.shape[-1], ids.shape[-1]))

    logits = checked_logits(jnp.asarray(logits), vocab_axes)
    return on_logits(score, logits, given.checked(logits.shape[:-1]), vocab_axes)


@functools.partial(jax.jit, static_argnums=3)
def _from_hidden(hidden: jax.Array, head: jax.Array, given: _Given, vocab_axes: Axes) -> jax.Array:
    def score(hidden: jax.Array, head: jax.Array, given: _Given, shard: Shard) -> jax.Array:
        hidden = given.unless_padding(hidden)
        if given.kept_ids is not None:
            ids = _as_set(given.kept_ids, shard)
            own = projection.at_columns(hidden, head, (ids - shard.start).clip(0, shard.width - 1))
            return _log_prob_among(_joined(own, ids, shard), ids, given)
        summary = projection.summarize(hidden, head, given.tokens, given.read_temperature().divisor, shard)
        return _log_prob_of_all(summary, given, shard)

    hidden, head = jnp.asarray(hidden), jnp.asarray(head)
    if not hidden.ndim or not hidden.size or not jnp.issubdtype(hidden.dtype, jnp.floating):
        rule = f"has the type {jax.typeof(hidden)}. Pass floats [..., D], with at least one row."
        raise ParameterError("hidden", ..., rule)
    if head.shape[:-1] != hidden.shape[-1:] or not head.size or not jnp.issubdtype(head.dtype, jnp.floating):
        rule = f"has the type {jax.typeof(head)}. Pass floats [{hidden.shape[-1]}, V], such as embedding.T."
        raise ParameterError("head", ..., rule)
    return on_head(score, hidden, head, given.checked(hidden.shape[:-1]), vocab_axes)


def _as_set(ids: jax.Array, shard: Shard) -> jax.Array:
    """Lists of ids `[..., K]`, with -1 in place of each repeat and of what is no id."""
    ids = jnp.sort(ids, axis=-1, stable=False)
    before = jnp.pad(ids[..., :-1], [(0, 0)] * (ids.ndim - 1) + [(1, 0)], constant_values=PAD)
    return jnp.where((ids != before) & (ids >= 0) & (ids < shard.vocab_size), ids, PAD)


def _own_columns(logits: jax.Array, ids: jax.Array, shard: Shard) -> jax.Array:
    """The logits at the ids that this device has, in float32. The other entries may hold anything."""
    return widen(jnp.take_along_axis(logits, ids - shard.start, axis=-1, mode="clip"))


def _joined(own: jax.Array, ids: jax.Array, shard: Shard) -> jax.Array:
    """The logits at all the ids, from those that each device has."""
    return jnp.where(ids == PAD, -jnp.inf, shard.sum(jnp.where(shard.owns(ids), own, 0)))


def _log_prob_among(logits: jax.Array, ids: jax.Array, given: _Given) -> jax.Array:
    tokens, temperature = given.tokens, given.read_temperature()
    summary = Summary.of(given.unless_padding(logits), ids, tokens, temperature.divisor)
    return summary.log_prob(tokens, (ids == tokens[..., None]).any(-1), temperature)


def _log_prob_of_all(own: Summary, given: _Given, shard: Shard) -> jax.Array:
    tokens, temperature = given.tokens, given.read_temperature()
    return own.over_shards(shard, temperature.divisor).log_prob(
        tokens, tokens < shard.vocab_size, temperature
    )
