"""A body means what its own server would make of it."""

import json
import math

import pytest

import jaxsample as js
from jaxsample._cli import flags
from jaxsample._params.admission import resolve
from jaxsample._requests import dialects
from tests.params import llama_cpp_cases
from tests.params.test_request_body import REQUEST_KEYS
from tests.text.helpers import sentencepiece

pytestmark = pytest.mark.filterwarnings("error")

read = js.SamplingParams.from_request
ORDER = ["top_n_sigma", "top_k", "typical", "top_p", "min_p", "xtc", "temperature"]
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
# The keys that SillyTavern sends to llama.cpp, with the values of a new installation.
SILLY_TAVERN = {
    "prompt": "Hi", "max_new_tokens": 300, "max_tokens": 300, "temperature": 0.7, "top_p": 0.5,
    "typical_p": 1, "typical": 1, "min_p": 0, "repetition_penalty": 1.2, "frequency_penalty": 0,
    "presence_penalty": 0, "top_k": 40, "skew": 0, "min_tokens": 0, "add_bos_token": True,
    "smoothing_factor": 0, "smoothing_curve": 1, "dry_allowed_length": 2, "dry_multiplier": 0,
    "dry_base": 1.75, "dry_sequence_breakers": ["\n", ":"], "dry_penalty_last_n": 0, "max_tokens_second": 0,
    "samplers": ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature",
                 "adaptive_p"],
    "stopping_strings": ["\nUser:"], "stop": ["\nUser:"], "truncation_length": 8192, "ban_eos_token": False,
    "skip_special_tokens": True, "include_reasoning": True, "tfs": 1, "mirostat_mode": 0,
    "mirostat_tau": 5, "mirostat_eta": 0.1, "custom_token_bans": "", "banned_strings": [],
    "api_type": "llamacpp", "api_server": "http://127.0.0.1:8080", "xtc_threshold": 0.1, "xtc_probability": 0,
    "nsigma": 0, "top_n_sigma": 0, "min_keep": 0, "adaptive_target": -0.01, "adaptive_decay": 0.9, "n": 1,
    "rep_pen": 1.2, "rep_pen_range": 0, "repetition_penalty_range": 0, "guidance_scale": 1,
    "negative_prompt": "", "repeat_penalty": 1.2, "repeat_last_n": 0, "n_predict": 300, "num_predict": 300,
    "num_ctx": 8192, "mirostat": 0, "ignore_eos": False, "rep_pen_slope": 1, "logit_bias": [], "grammar": "",
    "cache_prompt": True, "stream": True,
}  # fmt: skip


def refused(body, **keywords):
    with pytest.raises(js.ParameterError) as refusal:
        read(body, **keywords)
    return refusal.value


@pytest.mark.parametrize(
    ("body", "fields"),
    [
        ({}, {}),
        ({"temperature": 2, "min_p": 0.05}, {"temperature": 2, "min_p": 0.05, "filter_order": ORDER}),
        ({"temperature": 5, "top_k": 3}, {"temperature": 5, "top_k": 3, "filter_order": ORDER}),
        ({"temperature": 3, "top_n_sigma": 1}, {"temperature": 3, "top_n_sigma": 1}),
        ({"top_k": 3, "top_p": 0.5}, {"top_k": 3, "top_p": 0.5}),
        ({"frequency_penalty": 1}, {"frequency_penalty": 1, "penalty_last_n": 64}),
        ({"repeat_penalty": 2, "repeat_last_n": 8}, {"repetition_penalty": 2, "penalty_last_n": 8}),
        ({"guided_grammar": "", "guided_json": {}}, {}),
        ({"typ_p": 0.5, "api_key": ""}, {"typical_p": 0.5}),
        ({"stop": ["a", ""], "stopping_strings": ["", "a"]}, {"stop": ["a"]}),
        ({"seed": 4294967295}, {}),
        ({"seed": "4294967295"}, {}),
        ({"seed": 4294967294}, {"seed": 4294967294}),
        ({"top_k": -5, "top_p": 1.5, "min_p": -1, "typical_p": 2, "dynatemp_range": -1}, {}),
        ({"temperature": -1, "top_k": 4}, {"temperature": 0}),
        ({"temperature": 0, "dynatemp_range": 1}, {"temperature": 0.5, "dynatemp_range": 0.5}),
        ({"dry_multiplier": 1, "dry_base": 0.5}, {"dry_multiplier": 1}),
        ({"logit_bias": {"3": 500}}, {"logit_bias": {3: 500}}),
        ({"draft_num_predict": 4, "max_completion_tokens": -1}, {}),
    ],
)
def test_llama_cpp_and_ollama_agree_on_these(body, fields):
    expected = js.SamplingParams(max_tokens=None, **fields)
    assert read(body, dialect="llama.cpp") == read(body | {"cache_prompt": True}) == expected
    assert read(body, dialect="ollama") == read({"options": body}) == expected


