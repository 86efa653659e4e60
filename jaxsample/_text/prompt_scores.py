"""Collecting a prompt's scores, which the device computes chunk by chunk."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxsample._params.admission import Request
from jaxsample._params.errors import ParameterError
from jaxsample._text.detokenizer import Detokenizer
from jaxsample._text.logprobs import LogprobsRecorder, read_scores


class PromptScores:
    """What `prompt_logprobs` and `prompt_logprob_token_ids` asked for, as far as it has arrived."""

    def __init__(self, request: Request, prompt_ids: Sequence[int], backend: Any) -> None:
        self._request = request
        self._prompt_ids = prompt_ids
        self._next = (request.params.prompt_logprob_start or 0) + 1  # The next position to be scored.
        self._recorder: LogprobsRecorder | None = None
        self._chunks: list[np.ndarray] = []
        self.candidates: np.ndarray | None = None
        if request.params.prompt_logprobs is not None:
            detokenizer = (
                Detokenizer(backend, prompt_ids[: self._next]) if request.params.detokenize else None
            )
            self._recorder = LogprobsRecorder(flat=request.params.flat_logprobs, detokenizer=detokenizer)
            for _ in range(self._next):
                self._recorder.skip()

    @property
    def logprobs(self) -> Any:
        """One entry for each prompt token, or None if they were not asked for or are not all in."""
        return self._recorder.positions if self._recorder and not self._missing else None

    def push(self, logprobs: Any, candidates: Any) -> None:
        """Adds the next positions."""
        params = self._request.params
        if not params._scores_prompt:
            raise ParameterError("prompt_logprobs", None, "asks for no scores. Set it, or push none.")
        if params.prompt_logprob_token_ids:
            candidates = self._read_candidates(candidates, width=len(params.prompt_logprob_token_ids[0]))
            count = len(candidates)
        else:
            count = len(np.atleast_2d(getattr(logprobs, "token_ids", ())))
        if count > self._missing:
            rule = f"has {self._missing} positions left to score, but got {count}. Push each one once."
            raise ParameterError("prompt_ids", ..., rule)
        if self._recorder and params.prompt_logprobs is not None:
            tokens, vocab_size = (
                self._prompt_ids[self._next : self._next + count],
                self._request.config.vocab_size,
            )
            for scores in read_scores(
                "prompt_logprobs", logprobs, tokens, params.prompt_logprobs, vocab_size
            ):
                self._recorder.append(scores)
        self._next += count
        if params.prompt_logprob_token_ids:
            self._chunks.append(candidates)
            if not self._missing:
                self.candidates = np.concatenate(self._chunks)

    @property
    def is_complete(self) -> bool:
        """Whether all the scores that were asked for are in."""
        return not (self._request.params._scores_prompt and self._missing)

    def check_complete(self) -> None:
        """Refuses to go on while scores that were asked for are missing."""
        params = self._request.params
        if params._scores_prompt and self._missing:
            name = "prompt_logprobs" if self._recorder else "prompt_logprob_token_ids"
            rule = f"still lacks {self._missing} positions. Call push_prompt_scores before the first push."
            raise ParameterError(name, getattr(params, name), rule)

    @property
    def _missing(self) -> int:
        return len(self._prompt_ids) - self._next

    @staticmethod
    def _read_candidates(candidates: Any, width: int) -> np.ndarray:
        array = np.array(candidates, np.float32)
        if array.ndim != 2 or array.shape[1] != width:
            rule = (
                f"needs scores of shape [positions, {width}], not {list(array.shape)}. Pass score_prompt's."
            )
            raise ParameterError("prompt_logprob_token_ids", ..., rule)
        return array
