"""The built-in processors, on one row. The library's classes serve only to hold their values."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxsample import processors
from jaxsample._core.status import Status
from jaxsample.reference._arithmetic import Floats, floats, multiply, reciprocal
from jaxsample.reference._filters import Filters, only, status_of
from jaxsample.reference._history import History, ends_with, last_start
from jaxsample.reference._repeats import dry_penalty, longest_repeats
from jaxsample.reference._settings import method_settings

# The order in which a row is processed, by the request's field.
STAGES = (
    "allowed_token_ids",
    "logit_bias",
    "min_tokens",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
    "bad_words",
    "no_repeat_ngram_size",
    "dry_multiplier",
    "logits_processors",
    "thinking_token_budget",
)


def transformed(processor: Any, logits: Floats, history: History) -> Floats:
    """A new row. After every processor, -0.0 and subnormals become 0.0."""
    with np.errstate(over="ignore", invalid="ignore"):
        return floats(_apply(processor, logits.copy(), history))


def _apply(processor: Any, x: Floats, history: History) -> Floats:
    def field(name: str) -> np.ndarray:
        return np.asarray(getattr(processor, name))

    match processor:
        case processors.GrammarMask():
            words = field("words").astype("<u4").view(np.uint8)
            x[np.unpackbits(words, count=len(x), bitorder="little") == 0] = -np.inf
        case processors.AllowedIds():
            x = only(x, _real(field("ids"), x))
        case processors.LogitBias():
            ids = field("ids")
            is_real = (ids >= 0) & (ids < len(x))
            x[ids[is_real]] += np.broadcast_to(floats(field("biases")), ids.shape)[is_real]
        case processors.MinTokens():
            banned = x.copy()
            banned[_real(field("stop_ids"), x)] = -np.inf
            gives_way = field("gives_way") and (banned == -np.inf).all()
            if history.position < field("min_tokens") and not gives_way:
                x = banned
        case processors.RepetitionPenalty(penalty):
            seen, factor = _real(history.prompt + history.output, x), floats(penalty)
            if factor != 1:
                x[seen] = multiply(x[seen], np.where(x[seen] > 0, reciprocal(factor), factor))
        case processors.FrequencyPenalty(penalty):
            for token, count in collections.Counter(_real(history.output, x)).items():
                x[token] -= multiply(np.float32(count), floats(penalty))
        case processors.PresencePenalty(penalty):
            x[np.unique(_real(history.output, x))] -= floats(penalty)
        case processors.BadWords():
            sequences = _sequences(field("ids"), field("remaining"))
            x[_real([word[-1] for word in sequences if ends_with(history.output, word[:-1])], x)] = -np.inf
        case processors.NoRepeatNGram():
            repeats, size = longest_repeats(history.prompt + history.output), int(field("size"))
            repeated = {token for token, n in repeats.items() if 0 < size <= n + 1} - history.end_ids
            x[_real(list(repeated), x)] = -np.inf
        case processors.DRY(multiplier, base):
            tokens, allowed = history.prompt + history.output, max(int(field("allowed_length")), 0)
            if (last_n := int(field("last_n"))) >= 0:
                tokens = tokens[max(len(tokens) - last_n, 0) :]
            bits = np.unpackbits(field("breaker_mask").astype("<u4").view(np.uint8), bitorder="little")
            sequences = _sequences(field("breaker_ids"), field("breaker_remaining"))
            for token, n in longest_repeats(tokens, set(np.flatnonzero(bits)), sequences).items():
                is_spared = token in history.end_ids or floats(multiplier) <= 0
                if n >= allowed and 0 <= token < len(x) and not is_spared:
                    x[token] -= dry_penalty(floats(multiplier), np.maximum(floats(base), 1), n - allowed)
        case processors.ThinkingBudget(markers=markers):
            tokens, marker = history.prompt + history.output, markers.forced_end
            start = last_start(tokens, markers.start)
            is_thinking = start > last_start(tokens, markers.natural_end)
            if is_thinking and len(tokens) - start - len(markers.start) >= field("budget"):
                said = max(size for size in range(len(marker)) if ends_with(tokens, marker[:size]))
                x = np.where(x < np.inf, np.where(np.arange(len(x)) == marker[said], 1e9, -np.inf), x)
        case processors.Temperature():
            temperature = floats(field("temperature"))
            if not temperature <= 2**60:
                x[:] = np.nan
            elif temperature < 2**-60:
                x = filtered(x, Filters(top_k=1))
            elif temperature != 1:
                x = multiply(x, reciprocal(temperature))
        case processors.MinP(min_p):
            x = filtered(x, Filters(min_p=np.minimum(floats(min_p), 1).item()))
        case processors.TopK():
            x = filtered(x, Filters(top_k=int(field("top_k"))))
        case processors.TopP(top_p):
            x = filtered(x, Filters(top_p=floats(top_p).item()))
        case processors.DynamicTemperature():
            middle = floats(field("temperature")).item()
            settings = Filters(max(middle, 2**-60), **method_settings(processor))
            if not settings.is_valid:
                middle = np.nan
            elif settings.dynatemp_range > 0 and status_of(x) == Status.OK:
                middle = settings.last_stage(x).temperature
            x = _apply(processors.Temperature(middle), x, history)
        case _:
            x = filtered(x, Filters(**method_settings(processor)))
    return x


def _sequences(ids: np.ndarray, remaining: np.ndarray) -> list[np.ndarray]:
    """The sequences that lie end to end in `ids`."""
    return np.split(ids, np.flatnonzero(remaining == 0) + 1)[:-1]


def _real(ids: Sequence[int] | np.ndarray, logits: Floats) -> np.ndarray:
    """Some ids, less any padding."""
    ids = np.asarray(ids, np.int64)
    return ids[(ids >= 0) & (ids < len(logits))]


def filtered(logits: Floats, settings: Filters) -> Floats:
    if not settings.is_valid:
        return np.full_like(logits, np.nan)
    return only(logits, settings.kept(logits)) if status_of(logits) == Status.OK else logits
