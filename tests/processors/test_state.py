"""Processors with a key or a state, and those on the host, which must see each token exactly once."""

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js

SIZE = 16
CONFIG = js.SamplerConfig(vocab_size=SIZE, max_model_len=16)
LOGITS = np.float32(np.cos(np.arange(3 * SIZE)).reshape(3, SIZE))
PROMPT = js.Tokens.from_lists([[3], [5], [7]], capacity=16)


def jitter(output, logits, *, key):
    return logits + 9 * jax.random.uniform(key, logits.shape)


@flax.struct.dataclass
class Walk(js.StatefulProcessor):
    """Favours the token that lies `stride` after the last, and sums the logprobs."""

    stride: int

    def init(self, prompt):
        return {"last": prompt.ids[0], "steps": 0, "total": 0.0}

    def apply(self, state, key, prompt, output, logits):
        return logits.at[(state["last"] + self.stride) % SIZE].add(50), state | {"steps": state["steps"] + 1}

    def update(self, state, token, logprob):
        return state | {"last": token, "total": state["total"] + logprob}


@flax.struct.dataclass
class Drift(js.StatefulProcessor):
    def init(self, prompt):
        return jnp.zeros(SIZE)

    def apply(self, state, key, prompt, output, logits):
        state += jax.random.uniform(key, state.shape)
        return logits + 5 * state, state


def decode(library, requests, steps=4):
    batch, outputs, state = js.compile_params(requests, CONFIG), [[] for _ in requests], None
    for _ in range(steps):
        output = js.Tokens.from_lists(outputs, capacity=16)
        out = library.sample(LOGITS, batch, PROMPT, output, processor_state=state)
        assert not out.status.any()
        state = out.processor_state
        outputs = [[*ids, token] for ids, token in zip(outputs, out.tokens.tolist(), strict=True)]
    return outputs, state


def greedy(*processors, **fields):
    return js.SamplingParams(temperature=0, logits_processors=processors, **fields)


MIXED = [
    greedy(Walk(2)),
    js.SamplingParams(seed=1, logits_processors=[js.chain(jitter, Drift())]),
    js.SamplingParams(seed=2, temperature=2, logits_processors=[Walk(1), Walk(3), lambda o, x: x / 20]),
]


@pytest.mark.slow
@pytest.mark.optimized
def test_states_advance_as_in_the_reference():
    (actual, state), (expected, expected_state) = decode(js, MIXED), decode(js.reference, MIXED)
    assert actual == expected and actual[0] == [5, 7, 9, 11]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), state, expected_state)
    (walk,) = (each for each in state.values["logits_processors"] if isinstance(each, dict))
    assert walk["steps"][:, :2].tolist() == [[4, 0], [0, 0], [4, 4]] and walk["total"][2, 0] < -1


@pytest.mark.slow
def test_a_key_depends_on_the_stream_the_position_and_the_place_alone():
    def reveal(output, logits, *, key):
        return jax.random.uniform(key, logits.shape)

    def unchanged(output, logits):
        return logits

    def rows(requests, position=0):
        empty = js.Tokens.from_lists([[]] * 3)
        return np.asarray(
            js.process(LOGITS, js.compile_params(requests, CONFIG), None, empty, position=position)
        )

    first, other = greedy(reveal, seed=1), greedy(unchanged, reveal, seed=1)
    base = rows([first, other, first.clone(sample_index=1)])
    np.testing.assert_array_equal(rows([other, first.clone(seed=2), first])[2], base[0])
    later = rows([first, other, first.clone(seed=2)], position=1)
    assert len(np.unique([*base, *later], axis=0)) == 6
    assert (base[0] != jax.random.uniform(js.request_key(1, 0), (SIZE,))).all()


def test_only_a_processor_that_reads_its_key_needs_a_seed():
    assert js.compile_params([greedy(Walk(1))], CONFIG).active.all()
    for processor in (jitter, Drift()):
        with pytest.raises(js.ParameterError, match="key=None is needed"):
            js.compile_params([greedy(processor)], CONFIG)


@pytest.mark.parametrize("library", [js, js.reference])
def test_a_missing_or_stale_state_fails_its_row_and_a_new_row_starts_afresh(library):
    batch, (_, state) = js.compile_params(MIXED, CONFIG), decode(js, MIXED, steps=2)
    output = js.Tokens.from_lists([[], [1, 1], [1]], capacity=16)
    bad = js.Status.INVALID_SETTINGS
    assert library.sample(LOGITS, batch, PROMPT, output).status.tolist() == [0, bad, bad]
    out = library.sample(LOGITS, batch, PROMPT, output, processor_state=state)
    assert out.status.tolist() == [0, 0, bad] and out.tokens[0] == 5
    assert out.processor_state.position.tolist() == [1, 3, 2]


def test_the_state_of_other_processors_is_refused():
    batch, (_, state) = js.compile_params([greedy(Walk(1))] * 3, CONFIG), decode(js, MIXED, steps=1)
    for given in (state, {"mine": 1}, jax.tree.map(lambda x: x[:2], state)):
        with pytest.raises(js.ParameterError, match="processor_state"):
            js.sample(LOGITS, batch, PROMPT, PROMPT, processor_state=given)


