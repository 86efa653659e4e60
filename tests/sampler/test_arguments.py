"""Arguments as callers really pass them give the clean result, or a refusal that names the cause."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from jaxsample import SamplingParams, Tokens
from tests.sampler import shared

CONFIG = js.SamplerConfig(vocab_size=40, eos_token_ids=[0], thinking=js.ThinkingMarkers([1], [2]))
GREEDY = SamplingParams(temperature=0)
LOGITS, HISTORY = np.zeros((2, 40), np.float32), Tokens.from_lists([[1], [2]])


def refused(f, *args, **kwargs):
    with pytest.raises(js.ParameterError) as refusal:
        f(*args, **kwargs)
    return refusal.value.parameter


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.tolist(),
        lambda x: tuple(x),
        lambda x: x.astype(np.float64 if x.dtype.kind == "f" else np.int64),
        np.asfortranarray,
        lambda x: list(jnp.asarray(x)),
    ],
    ids=["lists", "tuples of rows", "64 bits", "column-major", "lists of device rows"],
)
def test_any_form_of_an_array_gives_the_same_result(convert):
    rows = np.random.default_rng(0).normal(size=(8, 40))
    requests = [{"repetition_penalty": 2, "logprobs": 3}] * 8
    call = shared.arguments(requests, rows, [[1, 2]] * 8, [[3, 31]] * 8, [range(1, 35)] * 8)
    batch = call.pop("batch")
    converted = jax.tree.map(lambda leaf: convert(np.asarray(leaf)), call)
    shared.assert_same(js.sample(batch=batch, **converted), js.sample(batch=batch, **call))


def test_lists_work_under_the_callers_jit():
    batch = js.compile_params([SamplingParams(temperature=0, min_tokens=1)] * 2, CONFIG)
    assert jax.jit(js.sample)(LOGITS.tolist(), batch, position=[0, 1]).tokens.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("logits", None),
        ("logits", LOGITS[0]),
        ("logits", LOGITS[:1]),
        ("logits", LOGITS[:, :39]),
        ("logits", LOGITS[:, None]),
        ("logits", LOGITS.T),
        ("logits", LOGITS.astype(np.int32)),
        ("logits", [[0.0] * 40, [0.0]]),
        ("logits", {"logits": LOGITS}),
        ("batch", GREEDY),
        ("batch", [GREEDY, GREEDY]),
        ("prompt", [[1, 2], [3]]),
        ("prompt", np.ones((2, 4), np.int32)),
        ("prompt", jax.random.key(0)),
        ("output", Tokens.from_lists([[1]])),
        ("output", Tokens(np.ones(2, np.int32), np.int32(2))),
        ("output", Tokens(np.ones((2, 4), np.int32), 4)),
        ("output", Tokens(np.ones((2, 4)), np.ones(2, np.int32))),
        ("output", Tokens([[1, 2], [3]], [2, 1])),
        ("position", 1.0),
        ("position", [1, 2, 3]),
        ("position", "1"),
        ("position", 2**32 + 1),
        ("position", np.full(2, 2**32 + 1)),
        ("grammar_mask", np.ones((2, 40), bool)),
        ("grammar_mask", np.ones((2, 40), np.int32)),
        ("grammar_mask", np.ones((2, 2), np.float32)),
        ("grammar_mask", np.ones((2, 1), np.int32)),
        ("grammar_mask", np.ones((1, 2), np.int32)),
        ("grammar_mask", np.ones(2, np.int32)),
        ("grammar_mask", -1),
        ("uniforms", np.ones((2, 40))),
        ("uniforms", jax.random.key(0)),
    ],
)
def test_a_wrong_argument_is_refused_by_name(name, value):
    call = {"logits": LOGITS, "batch": js.compile_params([GREEDY] * 2, CONFIG), name: value}
    assert refused(js.sample, **call) == name
    if name != "uniforms":
        assert refused(js.process, **call) == name


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("params", {"params": GREEDY}),
        ("params", {"params": [{"temperature": 0}]}),
        ("params", {"params": [SamplingParams(n=2).children()]}),
        ("params", {"params": CONFIG, "config": [GREEDY]}),
        ("config", {"config": 40}),
        ("config", {"params": [None], "config": {"vocab_size": 40}}),
        ("key", {"key": None}),
        ("key", {"key": 42}),
        ("key", {"key": np.random.default_rng(0)}),
        ("key", {"key": jax.random.split(jax.random.key(0), 3)}),
        ("bad_words", {"params": [SamplingParams(bad_words=["a"])]}),
        ("logit_bias", {"params": [SamplingParams(logit_bias={40: 1})]}),
        ("watermarking", {"params": [SamplingParams(watermarking=True)]}),
    ],
)
def test_what_cannot_be_compiled_is_refused_by_name(name, changes):
    call = {"params": [SamplingParams(), None], "config": CONFIG, "key": jax.random.key(0)}
    assert refused(js.compile_params, **call | changes) == name


@pytest.mark.parametrize(
    ("fields", "settings", "given", "missing"),
    [
        ({"temperature": 1}, {}, {"prompt": HISTORY}, "position"),
        ({}, {"pin": set()}, {}, "position"),
        ({"min_tokens": 1}, {}, {}, "position"),
        ({"trace_decode_token_ids": [1]}, {}, {}, "position"),
        ({"temperature": 1}, {"noise": "vllm"}, {"output": HISTORY}, "prompt"),
        ({"temperature": 1}, {"watermark": {"key": 1}}, {"position": 9}, "output"),
        ({"repetition_penalty": 2}, {}, {"output": HISTORY}, "prompt"),
        ({"thinking_token_budget": 2}, {}, {"output": HISTORY}, "prompt"),
        ({"frequency_penalty": 1}, {}, {"prompt": HISTORY, "position": 1}, "output"),
        ({"presence_penalty": 1}, {}, {"position": 1}, "output"),
        ({"bad_words_token_ids": [[1, 2]]}, {}, {"position": 1}, "output"),
        ({"logits_processors": [lambda output, logits: logits]}, {}, {}, "output"),
        ({"logits_processors": [lambda prompt, output, logits: logits]}, {}, {"output": HISTORY}, "prompt"),
    ],
)
def test_a_missing_history_or_position_is_refused_while_tracing(fields, settings, given, missing):
    batch = js.compile_params([GREEDY.clone(seed=0, **fields), None], CONFIG.clone(**settings))
    assert refused(jax.eval_shape, js.sample, LOGITS, batch, **given) == missing
