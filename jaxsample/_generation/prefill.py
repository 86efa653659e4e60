"""Reading prompts into a cache, chunk by chunk, and scoring one on the way."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._core.loops import max_over_devices, repeat
from jaxsample._core.pytrees import jit_by_class
from jaxsample._core.status import Status
from jaxsample._core.tokens import PAD, round_up_to_power_of_two
from jaxsample._generation.calling import call_model, new_cache, traced_call
from jaxsample._generation.model import Cache, Model
from jaxsample._params.config import SamplerConfig
from jaxsample._sampler.prompt_scores import score_prompt
from jaxsample._streams.stream import RequestStream, lacks_prompt_scores

DEFAULT_CHUNK = 256
MAX_CHUNK = 2**20

# Each shape compiles the model again, so small ones are rounded up to these.
_SHORTEST_CHUNK = 64
_SHORTEST_CACHE = 128


def cache_length(longest: int, config: SamplerConfig) -> int:
    """The length of a cache for sequences of up to `longest` tokens."""
    return min(max(round_up_to_power_of_two(longest), _SHORTEST_CACHE), config.max_model_len)


def prefill_rows(
    call: Callable[[Cache, jax.Array, jax.Array], tuple[jax.Array, Cache]],
    cache: Cache,
    ids: jax.Array,
    start: jax.Array | None,
    end: jax.Array,
    width: int,
    length: int,
) -> Cache:
    """Reads a part of each row under `jit`. The logits are not used, so XLA never computes them.

    A model may write each chunk as one slice. So no chunk overhangs the cache, where JAX would shift it, and
    all rows end together, so that no chunk of mere padding follows a row's tokens.

    Args:
        call: The model's call.
        cache: It holds each row's tokens before its `start`.
        ids: int32 `[B, capacity]`.
        start: int32 `[B]`: the first position to read. None stands for 0.
        end: int32 `[B]`: the position after the last, which is under the capacity and under `length`.
        width: How many tokens the model reads at a time.
        length: The cache's.
    """

    def read(cache: Cache, start: jax.Array, end: jax.Array, width: int) -> Cache:
        num_chunks = _chunks_in(end - start, width)

        def read_chunk(state: tuple[jax.Array, Cache]) -> tuple[jax.Array, Cache]:
            left, cache = state
            first = start + (num_chunks - left) * width
            places = first[:, None] + jnp.arange(width, dtype=jnp.int32)[None]
            positions = jnp.where((places >= start[:, None]) & (places < end[:, None]), places, PAD)
            return left - 1, call(cache, jnp.take_along_axis(ids, places, axis=1, mode="clip"), positions)[1]

        most = max_over_devices(num_chunks.max(initial=0))
        return repeat(lambda state: state[0] > 0, read_chunk, (most, cache))[1]

    may_overhang = start is not None or _chunks_in(min(ids.shape[1], length) - 1, width) * width > length
    start = jnp.zeros_like(end) if start is None else start
    if may_overhang and width > 1:  # Such a row first reads single tokens, until whole chunks are left.
        overhangs = (end > start) & (start + _chunks_in(end - start, width) * width > length)
        middle = start + jnp.where(overhangs, (end - start) % width, 0)
        cache, start = read(cache, start, middle, 1), middle
    return read(cache, start, end, width)


def _chunks_in(count: Any, width: int) -> Any:
    return (count + width - 1) // width


def prefill(
    model: Model, ids: Sequence[int], stream: RequestStream, config: SamplerConfig, length: int, chunk: int
) -> Cache:
    """A new cache that holds all of a prompt but its last token, which the first decode step reads.

    The stream gets the scores that it still lacks. If a position cannot be scored, it gets none from that
    chunk on, and `BadPrompt` is raised.
    """
    params, count = stream.params, len(ids) - 1
    width = min(chunk, max(round_up_to_power_of_two(count), _SHORTEST_CHUNK), length)
    start = params.prompt_logprob_start or 0
    is_scored = lacks_prompt_scores(stream) and count > start
    unscored = start // width * width if is_scored else count
    cache = new_cache(model, 1, length)
    if unscored:
        cache = _read_unscored(
            model, cache, padded([ids[:count]], length), np.array([unscored], np.int32), width=width
        )
    for offset in range(unscored, count, width):
        end = min(offset + width, count)
        fitting = min(width, length - offset)  # JAX would shift a slice that overhangs the cache.
        tokens, positions = padded([ids[offset:end]], fitting), padded([range(offset, end)], fitting)
        logits, cache = _read_scored(model, cache, tokens.clip(0), positions)
        first = max(start, offset)
        rows = (params.prompt_logprob_token_ids or [])[first - start : end - start]
        _score(logits, slice(first - offset, end - offset), ids[first + 1 : end + 1], rows, stream, config)
    return cache


class BadPrompt(Exception):
    """The model's logits at a scored position of a prompt are unusable. The message names the status."""


def padded(rows: Sequence[Sequence[int]], width: int) -> np.ndarray:
    """int32 `[len(rows), width]`, padded with -1."""
    return np.array([[*row, *[PAD] * (width - len(row))] for row in rows], np.int32)


@jit_by_class(donate_argnums=[1], static_argnames=["width"])
def _read_unscored(model: Model, cache: Cache, ids: Any, end: Any, *, width: int) -> Cache:
    call = functools.partial(traced_call, model)
    return prefill_rows(call, cache, ids.clip(0), None, end, width, length=ids.shape[1])


@jit_by_class(donate_argnums=[1])
def _read_scored(model: Model, cache: Cache, tokens: Any, positions: Any) -> tuple[jax.Array, Cache]:
    logits, cache = call_model(model, cache, tokens, positions)
    return logits[0], cache


def _score(
    logits: jax.Array,
    part: slice,
    next_ids: Sequence[int],
    candidates: Sequence[Sequence[int]],
    stream: RequestStream,
    config: SamplerConfig,
) -> None:
    """Scores a part of a chunk. The rest is padded, so that all chunks have one shape."""

    def placed(values: Any) -> np.ndarray:
        margins = [(part.start, len(logits) - part.stop)] + [(0, 0)] * (np.ndim(values) - 1)
        return np.pad(np.array(values, np.int32), margins, constant_values=PAD)

    scored = score_prompt(
        logits,
        placed(next_ids),
        config,
        num_logprobs=stream.params.prompt_logprobs or 0,
        candidates=placed(candidates) if candidates else None,
    )
    scored = jax.tree.map(lambda leaf: np.asarray(leaf)[part], scored)
    if failures := scored.status[scored.status != Status.OK].tolist():
        raise BadPrompt(Status(failures[0]).name)
    stream.push_prompt_scores(scored.logprobs, scored.candidates)
