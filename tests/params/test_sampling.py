import copy
import dataclasses
import enum
import json
import math
import pickle
import re
from pathlib import Path
from types import SimpleNamespace

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from jaxsample._core.errors import ParameterError
from jaxsample._params.beam import BeamSearchParams
from jaxsample._params.config import SamplerConfig
from jaxsample._params.repetition import RepetitionDetectionParams
from jaxsample._params.sampling import RequestOutputKind, SamplingParams
from jaxsample._params.structured import StructuredOutputsParams
from jaxsample._params.watermark import WatermarkConfig
from tests.params.methods import METHODS

FIELDS = [field.name for field in dataclasses.fields(SamplingParams)]
EVERYTHING = SamplingParams(
    n=2, presence_penalty=0.1, frequency_penalty=-0.2, repetition_penalty=1.3, temperature=0.7, top_p=0.9,
    top_k=5, min_p=0.05, seed=2**63 - 1, sample_index=3, logit_bias={3: -math.inf, 4: 500.5},
    allowed_token_ids=[1, 2], bad_words=["é"], bad_words_token_ids=[[1, 2]],
    structured_outputs={"json": {"type": "object", "default": None}, "disable_any_whitespace": True},
    thinking_token_budget=0, trace_decode_token_ids=[1], watermarking=False, max_tokens=None, min_tokens=1,
    stop=["😀"], stop_token_ids=[9], ignore_eos=True, repetition_detection={}, logprobs=0,
    logprob_token_ids=[], prompt_logprobs=1, prompt_logprob_token_ids=[[1], []], prompt_logprob_start=0,
    flat_logprobs=True, skip_special_tokens=False, spaces_between_special_tokens=False,
    include_stop_str_in_output=True, output_kind="DELTA", stream_interval=2, skip_clone=True,
    skip_reading_prefix_cache=False, routed_experts_prompt_start=1, extra_args={"a": [1, {"b": None}]},
)  # fmt: skip


def halve(output, logits):
    return logits / 2


def refused(call, /, *args, **kwargs):
    with pytest.raises(ParameterError) as refusal:
        call(*args, **kwargs)
    return refusal.value


def test_a_refusal_gives_the_field_the_value_the_rule_and_a_way_out():
    error = refused(SamplingParams, top_p=0)
    assert str(error).startswith("top_p=0 must be a number in (0, 1]. Use 1 to keep every token")
    assert "The fault: 'x'" in str(refused(SamplingParams, allowed_token_ids=[*range(99), "x"]))
    restored = pickle.loads(pickle.dumps(error))
    assert (restored.parameter, str(restored)) == ("top_p", str(error))


@pytest.mark.parametrize("name", FIELDS)
def test_every_field_refuses_the_wrong_type_by_name(name):
    assert refused(SamplingParams, **{name: object()}).parameter == name


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("repetition_penalty", value) for value in (1e-40, 3e-38, 1e39)),
        *(("logit_bias", {1: value}) for value in (math.nan, math.inf, 1e39, -1e39, True, "1")),
        ("logit_bias", {1.5: 1}),
        ("seed", 2**63),
        *((name, -2e6) for name in METHODS),
        *((name, value) for name in METHODS for value in (math.nan, math.inf)),
        *((name, 1) for name in ("epsilon_cutoff", "eta_cutoff", "mirostat")),
        *((name, 1.5) for name in ("typical_p", "xtc_probability", "xtc_threshold", "top_a")),
        ("typical_p", 0),
        ("dry_base", 0.9),
        ("dry_penalty_last_n", -2),
        ("dry_sequence_breakers", [""]),
        ("dry_sequence_breaker_ids", [[]]),
        ("temperature", "0.5"),
        ("temperature", np.True_),
        ("top_k", np.float32(3)),
        ("max_tokens", 2.5),
        ("ignore_eos", "false"),
        ("stop", [1]),
        ("stop", "\ud83d"),
        ("bad_words_token_ids", [[]]),
        ("bad_words_token_ids", [1, 2]),
        ("output_kind", "all"),
        ("structured_outputs", {"choice": "yes"}),
        ("structured_outputs", {"regexp": "a"}),
    ],
)
def test_an_unsafe_or_ambiguous_value_is_refused(name, value):
    assert refused(SamplingParams, **{name: value}).parameter == name


def test_a_greedy_request_keeps_only_the_methods_that_read_the_history():
    assert refused(SamplingParams, temperature=0, **METHODS).parameter == "dynatemp_range"
    greedy = SamplingParams(temperature=0, **METHODS | {"dynatemp_range": 0})
    assert {name for name in METHODS if getattr(greedy, name) != METHODS[name]} == {
        "top_n_sigma", "dynatemp_range", "typical_p", "epsilon_cutoff", "eta_cutoff", "xtc_probability",
        "mirostat", "top_a",
    }  # fmt: skip


