import concurrent.futures
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxsample as js
from tests.generation.toy import speller
from tests.pool.engine import Counting
from tests.serving.traffic import compilations
from tests.text.test_grammar_limits import AMBIGUOUS

MODEL = speller()
CONFIG = MODEL.sampler_config.clone(max_model_len=32, pin={"logprobs", "min_tokens"}, max_logprobs=40)
PROMPT = list(b"abc")
GREEDY = js.SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, output_kind="DELTA")
TEXT = bytes(MODEL.greedy(PROMPT, 6)).decode()
ZEROS = np.zeros((2, 257), np.float32)


def new_pool(config=CONFIG, **options):
    return js.RequestPool(config, 2, **{"tokenizer": MODEL.tokenizer, "key": jax.random.key(0)} | options)


def run(pool, place=lambda logits: logits, max_steps=math.inf):
    """Decodes until nothing is left. Returns every piece of output that was sent, by request."""
    ids, pieces, steps = [[0]] * len(pool.active), {}, itertools.count()
    while pool.num_unfinished and next(steps) < max_steps:
        for started in pool.fill():
            ids[started.slot] = started.token_ids
        pending = pool.step(place(np.stack([MODEL.logits(row) for row in ids])))
        ids = [[*row, token] for row, token in zip(ids, pending.tokens.tolist(), strict=True)]
        for result in pool.collect(pending):
            pieces.setdefault(result.request_id, []).extend(result.outputs)
    return pieces


def texts(pool, **options):
    return {name: "".join(piece.text for piece in pieces) for name, pieces in run(pool, **options).items()}


def refused(name, match=None):
    return pytest.raises(js.ParameterError, match=match, check=lambda error: error.parameter == name)


def test_outputs_wait_for_slots_in_order_of_arrival():
    pool = new_pool()
    pool.add("a", js.SamplingParams(n=3), PROMPT)
    pool.add("b", GREEDY, [97])
    assert not pool.active.any() and pool.fill(limit=0) == []
    assert [(s.slot, s.request_id, s.index, s.token_ids) for s in pool.fill()] == [
        (0, "a", 0, PROMPT),
        (1, "a", 1, PROMPT),
    ]
    assert [pool.slot_of("a", index) for index in range(4)] == [0, 1, -1, -1] and pool.fill() == []
    pool.preempt(0)
    pool.preempt(0)
    assert pool.active.tolist() == [False, True] and [s.index for s in pool.fill()] == [0]
    final = pool.abort("a")
    assert final.finished and [output.finish_reason for output in final.outputs] == ["abort"] * 3
    assert [(s.slot, s.request_id) for s in pool.fill()] == [(0, "b")]
    assert pool.abort("a") is None and pool.abort("unknown") is None and pool.slot_of("a") == -1


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"request_id": "first"}, "request_id"),
        ({"request_id": []}, "request_id"),
        ({"params": {"temperature": 0}}, "params"),
        ({"params": GREEDY.clone(logit_bias={1: 1})}, "logit_bias"),
        ({"params": GREEDY.clone(structured_outputs={"regex": "("}, ignore_eos=False)}, "structured_outputs"),
        ({"prompt_ids": []}, "prompt_ids"),
        ({"prompt_ids": [257]}, "prompt_ids"),
        ({"prompt_ids": [97] * 32}, "prompt_ids"),
        ({"output_ids": [257]}, "output_ids"),
        ({"output_ids": [97] * 6}, "output_ids"),
        ({"output_ids": [97], "params": js.SamplingParams(n=2)}, "output_ids"),
    ],
)
def test_a_refused_request_leaves_the_pool_as_it_was(changes, name):
    pools, unseeded = [new_pool(), new_pool()], GREEDY.clone(temperature=2)
    for pool in pools:
        pool.add("first", GREEDY, PROMPT)
    with refused(name):
        pools[0].add(**{"request_id": "second", "params": GREEDY, "prompt_ids": PROMPT} | changes)
    for pool in pools:
        pool.add("second", unseeded, PROMPT)
    assert texts(pools[0]) == texts(pools[1])


def test_an_unseeded_request_needs_a_key():
    with refused("key"):
        new_pool(key=None).add("a", js.SamplingParams(), PROMPT)


def test_a_late_token_does_not_reach_the_next_request_of_that_slot_and_name():
    pool = new_pool()
    pool.add("a", GREEDY, PROMPT)
    pool.fill()
    late = pool.step(ZEROS)
    assert pool.abort("a", error="out of cache").outputs[0].stop_reason == "out of cache"
    pool.add("a", GREEDY, PROMPT)
    assert pool.collect(late) == [] and texts(pool) == {"a": TEXT}


