"""`decode`, beyond what the engine of `test_any_schedule` shows: that its outputs are those of `step`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxsample as js
from tests.pool import engine
from tests.pool.engine import FORWARD, MODEL, SLOTS, STEPS, decode_inputs
from tests.pool.test_pool import GREEDY, PROMPT, refused
from tests.serving.traffic import compilations

SMALL = js.SamplerConfig(vocab_size=6, eos_token_ids=[5], max_model_len=16, pin=set())
PLAIN = js.SamplingParams(temperature=0, detokenize=False, output_kind="DELTA")


def count(calls, tokens, is_running):
    """A model that counts, and that fails after a 0. Its carry is how often it has run."""
    return calls + 1, jnp.where(tokens[:, None] == 0, jnp.nan, jax.nn.one_hot(tokens + 1, 6))


def full_pool(*requests):
    pool = js.RequestPool(engine.CONFIG, SLOTS, tokenizer=engine.TOKENIZER, key=engine.KEY)
    for name, (params, prompt) in enumerate(requests):
        pool.add(str(name), params, prompt)
    return pool, [started.token_ids for started in pool.fill()]


def test_rows_that_need_the_host_take_one_token_and_the_others_take_all():
    grammar = GREEDY.clone(structured_outputs={"regex": "xyz"}, ignore_eos=False)
    on_host = GREEDY.clone(logits_processors=[js.on_host(calls := engine.Counting())])
    stateful = GREEDY.clone(logits_processors=[engine.Restless()])
    pool, rows = full_pool(*[(params, PROMPT) for params in (grammar, on_host, stateful, GREEDY)])
    pending, (_, lengths) = pool.decode(FORWARD, *decode_inputs(rows), STEPS)
    tokens = [result.outputs[0].token_ids for result in pool.collect(pending)]
    assert list(map(len, tokens)) == [1, 1, STEPS, STEPS] and not pending.result.finished.any()
    assert tokens[0] == [ord("x")] and tokens[3] == MODEL.greedy(PROMPT, STEPS)
    assert calls.clones[0].calls == 1 and lengths.tolist() == [3, 3, 2 + STEPS, 2 + STEPS]


def test_tokens_before_a_fault_are_sent_and_those_after_a_stop_string_are_not():
    by_token = MODEL.by_token.copy()
    by_token[ord("x"), ord("!")] = 100  # The model fails after a "!".
    forward = jax.tree_util.Partial(FORWARD.func, by_token, MODEL.by_hash)
    stopped = GREEDY.clone(stop=list("abcdefgh!"))
    pool, rows = full_pool((GREEDY, [ord("x")]), (stopped, PROMPT), (stopped, [ord("x")]))
    pending, _ = pool.decode(forward, *decode_inputs([*rows, None]), STEPS)
    pieces = [
        (r.request_id, r.outputs[0].token_ids, r.outputs[0].finish_reason) for r in pool.collect(pending)
    ]
    assert pieces == [
        ("0", [ord("!")], None),
        ("0", [], "error"),
        ("1", MODEL.greedy(PROMPT, 1), "stop"),
        ("2", [ord("!")], "stop"),
    ]
    assert pool.metrics().finished == {("error", "invalid_logits"): 1, ("stop", ""): 2}


def test_plain_slots_report_each_rows_end_and_the_loop_stops_early():
    state = js.init_state(SMALL, 4)
    for slot in range(3):
        state = js.admit(state, slot, PLAIN, [1])
    mask, carry = np.full((6, 1), 0b111111, np.int32), jnp.int32(0)
    mask[1] = 0b010000
    slots = [0, 1, 2, 3, -1, 9]
    state, calls, out = js.decode(state, count, carry, [2, 1, 0, 1, 1, 1], 4, slots, grammar_mask=mask)
    assert out.tokens.tolist() == [[3, 4, 5, -1], [4, -1, -1, -1]] + [[-1] * 4] * 4
    names = ["OK", "OK", "INVALID_LOGITS", "INACTIVE", "INACTIVE", "INVALID_SLOT"]
    assert [js.Status(status).name for status in out.status.tolist()] == names
    assert out.finished.tolist() == [True] + [False] * 5 and state.output.length.tolist() == [3, 1, 0, 0]
    assert calls == 3 and carry.is_deleted()
    _, _, out = js.decode(state, count, calls, [5, 4, 4, 1, 1, 1], 4, slots, grammar_mask=mask | 0b111111)
    assert out.tokens[:3, 0].tolist() == [-1, 5, 5] and out.finished[:3].all()


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"forward": None}, "forward"),
        ({"forward": lambda *arguments: count(*arguments)[::-1]}, "forward"),
        ({"forward": lambda calls, *_: (calls, jnp.zeros((2, 1, 6)))}, "forward"),
        ({"forward": lambda calls, *_: (calls, jnp.zeros((2, 5)))}, "logits"),
        ({"tokens": [[1], [1]]}, "tokens"),
        ({"tokens": [1.0, 1.0]}, "tokens"),
        ({"tokens": [1]}, "tokens"),
        ({"tokens": [1, 1, 1]}, "tokens"),
        ({"num_steps": 0}, "num_steps"),
        ({"num_steps": 2.0}, "num_steps"),
        ({"slots": [0]}, "slots"),
        ({"slots": [0, 0]}, "slots"),
    ],
)
def test_a_refused_call_needs_no_recovery(changes, name):
    pool, carry = js.RequestPool(SMALL, 2), jnp.int32(0)
    for request_id in "ab":
        pool.add(request_id, PLAIN, [1])
    pool.fill()
    with refused(name):
        pool.decode(**{"forward": count, "carry": carry, "tokens": [1, 1]} | changes)
    assert pool.abort("a").finished and not carry.is_deleted() and pool.state.output.length.sum() == 0


def test_a_carry_that_was_consumed_is_refused_and_needs_no_recovery():
    pool, consumed = js.RequestPool(SMALL, 2), jnp.int32(0)
    carry = pool.warm_up_decode(count, consumed, [1, 1])
    pool.add("a", PLAIN, [1])
    pool.fill()
    with refused("carry", "donated"):
        pool.decode(count, consumed, [1, 1])
    assert pool.decode(count, carry, [1, 1])[0].tokens[0].tolist() == [2, 3, 4, 5]


def test_the_tokens_may_be_a_part_of_the_carry():
    pool, carry = js.RequestPool(SMALL, 2), jnp.array([1, 1])
    carry = pool.warm_up_decode(count, carry, carry)
    pool.add("a", PLAIN, [1])
    pool.fill()
    with compilations() as compiled:
        pending, carry = pool.decode(count, carry, carry)
    assert pending.tokens[0].tolist() == [2, 3, 4, 5] and carry.tolist() == [5, 5] and compiled == []
    state, carry = js.admit(js.init_state(SMALL, 2), 0, PLAIN, [1]), jnp.array([3, 1])
    assert js.decode(state, count, carry, carry)[2].tokens[0].tolist() == [4, 5, -1, -1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_overlapping_calls_on_a_mesh_give_the_same_tokens_and_compile_nothing(kind):
    params = PLAIN.clone(temperature=1, ignore_eos=True, max_tokens=7, n=2, output_kind="FINAL_ONLY")
    weights = np.random.default_rng(0).normal(size=(6, 6)).astype(np.float32)

    def serve(pool, forward):
        tokens = np.int32([1, 1])
        carry = pool.warm_up_decode(forward, jnp.int32(0), tokens)
        last_column = jax.jit(lambda tokens: tokens[:, -1])
        pending, carry = pool.decode(forward, carry, tokens)
        last_column(pending.tokens)
        with compilations() as compiled:
            pool.add("a", params, [1])
            pool.recover()
            pool.fill()
            first, carry = pool.decode(forward, carry, tokens)
            second, carry = pool.decode(forward, carry, last_column(first.tokens))
            assert pool.collect(first) == []
            (result,) = pool.collect(second)
        assert compiled == [] and carry == 7
        return [output.token_ids for output in result.outputs]

    def forward(weights, calls, tokens, is_running):
        return calls + 1, jax.nn.one_hot(tokens, 6) @ weights

    expected = serve(js.RequestPool(SMALL, 2, key=engine.KEY), jax.tree_util.Partial(forward, weights))
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(kind,) * 2)
    with jax.set_mesh(mesh):
        sharded = jax.device_put(weights, NamedSharding(mesh, PartitionSpec(None, "model")))
        pool = js.RequestPool(SMALL.clone(vocab_axis="model"), 2, tokenizer=engine.TOKENIZER, key=engine.KEY)
        assert serve(pool, jax.tree_util.Partial(forward, sharded)) == expected
