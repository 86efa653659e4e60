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
    kept_ids: Sequence[int] | None = None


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


def gather_stats(entries: Sequence[TokenStats]) -> OutputStats:
    """The statistics of these tokens, as an output holds them."""
    return OutputStats(
        [entry.logprob for entry in entries],
        [entry.entropy for entry in entries],
        [entry.num_kept for entry in entries],
    )


def gather_mask(entries: Sequence[TokenStats]) -> SamplingMask:
    """The kept ids of these tokens, without their padding."""
    return SamplingMask([[token for token in entry.kept_ids or () if token != PAD] for entry in entries])
