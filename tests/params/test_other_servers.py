"""The decoding methods, and the other settings of llama.cpp and Ollama, as their clients send them."""

import json
import math
import pickle
from pathlib import Path
from types import SimpleNamespace

import pytest

from jaxsample._core.errors import ParameterError
from jaxsample._params.sampling import SamplingParams
from tests.params.methods import METHODS

pytestmark = pytest.mark.filterwarnings("error")

SCHEMA = {"type": "integer"}
NO_LIMIT = {"max_tokens": None}
ALL_OFF = {
    "dynatemp_range": 0.0, "dynatemp_exponent": 1.0, "xtc_probability": 0.0, "xtc_threshold": 0.1,
    "typical_p": 1.0, "repeat_last_n": 64, "repeat_penalty": 1.0, "dry_multiplier": 0.0, "dry_base": 0,
    "dry_allowed_length": 2, "dry_penalty_last_n": -1, "mirostat": 0, "mirostat_tau": 5.0, "seed": -1,
    "mirostat_eta": 0.1, "adaptive_target": -0.01, "adaptive_decay": 0.9, "logit_bias": [], "n_probs": 0,
    "min_keep": 0, "grammar": "", "grammar_lazy": False, "grammar_triggers": [], "preserved_tokens": [],
    "n_keep": 0, "n_indent": 0, "t_max_predict_ms": -1, "post_sampling_probs": False, "id_slot": -1,
    "penalize_nl": False, "tfs_z": 1, "timings_per_token": True, "speculative.n_max": 16, "lora": [],
}  # fmt: skip


def test_the_methods_arrive_by_every_way():
    expected = SamplingParams(**METHODS)
    quoted = {
        name: json.dumps(value) for name, value in METHODS.items() if name != "dry_sequence_breaker_ids"
    }
    assert SamplingParams.from_request(json.dumps(METHODS | quoted)) == expected
    ollama = SamplingParams.from_request({"options": METHODS})
    assert ollama.clone(filter_order=None) == expected.clone(max_tokens=None)
    assert SamplingParams.from_optional(**METHODS) == expected
    assert SamplingParams.from_vllm(SimpleNamespace(temperature=1, **METHODS)) == expected
    assert json.loads(expected.to_json()) == {"version": 1} | METHODS


def test_a_pickle_from_before_the_methods_has_them_off():
    old = pickle.loads(Path(__file__).with_name("stored_0_1.pickle").read_bytes())
    assert old == SamplingParams(temperature=0.5, top_k=5, stop="END", seed=7)
    assert old.clone(mirostat=2).to_json() == old.to_json()[:-1] + ', "mirostat": 2}'


@pytest.mark.parametrize(
    ("body", "fields"),
    [
        (ALL_OFF, NO_LIMIT | {"penalty_last_n": 64}),
        (
            {"n_predict": 9, "max_tokens": 5, "n_cmpl": 2, "n_probs": 3},
            {"max_tokens": 9, "n": 2, "logprobs": 3},
        ),
        ({"n_predict": -1}, {"max_tokens": None}),
        (
            {"options": {"num_predict": "-2", "num_ctx": 8192, "seed": None}, "raw": True},
            {"max_tokens": None},
        ),
        (
            {"options": {"top_k": 4}, "top_k": "4", "keep_alive": "5m", "format": ""},
            {"top_k": 4, "max_tokens": None},
        ),
        ({"repeat_penalty": 1.1}, NO_LIMIT | {"repetition_penalty": 1.1, "penalty_last_n": 64}),
        (
            {"repeat_penalty": 1.1, "repetition_penalty": 1.1, "repeat_last_n": -1},
            NO_LIMIT | {"repetition_penalty": 1.1, "penalty_last_n": -1},
        ),
        (
            {"presence_penalty": 1, "repeat_last_n": 0},
            NO_LIMIT | {"presence_penalty": 1, "penalty_last_n": 0},
        ),
        (
            {"mirostat_mode": 2, "mirostat_ent": 3, "mirostat_lr": 0.2},
            {"mirostat": 2, "mirostat_tau": 3, "mirostat_eta": 0.2},
        ),
        (
            {"temp": 0.5, "typical": 0.9, "top_nsigma": 1, "dynatemp_exp": 2},
            {"temperature": 0.5, "typical_p": 0.9, "top_n_sigma": 1, "dynatemp_exponent": 2},
        ),
        ({"dry_sequence_breakers": '["\\n", "*"]'}, {"dry_sequence_breakers": ["\n", "*"]}),
        ({"logit_bias": [[3, 1.5], [4, False]]}, {"logit_bias": {3: 1.5, 4: -math.inf}}),
        ({"grammar": 'root ::= "a"'}, NO_LIMIT | {"structured_outputs": {"grammar": 'root ::= "a"'}}),
        ({"json_schema": SCHEMA, "grammar": ""}, NO_LIMIT | {"structured_outputs": {"json": SCHEMA}}),
        ({"format": SCHEMA}, NO_LIMIT | {"structured_outputs": {"json": SCHEMA}}),
        ({"format": "json"}, NO_LIMIT | {"structured_outputs": {"json_object": True}}),
    ],
)
def test_a_body_gives_these_fields_and_is_left_alone(body, fields):
    text = json.dumps(body)
    assert SamplingParams.from_request(body) == SamplingParams.from_request(text) == SamplingParams(**fields)
    assert json.dumps(body) == text


