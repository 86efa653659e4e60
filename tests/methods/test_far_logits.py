"""A logit that is far below the greatest has no more say in a method than a masked one."""

import jax
import numpy as np
import pytest
from jax import P

import jaxsample as js
from jaxsample import processors
from tests.implementations import NATIVE, preferred

SIZE = 2000
CONFIG = js.SamplerConfig(vocab_size=SIZE)
PEAKED = np.random.default_rng(0).normal(size=SIZE).astype(np.float32)
PEAKED[[10, 700, 1999]] = 12, 11.8, 11.5

# Some ids, and the logit that rules them out.
FAR = [
    ([3], -1e4),
    ([3], -1e9),
    ([3, 1500], np.finfo(np.float32).min),
    (range(20, 60), -100),
    (range(800, 1990), -1e9),
    (sorted({*range(SIZE)} - {10}), -1e9),
]
FIELDS = [
    {"top_n_sigma": 1},
    {"top_n_sigma": 1000},
    {"dynatemp_range": 0.9, "dynatemp_exponent": 0.3},
    {"xtc_probability": 1, "xtc_threshold": 0},
    {"typical_p": 0.9},
    {"eta_cutoff": 0.01},
    {"mirostat": 2},
]
LISTS = [
    {"logits_processors": [own]}
    for own in (processors.TopNSigma(1.0), processors.DynamicTemperature(1.0, 0.9), processors.XTC(1.0, 0.0))
]


def assert_as_if_masked(process, methods, config=CONFIG):
    far = np.tile(PEAKED, (len(FAR), 1))
    for row, (ids, logit) in zip(far, FAR, strict=True):
        row[list(ids)] = logit
    far = np.tile(far, (len(methods), 1))
    is_far = far <= -100
    requests = [js.SamplingParams(seed=1, **method) for method in methods for _ in FAR]
    batch = jax.device_get(js.compile_params(requests, config))
    expected = js.reference.process(np.where(is_far, -np.inf, far), batch, position=0)
    actual = np.asarray(process(far, batch, position=0))
    np.testing.assert_allclose(actual[~is_far], expected[~is_far], rtol=1e-6)
    np.testing.assert_allclose(actual, js.reference.process(far, batch, position=0), rtol=1e-6)


@pytest.mark.parametrize("way", [NATIVE, pytest.param("xla", marks=pytest.mark.slow)])
def test_each_method_treats_the_other_tokens_as_if_the_far_ones_were_masked(way):
    with preferred(way):
        assert_as_if_masked(js.process, FIELDS)


@pytest.mark.slow
def test_the_processors_do_so_too():
    assert_as_if_masked(js.process, LISTS)


@pytest.mark.slow
def test_a_shard_may_hold_only_far_logits():
    def process(logits, batch, position):
        sharded = jax.device_put(logits, P(None, "v"))
        return js.process(sharded, batch, position=position)

    with jax.set_mesh(jax.make_mesh((8,), ("v",))):
        assert_as_if_masked(process, FIELDS[:4])


@pytest.mark.parametrize(
    "fields",
    [{}, {"logit_bias": {3: -1e4}}, {"dry_multiplier": 0.8, "dry_sequence_breaker_ids": []}],
    ids=["plain", "bias", "dry"],
)
def test_a_bias_or_a_penalty_does_not_widen_top_n_sigma(fields):
    batch = js.compile_params([js.SamplingParams(seed=1, top_n_sigma=1, **fields)], CONFIG)
    history = js.Tokens.from_lists([[3] * 20])
    row = js.reference.process(PEAKED[None], batch, history, history)
    assert np.flatnonzero(np.isfinite(row)).tolist() == [10, 700, 1999]


@pytest.mark.parametrize("way", [NATIVE, pytest.param("xla", marks=pytest.mark.slow)])
def test_a_gap_of_96_is_the_last_that_counts(way):
    row = np.float32([0, -96, np.nextafter(np.float32(-96), np.float32(-97))])
    with preferred(way):
        assert processors.TopNSigma(100.0)(None, None, row).tolist() == [0, -96, -np.inf]


@pytest.mark.slow
def test_the_gradient_of_a_dynamic_temperature_leaves_far_logits_out():
    gradient = jax.grad(lambda row: processors.DynamicTemperature(1.0, 0.5)(None, None, row)[0])
    np.testing.assert_array_equal(*(gradient(np.float32([2, 1, 0, last])) for last in (-1e9, -np.inf)))