@pytest.mark.parametrize(
    ("body", "fields"),
    [
        ({"ignore_eos": True}, {"ignore_eos": True, "ban_eos": True}),
        ({"json_schema": {}, "grammar": ""}, {}),
        ({"json_schema": {}, "grammar": 'root ::= "a"'}, {"structured_outputs": {"grammar": 'root ::= "a"'}}),
        ({"thinking_budget_tokens": 9}, {"thinking_token_budget": 9}),
        ({"reasoning_budget_tokens": -1, "n_probs": -1}, {}),
        (
            {"logit_bias": [["15", -1], [15, 1], [15, 2], [4, False]]},
            {"logit_bias_text": {"15": -1}, "logit_bias": {15: 3, 4: -math.inf}},
        ),
        (
            {"logit_bias": {"15": 1, "Hi": False}},
            {"logit_bias": {15: 1}, "logit_bias_text": {"Hi": -math.inf}},
        ),
        (
            {"mirostat": 2, "temperature": 0.5, "top_k": 4, "repeat_penalty": 2, "dynatemp_range": 0.1},
            {"mirostat": 2, "temperature": 0.5},
        ),
        (
            {
                "samplers": ["temp", "nucleus"],
                "temperature": 0.5,
                "top_p": 0.5,
                "top_k": 4,
                "repeat_penalty": 2,
            },
            {"temperature": 0.5, "top_p": 0.5, "filter_order": ["temperature", "top_p"]},
        ),
        (
            {"samplers": "mk", "temperature": 0, "min_p": 0.1},
            {"min_p": 0.1, "filter_order": ["min_p", "top_k"]},
        ),
        ({"samplers": [], "top_k": 4}, {"filter_order": []}),
        (
            {"samplers": ["top-k", "dry", "penalties", "tfs_z"], "top_k": 4},
            {"top_k": 4, "filter_order": ["top_k"]},
        ),
    ],
)
def test_a_body_for_llama_cpp_gives_these_fields(body, fields):
    assert read(body, dialect="llama.cpp") == js.SamplingParams(max_tokens=None, **fields)


def test_the_same_keys_keep_the_meaning_of_vllm_in_a_body_for_openai():
    fields = {"temperature": 2, "min_p": 0.05, "presence_penalty": 1, "seed": 2**32 - 1, "ignore_eos": True}
    assert read(fields) == read(fields | {"n_keep": 0}, dialect="openai") == js.SamplingParams(**fields)
    assert read({"messages": [], "client_metadata": {}, "max_completion_tokens": -1}).max_tokens is None


def test_no_key_of_openai_or_vllm_marks_another_dialect():
    theirs = {key for keys in REQUEST_KEYS.values() for key in keys} | {*vars(js.SamplingParams)}
    assert [key for key in theirs if dialects.detect([key]) != "openai"] == []


@pytest.mark.parametrize("dialect", ["llamacpp", "", 1, ["ollama"]])
def test_an_unknown_dialect_is_refused(dialect):
    assert refused({}, dialect=dialect).parameter == "dialect"


