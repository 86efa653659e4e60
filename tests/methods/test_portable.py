"""The portable implementation of the methods, held to the NumPy reference on the rows that break samplers."""

import jax
import numpy as np
import pytest

from jaxsample._draw import xla
from jaxsample._draw.edits import EditedLogits
from jaxsample._draw.filters import Filters
from tests.draw import rows
from tests.draw.test_native import ROWS, assert_as_the_reference, named, random_case_with_methods

TOLERANCES = {"logprob": 1e-4, "log_total": 1e-4, "entropy": 1e-4}


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "size"), [(4, 1000), (12, 129), (6, 2500), (14, 40)])
def test_random_calls_match_the_reference(seed, size):
    inputs, settings = random_case_with_methods(seed, size)
    draw, rng, values = jax.jit(xla.draw), np.random.default_rng(seed), inputs.logits.values
    for _ in range(12):  # New values, in the shapes that have been compiled.
        assert_as_the_reference(inputs, settings, {"xla": named(draw(inputs))}, TOLERANCES)
        fresh = rows.settings(rng, ROWS, size)
        methods = {name: x for name, x in rows.methods(rng, ROWS).items() if name in settings}
        filters = jax.device_get(filters_with(size, fresh, methods))
        values = values.copy()
        values[:, :size] = rows.logits(rng, ROWS, size, values.dtype)
        inputs, settings = inputs.replace(logits=EditedLogits(values), filters=filters), fresh | methods


@jax.jit
def filters_with(size, settings, methods):
    return Filters.of(size, **settings).with_methods(methods)
