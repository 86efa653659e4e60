"""`penalty_last_n` makes all three penalties count the last tokens of the prompt and the output."""

import numpy as np
import pytest

import jaxsample as js
from tests.implementations import NATIVE

CONFIG = js.SamplerConfig(vocab_size=6, max_model_len=16)
PENALTIES = {"temperature": 0, "repetition_penalty": 2, "frequency_penalty": 0.5, "presence_penalty": 0.25}
PROMPT, OUTPUT = [0, 1, 1, 2], [2, 3]

# A logit of 8 is halved, and then loses 0.25, and 0.5 for each occurrence.
ROWS = {
    None: [4, 4, 3.25, 3.25, 8, 8],
    0: [8, 8, 8, 8, 8, 8],
    1: [8, 8, 8, 3.25, 8, 8],
    3: [8, 8, 2.75, 3.25, 8, 8],
    4: [8, 3.25, 2.75, 3.25, 8, 8],
    -1: [3.25, 2.75, 2.75, 3.25, 8, 8],
    2**40: [3.25, 2.75, 2.75, 3.25, 8, 8],
}


def call(windows, config):
    batch = js.compile_params([js.SamplingParams(**PENALTIES, penalty_last_n=n) for n in windows], config)
    return batch, *(js.Tokens.from_lists([ids] * len(windows)) for ids in (PROMPT, OUTPUT))


@pytest.mark.parametrize("implementation", [NATIVE, pytest.param("xla", marks=pytest.mark.slow)])
def test_each_row_has_its_own_window(implementation):
    config = CONFIG.clone(implementation=implementation, pin={"penalties"}, stats=True)
    arguments = np.full((len(ROWS), 6), 8, np.float32), *call(ROWS, config)
    for module in (js, js.reference):
        np.testing.assert_allclose(module.process(*arguments), list(ROWS.values()), rtol=1e-6)
    # The first of the greatest logits wins, and the kernel makes these edits itself.
    assert js.sample(*arguments).tokens.tolist() == [4, 0, 0, 0, 0, 4, 4]


def test_windows_that_all_lie_in_the_output_give_the_same_rows():
    windows = [None, 0, 1]
    logits, config = np.full((3, 6), 8, np.float32), CONFIG.clone(pin={"penalties"})
    np.testing.assert_allclose(
        js.process(logits, *call(windows, config)), [ROWS[n] for n in windows], rtol=1e-6
    )


def test_drafts_move_the_window():
    logits = np.tile(np.float32([8, 7.9, 0, 0, 0, 0]), (1, 4, 1))
    assert js.verify(logits, [[0, 1, 0]], *call([1], CONFIG)).tokens.tolist() == [[0, 1, 0, 1]]


def test_a_window_with_no_penalty_needs_no_room_in_a_pin():
    js.compile_params([js.SamplingParams(temperature=0, penalty_last_n=64)], CONFIG.clone(pin=set()))
    request = js.SamplingParams(temperature=0, presence_penalty=1, penalty_last_n=64)
    with pytest.raises(js.ParameterError, match=r'penalty_last_n.*Add "penalties"'):
        js.compile_params([request], CONFIG.clone(pin={"presence_penalty"}))
