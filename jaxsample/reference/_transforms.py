"""The transforms of one row. The library's classes serve only to hold their values."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample import processors
from jaxsample._draw.status import Status
from jaxsample._processors import on_host
from jaxsample._processors.custom import CustomProcessors
from jaxsample._processors.functions import Function
from jaxsample._tokens import PAD
from jaxsample.reference._arithmetic import Floats, floats, multiply, reciprocal
from jaxsample.reference._history import History, ends_with, last_start
from jaxsample.reference._race import Settings, only, status_of


def named_transforms(field: str, feature: Any) -> Iterator[tuple[str, Any]]:
    """The transforms of one stage: none, one or, for a request's own processors, each of them."""
    if isinstance(feature, CustomProcessors):
        for place, index in enumerate(feature.order[feature.order != PAD]):
            kind, values = feature.kinds[index], [np.asarray(leaf[place]) for leaf in feature.leaves[index]]
            yield kind.name, jax.tree.unflatten(kind.structure, values)
    elif feature is not None:
        yield field, feature


def transformed(transform: Any, logits: Floats, history: History) -> Floats:
    """A new row. After every transform, -0.0 and subnormals become 0.0."""
    with np.errstate(over="ignore", invalid="ignore"):
        return floats(_apply(transform, logits.copy(), history))


def _apply(transform: Any, x: Floats, history: History) -> Floats:
    match transform:
        case processors.GrammarMask(words):
            bits = np.unpackbits(words.astype("<u4").view(np.uint8), count=len(x), bitorder="little")
            x[bits == 0] = -np.inf
        case processors.AllowedIds(ids):
            x = only(x, _real(ids, x))
        case processors.LogitBias(ids, biases):
            is_real = (ids >= 0) & (ids < len(x))
            x[ids[is_real]] += np.broadcast_to(floats(biases), ids.shape)[is_real]
        case processors.MinTokens(min_tokens, stop_ids, gives_way):
            banned = x.copy()
            banned[_real(stop_ids, x)] = -np.inf
            if history.position < min_tokens and not (gives_way and (banned == -np.inf).all()):
                x = banned
        case processors.RepetitionPenalty(penalty):
            seen, penalty = _real(history.prompt + history.output, x), floats(penalty)
            if penalty != 1:
                x[seen] = multiply(x[seen], np.where(x[seen] > 0, reciprocal(penalty), penalty))
        case processors.FrequencyPenalty(penalty):
            for token, count in collections.Counter(_real(history.output, x)).items():
                x[token] -= multiply(np.float32(count), floats(penalty))
        case processors.PresencePenalty(penalty):
            x[np.unique(_real(history.output, x))] -= floats(penalty)
        case processors.BadWords(ids, remaining):
            words = np.split(ids, np.flatnonzero(remaining == 0) + 1)[:-1]
            x[_real([word[-1] for word in words if ends_with(history.output, word[:-1])], x)] = -np.inf
        case processors.ThinkingBudget(budget, markers):
            ids = history.prompt + history.output
            start, marker = last_start(ids, markers.start), markers.forced_end
            if (
                start > last_start(ids, markers.natural_end)
                and len(ids) - start - len(markers.start) >= budget
            ):
                said = max(size for size in range(len(marker)) if ends_with(ids, marker[:size]))
                x = np.where(x < np.inf, np.where(np.arange(len(x)) == marker[said], 1e9, -np.inf), x)
        case processors.Temperature(temperature):
            temperature = floats(temperature)
            if not temperature <= 2**60:
                x[:] = np.nan
            elif temperature < 2**-60:
                x = _filtered(x, Settings(top_k=1))
            elif temperature != 1:
                x = multiply(x, reciprocal(temperature))
        case processors.MinP(min_p):
            x = _filtered(x, Settings(min_p=np.minimum(floats(min_p), 1).item()))
        case processors.TopK(top_k):
            x = _filtered(x, Settings(top_k=int(top_k)))
        case processors.TopP(top_p):
            x = _filtered(x, Settings(top_p=floats(top_p).item()))
        case Function(call, reads_prompt):
            new = jax.tree.map(jnp.asarray, call)(*_arguments(history, reads_prompt), jnp.asarray(x))
            x = np.where(np.isnan(x), x, floats(new))
        case on_host.OnHost(handle, reads_prompt):
            x = np.where(np.isnan(x), x, on_host._call(handle, _arguments(history, reads_prompt), x))
        case _:
            raise TypeError(f"The reference has no rule for {type(transform).__name__}.")
    return x


def _real(ids: Sequence[int] | np.ndarray, logits: Floats) -> np.ndarray:
    """Some ids, less any padding."""
    ids = np.asarray(ids, np.int64)
    return ids[(ids >= 0) & (ids < len(logits))]


def _filtered(logits: Floats, settings: Settings) -> Floats:
    if not settings.is_valid:
        return np.full_like(logits, np.nan)
    return only(logits, settings.kept(logits)) if status_of(logits) == Status.OK else logits


def _arguments(history: History, reads_prompt: bool) -> list[Any]:
    return [history.tokens(name) for name in (("prompt", "output") if reads_prompt else ("output",))]
