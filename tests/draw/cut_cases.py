"""Seeded calls of a kernel with filters in any order. The cuts are built here, and not by the library.

Settings are arrays of one value a row, named as the fields of the reference's `Filters`.
"""

import dataclasses
import functools
import itertools
from typing import NamedTuple

import jax
import numpy as np

from jaxsample._kernels import cuts
from jaxsample._kernels.edits import EditedLogits
from jaxsample._kernels.interface import DrawInputs, Randomness, RankingQuery
from jaxsample.reference import _filters, _methods
from jaxsample.reference._arithmetic import floats, guard, log2, multiply
from tests.draw import rows


class Limits(NamedTuple):
    """Stands in an order for a `KeepDepth` with these of its limits, whether or not a filter has them."""

    names: tuple[str, ...]
    total_power: int = 0


ALL_LIMITS = tuple(
    Limits(names, power)
    for count in (1, 2, 3)
    for names in itertools.combinations(("depth", "probability", "past_mean"), count)
    for power in ((-1, 0, 1) if "depth" in names else (0,))
)

# In the default order, each with the setting that turns it on.
FILTERS = {
    "top_n_sigma": "top_n_sigma",
    "temperature": "temperature",
    "min_p": "min_p",
    "top_k": "top_k",
    "top_p": "top_p",
    "typical": "typical_p",
    "epsilon": "epsilon_cutoff",
    "eta": "eta_cutoff",
    "xtc": "xtc_threshold",
    "mirostat": "mirostat_mu",
}
OFF = {"temperature": 1, "min_p": 0, "top_k": 0, "top_p": 1, **rows.METHODS_OFF}


@dataclasses.dataclass(frozen=True)
class Reference(_filters.Filters):
    """The reference's filters. `limits` has the values, by name, of each `Limits` that is on."""

    limits: dict = dataclasses.field(default_factory=dict)
    _last_stages: dict = dataclasses.field(default_factory=dict)

    def last_stage(self, logits):
        """Remembered, since each output of a row asks for it."""
        if (key := logits.tobytes()) not in self._last_stages:
            self._last_stages[key] = super().last_stage(logits)
        return self._last_stages[key]

    def keeps(self, name, logits, stage):
        if not isinstance(name, Limits):
            return super().keeps(name, logits, stage)
        if name not in self.limits:
            return None
        depths = stage.depths(logits)
        total = _methods.total(depths)
        rules = {
            "depth": lambda x: x + np.float32(name.total_power) * log2(total),
            "probability": lambda x: -log2(multiply(x, total)),
            "past_mean": lambda x: x + _methods.mean_depth(depths),
        }
        limit = max(rules[kind](value) for kind, value in self.limits[name].items())
        return (depths <= limit) | (np.arange(len(depths)) == 0)


def each_row(settings):
    """Each row's settings, as Python values."""
    columns = [x.tolist() if isinstance(x, np.ndarray) else x for x in settings.values()]
    return [dict(zip(settings, own, strict=True)) for own in zip(*columns, strict=True)]


def cut_of(name, settings):
    """One filter's cut. The rows that do not use it hold values that mean nothing."""

    def made(form, used, **fields):
        junk = {"f": [np.nan, -1, np.inf, 0], "i": [-(2**31), 0, 2**31 - 1]}
        spoil = {
            key: np.where(used, x, np.resize(junk[x.dtype.kind], len(x))).astype(x.dtype)
            for key, x in fields.items()
        }
        return form(used, **spoil)

    if isinstance(name, Limits):
        given = [limits.get(name, {}) for limits in settings["limits"]]
        fields = {kind: np.float32([own.get(kind, 0) for own in given]) for kind in name.names}
        cut = made(cuts.KeepDepth, np.array([bool(own) for own in given]), **fields)
        return cut.replace(total_power=name.total_power)

    x = settings[FILTERS[name]]
    share = np.float32(x).clip(2**-126, 1)
    numerator = np.maximum(np.int32(share * 2**24) - 1, 0)
    match name:
        case "temperature" if "dynatemp_range" in settings:
            spread, exponent = (np.minimum(settings[f"dynatemp_{x}"], 2.0**60) for x in ("range", "exponent"))
            return made(cuts.Rescale, spread > 0, spread=spread, exponent=exponent)
        case "temperature":
            return cuts.Rescale()
        case "top_n_sigma":
            return made(cuts.KeepSigmas, x > 0, sigmas=np.minimum(x, 2**20))
        case "min_p":
            return made(cuts.KeepDepth, x > 0, depth=-log2(share))
        case "top_k":
            return made(cuts.KeepCount, x > 0, count=x)
        case "top_p":
            return made(cuts.KeepMass, x < 1, numerator=numerator)
        case "typical":
            return made(cuts.KeepTypical, x < 1, numerator=numerator)
        case "epsilon":
            return made(cuts.KeepDepth, x > 0, probability=share)
        case "eta":
            return made(cuts.KeepDepth, x > 0, probability=share, past_mean=multiply(-log2(share), 0.5))
        case "xtc":
            return made(cuts.DropHead, x <= 0.5, probability=x).replace(
                spared_ids=settings.get("xtc_spared_ids")
            )
        case "mirostat":
            return made(cuts.KeepDepth, x < np.inf, depth=x).replace(total_power=-1)


