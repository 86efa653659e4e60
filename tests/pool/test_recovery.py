import contextlib
import dataclasses
import gc
import itertools
import random
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from jaxsample._pool.device import _step as donating_step  # It shares the other pools' programs.
from jaxsample._pool.scheduler import Scheduler
from tests.pool import engine
from tests.pool.interrupts import POOL, STREAMS, InterruptedPool, Recovered, interrupted, needs_recovery
from tests.pool.test_pool import CONFIG, GREEDY, PROMPT, ZEROS, new_pool, refused, run, scores
from tests.serving.traffic import compilations

REQUESTS = {
    "unseeded": js.SamplingParams(n=2, temperature=2, logprobs=1, stop="hhh", output_kind="DELTA"),
    "grammar": js.SamplingParams(seed=1, structured_outputs={"regex": "ab[c-h]{4}"}, output_kind="DELTA"),
}


@pytest.mark.slow
def test_after_an_interrupt_at_any_line_each_output_is_the_same_and_is_delivered_once():
    pool = InterruptedPool(engine.new_pool(), seed=0)
    loop = engine.Engine(pool, seed=0)
    lines = set()
    for name in ("add", "fill", "step", "decode", "collect", "abort", "preempt", "detach", "recover"):
        code = getattr(Scheduler, name).__code__
        lines |= {(name, code, line) for *_, line in code.co_lines() if line and line > code.co_firstlineno}

    def missed():
        return [(name, line) for name, code, line in lines if (code, line) not in pool.lines[name]]

    def needs_more():
        # Most early requests are aborted, since each first interrupt of a line costs a turn.
        count = len(loop.done) - loop.events["abort"]
        return count < 30 or (count < 300 and any(name == "collect" for name, _ in missed()))

    with compilations() as compiled:
        while needs_more() or pool.num_unfinished:
            with contextlib.suppress(Recovered):
                loop.turn(add=needs_more())
    loop.check()
    # The engine aborts neither an unknown request nor one that only scores its prompt.
    assert pool.abort("unknown") is None
    pool.add("scored", js.SamplingParams(max_tokens=0, prompt_logprobs=0, seed=1), PROMPT)
    assert pool.abort("scored").outputs[0].finish_reason == "abort" and not pool.num_unfinished
    assert compiled == [] and missed() == []


@pytest.mark.slow
def test_after_the_model_fails_in_mid_step_each_output_is_the_same_and_is_delivered_once():
    rng, chance, failures = random.Random(0), 0, 0

    def step(state, logits, **arrays):
        returned = donating_step(state, logits, **arrays)
        if rng.random() < chance:
            raise MemoryError
        return returned

    loop = engine.Engine(engine.new_pool(step=step), seed=1)
    chance = 0.2
    while len(loop.done) < 50 or loop.pool.num_unfinished:
        try:
            loop.turn(add=len(loop.done) < 50)
        except MemoryError:
            loop.pool.recover()
            failures += 1
    loop.check()
    assert failures > 20


@jax.jit
def out_of_memory(logits):
    """A forward pass that needs more bytes than any address space has."""
    line = jnp.arange(2**23, dtype=jnp.float32)
    huge = jnp.sin(logits[0, 0] * line[:, None] + line)
    return logits + (huge @ huge)[:2, :257]


def run_out_of_memory(pool, faults):
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"(?s)Out of memory.*pool\.recover\(\)"):
        pool.collect(pool.step(out_of_memory(ZEROS)))


def raise_after_donating(pool, faults):
    faults.append(KeyError("in the model"))
    with pytest.raises(KeyError, match=r"pool\.recover\(\)"):
        pool.step(ZEROS)


def refuse_after_donating(pool, faults):
    faults.append(js.ParameterError("inputs", ..., "are wrong."))
    with refused("inputs", r"pool\.recover\(\)"):
        pool.step(ZEROS)


def lose_a_step(pool, faults):
    pool.step(ZEROS)
    with refused("pending", r"pool\.recover\(\)"):
        pool.collect(pool.step(ZEROS))


