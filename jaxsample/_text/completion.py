"""One output of a request, token by token: when it stops, its text and its logprobs."""

from collections.abc import Sequence
from typing import Any

from jaxsample._params.admission import Request
from jaxsample._text.detokenizer import Detokenizer
from jaxsample._text.grammar import Grammar
from jaxsample._text.logprobs import LogprobsRecorder, Scores
from jaxsample._text.outputs import CompletionOutput, FinishReason
from jaxsample._text.repetition import RepetitionDetector
from jaxsample._text.stats import TokenStats, gather_mask, gather_stats
from jaxsample._text.stop_strings import StopStrings


class Completion:
    """The state of one of a request's `n` outputs."""

    def __init__(
        self, index: int, request: Request, prompt_ids: Sequence[int], backend: Any, grammar: Grammar | None
    ) -> None:
        params = self._params = request.params
        self.grammar = grammar
        self.finish_reason: FinishReason | None = None
        self._stop_reason: int | str | None = None
        self._index = index
        self._request = request
        room = request.config.max_model_len - len(prompt_ids)
        self._max_tokens = min(params.max_tokens or room, room)

        self._token_ids: list[int] = []
        self._pieces: list[str] = []  # The text that has been released.
        self._stats: list[TokenStats] = []
        self._sent_tokens = self._sent_pieces = 0
        self._cumulative_logprob = 0.0

        self._stop_strings = StopStrings(params)
        self._repetition = (
            RepetitionDetector(params.repetition_detection) if params.repetition_detection else None
        )
        self._detokenizer = self._logprobs = None
        if params.detokenize:
            skip, space = params.skip_special_tokens, params.spaces_between_special_tokens
            self._detokenizer = Detokenizer(backend, prompt_ids, skip_special=skip, space_added=space)
        if params.num_logprobs is not None:
            namer = Detokenizer(backend, prompt_ids) if params.detokenize else None
            self._logprobs = LogprobsRecorder(flat=params.flat_logprobs, detokenizer=namer)

    def push(self, token: int, scores: Scores | None, stats: TokenStats | None) -> None:
        """Appends a token to an output that has not finished."""
        if self.grammar and not self.grammar.advance(token):
            self.finish("error", self.grammar.error)
            return
        self._token_ids.append(token)
        if stats:
            self._stats.append(stats)
        if self._logprobs and scores:
            self._logprobs.append(scores)
            self._cumulative_logprob += scores.values[0]

        ending = self._ending(token)
        text = self._text_of(token, stops=ending is not None and ending[0] == "stop")
        released, stop = self._stop_strings.push(
            text, may_stop=len(self._token_ids) > self._params.min_tokens
        )
        self._pieces.append(released)
        if stop is not None:
            self.finish("stop", stop)
        elif ending:
            self.finish(*ending)

    def finish(self, reason: FinishReason, stop_reason: int | str | None) -> None:
        """Ends the output, and releases the text that was held back."""
        self.finish_reason, self._stop_reason = reason, stop_reason
        self._pieces.append(self._stop_strings.held_text())

    def is_due(self, interval: int) -> bool:
        """Whether a stream should send now: at the first token, every `interval` tokens, and at the end."""
        unsent = len(self._token_ids) - self._sent_tokens
        return self.finish_reason is not None or self._sent_tokens == 0 or unsent >= interval

    def send(self, *, delta: bool) -> CompletionOutput:
        """Everything so far, or only what is new since the last call."""
        output = self._since(self._sent_tokens, self._sent_pieces) if delta else self.so_far()
        if not delta:
            self._pieces = [output.text]
        self._sent_tokens, self._sent_pieces = len(self._token_ids), len(self._pieces)
        return output

    def so_far(self) -> CompletionOutput:
        """Everything so far, without counting it as sent."""
        return self._since(0, 0)

    def _since(self, token: int, piece: int) -> CompletionOutput:
        return CompletionOutput(
            index=self._index,
            text="".join(self._pieces[piece:]),
            token_ids=self._token_ids[token:],
            cumulative_logprob=self._cumulative_logprob if self._logprobs else None,
            logprobs=self._logprobs.positions[token:] if self._logprobs else None,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
            stats=gather_stats(self._stats[token:]) if self._stats else None,
            sampling_mask=gather_mask(self._stats[token:])
            if self._stats and self._stats[0].kept_ids
            else None,
        )

    def _ending(self, token: int) -> tuple[FinishReason, int | str | None] | None:
        """How the output ends at its newest token, stop strings aside."""
        repeats = self._repetition is not None and self._repetition.push(token)
        if token == self._request.eos_token_id:
            return "stop", None
        if token in self._request.all_stop_token_ids and token in self._params.stop_token_ids:
            return "stop", token
        if len(self._token_ids) >= self._max_tokens:
            return "length", None
        if repeats and len(self._token_ids) >= self._params.min_tokens:
            return "repetition", "repetition_detected"
        return None

    def _text_of(self, token: int, *, stops: bool) -> str:
        if self._detokenizer is None:
            return ""
        if self.grammar and token in self.grammar.stop_ids:
            # Its own text would break the constraint, and a U+FFFD that the grammar took is a real one.
            return self._detokenizer.waiting_text() if stops else ""
        if stops and not self._params.include_stop_str_in_output:
            return ""
        return self._detokenizer.push(token)
