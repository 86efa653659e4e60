"""Every case of params.json. Where jaxsample differs by design, the tables below give its own result."""

import dataclasses
import enum

import pytest

from jaxsample._core.errors import ParameterError
from jaxsample._params.admission import resolve
from jaxsample._params.beam import BeamSearchParams
from jaxsample._params.config import SamplerConfig
from jaxsample._params.sampling import SamplingParams
from jaxsample._params.thinking import ThinkingMarkers
from jaxsample._tokenizer.tokenizer import load_tokenizer
from tests import conformance

pytestmark = pytest.mark.filterwarnings("ignore:temperature=.* was raised")

DATA = conformance.load("params")
CASES = {int(case["id"].removeprefix("cases-")): case for case in DATA["cases"]}
ADMITTED = {"watermarking": False, "eos_token_id": 2, "all_stop_token_ids": [2]}

# vLLM refuses these. The values are the fields that differ from the defaults and the case's own arguments.
ACCEPTED_HERE = {
    7: {},  # The limit of n is the config's, checked at admission.
    66: {},  # No limit on stop strings,
    76: {"all_stop_token_ids": list(range(129))},  # stop ids
    80: {},  # or bad words.
    134: {"top_k": 0},  # Every None is unset.
    135: {"min_p": 0.0},
    205: ADMITTED | {"bad_words_token_ids": None},  # No limit on bad words' tokens. Filled in by the test.
    213: {"watermarking": False, "ignore_eos": True, "max_tokens": 1},  # Trace replay needs no switch.
    234: ADMITTED,  # An engine may bring its own masks, so only a stream needs a tokenizer.
}
REFUSED_HERE = {
    141: ("logit_bias", "construct"),  # vLLM rewrites NaN,
    204: ("bad_words", "admit"),  # ignores words that it cannot tokenize,
    238: ("watermarking", "admit"),  # ignores a watermark without a key,
    178: ("prompt_logprob_token_ids", "construct"),  # and finds a wrong type only at admission.
}
CHANGED_HERE = {
    194: {"eos_token_id": 7, "stop_token_ids": []},  # The config's first EOS id counts as the tokenizer's.
    215: {"output_text_buffer_length": 0},  # Derived from `stop`, which a trace clears.
}


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")


def plain(value):
    if dataclasses.is_dataclass(value):
        return dataclasses.asdict(value)
    if isinstance(value, frozenset):
        return sorted(value)
    return value.name if isinstance(value, enum.Enum) else value


def admit(params, case, tokenizer):
    model = DATA["default_model"] | case["model"]
    extra = model["generation_config"].get("eos_token_id", [])
    ids = {
        "eos_token_id": model["eos_token_id"],
        "extra_eos_token_ids": extra if isinstance(extra, list) else [extra],
    }
    config = SamplerConfig(
        vocab_size=model["vocab_size"],
        eos_token_ids=conformance.eos_token_ids(ids),
        max_model_len=model["max_model_len"],
        max_logprobs=model["max_logprobs"],
        thinking=ThinkingMarkers([10], [11]) if model["reasoning"] else None,
        watermark=model["watermark"],
    )
    return resolve(
        params, config, prompt_length=model["prompt_len"], tokenizer=tokenizer if model["tokenizer"] else None
    )


def run(case, tokenizer):
    """The case's fields, or the parameter that was refused and the stage."""
    stage = "construct"
    try:
        build = SamplingParams.from_optional if case["call"] == "from_optional" else SamplingParams
        params, derived = build(**case["kwargs"]), {"eos_token_id": None}
        if case["call"] == "admit":
            stage = "admit"
            request = admit(params, case, tokenizer)
            params = request.params
            derived = {
                "eos_token_id": request.eos_token_id,
                "all_stop_token_ids": sorted(request.all_stop_token_ids),
                "stop_token_ids": sorted(params.stop_token_ids),
            }
    except ParameterError as error:
        return error.parameter, stage
    return {name: plain(getattr(params, name)) for name in DATA["default_fields"].keys() - derived} | derived


def expected(number, tokenizer):
    case = CASES[number]
    if number in REFUSED_HERE:
        return REFUSED_HERE[number]
    if number in ACCEPTED_HERE:
        fields = DATA["default_fields"] | case["kwargs"] | ACCEPTED_HERE[number]
        if fields["structured_outputs"]:
            fields["structured_outputs"] = (
                CASES[117]["fields"]["structured_outputs"] | fields["structured_outputs"]
            )
    elif "rejected" in case:
        return case["rejected"], case["stage"]
    else:
        fields = DATA["default_fields"] | case["fields"] | CHANGED_HERE.get(number, {})
    if fields["logit_bias"]:
        fields["logit_bias"] = {int(token): bias for token, bias in fields["logit_bias"].items()}
    if case["call"] == "admit" and fields["bad_words"]:  # The form after a space is always banned too.
        forms = [space + word.lstrip() for word in fields["bad_words"] for space in ("", " ")]
        ours = [tokenizer.encode(form, add_special_tokens=False) for form in forms]
        assert all(ids in ours for ids in fields["bad_words_token_ids"] or ())
        fields["bad_words_token_ids"] = ours
    return fields


def numbers(*calls):
    return [number for number, case in CASES.items() if case["call"] in calls]


@pytest.mark.parametrize("number", numbers("construct", "from_optional", "admit"))
def test_fields_and_refusals_are_those_of_vllm(number, tokenizer):
    assert run(CASES[number], tokenizer) == expected(number, tokenizer)


@pytest.mark.parametrize("number", numbers("children"))
def test_children_keep_the_seed_and_their_index_adds_up_to_that_of_vllm(number):
    params = SamplingParams(**CASES[number]["kwargs"])
    children = params.children()
    assert [(child.seed, child.sample_index) for child in children] == [
        (params.seed, i) for i in range(params.n)
    ]
    as_vllm = [{"n": c.n, "seed": None if c.seed is None else c.seed + c.sample_index} for c in children]
    assert as_vllm == CASES[number]["children"]


@pytest.mark.parametrize("number", numbers("beam_search"))
def test_beam_search_fields_and_refusals_are_those_of_vllm(number):
    case = CASES[number]
    try:
        result = dataclasses.asdict(BeamSearchParams(**case["kwargs"]))
    except ParameterError as error:
        result = error.parameter
    assert result == case.get("fields", case.get("rejected"))
