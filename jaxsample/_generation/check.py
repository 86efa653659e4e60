"""Holding a model to the rules of its protocol that only its values show."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params
from jax.typing import ArrayLike

from jaxsample._core.branching import select
from jaxsample._core.tokens import PAD
from jaxsample._generation.calling import broken, check_cache, has_place_for_each_position, traced_call
from jaxsample._generation.inputs import read_config
from jaxsample._generation.model import Cache, Model

_ROWS, _CHUNK, _CACHE_LENGTH = 4, 4, 32

_CAUSAL = "a token attends only to the positions up to its own"
_OWN_ROW = "a token attends only to its own row"
_CHUNKED = "a sequence gets the same logits in one call as in several"
_RAGGED = "each row has its own positions"
_PADDED = "position -1 is padding, and leaves the cache as it was"
_REWRITTEN = "a position may be written again, and the new token replaces the old"
_WAY_OUT = {
    _CAUSAL: "Check the causal mask.",
    _OWN_ROW: "Check for a sum, a mask or an index that spans the rows.",
    _CHUNKED: "Embed the given positions, write the cache at them, and attend to all of it up to them.",
    _RAGGED: "If the model has one index for the whole batch, call it on each row under jax.vmap.",
    _PADDED: "Keep the old cache where positions < 0, above all in a row that is nothing but padding.",
    _REWRITTEN: "Set the cache's entries and do not add to them, and mask by position.",
}


def check_model(model: Model) -> None:
    """Tests a model against the `Model` protocol. Run it once on an adapter for another library's model.

    It reads a few random sequences in one pass, and then again in chunks, with each row at another position,
    with padding, and over rejected drafts. All must give the same logits, up to the rounding of the narrowest
    float that the model uses. A 16-bit model can hide a small fault in that, so check it in float32 too.

    Raises:
        ParameterError: The model breaks a rule, which the message names.
    """
    config = read_config(model, None)
    length = min(_CACHE_LENGTH, config.max_model_len)
    check_cache(model, _ROWS, length)
    with jax.default_matmul_precision("highest"):  # An accelerator's default rounds float32 to far less.
        _check_values(model, config.vocab_size, length)


def _check_values(model: Model, vocab_size: int, length: int) -> None:
    chunk = max(min(_CHUNK, length // 3), 1)
    count, rows = min(3 * chunk, length), np.arange(_ROWS)
    rng = np.random.default_rng(0)
    ids = rng.integers(vocab_size, size=(_ROWS, count), dtype=np.int32)
    other_ids = (ids + rng.integers(1, max(vocab_size, 2), size=ids.shape, dtype=np.int32)) % vocab_size
    empty, everywhere = model.init_cache(_ROWS, length), np.tile(np.arange(count, dtype=np.int32), (_ROWS, 1))
    wanted = _whole_pass(traced_call(model, empty, ids, everywhere)[0], vocab_size)
    traced = jax.make_jaxpr(functools.partial(traced_call, model))(empty, ids, everywhere)
    tolerance = 2 * max(_epsilons(traced.jaxpr), default=float(jnp.finfo(jnp.float32).eps)) ** 0.5

    def compare(rule: str, logits: jax.Array, positions: np.ndarray) -> None:
        for row, column in np.argwhere(positions != PAD):
            error = _difference(np.asarray(logits)[row, column], wanted[row, positions[row, column]])
            if not error <= tolerance:
                raise broken(
                    rule,
                    f"The logits of row {row} at position {positions[row, column]} differ from those of one "
                    f"whole pass by {error:.2g} of their spread, where rounding explains {tolerance:.1g}. "
                    f"{_WAY_OUT[rule]}",
                )

    def read(rule: str | None, cache: Cache, start: ArrayLike, width: int, used: ArrayLike = count) -> Cache:
        """Reads `used` of `width` tokens from `start`. With no rule to check, they are wrong tokens."""
        places = np.broadcast_to(np.reshape(start, (-1, 1)) + np.arange(width), (_ROWS, width))
        is_used = (np.arange(width) < np.reshape(used, (-1, 1))) & (places < count)
        index, positions = (rows[:, None], places % count), np.where(is_used, places, PAD).astype(np.int32)
        tokens = np.where(is_used & (rule is not None), ids[index], other_ids[index])
        logits, cache = traced_call(model, cache, tokens, positions)
        if rule is not None:
            compare(rule, logits, positions)
        return cache

    for rule, is_same in {_CAUSAL: everywhere < count // 2, _OWN_ROW: rows[:, None] % 2 == 1}.items():
        logits, _ = traced_call(model, empty, np.where(is_same, ids, other_ids), everywhere)
        compare(rule, logits, np.where(is_same, everywhere, PAD))

    one_chunk = read(_CHUNKED, empty, 0, chunk)
    cache = two_chunks = read(_CHUNKED, one_chunk, chunk, chunk)
    for position in range(2 * chunk, count):
        cache = read(_CHUNKED, cache, position, 1)

    is_ahead = rows % 2 == 1
    for width in (chunk, 1):
        read(_RAGGED, select(is_ahead, two_chunks, one_chunk), np.where(is_ahead, 2 * chunk, chunk), width)

    used = np.array([0, 1, chunk - 1, chunk])
    cache = read(_PADDED, one_chunk, chunk, chunk, used)
    read(_PADDED, read(_PADDED, cache, 0, 1, used=0), chunk + used, chunk)

    # As in `generate`, a leaf that has no place for each position is put back after a rejected draft.
    drafted, tree = jax.tree.flatten(read(None, one_chunk, chunk, chunk))
    is_rewritable = has_place_for_each_position(model, _ROWS, length)
    leaves = zip(drafted, jax.tree.leaves(one_chunk), is_rewritable, strict=True)
    cache = jax.tree.unflatten(tree, [new if is_kept else old for new, old, is_kept in leaves])
    read(_REWRITTEN, read(_REWRITTEN, cache, chunk, 1), chunk + 1, chunk)


def _whole_pass(logits: jax.Array, vocab_size: int) -> np.ndarray:
    rule = "a call returns logits [B, T, V] and the new cache"
    if logits.shape[-1] < vocab_size:
        raise broken(rule, f"V is {logits.shape[-1]}, under the vocab_size of {vocab_size}. Correct one.")
    values = np.asarray(logits)[..., :vocab_size].astype(np.float64)
    if not (values < np.inf).all():
        raise broken(rule, "Its logits hold NaN or +inf. Check the weights, the mask and the empty cache.")
    return values


def _difference(logits: np.ndarray, wanted: np.ndarray) -> float:
    """How far two rows of logits differ, over the spread of one. A shift of all of them does not count."""
    logits = logits[: len(wanted)].astype(np.float64)
    is_likely, is_likely_here = (row > wanted.max() - 1e3 for row in (wanted, logits))  # Others are masked.
    if (is_likely != is_likely_here).any():
        return np.inf
    if not is_likely.any():
        return 0.0
    return float((logits[is_likely] - wanted[is_likely]).std() / (wanted[is_likely].std() or 1))


def _epsilons(jaxpr: Jaxpr) -> Iterator[float]:
    """The precision of each float that a program computes."""
    for equation in jaxpr.eqns:
        for result in equation.outvars:
            if (dtype := getattr(result.aval, "dtype", None)) in (jnp.float32, jnp.float16, jnp.bfloat16):
                yield float(jnp.finfo(dtype).eps)
        for inner in jaxprs_in_params(equation.params):
            yield from _epsilons(inner)
