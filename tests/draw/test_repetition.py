"""Both searches of `repetition_detection`, against a plain one."""

import jax
import numpy as np
import pytest

import jaxsample as js
from jaxsample._core.id_lists import IdLists
from jaxsample._kernels import pallas
from jaxsample._kernels.xla import repetition

CAPACITY = 700


def repetition_cases(count):
    """The arguments of `ends_in_copies` for loops that are whole, short or spoilt, and its right answers."""
    rng, lists, rules, expected = np.random.default_rng(0), [], [], []
    for _ in range(count):
        size, copies = int(rng.choice([1, 2, 5, 32, 33, 127, 128, 129, 230])), int(rng.choice([2, 3]))
        ids = (rng.integers(3, size=size).tolist() * copies)[rng.choice([0, 0, 1]) :]
        if rng.random() < 0.3:
            ids[rng.choice([0, -1, len(ids) // 2])] = 7
        ids = [9] * rng.choice([0, 3, CAPACITY - len(ids)]) + ids
        least = max(size - int(rng.choice([-1, 0, 0, 3, 31, 32, 200])), 1)
        least = 2**31 - 1 if rng.random() < 0.05 else least
        most = min(size + int(rng.choice([-1, 0, 0, 3, 40])), len(ids) // copies)
        lists.append(ids)
        rules.append((least, most, copies))
        expected.append(any(ids[-n * copies :] == ids[-n:] * copies for n in range(least, most + 1)))
    tokens = jax.device_put(js.Tokens.from_lists(lists, CAPACITY))
    return (IdLists.of(tokens.ids, tokens.length), *np.int32(rules).T), expected


@pytest.mark.parametrize("module", [repetition, pallas], ids=["xla", "pallas"])
def test_a_search_finds_what_a_plain_one_does(module):
    arguments, expected = repetition_cases(300)
    with pallas.interpreter("plain"):
        assert jax.jit(module.ends_in_copies)(*arguments).tolist() == expected
    assert 50 < sum(expected) < 250


@pytest.mark.slow
def test_a_step_under_pallas_ends_an_output_that_loops():
    config = js.SamplerConfig(
        vocab_size=8, max_model_len=16, pin={"repetition_detection"}, implementation="pallas"
    )
    rule = js.RepetitionDetectionParams(max_pattern_size=3, min_count=2)
    params, state = js.SamplingParams(temperature=0, repetition_detection=rule), js.init_state(config, 2)
    state = js.admit(js.admit(state, 0, params, [1], [4, 5, 4]), 1, params, [1], [4, 6, 4])
    with pallas.interpreter("plain"):
        _, result = js.step(state, np.eye(8, dtype=np.float32)[[5, 5]])
    assert result.finished.tolist() == [True, False]
