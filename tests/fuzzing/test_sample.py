"""Random mixes of features give the reference's results."""

import numpy as np
import pytest

from tests.fuzzing.programs import PROGRAMS


def case(name):
    marks = [] if name == "unpinned" else [pytest.mark.slow]
    # Sharding adds only collectives to the arithmetic, and makes the largest programs of all.
    return pytest.param(name, marks=marks + ([] if name.startswith("sharded") else [pytest.mark.optimized]))


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize("name", [case(name) for name in PROGRAMS])
def test_sample_gives_the_results_of_the_reference(name):
    program = PROGRAMS[name]
    assert np.mean([program.check(seed) for seed in range(program.seeds)]) > 0.6
