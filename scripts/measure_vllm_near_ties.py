"""Counts the draws in which `noise="vllm"` and vLLM's own float32 arithmetic, emulated in NumPy, differ.

python scripts/measure_vllm_near_ties.py
"""

import numpy as np

from jaxsample.reference._filters import Filters
from jaxsample.reference._noise import murmur3, vllm_noise

ROUNDS, DRAWS, VOCAB_SIZE = 2000, 10_000, 16
TEMPERATURE = np.float32(0.8)
NEAR = 1e-3  # Far more than either side's rounding, so no other draw can differ.


def vllm_scores(logits: np.ndarray, bits: np.ndarray) -> np.ndarray:
    """vLLM 0.35.0 takes `-ln(1 - u)` from eight terms of its series where `u` is under a quarter."""
    u = ((bits + 0.5) / 2**32).astype(np.float32)
    series = np.zeros_like(u)
    for power in range(8, 0, -1):
        series = u * (series + np.float32(1 / power))
    noise = np.where(u < 0.25, series, -np.log(np.maximum(1 - u, 2**-24)))
    return logits / TEMPERATURE - np.log(noise)


def main() -> None:
    rng, settings = np.random.default_rng(0), Filters(temperature=TEMPERATURE.item())
    leads = []
    for seed in range(ROUNDS):
        logits = rng.normal(20, 2, VOCAB_SIZE).astype(np.float32)
        scores = vllm_scores(logits, murmur3(seed, 0, np.arange(DRAWS)[:, None], np.arange(VOCAB_SIZE)))
        second, first = np.sort(scores)[:, -2:].T
        for place in np.flatnonzero(first - second < NEAR):
            if settings.race(logits, vllm_noise(seed, int(place))) != scores[place].argmax():
                leads.append(first[place] - second[place])
    print(f"{len(leads)} of {ROUNDS * DRAWS:,} draws differ.")
    print(f"In those, vLLM's winner leads by at most {max(leads, default=0):.1e}.")


if __name__ == "__main__":
    main()
