"""Reading a prompt into a cache of one row, chunk by chunk, and scoring it on the way."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxsample._draw.status import Status
from jaxsample._generation.model import Cache, Model
from jaxsample._params.config import SamplerConfig
from jaxsample._pytrees import jit_by_class
from jaxsample._sampler.prompt_scores import score_prompt
from jaxsample._text.stream import RequestStream, lacks_prompt_scores
from jaxsample._tokens import PAD, round_up_to_power_of_two

DEFAULT_CHUNK = 256
MAX_CHUNK = 2**20

# Each shape compiles the model again, so small ones are rounded up to these.
_SHORTEST_CHUNK = 64
_SHORTEST_CACHE = 128


def cache_length(longest: int, config: SamplerConfig) -> int:
    """The length of a cache for sequences of up to `longest` tokens."""
    return min(max(round_up_to_power_of_two(longest), _SHORTEST_CACHE), config.max_model_len)


def prefill(
    model: Model, ids: Sequence[int], stream: RequestStream, config: SamplerConfig, length: int, chunk: int
) -> Cache:
    """A new cache that holds all of a prompt but its last token, which the first decode step reads.

    The stream gets the scores that it still lacks. If a position cannot be scored, it gets none from that
    chunk on, and `BadPrompt` is raised.
    """
    params, count = stream.params, len(ids) - 1
    width = min(chunk, max(round_up_to_power_of_two(count), _SHORTEST_CHUNK))
    start = params.prompt_logprob_start or 0
    cache = model.init_cache(1, length)
    for offset in range(0, count, width):
        end = min(offset + width, count)
        tokens, positions = padded([ids[offset:end]], width), padded([range(offset, end)], width)
        is_scored = lacks_prompt_scores(stream) and end > start
        logits, cache = _read(model, cache, tokens.clip(0), positions, keep_logits=is_scored)
        if logits is not None:
            first = max(start, offset)
            rows = (params.prompt_logprob_token_ids or [])[first - start : end - start]
            _score(
                logits, slice(first - offset, end - offset), ids[first + 1 : end + 1], rows, stream, config
            )
    return cache


class BadPrompt(Exception):
    """The model's logits at a scored position of a prompt are unusable. The message names the status."""


def padded(rows: Sequence[Sequence[int]], width: int) -> np.ndarray:
    """int32 `[len(rows), width]`, padded with -1."""
    return np.array([[*row, *[PAD] * (width - len(row))] for row in rows], np.int32)


@jit_by_class(donate_argnums=[1], static_argnames=["keep_logits"])
def _read(
    model: Model, cache: Cache, tokens: Any, positions: Any, *, keep_logits: bool
) -> tuple[jax.Array | None, Cache]:
    """Logits that are not kept are never computed."""
    logits, cache = model(cache, tokens, positions)
    return logits[0] if keep_logits else None, cache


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