def test_the_order_and_the_window_hold_for_the_defaults_of_the_model():
    model = {"temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1}
    params = read({"n_predict": 9}, generation_config=model)
    assert params == js.SamplingParams(**model, max_tokens=9, filter_order=ORDER, penalty_last_n=64)
    assert read({"samplers": ["temperature"]}, generation_config=model).top_p == 1


@pytest.mark.parametrize(
    "schema",
    [
        {"json_schema": SCHEMA},
        {"guided_json": SCHEMA},
        {"format": SCHEMA},
        {"structured_outputs": {"json": SCHEMA}},
    ],
)
def test_a_schema_wins_over_a_request_for_any_json(schema):
    assert read(schema | {"response_format": {"type": "json_object"}}).structured_outputs.json == SCHEMA


def test_the_body_of_silly_tavern_is_applied():
    expected = js.SamplingParams(
        max_tokens=300, temperature=0.7, top_p=0.5, top_k=40, repetition_penalty=1.2, penalty_last_n=0,
        stop="\nUser:", dry_sequence_breakers=["\n", ":"], dry_penalty_last_n=0, filter_order=ORDER,
    )  # fmt: skip
    assert read(SILLY_TAVERN) == expected
    changes = {
        **dict.fromkeys(("rep_pen_range", "repetition_penalty_range", "repeat_last_n"), 512),
        **dict.fromkeys(("ban_eos_token", "ignore_eos", "dynamic_temperature"), True),
        **dict.fromkeys(("seed", "sampler_seed"), 5),
        **{"dynatemp_low": 0.2, "dynatemp_high": 1.2, "dynatemp_range": 0.5},
        **{"custom_token_bans": "7", "logit_bias": [[7, False]]},
    }
    assert read(SILLY_TAVERN | changes) == expected.clone(
        penalty_last_n=512,
        ignore_eos=True,
        ban_eos=True,
        seed=5,
        dynatemp_range=0.5,
        logit_bias={7: -math.inf},
    )


def test_one_message_lists_all_the_keys_that_cannot_be_applied():
    wrong = {"tfs": 0.9, "skew": 1, "banned_strings": ["a"], "mirostat": 1, "samplers": "i", "topk": 1}
    message = str(refused({"temperature": 0.5, "top_k": 3} | wrong))
    assert [key for key in wrong if key not in message] == []
    assert "temperature" not in message
    assert len(str(refused({f"key_{number}": 1 for number in range(10_000)}))) < 2000


@pytest.mark.parametrize(
    ("body", "key", "words"),
    [
        ({"samplers": "ke", "top_k": 3, "repeat_penalty": 2}, "samplers", "must start with"),
        ({"samplers": "de", "dry_multiplier": 1, "repeat_penalty": 2}, "samplers", "must start with"),
        ({"samplers": "ptp", "top_p": 0.5}, "samplers", "twice"),
        ({"samplers": "kt", "filter_order": ["min_p"]}, "samplers", "contradicts"),
        ({"samplers": 5}, "samplers", "must be a list"),
        ({"samplers": "tk", "temperature": 3, "top_k": 3}, "temperature", "[0, 2]"),
        ({"rep_pen": 1.1, "repeat_penalty": 1.2}, "rep_pen", "contradicts repeat_penalty"),
        ({"custom_token_bans": "7"}, "custom_token_bans", "not offered"),
        ({"logit_bias": [["", 1]]}, "logit_bias", "non-empty"),
        ({"logit_bias": [[[1], 1]]}, "logit_bias", "token ids"),
    ],
)
def test_what_cannot_be_applied_is_refused(body, key, words):
    error = refused(body)
    assert error.parameter == key and words in str(error)


def test_admission_turns_text_and_eos_into_biases():
    tokenizer = sentencepiece()
    config = js.SamplerConfig(vocab_size=tokenizer.vocab_size, eos_token_ids=[2, 7])
    ids = tokenizer.backend.encode("abb", add_special_tokens=False).ids
    params = read({"logit_bias": [["abb", -1], [ids[-1], 0.5]], "ignore_eos": True, "n_predict": 9})
    expected = {token: -ids.count(token) + 0.5 * (token == ids[-1]) for token in ids}
    assert resolve(params, config, tokenizer=tokenizer).params.logit_bias == expected | {
        2: -math.inf,
        7: -math.inf,
    }
    with pytest.raises(js.ParameterError, match=r"^logit_bias=.* needs a tokenizer"):
        resolve(params, config)


def test_a_flag_of_the_command_line_leaves_the_dialect_as_it_is():
    parsed = flags.parse(["hi", "--params", '{"repeat_penalty": 1.1}', "--repeat-penalty", "1.3"])
    params = flags.request(parsed.params, dialect=parsed.dialect)
    assert (params.repetition_penalty, params.penalty_last_n) == (1.3, 64)


@pytest.mark.slow
def test_the_kept_tokens_and_their_probabilities_are_those_of_llama_cpp():
    """scripts/check_against_llama_cpp.py recorded these cases from the server of llama.cpp b9222."""
    cases = json.loads(llama_cpp_cases.RECORDED.read_text("utf-8"))
    ours = llama_cpp_cases.our_distributions([case["body"] for case in cases])
    assert len(cases) == 40
    assert [
        case for case, row in zip(cases, ours, strict=True) if not llama_cpp_cases.agrees(case, row)
    ] == []
