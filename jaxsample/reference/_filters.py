"""One row's draw: sort, cut, and race."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxsample._draw.arithmetic import LOG2_E
from jaxsample._draw.seam import Stats
from jaxsample._draw.status import Status
from jaxsample._tokens import PAD
from jaxsample.reference import _methods
from jaxsample.reference._arithmetic import Floats, floats, guard, log2, mass, multiply, reciprocal
from jaxsample.reference._noise import Noise


def order(logits: Floats) -> np.ndarray:
    """All ids, by falling logit and then rising id."""
    return np.argsort(-logits, kind="stable")


def status_of(logits: Floats) -> Status:
    if not (logits < np.inf).all():
        return Status.INVALID_LOGITS
    return Status.OK if (logits > -np.inf).any() else Status.ALL_MASKED


class Stage(NamedTuple):
    """The field that names a stage, the ids that are left after it in order, and the temperature by then."""

    name: str
    ids: np.ndarray
    temperature: float

    def depths(self, logits: Floats) -> Floats:
        return Filters(self.temperature).depth(logits[self.ids])


@dataclasses.dataclass(frozen=True)
class Filters:
    """One row's settings. Each float is a float32 value. XTC's threshold is inf if its coin says no."""

    temperature: float = 1.0
    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    top_n_sigma: float = 0.0
    dynatemp_range: float = 0.0
    dynatemp_exponent: float = 1.0
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0
    xtc_threshold: float | None = None
    mirostat_mu: float | None = None

    @property
    def is_valid(self) -> bool:
        any_sign = self.min_p, self.top_n_sigma, self.mirostat_mu or 0
        shares = self.top_p, self.typical_p, self.epsilon_cutoff, self.eta_cutoff, self.xtc_threshold or 0
        is_in_range = all(x >= 0 for x in (*shares, self.dynatemp_range, self.dynatemp_exponent))
        return self.temperature <= 2**60 and is_in_range and not any(map(math.isnan, any_sign))

    @property
    def is_greedy(self) -> bool:
        return self.temperature < 2**-60 or self.min_p > 1

    def depth(self, logits: Floats) -> Floats:
        """How many bits less likely each logit is than the greatest."""
        scale = multiply(reciprocal(floats(self.temperature)), LOG2_E)
        with np.errstate(over="ignore"):
            gap = logits.max() - logits
            return multiply(np.where(gap < 2**-60, 0, gap), scale)

    def stages(self, logits: Floats) -> Iterator[Stage]:
        """A healthy row as it is, and then after each stage that is on. A greedy row has none."""
        ids = order(logits)
        yield (stage := Stage("model", ids[logits[ids] > -np.inf], 1.0))
        if self.is_greedy:
            return

        def cut(name: str, kept: np.ndarray | slice) -> Stage:
            return Stage(name, stage.ids[kept], stage.temperature)

        if self.top_n_sigma > 0:
            yield (stage := cut("top_n_sigma", _methods.within_sigmas(logits[stage.ids], self.top_n_sigma)))
        if self.dynatemp_range > 0:
            settings = self.temperature, self.dynatemp_range, self.dynatemp_exponent
            temperature = _methods.dynamic_temperature(stage.depths(logits), *settings)
            yield (stage := Stage("dynatemp_range", stage.ids, temperature))
        elif self.temperature != 1:
            yield (stage := Stage("temperature", stage.ids, self.temperature))
        if self.min_p > 0:
            yield (stage := cut("min_p", stage.depths(logits) <= -log2(floats(self.min_p))))
        if self.top_k > 0:
            yield (stage := cut("top_k", slice(self.top_k)))
        if self.top_p < 1:
            masses = mass(stage.depths(logits))
            before = (np.cumsum(masses) - masses).astype(object)
            numerator = math.floor(self.top_p * 2**24) - 1
            is_in_nucleus = before * 2**24 < numerator * int(masses.sum())
            yield (stage := cut("top_p", slice(max(1, is_in_nucleus.sum()))))
        if self.typical_p < 1:
            yield (
                stage := cut("typical_p", _methods.typical(stage.depths(logits), stage.ids, self.typical_p))
            )
        if (cutoff := min(self.epsilon_cutoff, 1)) > 0:
            yield (stage := cut("epsilon_cutoff", _methods.epsilon(stage.depths(logits), cutoff)))
        if (cutoff := min(self.eta_cutoff, 1)) > 0:
            yield (stage := cut("eta_cutoff", _methods.eta(stage.depths(logits), cutoff)))
        if self.xtc_threshold is not None:
            yield (stage := cut("xtc_probability", _methods.xtc(stage.depths(logits), self.xtc_threshold)))
        if self.mirostat_mu is not None:
            yield cut("mirostat", _methods.mirostat(stage.depths(logits), self.mirostat_mu))

    def last_stage(self, logits: Floats) -> Stage:
        """What a healthy row's token is drawn from."""
        return list(self.stages(logits))[-1]

    def kept(self, logits: Floats) -> np.ndarray:
        """The ids that the filters keep in a healthy row, rising. A greedy row is not filtered."""
        return np.sort(self.last_stage(logits).ids)

    def surprise(self, logits: Floats, token: int) -> Floats:
        """`-log2` of a token's probability among the kept ones, in exact arithmetic. It is 0 if greedy."""
        if self.is_greedy:
            return np.float32(0)
        last = self.last_stage(logits)
        depths = last.depths(logits)
        return guard(depths[last.ids == token].min(initial=np.inf) + log2(_methods.total(depths)))

    def stats(self, logits: Floats, token: int, max_kept: int | None) -> tuple[float, float, int, list[int]]:
        """The token's logprob, the entropy, the number of kept ids, and the first `max_kept` of them."""
        _, ids, temperature = self.last_stage(logits)
        ids = ids[:1] if self.is_greedy else ids
        scaled = (logits[ids].astype(np.float64) - logits[ids[0]]) / temperature
        logprobs = scaled - np.log(np.exp(scaled).sum())
        entropy = -(np.exp(logprobs) * logprobs).sum()
        likeliest = ids[: max_kept or 0].tolist()
        return logprobs[ids == token].max(initial=-np.inf), entropy, len(ids), likeliest

    def fits(self, max_kept: int | None, vocab_size: int) -> bool:
        """Whether a record of `max_kept` ids holds all that can be kept."""
        return max_kept is None or self.is_greedy or max_kept >= vocab_size or 0 < self.top_k <= max_kept

    def race(self, logits: Floats, noise: Noise) -> int:
        """The kept id with the least `depth + log2(E)`; the lowest on a tie."""
        if self.is_greedy:
            return int(logits.argmax())
        ids, depths = self._by_id(logits)
        return int(ids[np.argmin(depths + log2(noise(ids)))])

    def invert(self, logits: Floats, uniform: float) -> int:
        """The first kept id at which the running mass exceeds `uniform` of the total."""
        if self.is_greedy:
            return int(logits.argmax())
        ids, depths = self._by_id(logits)
        running = np.cumsum(mass(depths))
        numerator = min(math.floor(uniform * 2**24), 2**24 - 1)
        return int(ids[np.argmax(running > numerator * int(running[-1]) // 2**24)])

    def _by_id(self, logits: Floats) -> tuple[np.ndarray, Floats]:
        """The kept ids, rising, and their depths."""
        last = self.last_stage(logits)
        last = last._replace(ids=np.sort(last.ids))
        return last.ids, last.depths(logits)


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
