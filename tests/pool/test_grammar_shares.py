"""One request's grammar gets only so many masks in a step, whatever its `n` and the drafts."""

import numpy as np
import pytest

import jaxsample as js
from jaxsample._grammar.limits import step_limits
from tests.pool.test_pool import GREEDY, PROMPT, ZEROS, new_pool, run

LETTERS = js.SamplingParams(n=3, seed=3, structured_outputs={"regex": "[a-h]{4}"}, output_kind="FINAL_ONLY")


@pytest.mark.slow
def test_outputs_past_the_limit_wait_without_blocking_others_and_keep_their_tokens(monkeypatch):
    def outputs(pool):
        pool.add("letters", LETTERS, PROMPT)
        return [output.text for output in run(pool)["letters"]]

    together = outputs(new_pool())
    monkeypatch.setattr(step_limits, "_MASKS_IN_STEP", 1)
    assert outputs(new_pool()) == together and len(set(together)) > 1

    pool = new_pool()
    pool.add("letters", LETTERS, PROMPT)
    assert [started.index for started in pool.fill()] == [0] and pool.fill() == []
    pool.add("plain", GREEDY, PROMPT)
    assert [started.request_id for started in pool.fill()] == ["plain"]


@pytest.mark.slow
@pytest.mark.parametrize(("masks", "n", "taken"), [(8, 2, 3), (4, 2, 2), (3, 2, 1), (3, 1, 3)])
def test_drafts_get_the_masks_that_the_outputs_leave(masks, n, taken, monkeypatch):
    monkeypatch.setattr(step_limits, "_MASKS_IN_STEP", masks)
    pool = new_pool()
    pool.add("a", LETTERS.clone(n=n, structured_outputs={"regex": "a{9}"}), PROMPT)
    pool.fill()
    pending = pool.step(np.stack([ZEROS] * 3, 1), drafts=np.full((2, 2), ord("a")))
    assert (np.asarray(pending.tokens)[:n] >= 0).sum(1).tolist() == [taken] * n
