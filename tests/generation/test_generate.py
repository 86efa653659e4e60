import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from jaxsample._generation import cached
from jaxsample._generation.lookup import PromptLookup
from tests.generation.toy import Toy, speller, toy
from tests.pool.engine import Counting, Restless

MODEL = speller()
EOS = 256
KEY = jax.random.key(3)
GREEDY = js.SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)

PROMPTS = ["a", "abcabcab", "hgf" * 25, "bad", "cafe", "dd", "e", "fade", "gag", "head", "beef"]
REQUESTS = [
    js.SamplingParams(**{"max_tokens": 24, "temperature": 0.7} | fields)
    for fields in [
        {"temperature": 0, "ignore_eos": True},
        {"seed": 1, "n": 3, "logprobs": 2},
        {"max_tokens": None, "ignore_eos": True, "top_k": 3},
        {"seed": 2, "frequency_penalty": 0.4, "presence_penalty": 0.3, "repetition_penalty": 1.1},
        {"n": 2, "top_p": 0.8, "min_p": 0.05, "logprob_token_ids": [97, 5]},
        {"seed": 3, "structured_outputs": {"regex": "(ab|cd){4,7}!"}, "n": 2},
        {"seed": 4, "stop": "ea", "bad_words": ["aa"]},
        {"seed": 5, "logit_bias": {EOS: 9}, "min_tokens": 7},
        {"seed": 6, "allowed_token_ids": [120, 121], "max_tokens": 9},
        {"trace_decode_token_ids": list(b"headheadhead")},
        {"temperature": 0, "repetition_detection": {"max_pattern_size": 4, "min_count": 2}},
    ]
]


def generate_one(params, prompt="abc", model=MODEL, **options):
    return js.generate(model, prompt, params, num_slots=1, **options)[0].outputs[0]


@pytest.fixture(scope="module")
def results():
    return js.generate(MODEL, PROMPTS, REQUESTS, key=KEY, num_slots=1)


def test_greedy_text_is_the_models_argmax_without_a_cache(results):
    result, expected = results[0], MODEL.greedy(b"a", 24)
    assert (result.request_id, result.prompt, result.prompt_token_ids) == ("0", "a", [97])
    assert (result.outputs[0].token_ids, result.outputs[0].text) == (expected, bytes(expected).decode())
    assert result.finished and result.outputs[0].finish_reason == "length"


def test_seeded_outputs_are_the_references_draws_with_their_logprobs(results):
    assert len({output.text for output in results[1].outputs}) == 3
    for output in results[1].outputs:
        ids = list(b"abcabcab")
        for position, token in enumerate(output.token_ids):
            key = js.request_key(1, position, output.index)
            assert token == js.reference.draw(key, MODEL.logits(ids), temperature=0.7).tokens
            assert output.logprobs[position][token].logprob == pytest.approx(
                MODEL.logprobs(ids)[token], abs=1e-4
            )
            ids.append(token)


def test_each_request_gets_its_own_fields(results):
    outputs = [result.outputs[0] for result in results]
    assert len(outputs[2].token_ids) == 128 - 75
    assert {97, 5} <= set(outputs[4].logprobs[0]) and outputs[3].logprobs is None
    assert all(re.fullmatch("(ab|cd){4,7}!", output.text) for output in results[5].outputs)
    assert outputs[6].stop_reason == "ea" and "aa" not in outputs[6].text
    assert len(outputs[7].token_ids) > 7 and outputs[7].token_ids[-1] == EOS
    assert re.fullmatch("[xy]{9}", outputs[8].text)
    assert outputs[9].text == "headheadhead"
    assert outputs[10].finish_reason == "repetition"


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"num_slots": 4},
        {"num_slots": 1, "prefill_chunk": 4},
        {"num_slots": 4, "num_drafts": 3},
        {"num_slots": 4, "num_drafts": 3, "draft_model": MODEL.replace(by_token=0.7 * MODEL.by_token)},
        {"num_slots": 4, "num_steps": 5},
    ],
    ids=" ".join,
)
def test_results_do_not_depend_on_slots_chunks_or_drafts(results, options):
    def comparable(results):
        leaves, structure = jax.tree.flatten([result.to_dict() for result in results])
        return structure, [pytest.approx(leaf, abs=1e-4) if type(leaf) is float else leaf for leaf in leaves]

    assert comparable(js.generate(MODEL, PROMPTS, REQUESTS, key=KEY, **options)) == comparable(results)


@pytest.mark.slow
def test_accepted_drafts_save_steps():
    params = js.SamplingParams(
        seed=0, max_tokens=99, structured_outputs={"regex": "(xyz){12}"}, output_kind="DELTA"
    )
    pieces = []
    js.generate(MODEL, ["xyz"] * 4, params, num_drafts=3, on_output=pieces.append)
    texts = [piece.outputs[0].text for piece in pieces if piece.request_id == "0"]
    assert texts[:4] == ["x", "y", "zxyz", "xyzx"] and "".join(texts) == "xyz" * 12