def test_misuse_is_named_and_harms_nothing():
    pool = new_pool()
    pool.add("a", GREEDY, PROMPT)
    pool.fill()
    for arguments, name in [
        ({"logits": np.zeros((3, 257))}, "logits"),
        ({"logits": ZEROS[:, :9]}, "logits"),
        ({"slots": [0, 0]}, "slots"),
        ({"slots": [0, 2]}, "slots"),
        ({"slots": [0.0, 1.0]}, "slots"),
        ({"commit": [True]}, "commit"),
        ({"drafts": [1, 2]}, "drafts"),
    ]:
        with refused(name):
            pool.step(**{"logits": ZEROS} | arguments)
    with refused("slot"):
        pool.preempt(2)
    first, second = pool.step(ZEROS), pool.step(ZEROS)
    with refused("pending", "not yet collected"):
        pool.collect(second)
    with refused("pending", "not a pending step"):
        pool.collect(first.tokens)
    assert pool.collect(first)[0].outputs[0].token_ids == [0]
    with refused("pending", "collected already"):
        pool.collect(first)
    assert pool.collect(second)[0].outputs[0].token_ids == [0]


def test_a_donated_state_is_refused_as_such():
    state = js.init_state(CONFIG, 2)
    js.admit(state, 0, GREEDY, PROMPT)
    for use in (
        lambda: js.admit(state, 1, GREEDY, PROMPT),
        lambda: js.release(state, 0),
        lambda: js.step(state, ZEROS),
        lambda: state.slot_key(0),
    ):
        with refused("state", "was donated"):
            use()


def test_a_request_resumes_from_an_output_that_was_generated_elsewhere():
    params = js.SamplingParams(seed=3, max_tokens=9, min_tokens=7, logprobs=1, output_kind="FINAL_ONLY")
    for request in (params, params.clone(structured_outputs={"regex": "ab[cd]{3}é[e-h]{9}"})):
        pool = new_pool()
        pool.add("whole", request, PROMPT)
        (whole,) = run(pool)["whole"]
        pool.add("rest", request, PROMPT, whole.token_ids[:6])
        (rest,) = run(pool)["rest"]
        assert (rest.token_ids, rest.logprobs) == (whole.token_ids[6:], whole.logprobs[6:])
        assert (rest.text, rest.finish_reason) == (whole.text[5 if "é" in whole.text else 6 :], "length")


@pytest.mark.parametrize(
    ("earlier", "later", "fields", "text", "stop_reason"),
    [
        (" one two", " three", {}, " three", None),
        (" one two", " three", {"include_stop_str_in_output": True}, " three", None),
        (" one </ans", "wers, and more", {}, "wers, and more", None),
        (" one </ans", "wer> two", {}, "", "</answer>"),
        (" one </ans", "wer> two", {"include_stop_str_in_output": True}, "wer>", "</answer>"),
        (" one", " two</answer>", {}, " two", "</answer>"),
    ],
)
@pytest.mark.parametrize("kind", ["DELTA", "FINAL_ONLY"])
def test_a_resumed_output_holds_only_new_text_and_stops_across_the_join(
    earlier, later, fields, text, stop_reason, kind
):
    pool, pieces = new_pool(), []
    params = GREEDY.clone(stop="</answer>", max_tokens=len(earlier + later), output_kind=kind, **fields)
    pool.add("a", params, PROMPT, list(earlier.encode()))
    pool.fill()
    for token in later.encode():
        results = pool.collect(pool.step(np.float32([np.arange(257) == token] * 2)))
        pieces += [result.outputs[0] for result in results]
    assert ("".join(piece.text for piece in pieces), pieces[-1].stop_reason) == (text, stop_reason)


def scores(start, end):
    logits = np.stack([MODEL.logits(PROMPT[: place + 1]) for place in range(2)])
    scored = js.score_prompt(logits, PROMPT[1:], CONFIG).logprobs
    return jax.tree.map(lambda leaf: np.asarray(leaf)[start:end], scored)


