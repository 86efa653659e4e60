"""The Pallas kernel, interpreted on CPU, draws among the tokens that the portable methods keep."""

import jax
import numpy as np
import pytest

from jaxsample._draw import pallas
from jaxsample._draw.edits import EditedLogits, Operation
from jaxsample._draw.seam import RankingQuery
from tests.draw.test_native import (
    assert_as_the_reference,
    named,
    random_case_with_methods,
    random_edit,
    random_mask,
)
from tests.serving import traffic

TOLERANCES = {"logprob": 1e-4, "log_total": 1e-4, "entropy": 1e-4}


@pytest.mark.slow
@pytest.mark.parametrize("processed", [False, True])
def test_a_call_with_methods_matches_the_reference(processed):
    inputs, settings = random_case_with_methods(6 if processed else 2, 300)
    rng, values = np.random.default_rng(0), inputs.logits.values
    edits = (random_edit(rng, Operation.BAN, values, 300),)
    inputs = inputs.replace(logits=EditedLogits(values, random_mask(rng, 300), edits))
    count = np.full_like(inputs.status, 3)
    inputs = inputs.replace(ranking=RankingQuery(count, None, 3, processed, normalize=True))
    with pallas.interpreter("plain"), traffic.unoptimized():
        outputs = named(jax.jit(pallas.draw)(inputs))
    assert_as_the_reference(inputs, settings, {"pallas": outputs}, TOLERANCES)
