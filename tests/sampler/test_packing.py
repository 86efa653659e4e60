"""The reference reads a packed batch, and shares any fault in it. Here it starts from the requests."""

import numpy as np
import pytest

import jaxsample as js
from jaxsample import processors
from jaxsample.reference._filters import Filters, only
from jaxsample.reference._history import History
from jaxsample.reference._transforms import transformed

SIZE, ROWS, EOS = 40, 12, 0
MARKERS = js.ThinkingMarkers([1], [2])
CONFIG = js.SamplerConfig(vocab_size=SIZE, eos_token_ids=[EOS], thinking=MARKERS, max_model_len=32)


def random_request(rng):
    def ids(most):
        return rng.choice(np.arange(3, SIZE), rng.integers(1, most), replace=False).tolist()

    fields = {
        "temperature": rng.uniform(0.5, 1.5),
        "top_k": int(rng.integers(1, 2 * SIZE)),
        "top_p": rng.uniform(0.5, 1),
        "min_p": rng.uniform(0, 0.1),
        "allowed_token_ids": [*range(10, 30), *ids(9)],
        "logit_bias": {token: rng.normal() for token in ids(20)},
        "min_tokens": int(rng.integers(8)),
        "stop_token_ids": ids(4),
        "repetition_penalty": rng.uniform(0.5, 2),
        "frequency_penalty": rng.uniform(-1, 1),
        "presence_penalty": rng.uniform(-1, 1),
        "bad_words_token_ids": [ids(3) for _ in range(rng.integers(1, 6))],
        "thinking_token_budget": int(rng.integers(12)),
    }
    return js.SamplingParams(seed=0, **{name: value for name, value in fields.items() if rng.random() < 0.5})


def expected_row(params, logits, history):
    bias, budget = params.logit_bias or {}, params.thinking_token_budget
    for processor in [
        processors.AllowedIds(params.allowed_token_ids or np.arange(SIZE)),
        processors.LogitBias(np.int32(list(bias)), list(bias.values())),
        processors.MinTokens(params.min_tokens, [EOS, *params.stop_token_ids]),
        processors.RepetitionPenalty(params.repetition_penalty),
        processors.FrequencyPenalty(params.frequency_penalty),
        processors.PresencePenalty(params.presence_penalty),
        processors.BadWords.of(params.bad_words_token_ids or []),
        processors.ThinkingBudget(99 if budget is None else budget, MARKERS),
    ]:
        logits = transformed(processor, logits, history)
    temperature, min_p, top_p = np.float32([params.temperature, params.min_p, params.top_p]).tolist()
    return only(logits, Filters(temperature, min_p, params.top_k, top_p).kept(logits)) / temperature


@pytest.mark.parametrize("pin", [False, True])
def test_a_batch_holds_each_requests_own_values(pin):
    rng = np.random.default_rng(0)
    for _ in range(10):
        requests = [random_request(rng) for _ in range(ROWS - 2)]
        requests += requests[0].clone(n=2).children()
        logits = rng.normal(size=(ROWS, SIZE)).astype(np.float32)
        buffers = {
            name: js.Tokens.from_lists(rng.integers(8, size=(ROWS, 5))) for name in ("prompt", "output")
        }
        actual = js.reference.process(logits, js.compile_params(requests, CONFIG.clone(pin=pin)), **buffers)
        expected = [
            expected_row(own, logits[row], History(buffers, row, None)) for row, own in enumerate(requests)
        ]
        np.testing.assert_allclose(actual, expected, rtol=1e-6)
