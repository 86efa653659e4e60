"""The marker `optimized` does what tests/compiling.py says."""

import jax
import numpy as np
import pytest
from jax._src import compiler

from tests import compiling


@pytest.mark.each_jax
@pytest.mark.optimized
def test_a_marked_test_gets_the_default_options_even_for_a_function_that_has_run_before(monkeypatch):
    usual, overrides = compiler.compile_or_get_cached, []

    def record(*args):  # The place of the options differs between releases.
        (options,) = (x for x in args if hasattr(x, "env_option_overrides"))
        overrides.append(dict(options.env_option_overrides))
        return usual(*args)

    monkeypatch.setattr(compiler, "compile_or_get_cached", record)
    double = jax.jit(lambda x: 2 * x)
    with compiling.optimized(False):
        double(np.float32(1))
    double(np.float32(1))
    assert overrides == [compiling.LITTLE_EFFORT, {}]
