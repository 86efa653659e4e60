"""Noticing that an output ends in a loop."""

import numpy as np

from jaxsample._params.repetition import RepetitionDetectionParams


class RepetitionDetector:
    """Counts, for each period, how many tokens in a row equalled the one a period before."""

    def __init__(self, params: RepetitionDetectionParams) -> None:
        self._params = params
        self._recent = np.zeros(0, np.int64)  # The newest first, so index i is the period i + 1.
        self._runs = np.zeros(0, np.int64)

    def push(self, token: int) -> bool:
        """Whether the output, with `token`, ends in `min_count` copies of a block."""
        params = self._params
        runs = np.where(self._recent == token, self._runs + 1, 0)
        copies = runs // np.arange(1, len(runs) + 1) + 1
        self._recent = np.append(token, self._recent)[: params.max_pattern_size]
        self._runs = np.append(runs, 0)[: params.max_pattern_size]
        return bool((copies[max(params.min_pattern_size - 1, 0) :] >= params.min_count).any())
