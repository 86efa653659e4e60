"""The stream is frozen: the golden tokens hold however they are computed. Never regenerate them."""

import contextlib
import dataclasses
import functools
import zlib

import jax
import numpy as np
import pytest

import jaxsample as js
from jaxsample._self_test import checks
from jaxsample._self_test.cases import Case, all_cases, made_up_logits
from jaxsample.reference import _arithmetic, _filters, _noise
from tests.implementations import NATIVE, preferred

pytestmark = pytest.mark.optimized

GOLDEN = checks.golden()
NAMES = [name for name in GOLDEN if name != "arithmetic"]
DRAW, SAMPLE = "draw, bfloat16", "sample, bfloat16, transforms"
SMALL = "sample, float32, inverse CDF"

cases = functools.cache(all_cases)


def some_rows(case, rows):
    logits, arguments = jax.tree.map(lambda x: np.asarray(x)[rows], (case.logits, case.arguments))
    return Case(case.function, logits, arguments)


@pytest.mark.slow
def test_the_reference_gives_them():
    assert {name: case.tokens(js.reference).tolist() for name, case in cases().items()} == {
        name: GOLDEN[name] for name in NAMES
    }


@pytest.mark.parametrize(
    ("name", "way"),
    [pytest.param(name, "native", marks=NATIVE.marks) for name in NAMES]
    + [pytest.param(name, "xla", marks=[] if name == DRAW else pytest.mark.slow) for name in NAMES],
)
def test_each_implementation_gives_them_in_any_order_of_rows(name, way):
    case, golden = cases()[name], np.array(GOLDEN[name])
    rows = np.random.default_rng(0).integers(len(golden), size=len(golden))
    with preferred(way):
        np.testing.assert_array_equal(case.tokens(), golden)
        np.testing.assert_array_equal(some_rows(case, rows).tokens(), golden[rows])


def test_a_request_alone_gives_them():
    assert [some_rows(cases()[SAMPLE], [row]).tokens().item() for row in range(48)] == GOLDEN[SAMPLE]


@pytest.mark.slow
@pytest.mark.each_jax
def test_they_hold_with_jit_disabled():
    case = cases()[DRAW]
    rows = np.flatnonzero((case.arguments["top_k"] == 0) & (case.arguments["top_p"] == 1))[:6]
    with jax.disable_jit():
        np.testing.assert_array_equal(some_rows(case, rows).tokens(), np.take(GOLDEN[DRAW], rows))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "way"), [(DRAW, "xla"), (SAMPLE, None)])
def test_they_hold_closed_over_and_behind_a_bfloat16_head(name, way):
    with preferred(way):
        assert checks.behind_a_head(cases()[name]).tolist() == GOLDEN[name]


def test_the_head_would_show_a_lost_rounding():
    hidden, weights = checks.head_for(cases()[DRAW].logits)
    unrounded = hidden.astype(np.float32) @ weights.astype(np.float32)
    assert dataclasses.replace(cases()[DRAW], logits=unrounded).tokens(js.reference).tolist() != GOLDEN[DRAW]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "way"), [(SAMPLE, "xla"), (SMALL, None)])
@pytest.mark.each_jax
def test_they_hold_under_jaxs_flags(name, way):
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.enable_x64(True))
        stack.enter_context(jax.default_prng_impl("rbg"))
        stack.enter_context(jax.threefry_partitionable(False))
        stack.enter_context(preferred(way))
        tokens = all_cases()[name].tokens()
    np.testing.assert_array_equal(tokens, np.int32(GOLDEN[name]), strict=True)


def test_the_bits_of_the_arithmetic_are_the_references_and_frozen():
    logits = made_up_logits(0, 2, 2**16)[1]
    seen = js.Tokens.from_lists([np.arange(2**16) // 3])
    params = js.SamplingParams(temperature=0, repetition_penalty=1.3, frequency_penalty=0.7)
    batch = js.compile_params([params], js.SamplerConfig(vocab_size=2**16))
    (logits,) = js.reference.process(logits[None], batch, seen, seen)
    depth = _filters.Filters(temperature=0.7).depth(logits)
    scores = depth + _arithmetic.log2(_noise.block_noise((1, 2))(np.arange(2**16)))
    arrays = scores, *np.int32(np.divmod(_arithmetic.mass(depth), 2**24)), logits
    assert [zlib.crc32(array.tobytes()) for array in arrays] == checks.checksums() == GOLDEN["arithmetic"]


@pytest.mark.each_jax
def test_seeds_and_children_have_streams_of_their_own():
    requests = js.SamplingParams(n=3, seed=7).children()
    requests += [js.SamplingParams(seed=seed) for seed in (8, 5, 5 + 2**32, -2, 2**32 - 2, 0)]
    batch, flat = js.compile_params(requests, js.SamplerConfig(vocab_size=50)), np.zeros((9, 50), np.float32)
    sequences = np.transpose([js.sample(flat, batch, position=step).tokens for step in range(20)])
    assert len(np.unique(sequences, axis=0)) == len(requests)
    for request, sequence in zip(requests, sequences, strict=True):
        keys = js.request_key(request.seed, np.arange(20), request.sample_index)
        np.testing.assert_array_equal(js.reference.draw(keys, np.zeros((20, 50))).tokens, sequence)
