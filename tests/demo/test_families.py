import json

import jax
import numpy as np
import pytest

from jaxsample.demo import load_model
from tests.demo.families import FAMILIES, RECORDED, TOKENS, write_checkpoint

FIRST, *OTHERS = FAMILIES


@pytest.mark.parametrize("family", [FIRST, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def test_each_family_gives_the_logits_that_transformers_gave(family, tmp_path):
    model = load_model(write_checkpoint(family, tmp_path))
    arguments = model.init_cache(1, len(TOKENS)), np.int32([TOKENS]), np.int32([range(len(TOKENS))])
    logits, _ = jax.jit(type(model).__call__)(model, *arguments)
    np.testing.assert_allclose(
        logits[0, -1], json.loads(RECORDED.read_text())["last_logits"][family], atol=1e-4
    )
