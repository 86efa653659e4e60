"""A request's results, shaped like vLLM's, and their JSON forms."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from jaxsample._params.sampling import SamplingParams
from jaxsample._text.logprobs import Logprob, Position
from jaxsample._text.stats import OutputStats, SamplingMask

FinishReason = Literal["stop", "length", "repetition", "abort", "error"]

JSON_FLOOR = -9999.0  # JSON has no -inf.


@dataclasses.dataclass
class CompletionOutput:
    """One of a request's `n` outputs: all of it so far, or under DELTA only what is new.

    Attributes:
        index: Which of the `n` it is.
        text: Its text, without a stop string or stop token unless the request includes them.
        token_ids: Its tokens, up to and with the one that ended it.
        cumulative_logprob: The sum over all its tokens so far, if logprobs were asked for.
        logprobs: For each token, a mapping from ids to `Logprob`, with that token first.
        finish_reason: Why it ended, or None while it runs.
        stop_reason: The stop string or stop id; None for EOS. For an error, its cause if known.
    """

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    logprobs: Sequence[Position] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    stats: OutputStats | None = None
    sampling_mask: SamplingMask | None = None

    def finished(self) -> bool:
        """Whether it has ended."""
        return self.finish_reason is not None

    def to_dict(self) -> dict[str, Any]:
        """The fields as strict JSON holds them, with -9999 for -inf."""
        total = self.cumulative_logprob
        fields = {name: value for name, value in vars(self).items() if name not in ("stats", "sampling_mask")}
        return fields | {
            "token_ids": list(self.token_ids),
            "cumulative_logprob": total if total is None or math.isfinite(total) else JSON_FLOOR,
            "logprobs": _positions_json(self.logprobs),
        }

    def openai_chat_logprobs(self, params: SamplingParams) -> dict[str, Any] | None:
        """The `logprobs` of a choice in OpenAI's chat response. `params` says which alternatives to list."""
        if self.logprobs is None:
            return None
        content = []
        for token, position in zip(self.token_ids, self.logprobs, strict=True):
            top = [_chat_entry(other, position[other]) for other in _alternatives(position, params)]
            content.append(_chat_entry(token, position[token]) | {"top_logprobs": top})
        return {"content": content}

    def openai_completion_logprobs(self, text_offset: int = 0) -> dict[str, Any] | None:
        """The `logprobs` of a choice in OpenAI's completion response. Offsets count from `text_offset`."""
        if self.logprobs is None:
            return None
        positions = list(self.logprobs)
        chosen = [position[token] for token, position in zip(self.token_ids, positions, strict=True)]
        texts = list(map(_text, self.token_ids, chosen))
        return {
            "tokens": texts,
            "token_logprobs": [_floored(entry.logprob) for entry in chosen],
            "top_logprobs": [_by_text(position) for position in positions],
            "text_offset": list(itertools.accumulate(map(len, texts), initial=text_offset))[:-1],
        }


@dataclasses.dataclass
class RequestOutput:
    """What a request has produced.

    Attributes:
        request_id: The caller's name for the request.
        prompt: The prompt's text, if the caller gave it.
        prompt_token_ids: The prompt's `P` tokens.
        prompt_logprobs: `P` mappings like those of `logprobs`; None up to `prompt_logprob_start`.
        outputs: Its outputs, in order of `index`.
        finished: Whether all `n` outputs have ended.
        prompt_token_id_logprobs: float32, shaped like `prompt_logprob_token_ids`: those ids' scores.
    """

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: Sequence[Position | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    prompt_token_id_logprobs: np.ndarray | None = dataclasses.field(default=None, compare=False)

    def to_dict(self) -> dict[str, Any]:
        """The fields as strict JSON holds them, with -9999 for -inf."""
        candidates = self.prompt_token_id_logprobs
        return vars(self) | {
            "prompt_token_ids": list(self.prompt_token_ids),
            "prompt_logprobs": _positions_json(self.prompt_logprobs),
            "outputs": [output.to_dict() for output in self.outputs],
            "prompt_token_id_logprobs": None
            if candidates is None
            else np.fmax(candidates, JSON_FLOOR).tolist(),
        }


def _floored(value: float) -> float:
    return value if value > JSON_FLOOR else JSON_FLOOR


def _positions_json(positions: Sequence[Position | None] | None) -> list[dict[str, Any] | None] | None:
    if positions is None:
        return None
    return [_position_json(position) if position else None for position in positions]


def _position_json(position: Position) -> dict[str, Any]:
    return {
        str(token): {
            "logprob": _floored(entry.logprob),
            "rank": entry.rank,
            "decoded_token": entry.decoded_token,
        }
        for token, entry in position.items()
    }


def _text(token: int, entry: Logprob) -> str:
    return f"token_id:{token}" if entry.decoded_token is None else entry.decoded_token


def _chat_entry(token: int, entry: Logprob) -> dict[str, Any]:
    text = _text(token, entry)
    return {"token": text, "logprob": _floored(entry.logprob), "bytes": list(text.encode())}


def _by_rank(position: Position) -> list[int]:
    return sorted(position, key=lambda token: position[token].rank or 0)


def _alternatives(position: Position, params: SamplingParams) -> list[int]:
    """The ids that were asked for. The chosen token is among them only on its merits."""
    if params.logprob_token_ids:
        return params.logprob_token_ids
    return _by_rank(position)[: None if params.logprobs == -1 else params.logprobs or 0]


def _by_text(position: Position) -> dict[str, float]:
    """Of tokens that share a text, such as parts of characters, the likeliest stands for all."""
    values: dict[str, float] = {}
    for token in _by_rank(position):
        values.setdefault(_text(token, position[token]), _floored(position[token].logprob))
    return values
