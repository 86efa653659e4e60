"""One row's draw: sort, cut, and race."""

import dataclasses
import math
from typing import Any

import numpy as np

from jaxsample._draw.arithmetic import LOG2_E
from jaxsample._draw.seam import Stats
from jaxsample._draw.status import Status
from jaxsample._tokens import PAD
from jaxsample.reference._arithmetic import Floats, floats, log2, mass, multiply, reciprocal
from jaxsample.reference._noise import Noise


def order(logits: Floats) -> np.ndarray:
    """All ids, by falling logit and then rising id."""
    return np.argsort(-logits, kind="stable")


def status_of(logits: Floats) -> Status:
    if not (logits < np.inf).all():
        return Status.INVALID_LOGITS
    return Status.OK if (logits > -np.inf).any() else Status.ALL_MASKED


@dataclasses.dataclass(frozen=True)
class Filters:
    """One row's settings. Each float is a float32 value."""

    temperature: float = 1.0
    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0

    @property
    def is_valid(self) -> bool:
        return self.temperature <= 2**60 and self.top_p >= 0 and not math.isnan(self.min_p)

    @property
    def is_greedy(self) -> bool:
        return self.temperature < 2**-60 or self.min_p > 1

    def depth(self, logits: Floats) -> Floats:
        """How many bits less likely each logit is than the greatest."""
        scale = multiply(reciprocal(floats(self.temperature)), LOG2_E)
        with np.errstate(over="ignore"):
            gap = logits.max() - logits
            return multiply(np.where(gap < 2**-60, 0, gap), scale)

    def kept(self, logits: Floats) -> np.ndarray:
        """The ids that the filters keep in a healthy row, rising. A greedy row is not filtered."""
        ids = order(logits)
        ids = ids[logits[ids] > -np.inf]
        if self.is_greedy:
            return np.sort(ids)
        if self.min_p > 0:
            ids = ids[self.depth(logits[ids]) <= -log2(floats(self.min_p))]
        if self.top_k > 0:
            ids = ids[: self.top_k]
        if self.top_p < 1:
            masses = mass(self.depth(logits[ids]))
            before = (np.cumsum(masses) - masses).astype(object)
            numerator = math.floor(self.top_p * 2**24) - 1
            is_in_nucleus = before * 2**24 < numerator * int(masses.sum())
            ids = ids[: max(1, is_in_nucleus.sum())]
        return np.sort(ids)

    def stats(self, logits: Floats, token: int, max_kept: int | None) -> tuple[float, float, int, list[int]]:
        """The token's logprob, the entropy, the number of kept ids, and the first `max_kept` of them."""
        ids = np.array([logits.argmax()]) if self.is_greedy else self.kept(logits)
        scaled = (logits[ids].astype(np.float64) - logits.max()) / (1 if self.is_greedy else self.temperature)
        logprobs = scaled - np.log(np.exp(scaled).sum())
        entropy = -(np.exp(logprobs) * logprobs).sum()
        likeliest = ids[order(logits[ids])][: max_kept or 0].tolist()
        return logprobs[ids == token].max(initial=-np.inf), entropy, len(ids), likeliest

    def fits(self, max_kept: int | None, vocab_size: int) -> bool:
        """Whether a record of `max_kept` ids holds all that can be kept."""
        return max_kept is None or self.is_greedy or max_kept >= vocab_size or 0 < self.top_k <= max_kept

    def race(self, logits: Floats, noise: Noise) -> int:
        """The kept id with the least `depth + log2(E)`; the lowest on a tie."""
        if self.is_greedy:
            return int(logits.argmax())
        ids = self.kept(logits)
        return int(ids[np.argmin(self.depth(logits[ids]) + log2(noise(ids)))])

    def invert(self, logits: Floats, uniform: float) -> int:
        """The first kept id at which the running mass exceeds `uniform` of the total."""
        if self.is_greedy:
            return int(logits.argmax())
        ids = self.kept(logits)
        running = np.cumsum(mass(self.depth(logits[ids])))
        numerator = min(math.floor(uniform * 2**24), 2**24 - 1)
        return int(ids[np.argmax(running > numerator * int(running[-1]) // 2**24)])


def only(logits: Floats, ids: np.ndarray) -> Floats:
    """The row, with all other ids at -inf."""
    row = np.full_like(logits, -np.inf)
    row[ids] = logits[ids]
    return row


def stats_of(filters: Filters, logits: Floats, token: int | None, max_kept: int | None) -> Stats:
    """One row's statistics as arrays. A failed row has no token."""
    logprob, entropy, count, ids = (0, 0, 0, []) if token is None else filters.stats(logits, token, max_kept)
    kept_ids = None if max_kept is None else np.array(ids + [PAD] * (max_kept - len(ids)), np.int32)
    arrays: Any = floats(logprob), floats(entropy), np.int32(count), kept_ids
    return Stats(*arrays)
