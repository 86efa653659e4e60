"""One row's draw: sort, cut, and race."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxsample._core.result import DOES_NOT_FIT, Stats
from jaxsample._core.status import Status
from jaxsample._core.tokens import PAD
from jaxsample.reference import _methods
from jaxsample.reference._arithmetic import LOG2_E, Floats, floats, guard, log2, mass, multiply, reciprocal
from jaxsample.reference._noise import Noise

# The filters that `filter_order` can name, in the default order, each with the field that turns it on.
FIELDS = {
    "top_n_sigma": "top_n_sigma",
    "temperature": "temperature",
    "min_p": "min_p",
    "top_k": "top_k",
    "top_p": "top_p",
    "typical": "typical_p",
    "epsilon": "epsilon_cutoff",
    "eta": "eta_cutoff",
    "top_a": "top_a",
    "xtc": "xtc_probability",
}


def order(logits: Floats) -> np.ndarray:
    """All ids, by falling logit and then rising id."""
    return np.argsort(-logits, kind="stable")


def status_of(logits: Floats) -> Status:
    if not (logits < np.inf).all():
        return Status.INVALID_LOGITS
    return Status.OK if (logits > -np.inf).any() else Status.ALL_MASKED


class Survivors(NamedTuple):
    """The field that names a stage, the ids that are left after it in order, and the temperature by then."""

    name: str
    ids: np.ndarray
    temperature: float

    def depths(self, logits: Floats) -> Floats:
        return Filters(self.temperature).depth(logits[self.ids])


@dataclasses.dataclass(frozen=True)
class Filters:
    """One row's settings. Each float is a float32 value. XTC's threshold is inf if its coin says no.

    The filters that `order` names run first, then the others in the default order, and mirostat last.
    """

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
    top_a: float = 0.0
    xtc_threshold: float | None = None
    xtc_spared_ids: Collection[int] = ()
    mirostat_mu: float | None = None
    order: Sequence[str] = ()

    @property
    def is_valid(self) -> bool:
        any_sign = self.min_p, self.top_n_sigma, self.mirostat_mu or 0
        shares = self.top_p, self.typical_p, self.epsilon_cutoff, self.eta_cutoff, self.xtc_threshold or 0
        is_in_range = all(x >= 0 for x in (*shares, self.top_a, self.dynatemp_range, self.dynatemp_exponent))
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

    def stages(self, logits: Floats) -> Iterator[Survivors]:
        """A healthy row as it is, and then after each stage that is on. A greedy row has none."""
        ids = order(logits)
        yield (stage := Survivors("model", ids[logits[ids] > -np.inf], 1.0))
        if self.is_greedy:
            return
        for name in dict.fromkeys([*self.order, *FIELDS, "mirostat"]):
            if name == "temperature" and self.dynatemp_range > 0:
                settings = self.temperature, self.dynatemp_range, self.dynatemp_exponent
                temperature = _methods.dynamic_temperature(logits[stage.ids], stage.depths(logits), *settings)
                yield (stage := Survivors("dynatemp_range", stage.ids, temperature))
            elif name == "temperature" and self.temperature != 1:
                yield (stage := Survivors("temperature", stage.ids, self.temperature))
            elif (is_kept := self.keeps(name, logits, stage)) is not None:
                yield (stage := Survivors(FIELDS.get(name, name), stage.ids[is_kept], stage.temperature))

    def keeps(self, name: str, logits: Floats, stage: Survivors) -> np.ndarray | None:
        """Which of the ids that are left a filter keeps, or None if it is off."""
        match name:
            case "top_n_sigma" if self.top_n_sigma > 0:
                return _methods.within_sigmas(logits[stage.ids], self.top_n_sigma)
            case "min_p" if self.min_p > 0:
                return stage.depths(logits) <= -log2(floats(self.min_p))
            case "top_k" if self.top_k > 0:
                return np.arange(len(stage.ids)) < min(self.top_k, len(logits))
            case "top_p" if self.top_p < 1:
                return _methods.nucleus(stage.depths(logits), self.top_p)
            case "typical" if self.typical_p < 1:
                return _methods.typical(stage.depths(logits), stage.ids, self.typical_p)
            case "epsilon" if self.epsilon_cutoff > 0:
                return _methods.epsilon(stage.depths(logits), min(self.epsilon_cutoff, 1))
            case "eta" if self.eta_cutoff > 0:
                return _methods.eta(stage.depths(logits), min(self.eta_cutoff, 1))
            case "top_a" if self.top_a > 0:
                return _methods.top_a(stage.depths(logits), min(self.top_a, 1))
            case "xtc" if self.xtc_threshold is not None:
                is_left = _methods.xtc(logits[stage.ids], stage.depths(logits), self.xtc_threshold)
                return is_left | np.isin(stage.ids, list(self.xtc_spared_ids))
            case "mirostat" if self.mirostat_mu is not None:
                return _methods.mirostat(stage.depths(logits), self.mirostat_mu)
        return None

    def last_stage(self, logits: Floats) -> Survivors:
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

    def logprobs(self, logits: Floats) -> tuple[np.ndarray, np.ndarray]:
        """The ids that can be drawn, likeliest first, and their logprobs in float64."""
        _, ids, temperature = self.last_stage(logits)
        ids = ids[:1] if self.is_greedy else ids
        return ids, log_softmax(logits[ids], temperature)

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


def log_softmax(logits: Floats, temperature: float = 1.0) -> np.ndarray:
    """In float64. A row with no finite logit stays at -inf."""
    if logits.max() == -np.inf:
        return logits.astype(np.float64)
    scaled = (logits.astype(np.float64) - logits.max()) / temperature
    return scaled - np.log(np.exp(scaled).sum())


def stats_of(
    filters: Filters, given: Floats, logits: Floats, token: int | None, max_kept: int | None
) -> Stats:
    """One row's statistics, from its logits before and after all processors. A failed row has no token."""
    ids, logprobs = (np.zeros(0, int), np.zeros(0)) if token is None else filters.logprobs(logits)
    logprob = 0 if token is None else logprobs[ids == token].max(initial=-np.inf)
    arrays: list[Any] = [floats(logprob), floats(-(np.exp(logprobs) * logprobs).sum()), np.int32(len(ids))]
    if max_kept is not None and len(ids) <= max_kept:
        arrays += [np.pad(ids.astype(np.int32), (0, max_kept - len(ids)), constant_values=PAD), floats(0)]
    elif max_kept is not None:
        logmass = np.logaddexp.reduce(log_softmax(given, filters.last_stage(logits).temperature)[ids])
        arrays += [np.full(max_kept, DOES_NOT_FIT, np.int32), floats(min(logmass, 0))]
    return Stats(*arrays)
