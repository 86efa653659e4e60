"""The example server's loop and metrics, on a toy model."""

import jax
import pytest
from prometheus_client import CollectorRegistry

from examples import engine as example
from examples.metrics import PoolCollector
from tests.pool.test_pool import CONFIG, GREEDY, MODEL, PROMPT, TEXT


@pytest.mark.parametrize(
    ("failing", "text", "labels"),
    [
        ({4, 8}, TEXT, {"reason": "length", "cause": ""}),
        (range(4, 99), TEXT[:2], {"reason": "error", "cause": "caller"}),
    ],
)
def test_a_failed_step_changes_no_text_and_only_a_lasting_fault_ends_a_request(
    monkeypatch, failing, text, labels
):
    engine, forward, calls = example.Engine(MODEL, CONFIG, 2, jax.random.key(0)), example.forward, []

    def unreliable(*arguments):
        calls.append(forward(*arguments))  # The cache is gone.
        if len(calls) in failing:
            raise MemoryError
        return calls[-1]

    monkeypatch.setattr(example, "forward", unreliable)
    (registry := CollectorRegistry()).register(PoolCollector(engine.pool))
    engine.pool.add("a", GREEDY, PROMPT)
    assert registry.get_sample_value("jaxsample_waiting") == 1
    assert "".join(result.outputs[0].text for result in engine.run()) == text
    assert registry.get_sample_value("jaxsample_finished_total", labels) == 1
