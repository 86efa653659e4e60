"""The decoding methods of docs/methods-spec.md, on one row.

Each takes the logits or the depths of the tokens that are left, in order. A filter says which it keeps.
"""

import math

import numpy as np

from jaxsample.reference._arithmetic import (
    Floats,
    floats,
    guard,
    log2,
    mass,
    multiply,
    reciprocal,
    to_float,
    weight,
)


def total(depths: Floats) -> Floats:
    """The sum of `2**-depth`, which is the reciprocal of the first token's probability."""
    return multiply(to_float(mass(depths).sum()), 2.0**-40)


def mean_depth(depths: Floats) -> Floats:
    """The entropy in bits, less the first token's surprise."""
    near = depths[depths < 41]
    moments = (multiply(weight(near), near).astype(np.float64) * 2**40).astype(np.int64)
    return multiply(to_float(moments.sum()), reciprocal(to_float(mass(depths).sum())))


def num_unmasked(logits: Floats) -> int:
    """How many logits are within 96 of the first. The others count as masked."""
    with np.errstate(over="ignore"):
        return int((logits[0] - logits <= 96).sum())


def within_sigmas(logits: Floats, n: float) -> np.ndarray:
    gaps = logits[0] - logits[: num_unmasked(logits)]
    gaps = np.where(gaps < 2**-60, 0, gaps).astype(np.float64)
    steps = np.ldexp(gaps, 20 - math.frexp(gaps.max())[1]).astype(np.int64)
    count, sigmas = floats(len(steps)), floats(min(n, 2**20))
    mean = int(multiply(to_float(steps.sum()), reciprocal(count)) + np.float32(0.5))
    limit = multiply(multiply(sigmas, sigmas), to_float(((steps - mean) ** 2).sum()))
    is_near = multiply(multiply(floats(steps), floats(steps)), count) <= limit
    return np.pad(is_near, (0, len(logits) - len(steps)))


def dynamic_temperature(
    logits: Floats, depths: Floats, temperature: float, spread: float, exponent: float
) -> float:
    """From the depths at temperature 1."""
    if (count := num_unmasked(logits)) == 1:
        return temperature
    entropy = guard(log2(total(depths)) + mean_depth(depths))
    ratio = np.minimum(multiply(entropy, reciprocal(log2(floats(count)))), np.float32(1))
    if ratio > 0:
        depth = floats(multiply(-log2(ratio), floats(min(exponent, 2**60))))
        power = weight(depth) if depth < 41 else np.float32(0)
    else:
        power = np.float32(exponent == 0)
    centre, half = floats(temperature), floats(min(spread, 2**60))
    low, high = guard(np.maximum(floats(centre - half), np.float32(0))), guard(centre + half)
    return float(np.clip(low + multiply(high - low, power), 2**-60, 2**60))


def nucleus(depths: Floats, share: float) -> np.ndarray:
    """Keeps the fewest first tokens that have a share of the mass."""
    masses = mass(depths)
    before = (np.cumsum(masses) - masses).astype(object)
    limit = max((math.floor(share * 2**24) - 1) * int(masses.sum()), 1)
    return (before * 2**24 < limit).astype(bool)


def typical(depths: Floats, ids: np.ndarray, share: float) -> np.ndarray:
    nearest = np.lexsort((ids, np.abs(depths - mean_depth(depths))))
    return nucleus(depths[nearest], share)[np.argsort(nearest)]


def epsilon(depths: Floats, cutoff: float) -> np.ndarray:
    return _no_deeper(depths, _depth_of(cutoff, depths))


def eta(depths: Floats, cutoff: float) -> np.ndarray:
    by_entropy = multiply(-log2(floats(cutoff)), 0.5) + mean_depth(depths)
    return _no_deeper(depths, np.maximum(_depth_of(cutoff, depths), by_entropy))


def top_a(depths: Floats, factor: float) -> np.ndarray:
    return _no_deeper(depths, -log2(floats(factor)) + log2(total(depths)))


def xtc(logits: Floats, depths: Floats, threshold: float) -> np.ndarray:
    if threshold > 0.5:
        return np.ones(len(depths), bool)
    num_choices = (depths <= _depth_of(threshold, depths)).sum() if threshold > 0 else len(depths)
    return np.arange(len(depths)) >= min(num_choices, num_unmasked(logits)) - 1


def mirostat(depths: Floats, mu: float) -> np.ndarray:
    return _no_deeper(depths, floats(mu) - log2(total(depths)))


def next_mu(mu: Floats, surprise: Floats, tau: Floats, rate: Floats) -> Floats:
    """Mirostat's state after a token. One that was not kept has an infinite surprise, and changes nothing."""
    if surprise == np.inf:
        return floats(mu)
    with np.errstate(over="ignore", invalid="ignore"):
        return floats(floats(mu) - floats(multiply(floats(rate), floats(surprise - floats(tau)))))


def _depth_of(probability: float, depths: Floats) -> Floats:
    return -log2(multiply(floats(probability), total(depths)))


def _no_deeper(depths: Floats, limit: Floats) -> np.ndarray:
    return (depths <= limit) | (np.arange(len(depths)) == 0)
