"""A request's results, shaped like vLLM's, and their JSON forms."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from jaxsample._params.sampling import SamplingParams
from jaxsample._streams.logprobs import Position, UnreadLogprobs
from jaxsample._streams.openai_logprobs import JSON_FLOOR, chat_form, completion_form, echoed_prompt, floored
from jaxsample._streams.stats import OutputStats, SamplingMask
from jaxsample._tokenizer.tokenizer import AnyTokenizer, backend_of

FinishReason = Literal["stop", "length", "repetition", "abort", "error"]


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
        stats: The statistics of each token's draw, if the config asks for `stats`.
        sampling_mask: As `token_ids`, the ids that each token was drawn among, if the config has `max_kept`.
            A set that did not fit is None.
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

    _held_before = 0  # Under DELTA, how many characters of earlier tokens a stop string had held back.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"logprobs": self.logprobs}

    def finished(self) -> bool:
        """Whether it has ended."""
        return self.finish_reason is not None

    def to_dict(self) -> dict[str, Any]:
        """The fields for strict JSON, with -9999 for -inf. `stats` and `sampling_mask` only if set."""
        total = self.cumulative_logprob
        fields = {
            "index": self.index,
            "text": self.text,
            "token_ids": list(self.token_ids),
            "cumulative_logprob": None if total is None else _finite(total),
            "logprobs": _positions_json(self.logprobs),
            "finish_reason": self.finish_reason,
            "stop_reason": self.stop_reason,
        }
        if self.stats is not None:
            columns = {name: values for name, values in vars(self.stats).items() if values is not None}
            fields["stats"] = {name: list(map(_finite, values)) for name, values in columns.items()}
        if self.sampling_mask is not None:
            fields["sampling_mask"] = {
                "token_ids": [None if ids is None else list(ids) for ids in self.sampling_mask.token_ids]
            }
        return fields

    def openai_chat_logprobs(self, params: SamplingParams) -> dict[str, Any] | None:
        """The `logprobs` of a choice in OpenAI's chat response. `params` says which alternatives to list."""
        return None if self.logprobs is None else chat_form(self.token_ids, self.logprobs, params)

    def openai_completion_logprobs(self, text_offset: int = 0) -> dict[str, Any] | None:
        """The `logprobs` of a choice in OpenAI's completion response.

        Args:
            text_offset: How many characters come before this output's `text`: under DELTA, those sent so far.
        """
        if self.logprobs is None:
            return None
        form = completion_form(self.token_ids, self.logprobs, text_offset + self._held_before)
        if self.finish_reason == "stop" and isinstance(self.stop_reason, str):  # The text was cut short.
            form["text_offset"] = [min(at, text_offset + len(self.text)) for at in form["text_offset"]]
        return form


class _BuiltOnRead:
    """Lets a stream set `logprobs` to an `UnreadLogprobs`, and builds the logprobs when they are first read.

    So a reader gets real lists and dicts, and the loop that decodes does not pay for them.
    """

    def __get__(self, output: CompletionOutput | None, owner: type) -> Sequence[Position] | None:
        if output is None:
            return None  # The field's default.
        if isinstance(value := output.__dict__["logprobs"], UnreadLogprobs):
            value = output.__dict__["logprobs"] = value.recorder.read(value.start, value.end)
        return value

    def __set__(self, output: CompletionOutput, value: Sequence[Position] | UnreadLogprobs | None) -> None:
        output.__dict__["logprobs"] = value


CompletionOutput.logprobs = _BuiltOnRead()  # type: ignore[assignment]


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

    def openai_echo(
        self, output: CompletionOutput, tokenizer: AnyTokenizer, *, skip_special_tokens: bool = True
    ) -> dict[str, Any]:
        """The `text` and `logprobs` of a choice in OpenAI's completion response, with the prompt in front.

        Args:
            output: One of the request's outputs. Under DELTA, call this on the request's first result, which
                has the prompt's logprobs, with the first piece of each output.
            tokenizer: The model's tokenizer.
            skip_special_tokens: Whether to leave them out of the text of a prompt that came as ids.
        """
        text, before = echoed_prompt(
            backend_of(tokenizer),
            self.prompt,
            self.prompt_token_ids,
            self.prompt_logprobs,
            skip_special=skip_special_tokens,
        )
        after = output.openai_completion_logprobs(len(text))
        logprobs = after and {name: before[name] + values for name, values in after.items()}
        return {"text": text + output.text, "logprobs": logprobs}


def note_held_text(output: CompletionOutput, length: int) -> None:
    """Records that `length` characters of earlier tokens come, in this piece or later, before its own."""
    output._held_before = length


def _finite(value: float) -> float:
    return value if math.isfinite(value) else JSON_FLOOR


def _positions_json(positions: Sequence[Position | None] | None) -> list[dict[str, Any] | None] | None:
    if positions is None:
        return None
    return [_position_json(position) if position else None for position in positions]


def _position_json(position: Position) -> dict[str, Any]:
    return {
        str(token): {
            "logprob": floored(entry.logprob),
            "rank": entry.rank,
            "decoded_token": None if entry.decoded_token is None else str(entry.decoded_token),
        }
        for token, entry in position.items()
    }
