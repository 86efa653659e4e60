import importlib
import itertools
import re

import jax
import numpy as np
import pytest

import jaxsample as js
from jaxsample._generation.beam_step import beam_step
from jaxsample._kernels import implementations
from tests.generation.toy import speller, toy
from tests.implementations import EACH

ENDS = (1, 4)
MODEL = toy(12, eos_token_ids=ENDS, max_model_len=32, max_logprobs=0)
PROMPT = [7, 3, 9]


def search(model=MODEL, prompt=PROMPT, config=None, **fields):
    params = js.BeamSearchParams(**{"beam_width": 3, "max_tokens": 6} | fields)
    return js.beam_search(model, prompt, params, config=config)[0].outputs


def ranked(beams, width, length_penalty=1):
    return sorted(beams, key=lambda beam: -beam[1] / len(beam[0]) ** length_penalty)[:width]


def plain_search(model, length_penalty=1, temperature=0, ignore_eos=False, allowed_token_ids=None):
    live, finished = [([], 0.0)], []
    for _ in range(6):
        candidates = []
        for tokens, total in live:
            logprobs = model.logprobs(PROMPT + tokens, temperature or 1)
            for token in allowed_token_ids or np.argsort(-logprobs)[:6].tolist():
                group = finished if token in ENDS and not ignore_eos else candidates
                group.append(([*tokens, token], total + logprobs[token]))
        live = ranked(candidates, 3)
    return ranked(finished + live, 3, length_penalty)


def assert_beams(outputs, expected):
    assert [output.token_ids for output in outputs] == [tokens for tokens, _ in expected]
    np.testing.assert_allclose([o.cumulative_logprob for o in outputs], [b[1] for b in expected], atol=1e-4)
    assert [output.index for output in outputs] == list(range(len(expected)))


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"length_penalty": 0},
        {"length_penalty": -1.5},
        {"length_penalty": 2},
        {"temperature": 0.5},
        {"ignore_eos": True},
        {"allowed_token_ids": [0, 2, 3, 4, 5, 6, 7, 8, 9]},
    ],
    ids=str,
)
def test_the_search_equals_its_rules_in_plain_python(fields):
    for seed in range(8):
        model = toy(12, seed).replace(sampler_config=MODEL.sampler_config)
        assert_beams(search(model, include_stop_str_in_output=True, **fields), plain_search(model, **fields))


def test_a_wide_enough_beam_is_an_exhaustive_search():
    model = toy(4, eos_token_ids=[1], max_model_len=32)
    everything = [
        (list(tokens), sum(model.logprobs([2, *tokens[:i]])[token] for i, token in enumerate(tokens)))
        for length in (1, 2, 3)
        for tokens in itertools.product(range(4), repeat=length)
        if 1 not in tokens[:-1] and (length == 3 or tokens[-1] == 1)
    ]
    outputs = search(model, [2], beam_width=50, max_tokens=3, include_stop_str_in_output=True)
    assert len(outputs) == 40
    assert_beams(outputs, ranked(everything, 50))


def test_width_one_without_eos_is_greedy_up_to_the_models_length():
    (output,) = search(beam_width=1, max_tokens=1000, ignore_eos=True)
    assert (output.token_ids, output.finish_reason) == (MODEL.greedy(PROMPT, 29), "length")


def test_the_end_token_is_the_stop_reason_and_stays_only_on_request():
    kept, dropped = (search(length_penalty=0, include_stop_str_in_output=flag) for flag in (True, False))
    assert [output.finish_reason for output in dropped] == ["stop"] * 3
    assert [[*o.token_ids, o.stop_reason] for o in dropped] == [output.token_ids for output in kept]
    assert [o.cumulative_logprob for o in dropped] == [output.cumulative_logprob for output in kept]


def test_new_settings_and_prompts_reuse_the_one_compiled_step():
    search()
    compiled = beam_step.jitted._cache_size()
    search(prompt=[5] * 9, temperature=0.3, length_penalty=4, max_tokens=11)
    assert beam_step.jitted._cache_size() == compiled


@pytest.mark.parametrize(("penalty", "longest"), [(1e308, True), (-1e308, False)])
def test_a_huge_length_penalty_does_not_overflow(penalty, longest):
    lengths = [len(output.token_ids) for output in search(length_penalty=penalty)]
    assert lengths[0] >= 5 if longest else lengths[0] <= 1