def filters_of(settings, names=None):
    """With the cuts of `names` as they are listed. Rows whose "order" differs from that get their own."""
    names = names or tuple(name for name, setting in FILTERS.items() if setting in settings)
    orders = [[names.index(name) for name in order] for order in settings.get("order", [names])]
    order = None if all(own == sorted(own) for own in orders) else np.int32(orders)
    listed = tuple(cut_of(name, settings) for name in names)
    return jax.device_get(jax.jit(cuts.Filters.of)(settings["temperature"], ())).replace(
        cuts=listed, order=order
    )


def _mild_settings(rng, count, size):
    """Each takes away a part of a row, so that the next has something to cut, and their order shows."""
    bits = np.log2(size + 1)
    ranges = {
        "temperature": (0.4, 2.5),
        "min_p": (1e-4, 0.1),
        "top_k": (1 + size / 8, 1 + size),
        "top_p": (0.6, 0.99),
        "top_n_sigma": (2, 5),
        "dynatemp_range": (0.1, 0.8),
        "dynatemp_exponent": (0.5, 2),
        "typical_p": (0.6, 0.99),
        "epsilon_cutoff": (0.05 / size, 1 / size),
        "eta_cutoff": (0.05 / size, 1 / size),
        "xtc_threshold": (0.01, 0.2),
        "mirostat_mu": (bits, bits + 4),
    }
    return {name: rng.uniform(*ends, count) for name, ends in ranges.items()}


def _random_limits(rng, name, size):
    values = {
        "depth": rng.choice([-1, 0, *rng.uniform(1, 9, 10)]) - 3 * name.total_power,
        "probability": rng.choice([1, 1e-30, *rng.uniform(0.05, 1, 10) / size]),
        "past_mean": rng.choice([0, *rng.uniform(0, 4, 5)]),
    }
    return {kind: guard(floats(values[kind])) for kind in name.names}


def random_settings(rng, size, names, firsts, is_dynamic=True):
    """Settings for the cuts `names`, and one row for each of `firsts`, whose cuts are on and come first.

    In a row that has no first cuts, about half of all are on, in a random order. A quarter of the rows take
    values at the ends of their ranges, which may also turn a filter off.
    """
    count = len(firsts)
    harsh = rows.settings(rng, count, size) | rows.methods(rng, count)
    mild, is_harsh = _mild_settings(rng, count, size), rng.random(count) < 0.25
    active = [first or [name for name in names if rng.random() < 0.55] for first in firsts]
    settings = {}
    for name in set(names) & set(FILTERS):
        fields = [
            FILTERS[name],
            *(["dynatemp_range", "dynatemp_exponent"] * (name == "temperature" and is_dynamic)),
        ]
        for field in fields:
            values = np.where(is_harsh, harsh[field], mild[field])
            is_on = np.array([name in own for own in active])
            is_on &= field != "dynatemp_range" or np.arange(count) % 5 < 2
            settings[field] = np.where(is_on, values, OFF[field]).astype(harsh[field].dtype)
    if "xtc" in names:
        settings["xtc_spared_ids"] = rng.integers(-1, size, (count, 3), np.int32)
    settings["limits"] = [
        {name: _random_limits(rng, name, size) for name in own if isinstance(name, Limits)} for own in active
    ]
    shuffled = ([names[place] for place in rng.permutation(len(names))] for _ in firsts)
    settings["order"] = [
        tuple(dict.fromkeys([*first, *rest])) for first, rest in zip(firsts, shuffled, strict=True)
    ]
    return settings


@functools.cache
def random_call(seed, size, names, firsts, *, dtype=np.float32, source="key", reports=False, is_dynamic=True):
    """Inputs and settings. Calls that differ only in `seed` and in the cuts of `firsts` share a program.

    Args:
        seed: Of all random choices.
        size: The vocabulary's.
        names: The cuts, as they are listed.
        firsts: As `random_settings` takes them. If each is `names`, the kernel gets no `order`.
        dtype: Of the logits.
        source: The field of `Randomness`.
        reports: Whether to ask for every output. Without them a kernel may find a token and no kept set.
        is_dynamic: Whether some rows have a dynamic temperature.
    """
    rng, count = np.random.default_rng([seed, size]), len(firsts)
    values = rng.permutation(rows.logits(rng, count, size, dtype))
    settings = random_settings(rng, size, names, firsts, is_dynamic)
    if "xtc" in names:
        settings["xtc_spared_ids"][::3, 0] = values[::3].astype(np.float32).argmax(1)
    words = rng.integers(2**32, size=(count, 3), dtype=np.uint32)
    sources = {"key": words[:, :2], "vllm_words": words, "uniform": rng.random(count, np.float32)}
    inputs = DrawInputs(
        EditedLogits(np.pad(values, [(0, 0), (0, 3)], constant_values=np.nan)),
        np.zeros(count, np.int32),
        filters_of(settings, names),
        Randomness(**{source: sources[source]}),
        size,
    )
    if reports:
        query = RankingQuery(np.full(count, min(size, 3), np.int32), None, min(size, 3), True, True)
        wanted = rng.random(count) < 0.7
        inputs = inputs.replace(ranking=query, with_stats=True, with_kept=True, wants_surprise=wanted)
    return inputs, settings
