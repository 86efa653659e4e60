"""On a sharded vocabulary the methods give the reference's tokens, and neither gather nor sort it."""

import re

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxsample as js
from tests import collectives
from tests.draw import rows
from tests.methods.mixed import PIN, assert_same_result, random_request
from tests.serving import traffic

pytestmark = pytest.mark.slow

# Four shards of 8,166 columns: none but the first begins with a block, and the last ends in padding.
ROWS, VOCAB_SIZE, WIDTH = 18, 32660, 32664
CONFIG = js.SamplerConfig(vocab_size=VOCAB_SIZE, vocab_axis="v", pin=PIN)


def test_mixed_requests_inside_a_shard_map():
    def sample(logits, batch, position, state):
        return js.sample(logits, batch, position=position, processor_state=state)

    def random_call():
        batch = js.compile_params([random_request(rng) for _ in range(ROWS)], CONFIG)
        logits = rows.logits(rng, ROWS, WIDTH)
        logits[:, VOCAB_SIZE:] = logits[rng.integers(ROWS), rng.integers(WIDTH)] = np.nan
        position, mu = np.full(ROWS, 3, np.int32), rng.uniform(0, 16, ROWS).astype(np.float32)
        return logits, jax.device_get(batch), position, js.ProcessorState(position, {"mirostat": mu})

    rng, mesh = np.random.default_rng(0), jax.make_mesh((2, 4), ("d", "v"), axis_types=(AxisType.Auto,) * 2)
    f = jax.shard_map(sample, mesh=mesh, in_specs=(P("d", "v"), *[P("d")] * 3), out_specs=P("d"))
    with traffic.unoptimized():
        program = jax.jit(f).lower(*random_call()).compile()
    for _ in range(4):
        logits, batch, position, state = random_call()
        expected = js.reference.sample(logits, batch, position=position, processor_state=state)
        assert_same_result(program(logits, batch, position, state), expected)

    text = program.as_text()
    assert 0 < collectives.carried_bytes(text) < 0.1 * (ROWS // 2) * WIDTH * 4
    sorted_sizes = [int(size) for size in re.findall(r",(\d+)\]\S*\)? sort\(", text)]
    assert sorted_sizes and max(sorted_sizes) < WIDTH // 4


def test_the_gradient_of_a_dynamic_temperature_is_the_unsharded_one():
    params = [js.SamplingParams(seed=0, top_n_sigma=2, dynatemp_range=0.5)] * 2
    batch = jax.device_get(js.compile_params(params, js.SamplerConfig(vocab_size=290)))
    logits = np.random.default_rng(0).gumbel(size=(2, 296)).astype(np.float32)
    gradient = jax.grad(lambda x: jax.nn.logsumexp(js.process(x, batch), axis=1).sum())
    expected = gradient(logits)
    with jax.set_mesh(jax.make_mesh((4,), ("v",))), traffic.unoptimized():
        actual = gradient(jax.device_put(logits, P(None, "v")))
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)