def test_the_configs_masked_ids_never_appear():
    favourite = search(ignore_eos=True)[0].token_ids[0]
    outputs = search(ignore_eos=True, config=MODEL.sampler_config.clone(masked_token_ids=[favourite]))
    assert len(outputs) == 3 and all(favourite not in output.token_ids for output in outputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", EACH)
def test_the_configs_implementation_serves_the_search(name, monkeypatch):
    module, calls = importlib.import_module(f"jaxsample._kernels.{name}"), []
    draw = module.draw
    monkeypatch.setattr(module, "draw", lambda *arguments: calls.append(name) or draw(*arguments))
    monkeypatch.setitem(implementations._DRAWS, name, module.draw)
    config = MODEL.sampler_config.clone(implementation=name)
    assert_beams(search(config=config, include_stop_str_in_output=True), plain_search(MODEL))
    assert calls


@pytest.mark.parametrize("keeps_eos", [False, True])
def test_a_config_with_stats_gets_those_of_greedy_tokens(keeps_eos):
    config = MODEL.sampler_config.clone(stats=True, max_kept=2)
    outputs = search(config=config, length_penalty=0, include_stop_str_in_output=keeps_eos)
    assert any(output.finish_reason == "stop" for output in outputs)
    for output in outputs:
        count = len(output.token_ids)
        zeros = dict.fromkeys(("logprob", "entropy", "kept_logmass"), [0] * count)
        assert vars(output.stats) == zeros | {"num_kept": [1] * count}
        assert output.sampling_mask.token_ids == [[token] for token in output.token_ids]


def test_nan_ends_the_search_of_its_own_prompt():
    params = js.BeamSearchParams(beam_width=3, max_tokens=1)
    bad, good = js.beam_search(MODEL.with_nan_after(9), [PROMPT, [7, 3]], params)
    assert [(o.finish_reason, o.stop_reason) for o in bad.outputs] == [("error", "INVALID_LOGITS")]
    assert (good.request_id, good.finished, good.outputs) == ("1", True, search(prompt=[7, 3], max_tokens=1))


def test_every_beam_obeys_the_grammar_and_is_scored_by_the_model_alone():
    outputs = search(speller(), "go", structured_outputs={"regex": "[xy]{2}-[0-9]"}, max_tokens=9)
    assert len({output.text for output in outputs}) == 3
    for output in outputs:
        assert re.fullmatch("[xy]{2}-[0-9]", output.text) and output.finish_reason == "stop"
        ids = [*b"go", *output.token_ids, 256]
        total = sum(speller().logprobs(ids[:i])[ids[i]] for i in range(2, len(ids)))
        assert output.cumulative_logprob == pytest.approx(total, abs=1e-3)


def test_a_grammar_with_few_sentences_gives_fewer_outputs():
    outputs = search(speller(), "go", structured_outputs={"choice": ["no", "none"]})
    assert sorted(output.text for output in outputs) == ["no", "none"]


def test_a_search_with_nothing_left_is_an_error_that_keeps_its_text():
    config = speller().sampler_config.clone(masked_token_ids=b"y"[0])
    (output,) = search(speller(), "go", config, structured_outputs={"regex": "xy"})
    assert (output.text, output.finish_reason, output.stop_reason) == ("x", "error", "ALL_MASKED")


@pytest.mark.parametrize(("skip", "text"), [(True, ""), (False, "</s>")])
def test_special_tokens_are_shown_on_request(skip, text):
    fields = {"allowed_token_ids": [256], "max_tokens": 1, "include_stop_str_in_output": True}
    assert search(speller(), "x", skip_special_tokens=skip, **fields)[0].text == text


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"watermarking": True}, "watermarking"),
        ({"allowed_token_ids": []}, "allowed_token_ids"),
        ({"allowed_token_ids": [12]}, "allowed_token_ids"),
        ({"allowed_token_ids": [2], "structured_outputs": {"regex": "a"}}, "allowed_token_ids"),
        ({"structured_outputs": {"regex": "a"}}, "structured_outputs"),
        ({"config": MODEL.sampler_config.clone(max_n=2)}, "beam_width"),
        ({"config": MODEL.sampler_config.clone(implementation="pallas")}, "implementation"),
        ({"config": MODEL.sampler_config.clone(logprobs_mode="raw_logits")}, "logprobs_mode"),
        ({"prompt": [1] * 32}, "prompt_ids"),
    ],
)
def test_a_search_that_cannot_start_is_refused_by_name(fields, name):
    with pytest.raises(js.ParameterError) as refusal:
        search(**fields)
    assert refusal.value.parameter == name


def test_each_call_refuses_the_others_params():
    with pytest.raises(js.ParameterError, match="BeamSearchParams"):
        js.beam_search(MODEL, PROMPT, js.SamplingParams())
    with pytest.raises(js.ParameterError, match="beam_search"):
        js.generate(MODEL, PROMPT, js.BeamSearchParams(beam_width=2, max_tokens=2))


@pytest.mark.slow
@pytest.mark.each_jax
def test_a_sharded_vocabulary_gives_the_same_beams():
    with jax.set_mesh(jax.make_mesh((4,), ("v",), axis_types=(jax.sharding.AxisType.Auto,))):
        assert_beams(search(config=MODEL.sampler_config.clone(vocab_axis="v")), plain_search(MODEL))
