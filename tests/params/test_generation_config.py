import json
import math

import pytest

import jaxsample as js
from jaxsample._core.errors import ParameterError
from jaxsample._params.admission import resolve
from jaxsample._params.config import SamplerConfig
from jaxsample._params.sampling import SamplingParams
from jaxsample._requests.generation_config import eos_token_ids
from tests.params.methods import METHODS

pytestmark = pytest.mark.filterwarnings("error")

MODEL_DEFAULTS = {
    "eos_token_id": [2, 7],
    "temperature": 0.6,
    "top_k": None,
    "top_p": 0.9,
    "max_new_tokens": 99,
}


def test_an_explicit_value_beats_the_default_of_the_model_and_a_null_does_not():
    given = {"temperature": 0, "top_p": None}
    for build in (
        SamplingParams.from_request,
        lambda fields, **more: SamplingParams.from_optional(**fields, **more),
    ):
        assert build(given, generation_config=MODEL_DEFAULTS) == SamplingParams(temperature=0, max_tokens=99)
        params = build({"top_p": None, "max_tokens": None}, generation_config=MODEL_DEFAULTS)
        assert params == SamplingParams(temperature=0.6, top_p=0.9, max_tokens=99)


def test_a_model_that_does_not_sample_defaults_to_greedy():
    assert (
        SamplingParams.from_request(
            {}, generation_config={"do_sample": False, "temperature": 0.6}
        ).temperature
        == 0
    )


def test_a_bad_default_is_blamed_on_the_generation_config():
    with pytest.raises(ParameterError, match=r"^generation_config\.top_p=7 must be"):
        SamplingParams.from_request({}, generation_config={"top_p": 7})


@pytest.mark.parametrize(("value", "ids"), [([2, 7], (2, 7)), (7, (7,)), (0, (0,)), ("7", (7,)), (None, ())])
def test_eos_ids_may_be_a_list_a_bare_id_or_null(value, ids):
    assert eos_token_ids({"eos_token_id": value}) == ids


@pytest.mark.parametrize(
    ("model", "given", "fields"),
    [
        ({"suppress_tokens": [5, 6]}, {}, {"bad_words_token_ids": [[5], [6]]}),
        ({"suppress_tokens": [5]}, {"bad_words_token_ids": [[1, 2]]}, {"bad_words_token_ids": [[1, 2], [5]]}),
        ({"suppress_tokens": [5]}, {"trace_decode_token_ids": [5]}, {}),
        ({"bad_words_ids": [[3, 4], [2]], "eos_token_id": 2}, {}, {"bad_words_token_ids": [[3, 4]]}),
        ({"stop_strings": "END"}, {"stop": "x"}, {"stop": ["x", "END"]}),
        (METHODS, {}, METHODS),
        ({"typical_p": 0.9, "no_repeat_ngram_size": 3}, {"no_repeat_ngram_size": 0}, {"typical_p": 0.9}),
        ({"dynatemp_range": 0.5, "eta_cutoff": 0.1}, {"temperature": 0}, {}),
        ({"dynatemp_range": 0.5, "do_sample": False}, {}, {"temperature": 0}),
        ({"dry_sequence_breakers": ["a"]}, {"dry_sequence_breaker_ids": []}, {}),
        ({"min_new_tokens": 3}, {}, {"min_tokens": 3}),
        ({"min_new_tokens": 3}, {"min_tokens": 0}, {}),
        ({"min_new_tokens": 30}, {"max_tokens": 4}, {"min_tokens": 4}),
        ({"skip_special_tokens": False}, {}, {"skip_special_tokens": False}),
        ({"skip_special_tokens": False}, {"skip_special_tokens": True}, {}),
        (
            {"sequence_bias": [[[1], 2], [[3], -500.0]]},
            {"logit_bias": {1: 5}},
            {"logit_bias": {1: 5, 3: -500}},
        ),
        ({"sequence_bias": [[[1, 2], -math.inf]]}, {}, {"bad_words_token_ids": [[1, 2]]}),
        (
            {"sequence_bias": {"(5,)": -2, "(6, 7)": -math.inf}},
            {},
            {"logit_bias": {5: -2}, "bad_words_token_ids": [[6, 7]]},
        ),
        (
            {"do_sample": False, "top_k": 5, "temperature": 0.6},
            {"top_p": 0.5},
            {"top_k": 5, "temperature": 0.6},
        ),
        (
            {"repeat_penalty": 1.1, "stop_token_ids": [4]},
            {},
            {"repetition_penalty": 1.1, "stop_token_ids": [4]},
        ),
        ({"max_tokens": 5, "max_new_tokens": 7, "max_length": 4096}, {}, {"max_tokens": 7}),
        ({"thinking_token_budget": 5, "top_p": 0}, {"thinking_token_budget": -1, "top_p": 0.5}, {}),
        ({"num_beams": 4, "penalty_alpha": 0.6}, {"temperature": 0}, {}),
        ({"do_sample": True, "penalty_alpha": 0.6, "length_penalty": 2.0, "early_stopping": True}, {}, {}),
        ({"min_length": 1, "user_token_id": 195, "remove_invalid_values": True}, {}, {}),
        ({"do_sample": False, "top_k": 5}, {"temperature": 0.5}, {"top_k": 5}),
        ({"num_beams": 1, "typical_p": 1.0, "max_length": 20, "begin_suppress_tokens": []}, {}, {}),
        ({"_from_model_config": True, "pad_token_id": 0, "use_cache": False, "suppress_tokens": []}, {}, {}),
    ],
)
def test_the_keys_of_a_model_take_effect(model, given, fields):
    expected = SamplingParams(**given | fields)
    assert SamplingParams.from_request(given, generation_config=json.dumps(model)) == expected
    assert SamplingParams.from_optional(**given, generation_config=model) == expected