@pytest.mark.parametrize("change", [lambda x: x[:1], lambda x: x.astype(int), lambda x: (x,), lambda x: None])
def test_a_state_that_changes_its_type_is_refused_with_the_processors_name(change):
    @flax.struct.dataclass
    class Shrinks(Drift):
        def update(self, state, token, logprob):
            return change(state)

    with pytest.raises(js.ParameterError, match=r"Shrinks.*changes its state.*in update"):
        decode(js, [greedy(Shrinks(), seed=1)] * 3)


def test_what_needs_a_request_says_so_when_it_is_called():
    one = jax.tree.map(lambda x: x[0], PROMPT)
    for processor in (Walk(1), js.chain(Walk(1)), js.chain(jitter)):
        with pytest.raises(js.ParameterError, match="List it in logits_processors"):
            processor(one, one, LOGITS[0])


PINNED = CONFIG.clone(pin={"on_host"}, processors=[request.logits_processors for request in MIXED])


def admitted(requests):
    state = js.init_state(PINNED, 3)
    for slot, params in enumerate(requests):
        state = js.admit(state, slot, params, PROMPT.ids[slot, :1].tolist())
    return state


@pytest.mark.slow
def test_slots_keep_a_state_only_with_its_token_and_resume_from_it():
    state, (expected, _) = admitted(MIXED), decode(js.reference, MIXED)
    for commit in (True, False, True):
        state, _ = js.step(state, LOGITS, commit=commit)
    saved = [state.slot_processor_state(slot) for slot in range(3)]
    for given, cause in [(None, "is needed to resume"), (saved[0], "was saved after 2 tokens")]:
        with pytest.raises(js.ParameterError, match=cause):
            js.admit(state, 0, MIXED[0], [3], expected[0][:1], processor_state=given)
    for row, params in enumerate(MIXED):
        prompt = PROMPT.ids[row, :1].tolist()
        state = js.admit(state, 2 - row, params, prompt, expected[row][:2], processor_state=saved[row])
    for _ in range(2):
        state, _ = js.step(state, LOGITS[::-1], commit=True)
    assert state.output.ids[::-1, :4].tolist() == expected
    state, out = js.step(js.admit(state, 2, MIXED[0], [3]), LOGITS[::-1], commit=True)
    assert out.tokens[2] == expected[0][0]


class Counter:
    """Forces the number of its calls."""

    def __init__(self):
        self.calls = 0

    def __call__(self, output, logits):
        self.calls += 1
        logits[self.calls] = 99


class CloningCounter(Counter):
    def clone(self):
        return CloningCounter()


@pytest.mark.slow
def test_a_row_with_a_state_or_a_host_processor_accepts_no_drafts():
    counter, best = Counter(), int(LOGITS[2].argmax())
    state = admitted([greedy(Walk(2)), greedy(js.on_host(counter)), greedy()])
    logits = np.repeat(LOGITS[:, None], 3, axis=1)
    for walk, count in [(5, 1), (7, 2)]:
        state, out = js.step(state, logits, drafts=[[walk, walk + 2], [count, count + 1], [best, best]])
        assert out.tokens.tolist() == [[walk, -1, -1], [count, -1, -1], [best] * 3]
        assert counter.calls == count


@pytest.mark.parametrize("wrap", [js.on_host, lambda f: js.chain(js.on_host(f))])
def test_outputs_get_clones_of_a_host_processor(wrap):
    children = js.SamplingParams(n=3, seed=0, logits_processors=[wrap(CloningCounter())]).children()
    assert js.sample(LOGITS, js.compile_params(children, CONFIG), PROMPT, PROMPT).tokens.tolist() == [1, 1, 1]


def test_a_host_processor_runs_once_under_vmap_and_when_its_result_is_unused():
    counter = Counter()
    batch = js.compile_params([greedy(js.on_host(counter)), None, None], CONFIG)
    tokens = jax.vmap(lambda logits: js.sample(logits, batch, PROMPT, PROMPT).tokens[0])(
        np.stack([LOGITS] * 2)
    )
    assert sorted(tokens.tolist()) == [1, 2]
    jax.jit(lambda logits: (js.sample(logits, batch, PROMPT, PROMPT), None)[1])(LOGITS)
    jax.effects_barrier()
    assert counter.calls == 3


def test_a_host_processor_runs_once_where_devices_repeat_a_row():
    counter = Counter()
    batch = js.compile_params([greedy(js.on_host(counter)), None, None], CONFIG)
    with jax.set_mesh(jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))):
        out = js.sample(LOGITS, *jax.device_get((batch, PROMPT, PROMPT)))
    assert [shard.data[0] for shard in out.tokens.addressable_shards] == [1, 1] and counter.calls == 1


def test_a_subclass_of_a_built_in_processor_runs_its_own_call():
    @flax.struct.dataclass
    class BottomK(js.processors.TopK):
        def __call__(self, prompt, output, logits):
            return js.processors.TopK(self.top_k)(prompt, output, -logits)

    out = js.sample(LOGITS, js.compile_params([greedy(BottomK(1))] * 3, CONFIG), PROMPT, PROMPT)
    assert out.tokens.tolist() == LOGITS.argmin(1).tolist()
