"""Checking the arguments of the scores, each of which is refused by its name."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxsample._core.errors import ParameterError
from jaxsample._core.result import DOES_NOT_FIT, Stats
from jaxsample._core.tokens import PAD, Tokens, to_int32
from jaxsample._sampler.inputs import as_array, per_row

Shape = tuple[int, ...]


class Rows(NamedTuple):
    """The arguments that have a value, or a list, for each row.

    Attributes:
        ids: `[..., K]`: the ids to score. Until `broadcast`, single tokens are `[...]`.
        temperature: `[...]`.
        kept_ids: `[..., M]`, or None.
        kept_logmass: `[...]`, or None if a set that did not fit cannot be scored.
        soft_cap: `[...]`, or None.
    """

    ids: jax.Array
    temperature: jax.Array
    kept_ids: jax.Array | None
    kept_logmass: jax.Array | None
    soft_cap: jax.Array | None = None

    @property
    def does_not_fit(self) -> jax.Array:
        """Which rows' sets were too large to record, `[...]`."""
        assert self.kept_ids is not None
        return (self.kept_ids == DOES_NOT_FIT).any(-1)

    def broadcast(self, shape: Shape) -> "Rows":
        """In 32 bits and the rows' shape, and with at least one id a row."""
        ids = to_int32(self.ids if self.ids.ndim > len(shape) else self.ids[..., None])
        return Rows(
            ids if ids.shape[-1] else jnp.full((*shape, 1), PAD, jnp.int32),
            per_row("temperature", self.temperature, shape, jnp.float32),
            None if self.kept_ids is None else to_int32(self.kept_ids),
            None if self.kept_logmass is None else per_row("stats", self.kept_logmass, shape, jnp.float32),
            None if self.soft_cap is None else per_row("soft_cap", self.soft_cap, shape, jnp.float32),
        )


def read_rows(
    shape: Shape,
    ids: jax.Array,
    temperature: ArrayLike,
    kept_ids: ArrayLike | None,
    stats: Stats | None,
    soft_cap: ArrayLike | None = None,
) -> Rows:
    kept, logmass = _read_kept_ids(kept_ids, shape) if stats is None else _read_stats(stats, kept_ids, shape)
    return Rows(ids, as_array("temperature", temperature), kept, logmass, _read_soft_cap(soft_cap))


def read_tokens(tokens: ArrayLike, shape: Shape) -> jax.Array:
    array = _read_integers("tokens", tokens)
    if array.shape != shape:
        rule = f"has the shape {array.shape}. Pass one token for each row: {shape}."
        raise ParameterError("tokens", ..., rule)
    return array


def read_ids(ids: ArrayLike | None, shape: Shape) -> jax.Array:
    array = _read_integers("ids", np.zeros((*shape, 0), np.int32) if ids is None else ids)
    if array.shape[:-1] != shape or not array.ndim:
        rule = f"has the shape {array.shape}. Pass a list for each of {shape}, such as tokens[..., None]."
        raise ParameterError("ids", ..., rule)
    return array


def read_head(
    hidden: ArrayLike, head: ArrayLike, bias: ArrayLike | None
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    states, weights = as_array("hidden", hidden), as_array("head", head)
    if not states.ndim or not states.shape[-1] or not _is_float(states):
        raise ParameterError("hidden", ..., f"has the type {jax.typeof(states)}. Pass floats [..., D].")
    if weights.shape[:-1] != states.shape[-1:] or not weights.size or not _is_float(weights):
        rule = (
            f"has the type {jax.typeof(weights)}. Pass floats [{states.shape[-1]}, V], such as embedding.T."
        )
        raise ParameterError("head", ..., rule)
    offsets = None if bias is None else as_array("bias", bias)
    if offsets is not None and (offsets.shape != weights.shape[1:] or offsets.dtype == bool):
        rule = f"has the type {jax.typeof(offsets)}. Pass floats [{weights.shape[1]}], as the head's columns."
        raise ParameterError("bias", ..., rule)
    return states, weights, offsets


def read_vocab_size(vocab_size: int | None, width: int) -> int:
    """How many of `width` columns are tokens."""
    return width if vocab_size is None else read_count("vocab_size", vocab_size, 1, width)


def read_count(name: str, value: int, least: int, most: int) -> int:
    if isinstance(value, jax.core.Tracer):
        raise ParameterError(name, ..., "is traced. Pass a Python integer, which is static under jit.")
    array = as_array(name, value)
    if array.ndim or not jnp.issubdtype(array.dtype, jnp.integer) or not least <= int(value) <= most:
        rule = f"is not an integer from {least} to {most}, the number of ids that there are."
        raise ParameterError(name, value, rule)
    return int(value)


def _read_kept_ids(kept_ids: ArrayLike | None, shape: Shape) -> tuple[jax.Array | None, None]:
    if isinstance(kept_ids, Stats):
        raise ParameterError("kept_ids", ..., "is a Stats, and not an array. Pass it as stats=.")
    return None if kept_ids is None else _read_sets("kept_ids", kept_ids, shape), None


def _read_stats(stats: Stats, kept_ids: ArrayLike | None, shape: Shape) -> tuple[jax.Array, jax.Array | None]:
    if not isinstance(stats, Stats):
        rule = f"is a {type(stats).__name__}. Pass a Stats, such as that of a draw or a rollout."
        raise ParameterError("stats", ..., rule)
    if kept_ids is not None:
        raise ParameterError("kept_ids", ..., "cannot go with stats, which has its own. Pass one of the two.")
    if stats.kept_ids is None:
        rule = "has no kept ids. Sample with max_kept, or leave stats out to score over the whole vocabulary."
        raise ParameterError("stats", ..., rule)
    sets = _read_sets("stats", stats.kept_ids, shape, part="kept_ids")
    logmass = None if stats.kept_logmass is None else as_array("stats", stats.kept_logmass)
    if logmass is not None and logmass.shape != shape:
        rule = f"has the shape {logmass.shape}. Pass one value for each row: {shape}."
        raise ParameterError("stats", ..., rule, part="kept_logmass")
    return sets, logmass


def _read_sets(name: str, value: ArrayLike, shape: Shape, part: str | None = None) -> jax.Array:
    array = _read_integers(name, value)
    if array.shape[:-1] != shape or not array.ndim or not array.shape[-1]:
        rule = f"has the shape {array.shape}. Pass ids, padded with -1, for each of {shape}."
        raise ParameterError(name, ..., rule, part=part)
    return array


def _read_soft_cap(soft_cap: ArrayLike | None) -> jax.Array | None:
    if soft_cap is None:
        return None
    array = as_array("soft_cap", soft_cap)
    is_known = not isinstance(array, jax.core.Tracer)
    if array.ndim or array.dtype == bool or (is_known and not 0 < float(array) < np.inf):
        raise ParameterError("soft_cap", soft_cap, "is not a positive, finite number. Pass None for no cap.")
    return array


def _read_integers(name: str, value: ArrayLike) -> jax.Array:
    if isinstance(value, Tokens):
        raise ParameterError(name, ..., "is a Tokens, and not an array. Pass its ids.")
    array = as_array(name, value)
    if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
        raise ParameterError(name, ..., f"has the type {jax.typeof(array)}. Pass integers.")
    return array


def _is_float(array: jax.Array) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.floating))
