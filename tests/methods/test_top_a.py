"""Top-a keeps the tokens with `p >= top_a * p_max ** 2`."""

import numpy as np
import pytest
import scipy.special

import jaxsample as js
from tests.implementations import EACH


@pytest.mark.parametrize("implementation", EACH)
def test_it_keeps_what_float64_arithmetic_keeps(implementation):
    rng, factors = np.random.default_rng(0), np.tile([0, 0.01, 0.2, 1], 4)
    logits = (rng.gumbel(size=(16, 300)) * rng.uniform(0.5, 3, (16, 1))).astype(np.float32)
    requests = [js.SamplingParams(seed=1, temperature=0.8, top_a=factor) for factor in factors]
    batch = js.compile_params(requests, js.SamplerConfig(vocab_size=300, implementation=implementation))
    p = scipy.special.softmax(logits.astype(np.float64) / 0.8, axis=1)
    expected = p >= factors[:, None] * p.max(1, keepdims=True) ** 2
    assert expected.sum(1)[:7].tolist() == [300, 20, 1, 1, 300, 7, 10]
    for module in (js, js.reference):
        np.testing.assert_array_equal(np.isfinite(module.process(logits, batch)), expected)
