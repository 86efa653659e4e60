"""The reference against float64 code that shares nothing with it, and `process` against the reference."""

import ast
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from jaxsample._stages.registry import STAGES
from jaxsample.reference import _request
from tests import conformance
from tests.draw import rows
from tests.implementations import EACH, preferred

pytestmark = pytest.mark.optimized


def probabilities(logits, temperature=1.0, min_p=0.0, top_k=0, top_p=1.0):
    """The textbook filters in float64."""
    logits = np.float64(logits)
    order = np.lexsort((np.arange(len(logits)), -logits))
    weights = np.exp((logits[order] - logits.max()) / temperature)
    is_kept = (logits[order] > -np.inf) & (weights >= min_p)
    is_kept[top_k or len(logits) :] = False
    weights = weights * is_kept
    if top_p < 1:
        is_kept[1:] &= np.cumsum(weights)[:-1] < top_p * weights.sum()
    result = np.full(len(logits), np.nan)  # NaN where a token is not kept.
    result[order[is_kept]] = weights[is_kept] / weights[is_kept].sum()
    return result


def assert_fits(tokens, expected):
    """Pearson's test at about 1e-4. Neighbouring ids are pooled until each cell expects 20 draws."""
    assert not np.isnan(expected[tokens]).any()
    expected = np.nan_to_num(expected) * len(tokens)
    cells = np.unique(np.minimum(np.cumsum(expected), len(tokens) - 20) // 20, return_inverse=True)[1]
    observed, expected = np.bincount(cells[tokens], minlength=cells.max() + 1), np.bincount(cells, expected)
    observed, expected = observed[expected > 0], expected[expected > 0]
    freedom = len(expected) - 1
    ratio = ((observed - expected) ** 2 / expected).sum() / freedom
    assert ratio ** (1 / 3) < 1 - 2 / (9 * freedom) + 3.7 * math.sqrt(
        2 / (9 * freedom)
    )  # Wilson and Hilferty


def admissible(rng, count, size):
    """Each row's settings, in the ranges that a request may have."""
    settings = rows.settings(rng, count, size)
    settings["temperature"], settings["top_p"] = (
        settings["temperature"].clip(0.02, 2),
        settings["top_p"].clip(1e-9),
    )
    return [{name: values[row].item() for name, values in settings.items()} for row in range(count)]


def kept_in_float64(logits, slack, temperature, min_p, top_k, top_p):
    """The kept set, with the borders of min-p and top-p moved outward by `slack`."""
    min_p, top_p = min(min_p * (1 - 10 * slack), 1), top_p + slack if top_p < 1 else 1
    return ~np.isnan(probabilities(logits, temperature, min_p, top_k, top_p))


@pytest.mark.parametrize("size", [1, 7, 1000, 50_000])
def test_kept_sets_are_those_of_float64_away_from_the_borders(size):
    rng = np.random.default_rng(size)
    logits, settings = rows.logits(rng, 45, size), admissible(rng, 45, size)
    logits = np.where(np.abs(logits) < 2**-126, 0, logits / np.where(np.abs(logits) > 1e30, 1e3, 1)).astype(
        "f4"
    )
    requests = [js.SamplingParams(seed=0, **fields) for fields in settings]
    processed = js.reference.process(logits, js.compile_params(requests, js.SamplerConfig(vocab_size=size)))
    for row, kept, fields in zip(logits, processed > -np.inf, settings, strict=True):
        assert (kept >= kept_in_float64(row, -1e-5, **fields)).all(), fields
        assert (kept <= kept_in_float64(row, 1e-5, **fields)).all(), fields


LOGITS = np.float32(np.random.default_rng(0).normal(size=300) * 1.5)


@pytest.mark.slow
@pytest.mark.parametrize("by_uniforms", [False, True])
@pytest.mark.parametrize("given", [{}, {"temperature": 1.7, "min_p": 0.05, "top_k": 100, "top_p": 0.8}])
def test_frequencies_are_those_of_float64(given, by_uniforms):
    count, key = 2000, None if by_uniforms else np.uint32([1, 2])
    uniforms = np.random.default_rng(1).random(count) if by_uniforms else None
    tokens = js.reference.draw(key, np.tile(LOGITS, (count, 1)), uniforms=uniforms, **given).tokens
    assert_fits(tokens, probabilities(LOGITS, **given))
    with pytest.raises(AssertionError):
        assert_fits(tokens, probabilities(LOGITS * 1.25, **given))


@pytest.mark.slow
def test_the_frequencies_of_many_fast_draws_are_those_of_float64():
    keys = js.request_key(7, np.arange(200_000))
    tokens = np.asarray(js.draw(keys, np.tile(LOGITS[:140], (len(keys), 1)), temperature=0.8).tokens)
    assert_fits(tokens, probabilities(LOGITS[:140], 0.8))
    assert_fits(tokens[1:][tokens[:-1] == LOGITS[:140].argmax()], probabilities(LOGITS[:140], 0.8))
    with pytest.raises(AssertionError):
        assert_fits(tokens, probabilities(LOGITS[:140], 0.82))


@pytest.mark.slow
def test_the_far_tail_gets_its_share():
    logits = np.append(np.float32(0), np.full(150_015, -18, np.float32))
    table, keys = jnp.tile(logits, (50, 1)), js.request_key(3, np.arange(20_000))
    tokens = np.ravel(jax.lax.map(lambda keys: js.draw(keys, table).tokens, keys.reshape(-1, 50)))
    expected = len(tokens) * (1 - probabilities(logits)[0])
    assert abs((tokens > 0).sum() - expected) < 3.5 * math.sqrt(expected)
    some = np.flatnonzero(tokens)[:5]
    np.testing.assert_array_equal(js.reference.draw(keys[some], table[:5]).tokens, tokens[some])


def test_the_reference_repeats_vllms_watermarked_runs():
    for case in conformance.load("watermark")["generate"]:
        settings = {k: v for k, v in case["config"].items() if k != "allow_target_only_watermarking"}
        table, ids = np.float32(case["logits_table"]), case["expect"]["output_ids"]
        config = js.SamplerConfig(vocab_size=table.shape[1], noise="vllm", watermark=settings)
        batch = js.compile_params([js.SamplingParams(**case["params"])] * len(ids), config)
        prompt = js.Tokens.from_lists([case["prompt_ids"]] * len(ids))
        output = js.Tokens.from_lists([ids[:step] for step in range(len(ids))])
        logits = table[np.array([case["prompt_ids"][-1], *ids[:-1]]) % 4]
        assert js.reference.sample(logits, batch, prompt, output).tokens.tolist() == ids, case["id"]


@pytest.mark.slow
@pytest.mark.parametrize("name", EACH)
def test_process_keeps_the_references_tokens(name):
    rng, count, size = np.random.default_rng(1), 27, 150_001
    config = js.SamplerConfig(vocab_size=size)
    for _ in range(2):
        requests = [js.SamplingParams(seed=0, **fields) for fields in admissible(rng, count, size)]
        batch = js.compile_params([*requests[:-1], None], config)
        logits = rows.logits(rng, count, size + 7)
        logits[np.abs(logits) > 1e30] /= 1000  # They would overflow on division by the temperature.
        logits[0], logits[1, -8], logits[2, -7] = -np.inf, np.nan, np.nan
        with preferred(name):
            actual = js.process(logits, batch)
        np.testing.assert_allclose(actual, js.reference.process(logits, batch), rtol=3e-7, atol=2**-125)


@pytest.mark.slow
def test_the_filters_as_processors_have_the_references_bits():
    filters = js.processors
    # Admission refuses values outside a field's range, so these are written into the batch afterwards.
    outside = {0.125: 2.0**61, 0.25: np.inf, 0.375: np.nan, 0.5: 3.0, 0.625: 2.0}
    lists = [[filters.Temperature(value)] for value in (0.0, 0.7, 1.0, 0.125, 0.25, 0.375)]
    lists += [[filters.TopP(0.9), filters.Temperature(0.5), filters.MinP(x)] for x in (0.0, 0.3, 0.625)]
    requests = [js.SamplingParams(temperature=0, logits_processors=own) for own in lists]
    batch = js.compile_params(requests, js.SamplerConfig(vocab_size=len(LOGITS)))
    for old, new in outside.items():
        batch = jax.tree.map(lambda x, a=old, b=new: np.where(x == a, b, x).astype(x.dtype), batch)
    logits = np.tile(LOGITS, (len(lists), 1))
    actual = js.process(logits, batch)
    np.testing.assert_array_equal(actual, js.reference.process(logits, batch))
    assert np.isnan(actual).all(1).tolist() == [False] * 3 + [True] * 3 + [False] * 3


def test_the_reference_has_every_stage():
    editing = [
        field for field, stage in STAGES.items() if hasattr(stage, "edits") or field == "logits_processors"
    ]
    assert editing == list(_request.STAGES)


def test_the_reference_takes_no_arithmetic_from_the_library():
    """It may share types, errors and the classes that hold values. Two files read a batch's own layout."""
    shared = {"errors", "processor_state", "result", "status", "tokens"}
    allowed = {"jaxsample", "jaxsample.processors", "jaxsample._params.config", "jaxsample._sampler.batch"}
    allowed |= {f"jaxsample._core.{name}" for name in shared}
    for path in Path(js.reference.__file__).parent.glob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text("utf-8")))
        modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
        others = {name for name in modules - allowed if name.startswith("jaxsample._")}
        if path.name == "_user_list.py":  # It runs users' own code, which needs JAX's keys.
            others = {
                name for name in others if not name.startswith(("jaxsample._stages", "jaxsample._core.keys"))
            }
        assert not others, path.name