def test_a_cycle_is_refused():
    cycle = {}
    cycle["a"] = cycle
    assert refused(SamplingParams, extra_args=cycle).parameter == "extra_args"
    assert refused(StructuredOutputsParams, json=cycle).parameter == "structured_outputs"


def test_an_unknown_keyword_is_refused_with_the_near_name():
    assert "Did you mean temperature?" in str(refused(SamplingParams, temprature=1))
    assert refused(SamplingParams.from_optional, topk=None).parameter == "topk"
    assert str(refused(SamplingParams, **{"\x1b[2J": 1})).isprintable()


def test_numpy_values_become_plain_ones():
    params = SamplingParams(
        temperature=np.float32(0.5),
        top_k=np.int64(3),
        seed=np.array(7),
        ignore_eos=np.True_,
        stop=np.array(["a"]),
        stop_token_ids=(np.int32(4),),
        logit_bias={np.int64(1): np.float16(2)},
        prompt_logprob_token_ids=np.int32([[1, 2]]),
    )
    assert repr(params) == (
        "SamplingParams(temperature=0.5, top_k=3, seed=7, logit_bias={1: 2.0}, stop=['a'], "
        "stop_token_ids=[4], ignore_eos=True, prompt_logprob_token_ids=[[1, 2]])"
    )


def test_a_tiny_temperature_is_raised_with_a_warning():
    with pytest.warns(UserWarning, match="raised to 0.01"):
        assert SamplingParams(temperature=1e-9).temperature == 0.01


def test_nothing_changes_the_parameters():
    given = {
        "stop": ["a"],
        "logit_bias": {1: 1.0},
        "extra_args": {"k": [1]},
        "structured_outputs": {"json": {"enum": [1]}},
    }
    params, twin = SamplingParams(**given), SamplingParams(**copy.deepcopy(given))
    for container in (
        given["stop"],
        given["logit_bias"],
        given["extra_args"]["k"],
        given["structured_outputs"]["json"]["enum"],
    ):
        container.clear()
    for container in (
        params.stop,
        params.logit_bias,
        params.extra_args["k"],
        params.structured_outputs.json["enum"],
    ):
        with pytest.raises(TypeError, match="immutable"):
            container.clear()
    with pytest.raises(AttributeError):
        params.top_k = 1
    assert (params, hash(params)) == (twin, hash(twin))


def test_a_clone_is_checked_and_derived_afresh():
    assert EVERYTHING.clone() == dataclasses.replace(EVERYTHING) == EVERYTHING != EVERYTHING.clone(top_k=6)
    assert refused(EVERYTHING.clone, temperature=0).parameter == "n"
    assert SamplingParams().clone(prompt_logprobs=1).skip_reading_prefix_cache is True


def test_children_count_up_from_the_index_of_their_parent():
    assert EVERYTHING.children() == [EVERYTHING.clone(n=1, sample_index=index) for index in (3, 4)]
    assert refused(SamplingParams(n=10**9).children).parameter == "n"


def test_each_of_several_children_gets_a_clone_of_a_host_processor():
    class Counter:
        def __call__(self, output, logits):
            return logits

        def clone(self):
            return Counter()

    params = SamplingParams(n=2, logits_processors=[halve, js.on_host(Counter())])
    assert len({request.logits_processors[1].function for request in (params, *params.children())}) == 3
    for sharing in (params.clone(n=1), params.clone(logits_processors=[halve])):
        assert all(child.logits_processors is sharing.logits_processors for child in sharing.children())


def test_every_field_survives_strict_json_and_pickle():
    everything = EVERYTHING.clone(
        **METHODS,
        filter_order=["top_k", "temperature"],
        penalty_last_n=64,
        ban_eos=True,
        logit_bias_text={"15": -math.inf},
    )
    assert [name for name in FIELDS if getattr(everything, name) == getattr(SamplingParams, name)] == [
        "logits_processors",
        "detokenize",  # Stop strings need it.
    ]
    for params in (everything, SamplingParams(detokenize=False)):
        text = json.dumps(json.loads(params.to_json()), allow_nan=False)
        assert SamplingParams.from_json(text) == pickle.loads(pickle.dumps(params)) == params


def test_the_stored_format_is_fixed():
    text = (Path(__file__).parent / "stored_version_1.json").read_text("utf-8")
    assert SamplingParams.from_json(text) == EVERYTHING
    assert json.loads(EVERYTHING.to_json()) == json.loads(text)
    assert SamplingParams(detokenize=False).to_json() == '{"version": 1, "detokenize": false}'


def test_a_stored_document_of_another_version_is_refused():
    assert SamplingParams.from_json('{"version": "1"}') == SamplingParams.from_json("{}") == SamplingParams()
    assert refused(SamplingParams.from_json, '{"version": 2}').parameter == "version"


