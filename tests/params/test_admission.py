import math

import pytest

from jaxsample._core.errors import ParameterError
from jaxsample._params.admission import resolve
from jaxsample._params.config import SamplerConfig
from jaxsample._params.sampling import SamplingParams
from tests.text.helpers import sentencepiece

CONFIG = SamplerConfig(vocab_size=300, eos_token_ids=[9, 2, 7], masked_token_ids=[0], max_stop_strings=1)


def admit(config=CONFIG, **fields):
    return resolve(SamplingParams(**fields), config, tokenizer=sentencepiece())


def test_every_eos_id_is_held_back_and_stops_and_the_request_is_left_alone():
    params = SamplingParams(min_tokens=3, temperature=0)
    request = resolve(params, CONFIG)
    assert (request.all_stop_token_ids, request.eos_token_id, request.params.stop_token_ids) == (
        {2, 7, 9},
        9,
        [2, 7],
    )
    assert params == SamplingParams(min_tokens=3, temperature=0)


@pytest.mark.parametrize(
    ("name", "value", "limit"),
    [("logprobs", 10**6, 20), ("n", 10**9, 16384), ("n", 16385, 16384), ("stop", ["a", "b"], 1)],
)
def test_a_request_past_a_limit_is_refused_with_that_limit(name, value, limit):
    with pytest.raises(ParameterError, match=rf"^{name}=.* over the limit of {limit}\."):
        admit(**{name: value})


def test_max_kept_asks_nothing_of_top_k():
    config = CONFIG.clone(stats=True, max_kept=8)
    assert [admit(config, top_k=top_k).params.top_k for top_k in (0, 8, 9)] == [0, 8, 9]


def test_lists_may_span_the_vocabulary():
    ids = list(range(5000))
    params = admit(
        SamplerConfig(vocab_size=5000),
        allowed_token_ids=ids,
        stop_token_ids=ids,
        logit_bias=dict.fromkeys(ids, 1),
    ).params
    assert params.allowed_token_ids == params.stop_token_ids == list(params.logit_bias) == ids


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"allowed_token_ids": [0]}, "allowed_token_ids"),
        ({"allowed_token_ids": [2, 9], "min_tokens": 1, "ignore_eos": True}, "allowed_token_ids"),
        ({"allowed_token_ids": sentencepiece().encode("cat"), "bad_words": ["cat"]}, "allowed_token_ids"),
        (
            {"allowed_token_ids": [4, 5], "logit_bias": {4: -math.inf}, "bad_words_token_ids": [[5]]},
            "allowed_token_ids",
        ),
        ({"logit_bias": dict.fromkeys(range(1, 300), -math.inf)}, "logit_bias"),
        ({"stop_token_ids": range(1, 300), "min_tokens": 1}, "min_tokens"),
    ],
)
def test_parameters_that_leave_no_token_are_refused(fields, name):
    with pytest.raises(ParameterError, match=rf"^{name}=.* leaves no token"):
        admit(**fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"logit_bias": {2: -1e38}},
        {"bad_words_token_ids": [[2, 2]]},
        {"min_tokens": 1, "structured_outputs": {"regex": ""}},
    ],
)
def test_parameters_that_leave_one_token_are_admitted(fields):
    assert admit(allowed_token_ids=[2], **fields).params.allowed_token_ids == [2]


def test_bad_words_join_the_given_ids_and_a_second_admission_changes_nothing():
    request = admit(bad_words=["cat"], bad_words_token_ids=[[5, 6]])
    assert request.params.bad_words_token_ids[:2] == [[5, 6], sentencepiece().encode("cat")]
    assert resolve(request.params, CONFIG, tokenizer=sentencepiece().backend) == request


def test_without_the_prompt_the_token_limit_stays_open():
    assert admit(max_tokens=None).params.max_tokens is None
    assert admit(max_tokens=None, trace_decode_token_ids=[4, 5]).params.max_tokens == 2


def test_a_request_may_ask_for_no_tokens_only_if_it_scores_its_prompt():
    for scores in ({"prompt_logprobs": 0}, {"prompt_logprob_token_ids": [[4]]}):
        assert resolve(SamplingParams(max_tokens=0, **scores), CONFIG, prompt_length=2).params.max_tokens == 0
    with pytest.raises(ParameterError, match=r"^max_tokens=0 .* scores its prompt"):
        SamplingParams(max_tokens=0, logprobs=1)


@pytest.mark.parametrize("fields", [{"temperature": 0}, {"trace_decode_token_ids": [4]}])
def test_asking_to_watermark_what_draws_nothing_is_refused(fields):
    config = CONFIG.clone(watermark={"key": 1})
    assert admit(config, **fields).params.watermarking is False
    with pytest.raises(ParameterError, match=r"^watermarking=True cannot mark"):
        admit(config, **fields, watermarking=True)


@pytest.mark.parametrize(
    ("constraint", "reason"),
    [
        ({"choice": ["a" * 1_000_000]}, "over the limit of 1000000"),
        ({"grammar": "a: b\n" * 10_001}, "over the limit of 10000"),
        ({"json": '{"a":' * 65 + "1" + "}" * 65}, "nested over 64"),
        ({"json": "[" * 5000}, "nested too deeply"),
        ({"json": '{"type": "object",}'}, "not valid JSON.*column"),
        ({"json": {"maximum": math.inf}}, "is not JSON"),
        ({"json": '{"maximum": NaN}'}, "finite numbers"),
        ({"json": {"name": "answer", "schema": {"type": "null"}}}, "Pass only its 'schema'"),
        ({"json": {"title": "Dune", "year": 1965}}, "no supported keyword"),
        ({"json": {"name": {"type": "string"}}}, "no supported keyword"),
        ({"regex": "a", "disable_any_whitespace": True}, "no effect on regex"),
        ({"json": {}, "disable_any_whitespace": True, "whitespace_pattern": " "}, "contradicts"),
    ],
)
def test_a_constraint_that_cannot_work_is_refused_without_compiling(constraint, reason):
    with pytest.raises(ParameterError, match=rf"^structured_outputs\..*{reason}"):
        admit(structured_outputs=constraint)


@pytest.mark.parametrize("schema", [{}, {"$schema": "x", "title": "Any"}, {"minimum": 3, "unit": "m"}])
def test_a_schema_may_allow_anything_or_carry_keys_of_its_own(schema):
    assert admit(structured_outputs={"json": schema}).params.structured_outputs.json == schema
