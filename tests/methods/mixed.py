"""Seeded requests that mix the filters, dynamic temperature and mirostat."""

import jax
import numpy as np

import jaxsample as js
from jaxsample import processors

PIN = {"top_n_sigma", "dynatemp", "typical", "epsilon", "eta", "top_a", "xtc", "mirostat"}
EACH_METHOD = {
    "top_n_sigma": {"top_n_sigma": 1.5},
    "dynatemp": {"dynatemp_range": 0.6, "dynatemp_exponent": 0.5},
    "typical": {"typical_p": 0.6},
    "epsilon": {"epsilon_cutoff": 0.02},
    "eta": {"eta_cutoff": 0.1},
    "top_a": {"top_a": 0.3},
    "xtc": {"xtc_probability": 0.5, "xtc_threshold": 0.03},
    "mirostat": {"mirostat": 2, "mirostat_tau": 2.5},
}
PROCESSORS = [
    processors.TopNSigma(2.0),
    processors.DynamicTemperature(1.0, 0.7, 2.0),
    processors.Typical(0.8),
    processors.Epsilon(0.001),
    processors.Eta(0.01),
    processors.XTC(0.5, 0.05),
    processors.Mirostat(3.0, 0.3),
]
_CHOICES = {
    "temperature": [0.3, 0.7, 1.5, 2],
    "min_p": [1e-4, 0.05],
    "top_k": [1, 5, 50, 64, 65, 200],
    "top_p": [0.5, 0.95],
    "top_n_sigma": [0.5, 1, 2.5],
    "dynatemp_range": [0.3, 1, 100],
    "dynatemp_exponent": [0, 0.5, 2],
    "typical_p": [0.1, 0.5, 0.95],
    "epsilon_cutoff": [1e-4, 0.01, 0.9],
    "eta_cutoff": [1e-3, 0.2],
    "top_a": [0.05, 1],
    "xtc_probability": [0.5, 1],
    "xtc_threshold": [0, 0.005, 0.6],
    "mirostat": [2],
    "mirostat_tau": [0, 2, 8],
    "mirostat_eta": [0, 1],
}


def random_request(rng, **more):
    fields = {
        name: values[rng.integers(len(values))] for name, values in _CHOICES.items() if rng.random() < 0.35
    }
    if rng.random() < 0.1:
        fields |= {"temperature": 0, "dynatemp_range": 0}
    return js.SamplingParams(seed=int(rng.integers(2**40)), **fields | more)


def assert_same_result(actual, expected):
    """Tokens, statuses, kept sets and states are exact. Reported floats are close."""
    actual = jax.device_get(actual)
    for (path, own), other in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        if own.dtype.kind == "f" and path[0].name != "processor_state":
            np.testing.assert_allclose(own, other, 1e-4, 1e-4, err_msg=str(path))
        else:
            np.testing.assert_array_equal(own, other, err_msg=str(path))
