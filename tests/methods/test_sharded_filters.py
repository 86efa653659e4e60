"""On a sharded vocabulary the methods keep their gradients."""

import jax
import numpy as np
import pytest
from jax import P

import jaxsample as js

pytestmark = pytest.mark.slow


def test_the_gradient_of_a_dynamic_temperature_is_the_unsharded_one():
    params = [js.SamplingParams(seed=0, top_n_sigma=2, dynatemp_range=0.5)] * 2
    batch = jax.device_get(js.compile_params(params, js.SamplerConfig(vocab_size=290)))
    logits = np.random.default_rng(0).gumbel(size=(2, 296)).astype(np.float32)
    gradient = jax.grad(lambda x: jax.nn.logsumexp(js.process(x, batch), axis=1).sum())
    expected = gradient(logits)
    with jax.set_mesh(jax.make_mesh((4,), ("v",))):
        actual = gradient(jax.device_put(logits, P(None, "v")))
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)