def test_one_output_is_asked_for_the_prompt_scores_that_are_missing():
    pool = new_pool()
    pool.add("a", js.SamplingParams(n=2, prompt_logprobs=0, max_tokens=1, output_kind="FINAL_ONLY"), PROMPT)
    assert [started.score_from for started in pool.fill()] == [0, None]
    assert pool.collect(pool.step(ZEROS, commit=[False, False])) == []
    pool.push_prompt_scores("a", scores(0, 1))
    pool.preempt(0)
    assert [started.score_from for started in pool.fill()] == [1]
    pending = pool.step(ZEROS)
    with refused("request_id", "push_prompt_scores"):
        pool.collect(pending)
    assert pool.push_prompt_scores("a", scores(1, 2)) is None
    (result,) = pool.collect(pending)
    assert result.prompt_logprobs[2][99].logprob == pytest.approx(MODEL.logprobs(PROMPT[:2])[99], abs=1e-4)
    assert pool.push_prompt_scores("a", scores(1, 2)) is None


@pytest.mark.parametrize("length", [1, 3])
def test_a_request_for_no_tokens_takes_no_slot(length):
    pool = new_pool(key=None)
    pool.add("full", js.SamplingParams(n=3, seed=0), PROMPT)
    pool.add("a", js.SamplingParams(n=2, max_tokens=0, prompt_logprobs=0), PROMPT[:length])
    assert [(s.slot, s.score_from) for s in pool.fill()] == [(0, None), (1, None), (None, 0)]
    result = pool.push_prompt_scores("a", scores(0, length - 1))
    assert [(output.token_ids, output.finish_reason) for output in result.outputs] == [([], "length")] * 2
    assert result.finished and len(result.prompt_logprobs) == length and pool.num_unfinished == 1


@pytest.mark.parametrize("counts", [(2, None), (2, 40)])
def test_each_row_gets_the_logprobs_that_it_asked_for(counts):
    pool = new_pool()
    for name, count in enumerate(counts):
        pool.add(name, GREEDY.clone(logprobs=count, max_tokens=1), PROMPT)
    pieces, likeliest = run(pool), np.argsort(-MODEL.logits(PROMPT)).tolist()
    for name, count in enumerate(counts):
        logprobs = pieces[name][0].logprobs
        assert logprobs is None if count is None else list(logprobs[0]) == likeliest[:count]


def test_a_stack_steps_inside_its_own_jit_and_gets_a_mask_only_for_a_grammar():
    masks = []

    @jax.jit
    def negate_and_step(state, inputs, **arrays):
        return js.step(state, -inputs["negated"], **arrays)

    def step(state, inputs, **arrays):
        masks.append(arrays["grammar_mask"] is not None)
        return negate_and_step(state, inputs, **arrays)

    pool = new_pool(step=step)
    pool.warm_up(inputs=lambda shape: {"negated": np.zeros((*shape, 257), np.float32)})
    masks.clear()
    pool.add("plain", GREEDY, PROMPT)
    pool.add("grammar", GREEDY.clone(structured_outputs={"regex": "xy"}, ignore_eos=False), PROMPT)
    with compilations() as compiled:
        assert texts(pool, place=lambda logits: {"negated": -logits}) == {"plain": TEXT, "grammar": "xy"}
    assert masks == [True] * 3 + [False] * 3 and compiled == []
    with refused("step"):
        new_pool(step=lambda state, *_, **__: state).step(ZEROS)


def test_a_stack_may_bring_its_own_masks():
    pool, mask = new_pool(), np.zeros((2, 9), np.int32)
    mask[:, 1] = 1 << 3
    pool.add("a", GREEDY, PROMPT)
    pool.fill()
    assert pool.collect(pool.step(ZEROS, grammar_mask=mask))[0].outputs[0].token_ids == [35]
    pool.add("b", js.SamplingParams(structured_outputs={"regex": "xy"}), PROMPT)
    pool.fill()
    with refused("grammar_mask"):
        pool.step(ZEROS, grammar_mask=mask)


def test_a_grammar_that_passes_its_work_limit_ends_only_its_own_output():
    pool = new_pool(CONFIG.clone(max_grammar_work=100))
    pool.add(
        "heavy",
        js.SamplingParams(
            structured_outputs=AMBIGUOUS, min_tokens=25, max_tokens=25, output_kind="FINAL_ONLY"
        ),
        PROMPT,
    )
    pool.add("plain", GREEDY.clone(max_tokens=25, output_kind="FINAL_ONLY"), PROMPT)
    pieces = run(pool)
    (heavy,), (plain,) = pieces["heavy"], pieces["plain"]
    assert heavy.finish_reason == "error" and 0 < len(heavy.text) < 25, heavy
    assert "max_grammar_work" in heavy.stop_reason and plain.token_ids == MODEL.greedy(PROMPT, 25)