def test_processors_are_kept_as_given_and_pickle_but_json_refuses_what_it_cannot_hold():
    params = SamplingParams(logits_processors=[halve])
    assert pickle.loads(pickle.dumps(params)).logits_processors == (halve,)
    assert refused(params.to_json).parameter == "logits_processors"
    for value in ({1: 2}, {"a": math.nan}, {"a": object()}):
        assert refused(SamplingParams(extra_args=value).to_json).parameter == "extra_args"


@flax.struct.dataclass
class AddBias:
    bias: object

    def __call__(self, output, logits):
        return logits + self.bias


@pytest.mark.parametrize("wrap", [np.array, jnp.array, lambda values: {"a": [np.array(values)]}])
def test_parameters_whose_objects_hold_arrays_compare_by_value(wrap):
    def build(*values):
        return SamplingParams(
            logits_processors=[halve, AddBias(wrap(values))], extra_args={"a": AddBias(wrap(values))}
        )

    params = build(1, 2)
    assert len({params, build(1, 2), params.clone(), pickle.loads(pickle.dumps(params))}) == 1
    assert params not in (build(1, 3), build(1, 2, 3), SamplingParams())
    assert "AddBias" in repr(params)


def test_from_vllm_copies_the_fields_and_leaves_the_engine_state():
    kind = enum.Enum("RequestOutputKind", {"DELTA": 1})
    constraint = SimpleNamespace(
        json=None, regex="a", json_object=None, disable_fallback=False, _backend="xgrammar"
    )
    theirs = SimpleNamespace(
        temperature=0.5, max_tokens=None, stop=None, detokenize=False, watermarking=False, best_of=None,
        output_kind=kind.DELTA, logit_bias={1: 500.0}, structured_outputs=constraint, logits_processors=None,
        repetition_detection=SimpleNamespace(max_pattern_size=2, min_pattern_size=0, min_count=3),
        output_text_buffer_length=4, _all_stop_token_ids={2},
    )  # fmt: skip
    assert SamplingParams.from_vllm(theirs) == SamplingParams(
        temperature=0.5, max_tokens=None, detokenize=False, watermarking=False,
        output_kind=RequestOutputKind.DELTA, logit_bias={1: 500.0}, structured_outputs={"regex": "a"},
        repetition_detection=RepetitionDetectionParams(max_pattern_size=2, min_count=3),
    )  # fmt: skip
    assert refused(SamplingParams.from_vllm, SimpleNamespace(temperature=1, best_of=3)).parameter == "best_of"
    assert refused(SamplingParams.from_vllm, {"temperature": 1}).parameter == "params"


def test_the_helpers_of_structured_outputs_say_which_constraints_are_set():
    tag, regex = StructuredOutputsParams(structural_tag="{}"), StructuredOutputsParams(regex="")
    assert not tag.all_constraints_none() and not regex.all_constraints_none()
    assert (
        tag.all_non_structural_tag_constraints_none() and not regex.all_non_structural_tag_constraints_none()
    )


def test_a_beam_search_needs_its_width_and_length():
    assert refused(BeamSearchParams, max_tokens=4).parameter == "beam_width"
    assert refused(BeamSearchParams, beam_width=2, max_tokens=0).parameter == "max_tokens"


def section_on(cls, page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text("utf-8")
    return text.partition(f"\n## {cls.__name__}\n")[2].partition("\n## ")[0]


@pytest.mark.parametrize("cls", [SamplingParams, SamplerConfig])
def test_the_index_in_the_manual_has_every_field_once(cls):
    listed = re.findall(r"`(\w+)`(?=,| \|)", section_on(cls, "parameters.md"))
    assert sorted(listed) == sorted(field.name for field in dataclasses.fields(cls))


def test_the_manual_lists_every_setting_of_a_watermark_with_its_default():
    section = section_on(WatermarkConfig, "watermark.md")
    rows = re.findall(r"^\| (`.*?) \| (.*?) \|", section, re.MULTILINE)
    documented = {
        name: default.strip("`") for names, default in rows for name in re.findall(r"`(\w+)`", names)
    }

    fields = (field for field in dataclasses.fields(WatermarkConfig) if field.name != "_secret")
    defaults = {field.name: repr(field.default).replace("'", '"') for field in fields}
    assert documented == defaults | {"key": "None", "key_file": "None"}


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("seed", lambda x: js.SamplingParams(seed=x)),
        ("temperature", lambda x: js.SamplingParams().clone(temperature=x / 2)),
        ("logit_bias", lambda x: js.SamplingParams(logit_bias={3: x})),
        ("stop_token_ids", lambda x: js.SamplingParams(stop_token_ids=x[None])),
        ("vocab_size", lambda x: SamplerConfig(vocab_size=x)),
    ],
)
def test_a_traced_value_is_refused_by_name(name, make):
    with pytest.raises(ParameterError, match=f"^{name}.* is traced"):
        jax.jit(make)(1)