@pytest.mark.parametrize(
    ("body", "key", "words"),
    [
        ({"repeat_last_n": -2}, "repeat_last_n", "from -1"),
        (
            {"options": {"presence_penalty": 1, "penalize_newline": False}},
            "penalize_newline",
            "turn the penalties off",
        ),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "repeat_penalty", "contradicts"),
        ({"top_k": 4, "options": {"top_k": 5}}, "top_k", "contradicts"),
        ({"repeat_penalty": 0}, "repeat_penalty", "must be a number"),
        ({"mirostat_mode": 1}, "mirostat_mode", "Version 1 is not offered"),
        ({"n_predict": -3}, "n_predict", "must be an integer"),
        ({"n_cmpl": 2, "temp": 0}, "n_cmpl", "identical"),
        ({"dry_multiplier": 0.8, "dry_base": 0.5}, "dry_base", "[1, 1e6]"),
        ({"dry_sequence_breakers": "\n"}, "dry_sequence_breakers", "must be a list"),
        ({"dry_sequence_breakers": ["a"] * 1025}, "dry_sequence_breakers", "up to 1024"),
        ({"logit_bias": [[1.5, 1]]}, "logit_bias", "token ids"),
        ({"samplers": ["top_k", "infill"]}, "samplers", "'infill'"),
        ({"adaptive_target": 0.5}, "adaptive_target", "set it to -1"),
        ({"min_keep": 5}, "min_keep", "not offered"),
        ({"grammar_lazy": True}, "grammar_lazy", "set it to false"),
        ({"top_h": 0.4}, "top_h", "not offered. Remove it."),
        ({"options": {"xtc_probabilty": 1}}, "xtc_probabilty", "Did you mean xtc_probability?"),
        ({"options": "fast"}, "options", "must be an object"),
        ({"format": "yaml"}, "format", "JSON schema"),
        ({"grammar": 'root ::= "a"', "json_schema": SCHEMA}, "json_schema", "contradicts"),
    ],
)
def test_what_has_another_meaning_is_refused_by_its_own_name(body, key, words):
    with pytest.raises(ParameterError) as refusal:
        SamplingParams.from_request(body)
    assert refusal.value.parameter == key and words in str(refusal.value)


@pytest.mark.parametrize(
    ("body", "limit"),
    [
        (
            {"prompt": "Hi", "max_tokens": -1, "reasoning_in_content": False, "speculative.types": "none"},
            None,
        ),
        ({"prompt": "Hi", "max_tokens": -1, "n_predict": 9}, 9),
        ({"prompt": "Hi", "max_tokens": 5, "n_predict": 9}, 9),
        ({"prompt": "Hi", "options": {"temperature": 0.5}}, None),
        ({"prompt": "Hi", "temperature": 0.5}, 16),
    ],
)
def test_the_limit_on_tokens_is_that_of_the_server_that_the_body_is_for(body, limit):
    assert SamplingParams.from_request(body).max_tokens == limit
