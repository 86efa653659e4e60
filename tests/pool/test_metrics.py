import numpy as np
import pytest

import jaxsample as js
from tests.pool.test_pool import GREEDY, PROMPT, ZEROS, new_pool, run, scores


def load(pool):
    metrics = pool.metrics()
    return metrics.waiting, metrics.running, metrics.uncollected, metrics.preemptions


def test_the_load_follows_each_call():
    pool = new_pool()
    assert pool.metrics() == js.PoolMetrics(0, 0, 0, 0, {}, 0.0)
    pool.add("a", js.SamplingParams(n=3), PROMPT)
    assert load(pool) == (3, 0, 0, 0)
    pool.fill()
    pool.step(ZEROS)
    assert load(pool) == (1, 2, 1, 0)
    pool.preempt(0)
    pool.preempt(0)
    assert load(pool) == (2, 1, 1, 1)
    pool.recover()
    assert load(pool) == (3, 0, 0, 1)
    pool.detach("a")
    assert pool.metrics() == js.PoolMetrics(0, 0, 0, 1, {}, 0.0)


def test_outputs_are_counted_by_reason_and_by_a_cause_that_holds_no_text_of_theirs():
    pool = new_pool()
    pool.add("long", GREEDY, PROMPT)
    pool.add("stopped", GREEDY.clone(stop=list("abcdefgh")), PROMPT)
    run(pool)
    before = pool.metrics()
    for name in ("nan", "masked"):
        pool.add(name, GREEDY, PROMPT)
    pool.fill()
    pool.collect(pool.step(ZEROS + np.float32([[np.nan], [-np.inf]])))
    pool.add("gone", js.SamplingParams(n=2), PROMPT)
    pool.abort("gone")
    pool.add("failed", GREEDY, PROMPT)
    pool.abort("failed", error="a long story")
    pool.add("scored", GREEDY.clone(max_tokens=0, prompt_logprobs=0), PROMPT)
    pool.push_prompt_scores("scored", scores(0, 2))
    assert pool.metrics().mask_seconds == 0
    cut_short = {"structured_outputs": {"json": {"const": "abc"}}, "stop": "b", "ignore_eos": False}
    pool.add("cut short", GREEDY.clone(**cut_short), PROMPT)
    run(pool)
    assert pool.metrics().mask_seconds > 0
    assert pool.metrics().finished == {
        ("length", ""): 2,
        ("stop", ""): 1,
        ("abort", ""): 2,
        ("error", "invalid_logits"): 1,
        ("error", "all_masked"): 1,
        ("error", "caller"): 1,
        ("error", "grammar"): 1,
    }
    assert before.finished == {("length", ""): 1, ("stop", ""): 1}


def test_a_failed_pool_still_reports():
    def step(state, logits, **arrays):
        raise MemoryError

    pool = new_pool(step=step)
    pool.add("a", GREEDY, PROMPT)
    pool.fill()
    with pytest.raises(MemoryError):
        pool.step(ZEROS)
    assert load(pool) == (0, 1, 0, 0)
