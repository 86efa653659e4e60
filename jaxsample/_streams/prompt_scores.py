"""Collecting a prompt's scores, which the device computes chunk by chunk."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from jaxsample._core.errors import ParameterError
from jaxsample._params.admission import Request
from jaxsample._params.backend import Backend
from jaxsample._params.sampling import scores_prompt
from jaxsample._streams.detokenizer import Detokenizer
from jaxsample._streams.logprobs import LogprobsRecorder, Position, ScoreLists
from jaxsample._streams.scores import ScoresRow, read_scores

PromptHistory = tuple[int, list[ScoreLists], list[np.ndarray]]
"""The next position to score, and the logprobs and the chunks of candidates before it."""


class PromptScores:
    """What `prompt_logprobs` and `prompt_logprob_token_ids` asked for, as far as it has arrived.

    Attributes:
        next_position: The position of the next prompt token to be scored.
        is_complete: Whether all the scores that were asked for are in.
        logprobs: One entry for each prompt token, once all are in, if they were asked for.
        candidates: The scores of `prompt_logprob_token_ids`, likewise.
    """

    def __init__(self, request: Request, prompt_ids: Sequence[int], backend: "Backend | None") -> None:
        params = request.params
        self._request = request
        self._prompt_ids = prompt_ids
        self.next_position = (params.prompt_logprob_start or 0) + 1
        self._recorder: LogprobsRecorder | None = None
        self._chunks: list[np.ndarray] = []
        self.is_complete = not scores_prompt(params)
        self.logprobs: Sequence[Position | None] | None = None
        self.candidates: np.ndarray | None = None
        if params.prompt_logprobs is not None:
            new_namer = None
            if params.detokenize and backend:
                new_namer = functools.partial(Detokenizer, backend, prompt_ids[: self.next_position])
            self._recorder = LogprobsRecorder(
                flat=params.flat_logprobs, new_namer=new_namer, unscored=self.next_position
            )
        self._publish_if_complete()

    def push(self, logprobs: ScoresRow | None, candidates: ArrayLike | None) -> None:
        """Adds the next positions."""
        params = self._request.params
        if not scores_prompt(params):
            raise ParameterError("prompt_logprobs", None, "asks for no scores. Set it, or push none.")
        if params.prompt_logprob_token_ids:
            candidates = self._read_candidates(candidates, width=len(params.prompt_logprob_token_ids[0]))
            count = len(candidates)
        else:
            count = len(np.atleast_2d(getattr(logprobs, "token_ids", ())))
        if count > self._missing:
            rule = f"has {self._missing} positions left to score, but got {count}. Push each once, unpadded."
            raise ParameterError("prompt_ids", ..., rule)
        if self._recorder and params.prompt_logprobs is not None:
            tokens = self._prompt_ids[self.next_position : self.next_position + count]
            vocab_size = self._request.config.vocab_size
            scores = read_scores("prompt_logprobs", logprobs, tokens, params.prompt_logprobs, vocab_size)
            for entry in scores:
                self._recorder.append(entry)
        self.next_position += count
        if params.prompt_logprob_token_ids:
            self._chunks.append(np.asarray(candidates))
        self._publish_if_complete()

    def history(self) -> PromptHistory:
        """All that has arrived."""
        scores = [entry[:] for entry in self._recorder.scores()] if self._recorder else []
        return self.next_position, scores, list(self._chunks)

    def replay(self, history: PromptHistory) -> None:
        """Takes a new one to where another one of the same request was."""
        self.next_position, scores, chunks = history
        if self._recorder:
            for entry in scores:
                self._recorder.append(entry)
        self._chunks = list(chunks)
        self._publish_if_complete()

    def check_complete(self) -> None:
        """Refuses to go on while scores that were asked for are missing."""
        if not self.is_complete:
            params = self._request.params
            name = "prompt_logprobs" if self._recorder else "prompt_logprob_token_ids"
            rule = f"still lacks {self._missing} positions. Call push_prompt_scores before the first push."
            raise ParameterError(name, getattr(params, name), rule)

    def _publish_if_complete(self) -> None:
        if self._missing:
            return
        self.is_complete = True
        if self._recorder:
            self.logprobs = self._recorder.read(0, len(self._prompt_ids))
        if self._chunks:
            self.candidates = np.concatenate(self._chunks)

    @property
    def _missing(self) -> int:
        return len(self._prompt_ids) - self.next_position

    @staticmethod
    def _read_candidates(candidates: ArrayLike | None, width: int) -> np.ndarray:
        array = np.array(candidates, np.float32)
        if array.ndim != 2 or array.shape[1] != width:
            rule = (
                f"needs scores of shape [positions, {width}], not {list(array.shape)}. Pass score_prompt's."
            )
            raise ParameterError("prompt_logprob_token_ids", ..., rule)
        return array
