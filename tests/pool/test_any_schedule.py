import pytest

from tests.pool.engine import Alone, Engine, new_pool
from tests.serving.traffic import compilations


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_each_request_gets_the_output_that_it_gets_alone_and_nothing_compiles(seed):
    engine = Engine(new_pool(), seed)
    with compilations() as compiled:
        for _ in range(500):
            engine.turn()
        engine.drain()
    assert compiled == []

    alone = Alone()
    for _, params, prompt, outputs in sorted(engine.done, key=lambda done: done[0]):
        for output, expected in zip(outputs, alone(params, prompt), strict=True):
            if output.ending[0] == "abort":
                assert output.tokens == expected.tokens[: len(output.tokens)], params
            else:
                assert output == expected, params

    events = engine.events
    assert len(engine.done) == events["add"] and not engine.pool.active.any()
    for event in ("stop", "length", "error", "abort", "preempt in flight", "accepted draft"):
        assert events[event] >= 3, events
