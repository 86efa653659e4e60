"""A step on its way from the device to the streams."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxsample._core.result import Logprobs, Result
from jaxsample._core.tokens import PAD
from jaxsample._pool.output import Output
from jaxsample._streams.stats import TokenStats

_FEW_COLUMNS = 32  # Of wider logprobs, only these leave the device, unless some row asked for more.


class PendingStep:
    """A step that has been started. Pass it to `RequestPool.collect`, once.

    Attributes:
        result: What `js.step` or `js.decode` returned, on the device. A row that takes no token has the
            status `INACTIVE`.
    """

    def __init__(self, result: Result) -> None:
        self.result = result
        self._is_discarded = False  # By `recover`.

    @property
    def tokens(self) -> jax.Array:
        """int32 `[B]`, on the device; with drafts `[B, K + 1]` and from `decode` `[B, num_steps]`, padded."""
        return self.result.tokens


class Transfer:
    """The pool's side of a `PendingStep`. It starts to copy what the rows asked for, and reads it as lists.

    Attributes:
        outputs: For each row, the output that takes its tokens, if one does.
        drafts: The drafts that the device was given.
    """

    def __init__(self, result: Result, outputs: list[Output | None], drafts: np.ndarray | None) -> None:
        self.pending, self.outputs, self.drafts = PendingStep(result), outputs, drafts
        self._result, self._is_foreseen = result, False
        self._widths = {output.num_columns for output in outputs if output} - {0}
        self._logprobs = fewest_columns(result.logprobs, max(self._widths)) if self._widths else None
        for leaf in jax.tree.leaves((result.tokens, result.status, self._logprobs, result.stats)):
            leaf.copy_to_host_async()

    @functools.cached_property
    def status(self) -> list[int]:
        return np.asarray(self._result.status).tolist()

    @functools.cached_property
    def tokens(self) -> list[list[int]]:
        """Each row's tokens, without padding. Only from `decode` can a row that has failed have any."""
        tokens = self._by_token(self._result.tokens)
        counts = (tokens != PAD).sum(1)
        if self.drafts is not None or self._result.tokens.ndim == 1:
            counts[np.asarray(self._result.status) != 0] = 0
        rows = tokens.tolist()
        for row in np.flatnonzero(counts < tokens.shape[1]).tolist():
            del rows[row][counts[row] :]
        return rows

    def scores(self) -> Iterable[Any]:
        """For each row, the `ScoreLists` of each of its tokens, or None if it asked for no logprobs."""
        if self._logprobs is None:
            return itertools.repeat(None)
        arrays = [self._by_token(x) for x in jax.tree.leaves(self._logprobs)]
        scores: list[Any] = [None] * len(self.outputs)
        for width in self._widths:
            rows = [row for row, output in enumerate(self.outputs) if output and output.num_columns == width]
            if not rows:
                continue
            columns = [array[rows, :, :width] for array in arrays]
            each = zip(*(x.reshape(-1, x.shape[2]).tolist() for x in columns), strict=True)
            for row, entries in zip(rows, zip(*[each] * columns[0].shape[1], strict=True), strict=True):
                scores[row] = entries
        return scores

    def stats(self) -> Iterable[list[TokenStats] | None]:
        """For each row, the statistics of each of its tokens, or None if the config asks for none."""
        if (stats := self._result.stats) is None:
            return itertools.repeat(None)
        fields = [getattr(stats, name) for name in TokenStats._fields]
        columns = [self._by_token(field).tolist() for field in fields if field is not None]
        return [list(map(TokenStats, *row)) for row in zip(*columns, strict=True)]

    def had_drafts(self, row: int) -> bool:
        return self.drafts is not None and bool((self.drafts[row, :1] >= 0).any())

    def foresee(self) -> None:
        """Tells the outputs with a grammar what this step drew. It waits for the device."""
        if self._is_foreseen:
            return
        self._is_foreseen = True
        for row, output in enumerate(self.outputs):
            if output and output.completion.grammar:
                if self.status[row]:
                    output.has_failed = True
                else:
                    output.completion.foresee(self.tokens[row])

    def _by_token(self, array: jax.Array) -> np.ndarray:
        """On the host, and with an axis for a row's tokens even if it has only one."""
        return np.asarray(array)[:, None] if self._result.tokens.ndim == 1 else np.asarray(array)


def fewest_columns(logprobs: Logprobs | None, count: int) -> Logprobs | None:
    """At least the first `count` columns. There are only two widths, as each one is a compiled program."""
    if logprobs is not None and count <= _FEW_COLUMNS < logprobs.values.shape[-1]:
        return _first_columns(logprobs)
    return logprobs


@jax.jit
def _first_columns(logprobs: Logprobs) -> Logprobs:
    return jax.tree.map(lambda leaf: leaf[..., :_FEW_COLUMNS], logprobs)