def test_a_host_processor_sees_each_token_once_through_overlap_and_preemption():
    pool, original = new_pool(CONFIG.clone(pin={"on_host"})), Counting(fails_at=3)
    params = GREEDY.clone(logits_processors=[js.on_host(original)], output_kind="FINAL_ONLY")
    pool.add("a", params, PROMPT)
    pool.add("b", params, PROMPT)
    pool.fill()
    steps = [pool.step(ZEROS, commit=[True, False]), pool.step(ZEROS)]
    pool.preempt(0)
    assert [started.token_ids for started in pool.fill()] == [PROMPT]  # Its two tokens are drawn again.
    assert [pool.collect(step) for step in steps] == [[], []]
    results = [result for step in [pool.step(ZEROS) for _ in range(5)] for result in pool.collect(step)]
    assert [(r.outputs[0].token_ids, r.outputs[0].finish_reason) for r in results] == [([0] * 3, "error")] * 2
    assert original.calls == 0 and [clone.calls for clone in original.clones] == [4, 4]


def test_requests_may_be_added_and_aborted_from_other_threads():
    pool = new_pool()

    def client(number):
        for name in range(20 * number, 20 * number + 20):
            pool.add(name, GREEDY, PROMPT)
            if name % 2 and (final := pool.abort(name)):
                yield name, final.outputs[0].finish_reason

    pool.add("until the clients are done", js.SamplingParams(n=30, max_tokens=2), PROMPT)
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        clients = [threads.submit(dict, client(number)) for number in range(3)]
        finished = texts(pool)
    finished |= texts(pool)
    assert all(finished[name] == TEXT for name in range(0, 60, 2))
    assert {reason for done in clients for reason in done.result().values()} == {"abort"}
    assert not pool.active.any()


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_on_a_mesh_the_tokens_are_the_same_and_nothing_compiles(kind):
    requests = {
        "unseeded": js.SamplingParams(n=3, top_p=0.9, logprobs=1, output_kind="DELTA", max_tokens=4),
        "grammar": js.SamplingParams(seed=1, structured_outputs={"regex": "[a-h]{3}"}, output_kind="DELTA"),
    }

    def serve(pool, **options):
        for name, params in requests.items():
            pool.add(name, params, PROMPT)
        return texts(pool, **options)

    expected = serve(new_pool())
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(kind,) * 2)
    sharding = NamedSharding(mesh, PartitionSpec("data", "model"))

    def place(logits):
        return jax.device_put(np.pad(logits, [(0, 0), (0, 3)]), sharding)

    with jax.set_mesh(mesh):
        pool = new_pool(CONFIG.clone(vocab_axis="model"))
        pool.warm_up(width=260, sharding=sharding, num_drafts=1)
        drafted = jax.device_put(jnp.zeros((2, 2, 260)), PartitionSpec("data", None, "model"))
        with compilations() as compiled:
            assert serve(pool, place=place) == expected
            assert pool.collect(pool.step(drafted, drafts=[[1], [2]])) == []
            pool.recover()
            assert pool.collect(pool.step(drafted, drafts=[[1], [2]])) == []
            pool.recover()
            assert serve(pool, place=place)["grammar"] == expected["grammar"]
    assert compiled == []


def test_a_step_that_leaves_out_a_slot_in_use_is_refused():
    pool = new_pool()
    pool.add("a", GREEDY, PROMPT)
    pool.fill()
    assert len(pool.collect(pool.step(ZEROS[:1]))) == 1
    pool.add("b", GREEDY, PROMPT)
    pool.fill()
    with refused("logits", "a later slot is in use"):
        pool.step(ZEROS[:1])


def test_a_step_under_jit_is_refused_and_the_pool_goes_on():
    pool = new_pool()
    with refused("logits", "step="):
        jax.jit(lambda logits: pool.step(logits).tokens)(ZEROS)
    pool.add("a", GREEDY, PROMPT)
    assert texts(pool) == {"a": TEXT}


def test_earlier_tokens_that_break_the_grammar_are_refused_with_the_reason():
    params = js.SamplingParams(structured_outputs={"choice": ["yes"]})
    with refused("output_ids", "token 120 breaks the grammar"):
        new_pool().add("a", params, PROMPT, list(b"yx"))


@pytest.mark.slow
def test_a_step_of_no_rows_changes_nothing():
    pool = new_pool()
    pool.add("a", GREEDY, PROMPT)
    pool.fill()
    assert pool.collect(pool.step(ZEROS[:0], slots=[], commit=[])) == []
    pool.preempt(0)
    assert texts(pool) == {"a": TEXT}
