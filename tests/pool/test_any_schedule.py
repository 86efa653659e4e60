import pytest

from tests.pool.engine import Engine, new_pool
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
    engine.check()
