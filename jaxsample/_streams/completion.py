"""One output of a request, token by token: when it stops, its text and its logprobs."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, TypedDict

from jaxsample._grammar import Grammar
from jaxsample._params.admission import Request
from jaxsample._params.backend import Backend
from jaxsample._streams.detokenizer import Detokenizer
from jaxsample._streams.logprobs import LogprobsRecorder, ScoreLists, UnreadLogprobs
from jaxsample._streams.outputs import CompletionOutput, FinishReason, note_held_text
from jaxsample._streams.repetition_detector import RepetitionDetector
from jaxsample._streams.stats import StatsRecorder, TokenStats, check_like_earlier
from jaxsample._streams.stop_strings import StopIndex, StopStrings

_Ending = tuple[FinishReason, int | str | None]
Mark = tuple[int, int]
"""How many tokens an output has taken, and how many of those it has sent."""


class History(TypedDict):
    """All that an output has taken, in Python's own types. The rest of its state follows from it."""

    earlier_ids: list[int]
    tokens: list[tuple[int, ScoreLists | None, tuple[Any, ...] | None]]  # With their scores and stats.
    num_sent: int
    ending: _Ending | None


class Completion:
    """The state of one of a request's `n` outputs.

    `push` and `send` run for every row of every step, so what a request does not use costs them one test.
    """

    def __init__(
        self,
        index: int,
        request: Request,
        prompt_ids: Sequence[int],
        backend: "Backend | None",
        grammar: Grammar | None,
        stops: StopIndex | None,
    ) -> None:
        self._arguments = index, request, prompt_ids, backend, grammar, stops
        params = self._params = request.params
        self.grammar = grammar and grammar.fork()
        self._grammar_at_start = grammar
        self._foreseen = 0  # How many tokens the grammar has taken that are still to be pushed.
        self._trailing: Grammar | None = None  # One that foresees nothing, for JSON that a stop string ends.
        self.finish_reason: FinishReason | None = None
        self._stop_reason: int | str | None = None
        self._index = index
        self._request = request
        self._stop_ids = request.all_stop_token_ids
        room = request.config.max_model_len - len(prompt_ids)
        self._max_tokens = room if params.max_tokens is None else min(params.max_tokens, room)
        self._interval = max(params.stream_interval or 1, request.config.stream_interval)

        self._min_tokens = params.min_tokens
        self._earlier_ids: list[int] = []  # Tokens that were generated elsewhere, and are in no result.
        self._token_ids: list[int] = []
        self._pieces: list[str] = []  # The text that has been released.
        self._sent_tokens = self._sent_pieces = 0
        self._held_when_sent = 0  # How many characters of the tokens that were sent had been held back.
        self._cumulative_logprob: float | None = None
        self._stats: StatsRecorder | None = None

        self._stop_strings = StopStrings(stops, include=params.include_stop_str_in_output) if stops else None
        self._repetition = (
            RepetitionDetector(params.repetition_detection) if params.repetition_detection else None
        )
        self._detokenizer = self._unskipping = self._logprobs = None
        if params.detokenize and backend is not None:
            new_detokenizer = functools.partial(
                Detokenizer,
                backend,
                prompt_ids,
                space_added=params.spaces_between_special_tokens,
                keep_first_space=grammar is not None,  # The grammar has counted that space.
            )
            self._detokenizer = new_detokenizer(skip_special=params.skip_special_tokens)
            if stops and stops.naming_skipped:
                self._unskipping = new_detokenizer()
        if params.num_logprobs is not None:
            new_namer = None
            if params.detokenize and backend is not None:
                new_namer = functools.partial(_namer, backend, prompt_ids, self._earlier_ids)
            self._logprobs = LogprobsRecorder(flat=params.flat_logprobs, new_namer=new_namer)
            self._cumulative_logprob = 0.0

    def push(self, token: int, scores: ScoreLists | None, stats: TokenStats | None) -> None:
        """Appends a token to an output that has not finished."""
        if self.grammar:
            if self._trailing and not self._trailing.ends_at(token):
                self._trailing.advance(token)
            if self._foreseen:
                self._foreseen -= 1
            elif not self.grammar.advance(token):
                self.finish("error", self.grammar.error)
                return
        self._token_ids.append(token)
        ending = None
        if token in self._stop_ids or self._repetition or len(self._token_ids) >= self._max_tokens:
            ending = self._ending(token)
            text = self._text_of(token, ending)
        else:
            text = self._detokenizer.push(token) if self._detokenizer else ""

        if scores and self._logprobs:
            self._logprobs.append(scores, len(text))
            self._cumulative_logprob += scores[1][0]  # type: ignore[operator]
        if stats:
            self._stats = self._stats or StatsRecorder(has_kept_ids=stats.kept_ids is not None)
            self._stats.append(stats)
        if self._stop_strings:
            unskipped = (
                self._unskipping.push(token) if self._unskipping and self._has_text(token, ending) else ""
            )
            text, stop = self._stop_strings.push(text, len(self._token_ids) > self._min_tokens, unskipped)
            if stop is not None:
                ending = self._ending_at(stop)
        self._pieces.append(text)
        if ending:
            self.finish(*ending)

    @property
    def token_ids(self) -> Sequence[int]:
        """All the tokens so far, with those that it resumed from."""
        return self._earlier_ids + self._token_ids

    def resume(self, tokens: Iterable[int]) -> None:
        """Starts after tokens that were generated elsewhere. They count for stops, but are in no result."""
        for token in tokens:
            self.push(token, None, None)
            if self.finish_reason:
                return
        self._earlier_ids += self._token_ids
        self._token_ids, self._pieces = [], []
        self._max_tokens -= len(self._earlier_ids)
        self._min_tokens -= len(self._earlier_ids)
        if self._stop_strings:
            self._stop_strings.release()

    def foresee(self, tokens: Iterable[int]) -> None:
        """Moves the grammar past tokens that will be pushed later, so that it gives the mask after them."""
        if self.grammar and self._stop_strings and not self._trailing:
            self._trailing = self.grammar.fork()
        for token in tokens:
            if self.grammar and self.grammar.advance(token):
                self._foreseen += 1

    def forget_foreseen(self) -> None:
        """Moves the grammar back to the last token that was pushed."""
        if self.grammar and (self._foreseen or self.grammar.error):
            self.replay_grammar()

    def replay_grammar(self) -> None:
        """Takes a new grammar through the tokens that were pushed."""
        if self._grammar_at_start:
            self.grammar, self._foreseen, self._trailing = self._grammar_at_start.fork(), 0, None
            for token in self.token_ids:
                self.grammar.advance(token)

    @property
    def mark(self) -> Mark:
        """How far it has come."""
        return len(self._token_ids), self._sent_tokens

    def rewound(self, mark: Mark) -> "Completion":
        """A new output, as this one was at a `mark` before its end. Its grammar awaits `replay_grammar`.

        It reads only lists that never shrink, so it works whatever state an interrupt has left this one in.
        """
        again = Completion(*self._arguments)
        again._foreseen = len(self._earlier_ids) + mark[0]
        again.replay(self.history(mark))
        return again

    def history(self, mark: Mark | None = None) -> History:
        """What it has taken so far, or up to a `mark` before its end."""
        count, num_sent = mark or self.mark
        scores = self._logprobs.scores() if self._logprobs else itertools.repeat(None)
        stats = self._stats.entries() if self._stats else itertools.repeat(None)
        entries = zip(self._token_ids[:count], scores, stats, strict=False)
        return History(
            earlier_ids=list(self._earlier_ids),
            tokens=[(token, own and own[:], drawn and drawn[:]) for token, own, drawn in entries],
            num_sent=num_sent,
            ending=(self.finish_reason, self._stop_reason) if self.finish_reason and not mark else None,
        )

    def replay(self, history: History) -> None:
        """Takes a new output to where another one of the same request was."""
        self.resume(history["earlier_ids"])
        for token, scores, stats in history["tokens"]:
            self.push(token, scores, TokenStats(*stats) if stats else None)
            if len(self._token_ids) == history["num_sent"]:
                self.send(delta=True)
        if history["ending"]:
            self.finish(*history["ending"])

    @property
    def has_sent(self) -> bool:
        """Whether some result has held it."""
        return bool(self._sent_tokens or self.finish_reason)

    def check_stats(self, stats: TokenStats | None) -> None:
        """Refuses statistics unlike those of the earlier tokens, since there is one entry for each token."""
        if self._token_ids:
            check_like_earlier(stats, self._stats)

    def finish(self, reason: FinishReason, stop_reason: int | str | None) -> None:
        """Ends the output, and releases the text that was held back."""
        self.finish_reason, self._stop_reason = reason, stop_reason
        if self._stop_strings:
            self._pieces.append(self._stop_strings.release())

    def send(self, delta: bool) -> CompletionOutput | None:
        """Everything so far, or with `delta` only what is new since the last call.

        None unless it is time to send: at the first token, every `stream_interval` tokens, and at the end.
        """
        sent, count = self._sent_tokens, len(self._token_ids)
        if sent and count - sent < self._interval and not self.finish_reason:
            return None
        if delta:
            output = self._since(sent, self._sent_pieces)
            if self._logprobs and self._stop_strings:
                note_held_text(output, self._held_when_sent)
                self._held_when_sent = self._stop_strings.held_length
        else:
            output = self._since(0, 0)
            self._pieces = [output.text]
        self._sent_tokens, self._sent_pieces = count, len(self._pieces)
        return output

    def so_far(self) -> CompletionOutput:
        """Everything so far, without counting it as sent."""
        return self._since(0, 0)

    def _since(self, token: int, piece: int) -> CompletionOutput:
        output = CompletionOutput(
            self._index,
            "".join(self._pieces[piece:]),
            self._token_ids[token:],
            self._cumulative_logprob,
            self._logprobs and UnreadLogprobs(self._logprobs, token, len(self._token_ids)),  # type: ignore[arg-type]
            self.finish_reason,
            self._stop_reason,
        )
        if self._stats:
            output.stats, output.sampling_mask = self._stats.since(token)
        return output

    def _ending(self, token: int) -> _Ending | None:
        """How the output ends at its newest token, stop strings aside."""
        repeats = self._repetition is not None and self._repetition.push(token)
        if token == self._request.eos_token_id:
            return "stop", None
        if token in self._stop_ids and token in self._params.stop_token_ids:
            return "stop", token
        if len(self._token_ids) >= self._max_tokens:
            return "length", None
        if repeats and len(self._token_ids) >= self._min_tokens:
            return "repetition", "repetition_detected"
        return None

    def _ending_at(self, stop: str) -> _Ending:
        """How the output ends at a stop string, which may have cut its JSON short."""
        grammar, keeps_stop = self._trailing or self.grammar, self._params.include_stop_str_in_output
        fault = grammar.json_fault(stop, keeps_stop=keeps_stop) if grammar else None
        return ("error", fault) if fault else ("stop", stop)

    def _text_of(self, token: int, ending: _Ending | None) -> str:
        if self._detokenizer is None:
            return ""
        if self._has_text(token, ending):
            return self._detokenizer.push(token)
        # A U+FFFD that a grammar took is a real one.
        return self._detokenizer.waiting_text() if self.grammar and ending and ending[0] == "stop" else ""

    def _has_text(self, token: int, ending: _Ending | None) -> bool:
        if self.grammar and token in self._stop_ids:
            return False  # Its text would break the constraint.
        return self._params.include_stop_str_in_output or not (ending and ending[0] == "stop")


def _namer(backend: Backend, prompt_ids: Sequence[int], earlier_ids: Sequence[int]) -> Detokenizer:
    """A detokenizer for the tokens in an output's logprobs."""
    namer = Detokenizer(backend, prompt_ids)
    for token in earlier_ids:
        namer.push(token)
    return namer
