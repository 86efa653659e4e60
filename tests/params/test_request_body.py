import json
from pathlib import Path

import pytest

from jaxsample._core.errors import ParameterError
from jaxsample._params.admission import resolve
from jaxsample._params.config import SamplerConfig
from jaxsample._params.sampling import SamplingParams

pytestmark = pytest.mark.filterwarnings("error")

# The names of the keys, read from the source of each package.
REQUEST_KEYS = {
    name: keys.split()
    for name, keys in json.loads(Path(__file__).with_name("request_keys.json").read_text("utf-8")).items()
}
SCHEMA = {"type": "integer"}
TAG = {"type": "structural_tag", "triggers": ["<"], "structures": []}


@pytest.mark.parametrize(
    ("body", "fields"),
    [
        (
            {"model": "m", "prompt": "Hi", "stream": True, "user": "u", "best_of": 1, "tool_choice": "auto"},
            {},
        ),
        ({"top_k": "50"}, {"top_k": 50}),
        ({"top_k": 50.0}, {"top_k": 50}),
        ({"top_k": None, "max_tokens": None, "stop": None, "response_format": None}, {}),
        ({"temperature": "0.5", "ignore_eos": "true"}, {"temperature": 0.5, "ignore_eos": True}),
        ({"logit_bias": {"3": -100, "4": "250", "5": 1.5}}, {"logit_bias": {3: -100, 4: 100, 5: 1.5}}),
        ({"stop": "END"}, {"stop": ["END"]}),
        ({"messages": []}, {"max_tokens": None}),
        ({"messages": [], "max_tokens": 5, "max_completion_tokens": 7}, {"max_tokens": 7}),
        ({"logprobs": 3}, {"logprobs": 3}),
        ({"logprobs": 0}, {"logprobs": 0}),
        ({"logprobs": True}, {"logprobs": 0}),
        ({"logprobs": "true", "top_logprobs": "4"}, {"logprobs": 4}),
        ({"logprobs": False, "top_logprobs": 0}, {}),
        ({"logprobs": True, "logprob_token_ids": [4]}, {"logprob_token_ids": [4]}),
        ({"logprobs": 2, "echo": True}, {"logprobs": 2, "prompt_logprobs": 2}),
        ({"logprobs": 5, "logprob_token_ids": [4]}, {"logprob_token_ids": [4]}),
        ({"logprobs": True, "top_logprobs": 5, "logprob_token_ids": [4]}, {"logprob_token_ids": [4]}),
        ({"logprobs": 1, "top_logprobs": 5}, {"logprobs": 5}),
        (
            {"echo": "true", "max_tokens": 0, "logprobs": 1},
            {"max_tokens": 0, "logprobs": 1, "prompt_logprobs": 1},
        ),
        ({"stop": "", "tools": [], "response_format": {}, "best_of": "1", "length_penalty": "1.0"}, {}),
        ({"n": "2", "best_of": 2, "structured_outputs": {"disable_any_whitespace": False}}, {"n": 2}),
        ({"typical_p": 1.0, "mirostat": 0, "mirostat_tau": 5, "early_stopping": False, "tfs": 1}, {}),
        ({"seed": 1e18}, {"seed": 10**18}),
        ({"seed": "1234567890123456789"}, {"seed": 1234567890123456789}),
        (
            {
                "input": "Hi",
                "max_output_tokens": 5,
                "top_logprobs": 2,
                "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
            },
            {"max_tokens": 5, "logprobs": 2, "structured_outputs": {"json": SCHEMA}},
        ),
        ({"input": "Hi", "include": ["message.output_text.logprobs"]}, {"max_tokens": None, "logprobs": 0}),
        ({"vllm_xargs": {"a": 1}}, {"extra_args": {"a": 1}}),
        ({"response_format": {"type": "text"}}, {}),
        ({"response_format": {"type": "text", "json_schema": None}, "text": {"verbosity": "low"}}, {}),
        ({"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}),
        (
            {"response_format": {"type": "json_object", "schema": SCHEMA}},
            {"structured_outputs": {"json": SCHEMA}},
        ),
        ({"response_format": TAG}, {"structured_outputs": {"structural_tag": TAG}}),
        ({"guided_choice": ["a"]}, {"structured_outputs": {"choice": ["a"]}}),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "n", "strict": True, "schema": SCHEMA},
                },
                "structured_outputs": {"disable_any_whitespace": True, "regex": None},
            },
            {"structured_outputs": {"json": SCHEMA, "disable_any_whitespace": True}},
        ),
        (
            {"repetition_detection": {"max_pattern_size": "2", "min_pattern_size": None, "min_count": 3.0}},
            {"repetition_detection": {"max_pattern_size": 2, "min_count": 3}},
        ),
    ],
)
def test_a_body_gives_these_fields_and_is_left_alone(body, fields):
    text = json.dumps(body)
    for form in (body, text, "\ufeff" + text, text.encode("utf-16")):
        assert SamplingParams.from_request(form) == SamplingParams(**fields)
    assert json.dumps(body) == text