def test_the_lookup_prefers_the_longest_then_the_latest_match():
    assert PromptLookup([1, 2, 3, 7, 2, 3, 8, 1, 2, 3]).draft(2) == [7, 2]
    assert PromptLookup([2, 3, 7, 2, 3, 8, 2, 3]).draft(5) == [8, 2, 3, 8, 2]
    assert PromptLookup([1, 2, 3, 2]).draft(2) == []


def test_unseeded_requests_follow_the_key_and_differ_from_each_other():
    def texts(seed):
        params = js.SamplingParams(temperature=2, ignore_eos=True)
        results = js.generate(MODEL, ["a", "a"], params, key=jax.random.key(seed), num_slots=1)
        return [result.outputs[0].text for result in results]

    assert texts(0) == texts(0)
    assert len({*texts(0), *texts(1)}) == 4


@pytest.mark.parametrize("options", [{"num_slots": 1}, {"num_slots": 4, "num_drafts": 3}], ids=str)
@pytest.mark.slow
def test_a_failing_output_keeps_its_text_and_spares_the_others(options):
    requests = [
        js.SamplingParams(seed=0, structured_outputs={"regex": "abab!ab"}),
        js.SamplingParams(seed=0, structured_outputs={"regex": "xy"}, allowed_token_ids=[120]),
        GREEDY,
    ]
    prompts = ["abab!ab", "a", "abc"]
    results = js.generate(MODEL.with_nan_after(ord("!")), prompts, requests, **options)
    assert [(r.outputs[0].text, r.outputs[0].finish_reason, r.outputs[0].stop_reason) for r in results] == [
        ("abab!", "error", "INVALID_LOGITS"),
        ("x", "error", "ALL_MASKED"),
        (bytes(MODEL.greedy(b"abc", 20)).decode(), "length", None),
    ]


@pytest.mark.slow
def test_each_output_has_its_own_processors_which_see_each_token_once():
    config = MODEL.sampler_config.clone(pin={"on_host"}, processors=[Restless()], stats=True)
    shared, single = Counting(fails_at=9), Counting()
    on_host = GREEDY.clone(logits_processors=[js.on_host(shared)])
    stateful = GREEDY.clone(logits_processors=[Restless()])
    requests = [on_host, on_host, GREEDY.clone(logits_processors=[js.on_host(single)]), stateful, stateful]
    results = js.generate(MODEL, ["abababab"] * 5, requests, config=config, num_slots=4, num_drafts=3)
    outputs = [result.outputs[0] for result in results]
    assert outputs[0] == outputs[1] and outputs[0].stop_reason == "INVALID_LOGITS"
    assert outputs[0].token_ids == outputs[2].token_ids[:9]
    assert (shared.calls, [clone.calls for clone in shared.clones], single.calls) == (0, [10, 10], 20)

    ids, state = list(b"abababab"), 0
    for _ in range(20):
        ids.append(int(np.where(np.arange(257) == 97 + state % 8, -np.inf, MODEL.logits(ids)).argmax()))
        state = (3 * (state + 1) + ids[-1]) % 101
    assert outputs[3].token_ids == outputs[4].token_ids == ids[8:]
    assert outputs[3].stats.num_kept == [1] * 20


def test_a_request_for_no_tokens_only_scores_its_prompt():
    sent, scoring = [], js.SamplingParams(max_tokens=0, prompt_logprobs=0)
    results = js.generate(
        MODEL, ["a", "abc", "abc"], [scoring, scoring, GREEDY], num_slots=1, on_output=sent.append
    )
    assert sent[:2] == results[:2] and [len(result.prompt_logprobs) for result in results[:2]] == [1, 3]
    assert [(r.outputs[0].token_ids, r.outputs[0].finish_reason) for r in results] == [
        ([], "length"),
        ([], "length"),
        (MODEL.greedy(b"abc", 20), "length"),
    ]


@pytest.mark.parametrize(
    ("kind", "lengths"), [("DELTA", [1, 3, 1]), ("CUMULATIVE", [1, 4, 5]), ("FINAL_ONLY", [5])]
)
def test_outputs_come_in_the_requests_kind_and_the_result_is_whole(kind, lengths):
    pieces = []
    params = GREEDY.clone(max_tokens=5, output_kind=kind, stream_interval=3)
    assert generate_one(params, on_output=pieces.append).token_ids == MODEL.greedy(b"abc", 5)
    assert [len(piece.outputs[0].text) for piece in pieces] == lengths


