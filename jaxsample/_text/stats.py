"""The statistics of each token's draw, which a trainer reads from an output."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from jaxsample._params.errors import ParameterError
from jaxsample._tokens import PAD


@dataclasses.dataclass
class OutputStats:
    """The distribution that each token of an output was drawn from. Each list has one entry for each token.

    Attributes:
        logprob: The token's logprob in that distribution, in nats.
        entropy: The distribution's entropy, in nats.
        num_kept: How many tokens the filters kept.
    """

    logprob: list[float]
    entropy: list[float]
    num_kept: list[int]


@dataclasses.dataclass
class SamplingMask:
    """The tokens that each token of an output was drawn among.

    Attributes:
        token_ids: For each token, the ids that the filters kept, likeliest first.
    """

    token_ids: list[list[int]]


class TokenStats(NamedTuple):
    """One token's statistics. `kept_ids` may be padded with -1, and is None without `max_kept`."""

    logprob: float
    entropy: float
    num_kept: int
    kept_ids: list[int] | None = None


class StatsRow(Protocol):
    """One row of the sampler's `Result.stats`."""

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
    if not all(hasattr(row, name) for name in TokenStats._fields):
        raise ParameterError("stats", row, "is not the sampler's statistics. Pass one row of Result.stats.")
    columns = [np.atleast_1d(array) for array in (row.logprob, row.entropy, row.num_kept)]
    if row.kept_ids is not None:
        columns.append(np.atleast_2d(row.kept_ids))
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
        self._kept_ids: list[list[int]] = []

    def append(self, stats: TokenStats) -> None:
        """Adds the next token's."""
        self._all.logprob.append(stats.logprob)
        self._all.entropy.append(stats.entropy)
        self._all.num_kept.append(stats.num_kept)
        if (kept := stats.kept_ids) is not None:
            self._kept_ids.append(kept[: len(kept) - kept.count(PAD)])

    def since(self, start: int) -> tuple[OutputStats, SamplingMask | None]:
        """Those of the tokens from `start` on, as an output holds them."""
        stats = OutputStats(self._all.logprob[start:], self._all.entropy[start:], self._all.num_kept[start:])
        return stats, SamplingMask(self._kept_ids[start:]) if self.has_kept_ids else None


def check_like_earlier(stats: TokenStats | None, earlier: StatsRecorder | None) -> None:
    """Refuses to let an output's tokens differ in whether they have statistics, or kept ids."""
    given = stats is not None, stats is not None and stats.kept_ids is not None
    if given != (earlier is not None, earlier is not None and earlier.has_kept_ids):
        rule = "differs in kind from that of the output's earlier tokens. Pass it with every push, or none."
        raise ParameterError("stats", ..., rule)
