"""Seeded rows of logits, of the kinds that break samplers, and settings to go with them."""

import numpy as np


def _masked(rng, size):
    row = np.full(size, -np.inf)
    ids = rng.integers(size, size=rng.choice([1, 3, 70, 300]))
    row[ids] = rng.normal(size=len(ids)).round(1)
    return row


def _clustered(rng, size):
    row = rng.normal(size=size)
    start = rng.integers(size)
    row[start : start + 200] += 9
    return row


KINDS = {
    "peaked": lambda rng, size: rng.gumbel(size=size) * rng.uniform(1, 3),
    "nearly flat": lambda rng, size: rng.normal(size=size) * 0.1 - 100,
    "flat": lambda rng, size: np.full(size, rng.normal()),
    "heavy ties": lambda rng, size: (rng.normal(size=size) * 2).round(),
    "mostly masked": _masked,
    "clustered": _clustered,
    "sorted": lambda rng, size: np.linspace(0, rng.choice([-30, 30]), size),
    "zeros": lambda rng, size: rng.choice([0.0, -0.0, 1e-40, -1e-40, 2e-38, 1e-20, 6e-8, -1.0], size),
    "extreme": lambda rng, size: rng.choice([-1, 1], size) * rng.choice([3.3e38, 1e30, 6e4, 1], size),
}


def logits(rng, count, size, dtype=np.float32):
    """`count` healthy rows, which take the kinds in turn."""
    kinds = list(KINDS.values())
    rows = np.array([kinds[index % len(kinds)](rng, size) for index in range(count)])
    largest = 6e4 if dtype == np.float16 else 3.3e38
    return np.where(rows == -np.inf, rows, rows.clip(-largest, largest)).astype(np.float32).astype(dtype)


def settings(rng, count, size):
    """One value of every setting for each row. Each filter is off in about half of them."""

    def sometimes(values, otherwise):
        return np.where(rng.random(count) < 0.5, rng.choice(values, count), otherwise)

    top_ks = [1, 2, 50, 63, 64, 65, 128, 129, size - 1, size, *rng.integers(size, size=5)]
    top_ps = [0, 0.25, 0.5, 0.8, 0.9, 0.95, 0.999, 1 - 2**-24, *rng.random(4)]
    return {
        "temperature": sometimes([0, 2**-60, 0.01, 0.6, 0.8, 1.3, 2, 50, 2**60], 1).astype(np.float32),
        "top_k": sometimes(top_ks, 0).astype(np.int32),
        "top_p": sometimes(top_ps, 1).astype(np.float32),
        "min_p": sometimes([0, 0, 1e-30, 1e-4, 0.02, 0.5, 1], 0).astype(np.float32),
    }


def keys(rng, count):
    return rng.integers(2**32, size=(count, 2), dtype=np.uint32)