@pytest.mark.parametrize(
    ("body", "parameter"),
    [
        ({"top_k": 0.01}, "top_k"),
        ({"top_k": True}, "top_k"),
        ({"temperature": "0,7"}, "temperature"),
        ({"temperature": "nan"}, "temperature"),
        ({"logit_bias": {"3": "NaN"}}, "logit_bias"),
        ({"logit_bias": {"cat": 1}}, "logit_bias"),
        ({"logit_bias": [[3, 1], [3]]}, "logit_bias"),
        ({"mirostat": 1}, "mirostat"),
        ({"mirostats": 0}, "mirostats"),
        ({"tfs": 0.9}, "tfs"),
        ({"do_sample": False}, "do_sample"),
        ({"version": 1}, "version"),
        ({"echo": True, "max_tokens": 0}, "max_tokens"),
        ({"seed": float(1234567890123456789)}, "seed"),
        ({"seed": float(2**53 + 1)}, "seed"),
        ('{"seed": 1.234567890123456789e18}', "seed"),
        ({"guided_choice": "yes"}, "guided_choice"),
        ({"guided_whitespace_pattern": " "}, "guided_whitespace_pattern"),
        ({"text": "Hi"}, "text"),
        ({"text": {"type": "json_schema", "schema": SCHEMA}}, "text"),
        ({"response_format": {"type": "text", "json_schema": {"schema": SCHEMA}}}, "response_format"),
        ({"response_format": {"type": "json_object", "schemas": SCHEMA}}, "response_format"),
        (
            {"response_format": {"type": "json_schema", "schema": {}, "json_schema": {"schema": SCHEMA}}},
            "response_format",
        ),
        ({"n_probs": 2, "logprobs": True, "top_logprobs": 5}, "n_probs"),
        ({"best_of": 3}, "best_of"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"logits_processors": ["a.b"]}, "logits_processors"),
        ({"extra_body": {"top_k": 1}}, "extra_body"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": -2}, "top_logprobs"),
        ({"response_format": "json"}, "response_format"),
        ({"response_format": {"type": "json_schema", "json_schema": SCHEMA}}, "response_format"),
        ({"guided_regex": "a", "structured_outputs": {"regex": "b"}}, "guided_regex"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "response_format"),
        ("{'top_k': 1}", "body"),
        ("[]", "body"),
        pytest.param("[" * 100_000, "body", id="deep"),
    ],
)
def test_a_body_is_refused_by_the_key_at_fault(body, parameter):
    with pytest.raises(ParameterError) as refusal:
        SamplingParams.from_request(body)
    assert refusal.value.parameter == parameter


@pytest.mark.parametrize(
    ("body", "key"),
    [
        ({"logprobs": True, "top_logprobs": 50}, "top_logprobs"),
        ({"logprobs": 50}, "logprobs"),
        ({"guided_json": "{"}, "guided_json"),
        ({"response_format": {"type": "json_schema", "schema": {"age": "int"}}}, "response_format"),
        ({"structured_outputs": {"json": "{"}}, "structured_outputs"),
    ],
)
def test_admission_names_the_key_that_the_request_used(body, key):
    (child,) = SamplingParams.from_request(body).clone(output_kind="DELTA").children()
    with pytest.raises(ParameterError, match=f"^{key}") as refusal:
        resolve(child, SamplerConfig(vocab_size=100))
    assert refusal.value.parameter == key


@pytest.mark.parametrize("seed", [2**53 + 1, 10**18 + 1, -(2**63) + 1])
def test_an_integer_written_with_a_point_is_not_rounded(seed):
    text = f'{{"seed": {seed}.0}}'
    assert SamplingParams.from_request(text).seed == SamplingParams.from_json(text).seed == seed


@pytest.mark.parametrize("request_type", REQUEST_KEYS)
def test_every_key_of_the_request_types_of_openai_and_vllm_is_known(request_type):
    for key in REQUEST_KEYS[request_type]:
        try:
            SamplingParams.from_request({key: 1})
        except ParameterError as error:
            assert "not a known" not in error.rule
    with pytest.raises(ParameterError, match="not a known"):
        SamplingParams.from_request({"other": 1})


@pytest.mark.parametrize(
    "body",
    [
        {"x" * 9999: 1},
        {"output_kind": "x\n" * 9999},
        {"logit_bias": {"x" * 9999: 1}},
        {"stop": [[[["x" * 99] * 9] * 9] * 9] * 9},
        {"min_tokens": 10**5000},
        {"min_tokens": 10**999 + 1, "max_tokens": 10**999},
        {"n": 10**999},
        {"stop_token_ids": [10**999]},
        {"tool_choice": {"name": "x" * 9999}},
    ],
)
def test_a_refusal_quotes_at_most_a_line(body):
    with pytest.raises(ParameterError) as refusal:
        resolve(SamplingParams.from_request(body), SamplerConfig(vocab_size=100))
    assert len(str(refusal.value)) < 350 and str(refusal.value).isprintable()