def serve(fail=None):
    faults = []

    def step(state, logits, **arrays):
        returned = donating_step(state, logits, **arrays)
        if faults:
            raise faults.pop()
        return returned

    pool = new_pool(step=step)
    for name, params in REQUESTS.items():
        pool.add(name, params.clone(max_tokens=6), PROMPT)
    pieces = {}
    while pool.num_unfinished:
        for name, more in run(pool, max_steps=4).items():
            pieces.setdefault(name, []).extend(more)
        if fail and pool.num_unfinished:
            pool.fill()
            fail(pool, faults)
        if fail:
            pool.recover()
        else:
            for slot in range(2):
                pool.preempt(slot)
    return pieces


@pytest.mark.parametrize(
    "fail", [run_out_of_memory, raise_after_donating, refuse_after_donating, lose_a_step]
)
def test_outputs_go_on_with_the_same_tokens_after_a_recovery(fail):
    assert serve(fail) == serve()


def test_a_failed_pool_refuses_all_work_until_it_has_recovered():
    pool = new_pool(step=lambda *_, **__: 1 / 0)
    pool.add("a", GREEDY, PROMPT)
    pool.fill()
    with pytest.raises(ZeroDivisionError):
        pool.step(ZEROS)
    for call in (
        lambda: pool.add("b", GREEDY, PROMPT),
        pool.fill,
        lambda: pool.step(ZEROS),
        lambda: pool.collect(None),
        lambda: pool.abort("a"),
        lambda: pool.preempt(0),
        lambda: pool.push_prompt_scores("a"),
        pool.warm_up,
    ):
        with pytest.raises(RuntimeError, match=r"pool\.recover\(\)"):
            call()
    pool.recover()
    assert pool.num_unfinished == 1 and not pool.active.any()
    assert pool.abort("a").outputs[0].finish_reason == "abort"


def test_a_step_from_before_a_recovery_gives_nothing():
    pool = new_pool()
    pool.add("a", GREEDY, PROMPT)
    pool.fill()
    old = pool.step(ZEROS)
    pool.recover()
    assert [started.token_ids for started in pool.fill()] == [PROMPT]
    new = pool.step(ZEROS)
    assert pool.collect(old) == [] and pool.collect(new)[0].outputs[0].token_ids == [0]


@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.parametrize("name", ["push_prompt_scores", "abort"])
def test_prompt_scores_come_whole_after_an_interrupt_at_any_line(name, max_tokens):
    params = GREEDY.clone(prompt_logprobs=0, max_tokens=max_tokens)
    pool, chunks = new_pool(), [scores(0, 1), scores(1, 2)]

    def finish():
        (started,) = pool.fill()
        last = [pool.push_prompt_scores("a", chunk) for chunk in chunks[started.score_from :]][-1]
        return [last] if last else pool.collect(pool.step(ZEROS))

    pool.add("a", params, PROMPT)
    expected, lines = finish(), set()

    def is_new(frame):
        count = len(lines)
        lines.add((frame.f_code, frame.f_lineno))
        return len(lines) > count and frame.f_code.co_filename.startswith((POOL, STREAMS))

    while True:
        pool.add("a", params, PROMPT)
        pool.fill()
        pool.push_prompt_scores("a", chunks[0])
        with contextlib.suppress(KeyboardInterrupt), interrupted(is_new):
            pool.abort("a") if name == "abort" else pool.push_prompt_scores("a", chunks[1])
            break
        pool.recover()
        assert finish() == expected
    assert len(lines) > 30


def test_logprobs_are_right_after_an_interrupt_while_they_were_read():
    def outputs():
        pool = new_pool()
        pool.add("a", GREEDY.clone(logprobs=2, max_tokens=3), PROMPT)
        return run(pool)["a"]

    expected, pieces = [piece.logprobs for piece in outputs()], outputs()
    for place, piece in enumerate(pieces):
        for due in itertools.count():
            lines = itertools.count()
            with contextlib.suppress(KeyboardInterrupt), interrupted(lambda _: next(lines) == due):  # noqa: B023
                assert piece.logprobs == expected[place]
                break
        assert due > 20


class Interrupting(engine.Counting):
    def clone(self):
        return self

    def __call__(self, output, logits):
        super().__call__(output, logits)
        if self.calls == 2:
            raise KeyboardInterrupt


