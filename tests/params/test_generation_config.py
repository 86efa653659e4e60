import json
import math

import pytest

from jaxsample._params.admission import resolve
from jaxsample._params.config import SamplerConfig
from jaxsample._params.errors import ParameterError
from jaxsample._params.generation_config import eos_token_ids
from jaxsample._params.sampling import SamplingParams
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
        ({"do_sample": False, "top_k": 5}, {"top_p": 0.5}, {"temperature": 0}),
        ({"do_sample": False, "top_k": 5}, {"temperature": 0.5}, {"top_k": 5}),
        ({"num_beams": 1, "typical_p": 1.0, "max_length": 20, "begin_suppress_tokens": []}, {}, {}),
        ({"_from_model_config": True, "pad_token_id": 0, "use_cache": False, "suppress_tokens": []}, {}, {}),
    ],
)
def test_the_keys_of_a_model_take_effect(model, given, fields):
    expected = SamplingParams(**given | fields)
    assert SamplingParams.from_request(given, generation_config=json.dumps(model)) == expected
    assert SamplingParams.from_optional(**given, generation_config=model) == expected


@pytest.mark.parametrize(
    ("key", "value"),
    {
        "begin_suppress_tokens": [5], "forced_bos_token_id": 0, "forced_eos_token_id": 2, "max_length": 4096,
        "min_length": 5, "encoder_no_repeat_ngram_size": 3, "top_h": 0.4, "penalty_alpha": 0.6,
        "num_beams": 4, "num_return_sequences": 2, "guidance_scale": 3, "watermarking_config": {"bias": 2},
        "exponential_decay_length_penalty": [5, 1.1], "max_time": 9, "a_later_method": 0,
        "sequence_bias": [[[1, 2], 3.0]], "suppress_tokens": "all", "bad_words_ids": [[]],
        "repeat_penalty": 1.1,
    }.items(),
)  # fmt: skip
def test_a_key_that_cannot_take_effect_warns_by_name_at_the_line_of_the_caller(key, value):
    with pytest.warns(UserWarning, match=rf"^generation_config\.{key} is not applied") as warned:
        assert SamplingParams.from_request({}, generation_config={key: value}) == SamplingParams()
    assert [warning.filename for warning in warned] == [__file__]


def test_a_refusal_that_the_model_causes_says_so():
    with pytest.raises(ParameterError, match=r"^n=2 .* generation_config"):
        SamplingParams.from_request({"n": 2}, generation_config={"do_sample": False})
    params = SamplingParams.from_request({}, generation_config={"suppress_tokens": [50]})
    with pytest.raises(ParameterError, match=r"^generation_config=.* holds the id 50"):
        resolve(params, SamplerConfig(vocab_size=10))