@pytest.mark.parametrize("model", [{"do_sample": False}, {"temperature": 0}, {"do_sample": False, "temp": 0}])
@pytest.mark.parametrize(
    ("name", "value"),
    {
        "top_p": 0.5, "top_k": 3, "min_p": 0.1, "top_n_sigma": 1.0, "typical_p": 0.9, "epsilon_cutoff": 0.1,
        "eta_cutoff": 0.1, "xtc_probability": 0.5, "mirostat": 2, "dynatemp_range": 0.5, "n": 2,
        "watermarking": True,
    }.items(),
)  # fmt: skip
def test_a_request_that_needs_sampling_samples_though_the_model_is_greedy(model, name, value):
    expected = SamplingParams(**{name: value})
    for body in ({name: value}, {name: str(value)}, {"vllm_xargs": {name: value}}):
        assert SamplingParams.from_request(body, generation_config=model) == expected
    assert SamplingParams.from_optional(**{name: value}, generation_config=model) == expected


@pytest.mark.parametrize(
    ("body", "temperature"),
    [
        ({"do_sample": True}, 0.6),
        ({"options": {"typical": 0.5}}, 0.6),
        ({"top_p": 1, "top_k": -1, "min_p": 0, "n": 1, "top_n_sigma": -1, "watermarking": False}, 0),
        ({"seed": 1, "repetition_penalty": 1.2, "no_repeat_ngram_size": 2, "mirostat_tau": 3}, 0),
        ({"temperature": 0, "top_p": 0.5}, 0),
    ],
)
def test_only_a_setting_that_greedy_decoding_would_drop_makes_a_request_sample(body, temperature):
    model = {"do_sample": False, "temperature": 0.6}
    assert SamplingParams.from_request(body, generation_config=model).temperature == temperature


@pytest.mark.parametrize(
    ("processor", "temperature"),
    [
        (js.processors.TopP(0.5), 1),
        (js.processors.Mirostat(), 1),
        (js.chain(js.processors.NoRepeatNGram(2), js.chain(js.processors.Temperature(0.5))), 1),
        (js.chain(js.processors.RepetitionPenalty(1.5), js.on_host(lambda output, logits: logits)), 0),
        (lambda output, logits: logits, 0),
    ],
)
def test_a_filter_that_is_listed_as_a_processor_asks_to_sample_too(processor, temperature):
    params = SamplingParams.from_optional(
        logits_processors=[processor], generation_config={"do_sample": False}
    )
    assert params.temperature == temperature


def test_a_request_can_turn_off_the_dry_of_a_model_as_llama_cpp_does():
    params = SamplingParams.from_request({"dry_base": 0}, generation_config={"dry_multiplier": 0.8})
    assert params.dry_multiplier == 0


@pytest.mark.parametrize(
    ("key", "value"),
    {
        "begin_suppress_tokens": [5], "forced_bos_token_id": 0, "forced_eos_token_id": 2, "min_length": 5,
        "encoder_no_repeat_ngram_size": 3, "top_h": 0.4, "penalty_alpha": 0.6, "num_beams": 4,
        "guidance_scale": 3, "watermarking_config": {"bias": 2}, "exponential_decay_length_penalty": [5, 1.1],
        "sequence_bias": [[[1, 2], 3.0]], "suppress_tokens": "all", "bad_words_ids": [[]], "tfs": 0.2,
        "force_words_ids": [[4]], "dola_layers": "high", "token_healing": True,
    }.items(),
)  # fmt: skip
def test_a_key_that_would_change_tokens_and_cannot_take_effect_is_refused(key, value):
    with pytest.raises(ParameterError, match=rf"^generation_config\.{key}="):
        SamplingParams.from_request({}, generation_config={key: value})
    assert eos_token_ids({key: value, "eos_token_id": 2}) == (2,)  # So the model's files still load.


@pytest.mark.parametrize(
    ("key", "value"),
    {
        "max_length": 4096,
        "num_return_sequences": 2,
        "max_time": 9,
        "seed": 1,
        "chat_format": "chatml",
    }.items(),
)
def test_another_unused_key_warns_by_name_at_the_line_of_the_caller(key, value):
    with pytest.warns(UserWarning, match=rf"^generation_config\.{key} is not applied") as warned:
        assert SamplingParams.from_request({}, generation_config={key: value}) == SamplingParams()
    assert [warning.filename for warning in warned] == [__file__]


def test_a_refusal_that_the_model_causes_says_so():
    for body, model, message in [
        ({"min_tokens": 9}, {"max_new_tokens": 5}, r"^min_tokens=9 .* generation_config"),
        ({"detokenize": False}, {"stop_strings": ["END"]}, r"^generation_config\.stop_strings=.*detokenize"),
        ({}, {"top_h": 0.4, "token_healing": True}, r"^generation_config\.top_h=.* token_healing"),
    ]:
        with pytest.raises(ParameterError, match=message):
            SamplingParams.from_request(body, generation_config=model)
    params = SamplingParams.from_request({}, generation_config={"suppress_tokens": [50]})
    with pytest.raises(ParameterError, match=r"^generation_config=.* holds the id 50"):
        resolve(params, SamplerConfig(vocab_size=10))