def finish_with_recovery(pool):
    pieces = []
    while pool.num_unfinished:
        try:
            pieces += run(pool, max_steps=1).get("a", [])
        except (KeyboardInterrupt, jax.errors.JaxRuntimeError):
            assert needs_recovery(pool)
        pool.recover()
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        jax.effects_barrier()
    return [token for piece in pieces for token in piece.token_ids], pieces[-1]


@pytest.mark.slow
def test_an_interrupt_inside_a_host_processor_ends_its_output_only_if_it_may_have_a_state():
    pool, interrupts = js.RequestPool(engine.CONFIG, 2, tokenizer=engine.TOKENIZER), [KeyboardInterrupt()]

    def plain(output, logits):
        if len(output) == 1 and interrupts:
            raise interrupts.pop()

    pool.add("a", GREEDY.clone(logits_processors=[js.on_host(plain)]), PROMPT)
    tokens, last = finish_with_recovery(pool)
    assert (tokens, last.finish_reason, interrupts) == (engine.MODEL.greedy(PROMPT, 6), "length", [])

    pool.add("a", GREEDY.clone(logits_processors=[js.on_host(stateful := Interrupting())]), PROMPT)
    tokens, last = finish_with_recovery(pool)
    assert (len(tokens), last.finish_reason, stateful.calls) == (1, "error", 2)


@pytest.mark.slow
def test_an_output_whose_state_the_device_has_lost_ends_with_an_error_and_the_others_go_on():
    pool = js.RequestPool(engine.CONFIG, 2, tokenizer=engine.TOKENIZER)
    pool.add("stateful", GREEDY.clone(logits_processors=[engine.Restless()]), PROMPT)
    pool.add("plain", GREEDY, PROMPT)
    pool.fill()
    pool.collect(pending := pool.step(np.stack([engine.MODEL.logits(PROMPT)] * 2)))
    jax.tree.map(lambda leaf: leaf.delete(), pending.result.processor_state)
    pool.recover()
    pieces = run(pool)
    (failed,) = pieces["stateful"]
    assert (failed.finish_reason, failed.stop_reason) == ("error", "the state of its processors was lost")
    assert [piece.token_ids[0] for piece in pieces["plain"]] == engine.MODEL.greedy(PROMPT, 6)[1:]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["length", "abort", "recover"])
def test_the_pool_lets_go_of_a_host_processor_when_its_request_ends(ending):
    pool, processor = js.RequestPool(engine.CONFIG, 2, tokenizer=engine.TOKENIZER), Interrupting()
    pool.add("a", GREEDY.clone(logits_processors=[js.on_host(processor)], max_tokens=1), PROMPT)
    reference = weakref.ref(processor)
    del processor
    pool.fill()
    if ending == "recover":
        pool.recover()
    gc.collect()
    assert reference() is not None
    pool.abort("a") if ending == "abort" else run(pool)
    gc.collect()
    assert reference() is None


def changed(**fields):
    return lambda old, state, result: (state, dataclasses.replace(result, **fields))


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (changed(tokens=jnp.zeros((2, 4), jnp.int32)), r"tokens of the shape \[2, 4\], and not \[2\]"),
        (changed(tokens=jnp.zeros(1, jnp.int32)), r"tokens of the shape \[1\], and not \[2\]"),
        (changed(status=jnp.zeros((2, 1), jnp.int32)), r"status of the shape \[2, 1\]"),
        (changed(logprobs=None), "a result without logprobs"),
        (lambda old, state, result: (old, result), "the state that it was given"),
        (lambda old, state, result: (js.init_state(CONFIG, 3), result), "the state of other slots"),
    ],
)
def test_a_step_that_returns_other_than_js_step_does_is_refused_from_the_start(change, fault):
    def step(state, logits, **arrays):
        return change(state, *donating_step(jax.tree.map(jnp.copy, state), logits, **arrays))

    pool = new_pool(step=step)
    for call in (pool.warm_up, lambda: pool.step(ZEROS)):
        with refused("step", f"returned {fault}"):
            call()


def test_a_step_that_drops_its_drafts_is_refused():
    def step(state, logits, drafts, **arrays):
        return donating_step(state, logits[:, 0], drafts=None, **arrays)

    with refused("step", r"tokens of the shape \[2\], and not \[2, 2\]"):
        new_pool(step=step).step(np.stack([ZEROS] * 2, 1), drafts=[[1], [1]])
