"""The statistics of each token's draw, which a trainer reads from an output."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from jaxsample._core.errors import ParameterError
from jaxsample._core.result import DOES_NOT_FIT
from jaxsample._core.tokens import PAD


@dataclasses.dataclass
class OutputStats:
    """The distribution that each token of an output was drawn from. Each list has one entry for each token.

    Attributes:
        logprob: The token's logprob in that distribution, in nats.
        entropy: The distribution's entropy, in nats.
        num_kept: How many tokens the filters kept.
        kept_logmass: As in `Stats`: 0 unless they are more than `max_kept`. None without `max_kept`.
    """

    logprob: list[float]
    entropy: list[float]
    num_kept: list[int]
    kept_logmass: list[float] | None = None


@dataclasses.dataclass
class SamplingMask:
    """The tokens that each token of an output was drawn among.

    Attributes:
        token_ids: For each token, the ids that the filters kept, likeliest first; None if they are more
            than `max_kept`.
    """

    token_ids: list[list[int] | None]


class TokenStats(NamedTuple):
    """One token's statistics. `kept_ids` is a row of `Stats.kept_ids`, and is None without `max_kept`."""

    logprob: float
    entropy: float
    num_kept: int
    kept_ids: list[int] | None = None
    kept_logmass: float = 0.0


class StatsRow(Protocol):
    """One row of the sampler's `Result.stats`. It needs `kept_logmass` too if a set did not fit."""

    @property
    def logprob(self) -> ArrayLike: ...
    @property
    def entropy(self) -> ArrayLike: ...
    @property
    def num_kept(self) -> ArrayLike: ...
    @property
    def kept_ids(self) -> ArrayLike | None: ...


def read_stats(row: StatsRow, tokens: Sequence[int]) -> list[TokenStats]:
    """Splits a row of the sampler's statistics into one entry for each of `tokens` that is not -1."""
    if not all(hasattr(row, name) for name in ("logprob", "entropy", "num_kept", "kept_ids")):
        raise ParameterError("stats", row, "is not the sampler's statistics. Pass one row of Result.stats.")
    columns = [np.atleast_1d(array) for array in (row.logprob, row.entropy, row.num_kept)]
    if row.kept_ids is not None:
        columns.append(np.atleast_2d(row.kept_ids))
        if (logmass := getattr(row, "kept_logmass", None)) is not None:
            columns.append(np.atleast_1d(logmass))
        elif (columns[-1] == DOES_NOT_FIT).any():
            rule = "is needed for a set that did not fit. Pass one row of Result.stats."
            raise ParameterError("stats", ..., rule, part="kept_logmass")
    for name, column in zip(TokenStats._fields, columns, strict=False):
        if len(column) != len(tokens) or column.ndim != (2 if name == "kept_ids" else 1):
            rule = f"has shape {list(column.shape)}, for {len(tokens)} tokens. Pass the same row of both."
            raise ParameterError("stats", ..., rule, part=name)
    entries = map(TokenStats, *(column.tolist() for column in columns))
    return [entry for token, entry in zip(tokens, entries, strict=True) if token != PAD]


class StatsRecorder:
    """Collects the statistics of one output's tokens."""

    def __init__(self, *, has_kept_ids: bool) -> None:
        self.has_kept_ids = has_kept_ids
        self._all = OutputStats([], [], [])
        self._kept_ids: list[list[int] | None] = []
        self._kept_logmass: list[float] = []

    def append(self, stats: TokenStats) -> None:
        """Adds the next token's."""
        self._all.logprob.append(stats.logprob)
        self._all.entropy.append(stats.entropy)
        self._all.num_kept.append(stats.num_kept)
        if (kept := stats.kept_ids) is not None:
            self._kept_ids.append(None if kept[:1] == [DOES_NOT_FIT] else kept[: len(kept) - kept.count(PAD)])
            self._kept_logmass.append(stats.kept_logmass)

    def entries(self) -> Iterator[TokenStats]:
        """The statistics that were appended, in order."""
        columns = self._all.logprob, self._all.entropy, self._all.num_kept
        if not self.has_kept_ids:
            return map(TokenStats, *columns)
        kept_ids = ([DOES_NOT_FIT] if ids is None else ids for ids in self._kept_ids)
        return map(TokenStats, *columns, kept_ids, self._kept_logmass)

    def since(self, start: int) -> tuple[OutputStats, SamplingMask | None]:
        """Those of the tokens from `start` on, as an output holds them."""
        columns = self._all.logprob[start:], self._all.entropy[start:], self._all.num_kept[start:]
        if not self.has_kept_ids:
            return OutputStats(*columns), None
        return OutputStats(*columns, self._kept_logmass[start:]), SamplingMask(self._kept_ids[start:])


def check_like_earlier(stats: TokenStats | None, earlier: StatsRecorder | None) -> None:
    """Refuses to let an output's tokens differ in whether they have statistics, or kept ids."""
    given = stats is not None, stats is not None and stats.kept_ids is not None
    if given != (earlier is not None, earlier is not None and earlier.has_kept_ids):
        rule = "differs in kind from that of the output's earlier tokens. Pass it with every push, or none."
        raise ParameterError("stats", ..., rule)
