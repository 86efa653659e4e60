"""Slots. Most tests share the two programs of the churn."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from jaxsample import SamplingParams, Status
from tests.serving import churn, traffic
from tests.serving.traffic import Request

PLAIN = SamplingParams(seed=7, ignore_eos=True, watermarking=False, detokenize=False)
NARROW = js.SamplerConfig(vocab_size=128, eos_token_ids=[2, 3], max_model_len=40, pin=set())


def request_of(params=PLAIN, prompt=(1, 7, 9), **changes):
    return Request(params.clone(**changes), list(prompt), np.uint32([5, 6]))


def admit(state, slot, request):
    return js.admit(state, slot, request.params, request.prompt, request.output, key=request.key)


def step(state, rows, commit=True):
    """Steps up to three `(slot, request)` pairs. It appends nothing to the requests."""
    logits, slots = np.zeros((churn.SMALL, traffic.WIDTH), np.float32), np.full(churn.SMALL, -1)
    for row, (slot, request) in enumerate(rows):
        logits[row], slots[row] = request.logits(), slot
    state, result = churn.call(state, logits, slots, np.full(churn.SMALL, commit))
    return state, jax.device_get(result)


def decode(state, slot, request, count):
    """Appends tokens to a request until it has `count` or ends, and checks each against the reference."""
    while len(request.output) < count and not request.finish_reason():
        state, result = step(state, [(slot, request)])
        assert (result.tokens[0], result.status[0]) == (request.expected().tokens, Status.OK)
        traffic.assert_same_logprobs(traffic.row_of(result.logprobs, 0), request.expected().logprobs)
        request.output.append(int(result.tokens[0]))
    return state


def copy_of(state):
    return jax.tree.map(np.array, state)


@pytest.mark.slow
def test_under_churn_each_request_gets_its_tokens_alone_and_nothing_compiles():
    run = churn.Churn(seed=0)
    with traffic.compilations() as compiled:
        for _ in range(500):
            run.step()
    assert compiled == []
    for event in ["stop", "length", "repetition", "preempted", "resumed", "discarded", "INVALID_LOGITS"]:
        assert run.events[event] >= 10, run.events


@pytest.mark.parametrize("seed", [7, None])
def test_a_preempted_request_resumes_in_another_slot_with_the_same_tokens(seed):
    whole = request_of(seed=seed, repetition_penalty=1.5, frequency_penalty=1, presence_penalty=1)
    parts = dataclasses.replace(whole, output=[])
    decode(admit(churn.new_state(), 0, whole), 0, whole, 10)

    state = decode(admit(churn.new_state(), 2, parts), 2, parts, 4)
    state = js.admit(state, 5, parts.params, parts.prompt, parts.output, key=state.slot_key(2))
    state, discarded = step(js.release(state, 2), [(5, parts)], commit=False)
    decode(state, 5, parts, 10)
    assert parts.output == whole.output and len(whole.output) == 10
    assert discarded.tokens[0] == whole.output[4]


def test_unseeded_requests_take_their_streams_from_the_key_and_the_count_of_admissions():
    def keys(seed):
        state, found = js.init_state(traffic.CONFIG, churn.NUM_SLOTS, key=jax.random.key(seed)), []
        for slot in (0, 0, 1):
            state = js.admit(state, slot, SamplingParams(), [1])
            found.append(tuple(jax.random.key_data(state.slot_key(slot)).tolist()))
        return found

    assert keys(0) == keys(0) and len({*keys(0), *keys(1)}) == 6


def test_a_vacated_slot_keeps_nothing_of_its_last_request():
    fields = traffic.random_fields(np.random.default_rng(3), chance=1) | {"repetition_detection": None}
    full, plain = request_of(SamplingParams(**fields)), request_of(prompt=[9])
    state = decode(admit(churn.new_state(), 2, full), 2, full, 2)
    state = admit(admit(state, 0, full), 2, plain)

    fresh = admit(churn.new_state(), 2, plain)
    parts = [traffic.row_of(copy_of((s.batch, s.prompt, s.output, s.finished)), 2) for s in (state, fresh)]
    chex.assert_trees_all_equal(*parts)
    decode(decode(state, 0, full, 8), 2, plain, 8)
    assert len(full.output) > 2


@pytest.mark.parametrize(
    ("parameter", "arguments"),
    [
        ("slot", {"slot": -1}),
        ("slot", {"slot": churn.NUM_SLOTS}),
        ("slot", {"slot": 2**32}),
        ("slot", {"slot": 1.0}),
        ("slot", {"slot": True}),
        ("slot", {"slot": [1]}),
        ("params", {"params": {"temperature": 0}}),
        ("prompt_ids", {"prompt_ids": []}),
        ("prompt_ids", {"prompt_ids": "Hello"}),
        ("prompt_ids", {"prompt_ids": [[1, 2]]}),
        ("prompt_ids", {"prompt_ids": [traffic.VOCAB_SIZE]}),
        ("prompt_ids", {"prompt_ids": [1] * traffic.MAX_MODEL_LEN}),
        ("output_ids", {"output_ids": [1] * traffic.MAX_MODEL_LEN}),
        ("output_ids", {"output_ids": [1, -1]}),
        ("key", {"key": 7}),
        ("n", {"params": SamplingParams(n=2)}),
        ("logprobs", {"params": SamplingParams(logprobs=10**6)}),
        ("logit_bias", {"params": SamplingParams(logit_bias=dict.fromkeys(range(9), 1.0))}),
        ("allowed_token_ids", {"params": SamplingParams(allowed_token_ids=list(range(9)))}),
        ("stop_token_ids", {"params": SamplingParams(stop_token_ids=list(range(20)))}),
        ("bad_words", {"params": SamplingParams(bad_words_token_ids=[[1, 2, 3]] * 2 + [[4] * 6])}),
        ("bad_words", {"params": SamplingParams(bad_words=["no tokenizer"])}),
        ("logits_processors", {"params": SamplingParams(logits_processors=[lambda output, logits: logits])}),
    ],
)
def test_a_refused_admission_changes_nothing(parameter, arguments):
    request = request_of(frequency_penalty=1)
    state = decode(admit(churn.new_state(), 1, request), 1, request, 2)
    before = copy_of(state)
    with traffic.compilations() as compiled, pytest.raises(js.ParameterError) as refusal:
        js.admit(state, **{"slot": 1, "params": PLAIN, "prompt_ids": [1]} | arguments)
    assert refusal.value.parameter == parameter and compiled == []
    chex.assert_trees_all_equal(copy_of(state), before)
    decode(state, 1, request, 4)


def test_what_a_narrow_pin_lacks_is_refused_and_the_message_names_the_way_out():
    state = js.init_state(NARROW, 2)
    with pytest.raises(js.ParameterError, match=r'presence_penalty.*Add "penalties"'):
        js.admit(state, 0, PLAIN.clone(presence_penalty=1), [1])
    with pytest.raises(js.ParameterError, match=r"key.*give it a seed"):
        js.admit(state, 0, SamplingParams(), [1])


@pytest.mark.parametrize(
    ("parameter", "call"),
    [
        ("num_slots", lambda state: js.init_state(NARROW, 0)),
        ("num_slots", lambda state: js.init_state(NARROW, 2.0)),
        ("config", lambda state: js.init_state({"vocab_size": 5}, 2)),
        ("key", lambda state: js.admit(state, 0, PLAIN, [1], key=np.zeros((2, 2), np.uint32))),
        ("slot", lambda state: js.release(state, 2)),
        ("slot", lambda state: state.slot_key(-1)),
        ("state", lambda state: js.release((state, None), 0)),
        ("state", lambda state: js.admit(None, 0, PLAIN, [1])),
        ("state", lambda state: js.step(np.zeros((2, 128)), state)),
        ("logits", lambda state: js.step(state, np.zeros((3, 128)))),
        ("logits", lambda state: js.step(state, np.zeros((2, 127)))),
        ("logits", lambda state: js.step(state, np.zeros((2, 1, 128)))),
        ("slots", lambda state: js.step(state, np.zeros((2, 128)), [0, 1, -1])),
        ("slots", lambda state: js.step(state, np.zeros((2, 128)), [0.0, 1.0])),
        ("commit", lambda state: js.step(state, np.zeros((2, 128)), commit=[True] * 3)),
        ("batch_sizes", lambda state: js.warm_up(state, 8)),
        ("batch_sizes", lambda state: js.warm_up(state, [8, 0])),
        ("batch_sizes", lambda state: js.warm_up(state, "8")),
        ("width", lambda state: js.warm_up(state, [8], width=127)),
        ("sharding", lambda state: js.warm_up(state, [8], sharding=jax.P("data"))),
    ],
)
def test_a_wrong_argument_is_refused_by_name(parameter, call):
    with pytest.raises(js.ParameterError) as refusal:
        call(js.init_state(NARROW, 2))
    assert refusal.value.parameter == parameter


@pytest.mark.parametrize("bad", [(0, 0), (-2, 6), (2**31 - 1, -(2**31))])
def test_slots_out_of_range_or_given_twice_fail_their_rows_alone(bad):
    request, state = request_of(), churn.new_state()
    for slot in range(churn.NUM_SLOTS):
        state = admit(state, slot, request)
    state, result = step(state, [(bad[0], request), (5, request), (bad[1], request)])
    token = request.expected().tokens
    assert result.status.tolist() == [Status.INVALID_SLOT, Status.OK, Status.INVALID_SLOT]
    assert result.tokens.tolist() == [0, token, 0]
    chex.assert_trees_all_equal(copy_of(state.output), traffic.history([[]] * 5 + [[token]]))


def test_empty_released_and_finished_slots_are_inactive():
    request = request_of(max_tokens=1)
    state = js.release(admit(admit(churn.new_state(), 1, request), 2, request), 1)
    state = decode(state, 2, request, 1)
    before = copy_of(state)
    state, result = step(state, [(slot, request) for slot in range(3)])
    assert result.status.tolist() == [Status.INACTIVE] * 3 and result.tokens.tolist() == [0] * 3
    assert result.finished.tolist() == [False, False, True]
    chex.assert_trees_all_equal(copy_of(state), before)


def test_a_row_with_nan_or_nothing_left_or_no_mask_commits_nothing():
    structured = PLAIN.clone(structured_outputs=js.StructuredOutputsParams(regex="a"), ignore_eos=False)
    state = churn.new_state()
    for slot, params in enumerate([PLAIN.clone(max_tokens=1), PLAIN.clone(max_tokens=1), structured]):
        state = js.admit(state, slot, params, [1])
    before, logits = copy_of(state), np.zeros((3, traffic.WIDTH), np.float32)
    logits[0, 17], logits[1] = np.nan, -np.inf
    state, result = churn.call(state, logits, [0, 1, 2])
    assert result.status.tolist() == [Status.INVALID_LOGITS, Status.ALL_MASKED, Status.MISSING_MASK]
    assert not result.finished.any()
    chex.assert_trees_all_equal(copy_of(state), before)


def test_the_device_sees_a_repetition_exactly_when_the_host_does():
    config = traffic.UNPINNED.clone(max_model_len=256, pin={"repetition_detection", "min_tokens"})
    rng, state, verdicts = np.random.default_rng(0), js.init_state(config, 1), []
    for _ in range(150):
        size, count = int(rng.choice([1, 2, 5, 31, 32, 33, 70])), int(rng.choice([2, 3]))
        largest = max(size + int(rng.choice([-1, 0, 40])), 1)
        rule = traffic.repetition(largest, min(int(rng.choice([0, size, size + 1])), largest), count)
        params = PLAIN.clone(
            repetition_detection=rule, max_tokens=None, min_tokens=int(rng.choice([0, 0, 9]))
        )
        tokens = [9, *rng.integers(10, 99, size).tolist() * count][: size * count + rng.choice([0, 1, 1])]
        stream = js.RequestStream(params, config, [1])
        output = stream.push(tokens).outputs[0].token_ids
        state = js.admit(state, 0, params, [1], output)
        assert np.array(state.finished)[0] == stream.finished, (params, output)
        verdicts.append(stream.finished)
    assert 20 < sum(verdicts) < 130


def test_admit_release_and_a_donating_step_consume_the_state():
    request = request_of()
    for call in (
        lambda s: admit(s, 0, request),
        lambda s: js.release(s, 0),
        lambda s: step(s, [(0, request)]),
    ):
        state = churn.new_state()
        call(state)
        assert state.output.ids.is_deleted() and state.prompt.ids.is_deleted()


@pytest.mark.optimized
@pytest.mark.slow
def test_a_donating_step_copies_no_history():
    config = js.SamplerConfig(vocab_size=64, max_model_len=2**16, pin={"repetition_detection", "bad_words"})
    state = js.init_state(config, 4)
    program = jax.jit(js.step, donate_argnums=0).lower(state, jnp.zeros((4, 64))).compile()
    assert program.memory_analysis().temp_size_in_bytes < state.output.ids.nbytes / 2


@pytest.mark.slow
def test_warm_up_covers_the_usual_calls_and_leaves_the_state_alone():
    state = js.admit(js.init_state(NARROW, 2), 1, PLAIN, [1])
    before, logits = copy_of(state), jnp.zeros((2, 128), jnp.bfloat16)
    key, on_device = jax.random.key(1), jnp.array([1, 0])
    js.warm_up(state, batch_sizes=np.array([2]), dtype=jnp.bfloat16)
    chex.assert_trees_all_equal(copy_of(state), before)

    jitted = jax.jit(js.step, donate_argnums=0)
    with traffic.compilations() as compiled:
        state = js.admit(state, np.int64(0), SamplingParams(top_k=5), np.arange(9), key=key)
        state, _ = jitted(state, logits)
        state, _ = jitted(state, np.asarray(logits), np.array([1, -1]))
        state, _ = jitted(state, logits, slots=on_device)
        state = js.release(state, 0)
    assert compiled == [] and state.output.length.tolist() == [0, 3]
    with traffic.compilations() as compiled:
        js.release(js.init_state(NARROW, 3), 0)
    assert compiled  # The counter does count.


@pytest.mark.slow
def test_a_whole_decode_runs_inside_the_callers_jit_and_while_loop():
    table = np.stack([traffic.model([token])[:128] for token in range(128)])
    requests = [PLAIN.clone(max_tokens=9, top_p=0.9), PLAIN.clone(seed=1, max_tokens=None, ignore_eos=False)]

    @jax.jit
    def generate(state, slots):
        def body(carry):
            state, result = js.step(carry[0], jnp.asarray(table)[carry[1]], slots)
            return state, result.tokens

        start = state, jnp.ones(2, jnp.int32)
        return jax.lax.while_loop(lambda c: (c[0].batch.active & ~c[0].finished).any(), body, start)[0]

    state = js.admit(js.admit(js.init_state(NARROW, 3), 2, requests[0], [1]), 0, requests[1], [1])
    output = jax.device_get(generate(state, [2, 0]).output)
    for slot, params in zip([2, 0], requests, strict=True):
        stream, batch, ids = js.RequestStream(params, NARROW, [1]), js.compile_params([params], NARROW), [1]
        while not stream.finished:
            ids += js.reference.sample(table[ids[-1:]], batch, position=len(ids) - 1).tokens.tolist()
            stream.push(ids[-1])
        assert output.ids[slot, : output.length[slot]].tolist() == ids[1:]


def test_a_large_default_state_is_under_256_mb_and_its_step_has_no_callback():
    config = js.SamplerConfig(vocab_size=131072, eos_token_ids=[2], max_model_len=8192)
    state = jax.eval_shape(lambda: js.init_state(config, 256, key=jax.random.key(0)))
    assert sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state)) < 256e6

    def program(state, width):
        logits = jax.ShapeDtypeStruct((2, width), jnp.float32)
        return jax.jit(js.step).lower(state, logits).as_text()

    assert "callback" not in program(state, 131072)
    assert "callback" in program(js.init_state(NARROW.clone(pin={"on_host"}), 2), traffic.WIDTH)
