"""A setting inside `options`, `vllm_xargs` or `extra_args` takes effect, or is refused by name."""

import copy
from types import SimpleNamespace

import pytest

from jaxsample._core.errors import ParameterError
from jaxsample._params.admission import resolve
from jaxsample._params.config import SamplerConfig
from jaxsample._params.sampling import SamplingParams
from jaxsample._requests.nested_settings import without_fields
from tests.params.methods import METHODS

pytestmark = pytest.mark.filterwarnings("error")

CONFIG = SamplerConfig(vocab_size=100)
each_nest = pytest.mark.parametrize("nest", ["vllm_xargs", "extra_args"])


@each_nest
@pytest.mark.parametrize(
    "settings",
    [
        {"no_repeat_ngram_size": 3},
        METHODS,
        {"top_k": "5", "seed": 1, "ignore_eos": 1, "logit_bias": {"3": 500}},
        {"repeat_penalty": 1.2, "n_predict": -1, "mirostat_mode": 2},
        {"guided_regex": "a+"},
        {"tfs": 1, "best_of": 1},
    ],
)
def test_a_nested_setting_of_a_body_acts_as_at_the_top_level(nest, settings):
    expected, body = SamplingParams.from_request(settings), {nest: settings | {"mine": 1}}
    before = copy.deepcopy(body)
    assert SamplingParams.from_request(body) == expected.clone(extra_args={"mine": 1})
    assert SamplingParams.from_request({nest: settings} | settings) == expected
    assert body == before


@each_nest
@pytest.mark.parametrize(
    ("key", "value"),
    {"top_k": 4, "typical_p": 7, "tfs": 0.2, "num_beams": 4, "logits_processors": ["a.b"]}.items(),
)
def test_a_nested_setting_that_cannot_take_effect_is_refused(nest, key, value):
    with pytest.raises(ParameterError, match=f"^{key}="):
        SamplingParams.from_request({"top_k": 3, nest: {key: value}})


def test_both_spellings_of_the_data_of_an_engine_are_kept():
    body = {"extra_args": {"format": "wav"}, "vllm_xargs": {"version": 2}}
    params = SamplingParams.from_request(body)
    assert resolve(params, CONFIG).params.extra_args == {"format": "wav", "version": 2}
    with pytest.raises(ParameterError, match=r"^format='wav' contradicts"):
        SamplingParams.from_request(body | {"vllm_xargs": {"format": "ogg"}})


def test_extra_args_set_the_fields_that_vllm_lacks():
    extra_args = {"no_repeat_ngram_size": 3, "typical_p": "0.5", "mine": 1}
    expected = SamplingParams(temperature=0.7, no_repeat_ngram_size=3, typical_p=0.5, extra_args={"mine": 1})
    assert SamplingParams.from_vllm(SimpleNamespace(temperature=0.7, extra_args=extra_args)) == expected
    assert SamplingParams.from_optional(temperature=0.7, extra_args=extra_args) == expected


@pytest.mark.parametrize("build", [SamplingParams, SamplingParams.from_optional])
@pytest.mark.parametrize(("key", "value"), {"top_k": 4, "repeat_penalty": 1.2, "tfs": 0.2}.items())
def test_admission_refuses_a_setting_that_is_left_in_extra_args(build, key, value):
    params = build(top_k=3, extra_args={key: value})
    assert SamplingParams.from_json(params.to_json()) == params
    with pytest.raises(ParameterError, match=f"^extra_args=.* the setting {key},"):
        resolve(params, CONFIG)
    resolve(build(top_k=3, extra_args={"top_k": 3, "tfs": 1, 5: "mine"}), CONFIG)


def test_a_flag_of_the_command_line_replaces_a_nested_setting():
    body = {"options": {"temp": 1}, "vllm_xargs": {"temperature": 2, "mine": 1}}
    assert without_fields(body, ["temperature"]) == {"options": {}, "vllm_xargs": {"mine": 1}}
