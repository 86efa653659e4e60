"""Seeded rows of logits, of the kinds that break samplers, and settings to go with them."""

import numpy as np

METHODS_OFF = {
    "top_n_sigma": 0,
    "dynatemp_range": 0,
    "dynatemp_exponent": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "xtc_threshold": np.inf,
    "mirostat_mu": np.inf,
}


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


def methods(rng, count):
    """The settings of the other decoding methods, as the draw takes them. Each is on in about a third."""
    choices = {
        "top_n_sigma": [-1, 1e-30, 0.5, 1, 2, 3.7, 1e30],
        "dynatemp_range": [1e-30, 0.3, 0.5, 1, 5, 1e30],
        "dynatemp_exponent": [0, 1e-30, 0.1, 0.5, 2, 60, 1e30],
        "typical_p": [0, 0.1, 0.25, 0.5, 0.9, 0.999, 1 - 2**-24, *rng.random(3)],
        "epsilon_cutoff": [1e-30, 1e-6, 3e-4, 0.01, 0.25, 0.9, 2],
        "eta_cutoff": [1e-30, 1e-6, 9e-4, 0.02, 0.3, 1],
        "xtc_threshold": [0, 1e-30, 1e-4, 0.003, 0.02, 0.1, 0.5, 0.6],
        "mirostat_mu": [-np.inf, -1, 0, 2, 5, 7.3, 10, 12, 50],
    }
    return {
        name: np.where(rng.random(count) < 0.35, rng.choice(values, count), METHODS_OFF[name]).astype(
            np.float32
        )
        for name, values in choices.items()
    }


def keys(rng, count):
    return rng.integers(2**32, size=(count, 2), dtype=np.uint32)