def test_an_output_comes_before_the_next_step_runs(monkeypatch):
    events, forward = [], cached._forward
    monkeypatch.setattr(cached, "_forward", lambda *args: events.append("step") or forward(*args))
    generate_one(GREEDY.clone(max_tokens=2), on_output=lambda _: events.append("output"))
    assert events == ["step", "output"] * 2


def test_the_progress_bar_counts_finished_outputs(capsys):
    generate_one(GREEDY)
    assert capsys.readouterr() == ("", "")
    js.generate(MODEL, ["a", "b"], js.SamplingParams(seed=0, n=3), num_slots=1, progress=True)
    out, err = capsys.readouterr()
    assert not out and "6/6" in err.split("\r")[-1]


def test_a_missing_progress_bar_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    with pytest.raises(ModuleNotFoundError, match=r"jaxsample\[text\]"):
        generate_one(GREEDY, progress=True)


@pytest.mark.parametrize(
    "prompts",
    [
        "ab",
        ["ab"],
        [97, 98],
        [(97, 98)],
        range(97, 99),
        np.int64([97, 98]),
        jnp.array([[97, 98]]),
        iter(["ab"]),
    ],
)
def test_prompts_may_be_text_or_ids_in_any_container(prompts):
    (result,) = js.generate(MODEL, prompts, GREEDY)
    assert result.outputs[0].token_ids == MODEL.greedy(b"ab", 20)


def test_no_prompts_give_no_results():
    assert js.generate(MODEL, [], GREEDY) == []


@pytest.mark.slow
def test_an_unpinned_config_gets_room_for_what_the_requests_ask():
    def never_twice(output, logits):
        return logits.at[output.ids[jnp.maximum(output.length - 1, 0)]].set(-jnp.inf)

    params = GREEDY.clone(
        logits_processors=[never_twice], logit_bias=dict.fromkeys(range(5), 30), logprobs=-1
    )
    model = toy(40, max_model_len=32, max_logprobs=-1, max_list_ids=2)
    output = generate_one(params, [7], model)
    assert set(output.token_ids) <= set(range(5)) and np.diff(output.token_ids).all()
    assert output.text == "" and len(output.logprobs[0]) == 40


def test_prompts_may_not_share_a_host_object_that_cannot_be_cloned():
    class Counter:
        def __call__(self, output, logits):
            return logits

    with pytest.raises(js.ParameterError, match="several outputs would share"):
        js.generate(toy(4), [[1], [2]], GREEDY.clone(logits_processors=[js.on_host(Counter())]))


class Unused(Toy):
    def init_cache(self, rows, length):
        raise AssertionError("the model ran")


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}, "model"),
        ({"prompts": ["a", "b" * 128]}, "prompt_ids"),
        ({"prompts": ["a", ""]}, "prompt_ids"),
        ({"prompts": [[97], [257]]}, "prompt_ids"),
        ({"prompts": [[97], [-1]]}, "prompt_ids"),
        ({"prompts": [97, "a"]}, "prompts"),
        ({"prompts": [97.0]}, "prompts"),
        ({"prompts": b"ab"}, "prompts"),
        ({"prompts": None}, "prompts"),
        ({"prompts": [{"role": "user", "content": "a"}]}, "prompts"),
        ({"model": Unused(**vars(toy(4)))}, "prompts"),
        ({"model": Unused(**vars(toy(4))), "prompts": [1], "params": GREEDY.clone(stop="a")}, "stop"),
        ({"params": [GREEDY]}, "params"),
        ({"params": {"temperature": 0}}, "params"),
        ({"params": None}, "key"),
        ({"params": [GREEDY, js.SamplingParams()]}, "key"),
        ({"params": [GREEDY, GREEDY.clone(logprobs=4)]}, "logprobs"),
        ({"params": [GREEDY, GREEDY.clone(structured_outputs={"regex": "("})]}, "structured_outputs"),
        (
            {"params": [GREEDY, GREEDY.clone(logprobs=1)], "config": MODEL.sampler_config.clone(pin=set())},
            "logprobs",
        ),
        ({"key": 7}, "key"),
        ({"config": {"vocab_size": 257}}, "config"),
        ({"config": js.SamplerConfig(vocab_size=257)}, "max_model_len"),
        ({"config": MODEL.sampler_config.clone(vocab_size=258)}, "vocab_size"),
        ({"num_slots": 0}, "num_slots"),
        ({"prefill_chunk": 2.5}, "prefill_chunk"),
        ({"num_drafts": -1}, "num_drafts"),
        ({"on_output": True}, "on_output"),
    ],
)
def test_bad_input_is_refused_by_name_before_the_model_runs(changes, name):
    with pytest.raises(js.ParameterError) as refusal:
        js.generate(**{"model": Unused(**vars(MODEL)), "prompts": ["a", "b"], "params": GREEDY} | changes)
    assert refusal.value.parameter == name
