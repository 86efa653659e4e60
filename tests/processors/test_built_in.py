"""The built-in transforms, used without the rest."""

import jax
import numpy as np
import pytest

import jaxsample as js
from jaxsample import processors

INF = np.inf
ROW = np.float32([2, -1, 2, 0, 1])
PROMPT = js.Tokens(np.int32([1, -1]), np.int32(1))
OUTPUT = js.Tokens(np.int32([0, 3, 0, -1]), np.int32(3))

CASES = [
    (processors.DRY.of(0.5, allowed_length=1), [2, -1, 2, -0.5, 1]),
    (processors.AllowedIds([1, 2, -1]), [-INF, -1, 2, -INF, -INF]),
    (processors.BadWords.of([[1], [3, 0, 2], [3, 4], [1, 0, 3, 0, 3]]), [2, -INF, -INF, 0, 1]),
    (processors.DynamicTemperature(1.5, 0.5, exponent=0), [1, -0.5, 1, 0, 0.5]),
    (processors.Epsilon(0.1), [2, -INF, 2, -INF, 1]),
    (processors.Eta(0.1), [2, -INF, 2, -INF, 1]),
    (processors.TopA(0.5), [2, -INF, 2, -INF, 1]),
    (processors.FrequencyPenalty(0.5), [1, -1, 2, -0.5, 1]),
    (processors.GrammarMask([0b10011]), [2, -1, -INF, -INF, 1]),
    (processors.LogitBias([3, 0, -1], [0.5, -INF, 9]), [-INF, -1, 2, 0.5, 1]),
    (processors.MinP(0.3), [2, -INF, 2, -INF, 1]),
    (processors.MinTokens(4, [2, -1]), [2, -1, -INF, 0, 1]),
    (processors.NoRepeatNGram(2), [2, -1, 2, -INF, 1]),
    (processors.PresencePenalty(0.5), [1.5, -1, 2, -0.5, 1]),
    (processors.RepetitionPenalty(2), [1, -2, 2, 0, 1]),
    (processors.Temperature(0.5), [4, -2, 4, 0, 2]),
    (processors.ThinkingBudget(3, js.ThinkingMarkers([1], [4])), [-INF, -INF, -INF, -INF, 1e9]),
    (processors.TopK(1), [2, -INF, -INF, -INF, -INF]),
    (processors.TopNSigma(2), [2, -INF, 2, 0, 1]),
    (processors.TopP(0.5), [2, -INF, 2, -INF, -INF]),
    (processors.Typical(0.3), [2, -INF, -INF, -INF, -INF]),
]
NAMES = [type(processor).__name__ for processor, _ in CASES]


def test_every_public_processor_has_a_case():
    only_in_requests = ["Mirostat", "XTC"]  # tests/methods has theirs.
    assert sorted(NAMES + only_in_requests) == sorted(processors.__all__)


@pytest.mark.parametrize(("processor", "expected"), CASES, ids=NAMES)
def test_a_processor_maps_one_row(processor, expected):
    np.testing.assert_allclose(processor(PROMPT, OUTPUT, ROW), np.float32(expected), rtol=1e-6, strict=True)


def test_a_neutral_setting_returns_the_same_bits():
    row = np.random.default_rng(0).normal(size=5).astype(np.float32)
    neutral = [processors.Temperature(1.0), processors.RepetitionPenalty(1), processors.FrequencyPenalty(0.0)]
    neutral += [
        processors.TopK(0),
        processors.TopP(1.0),
        processors.MinP(0.0),
        processors.TopNSigma(0.0),
        processors.DynamicTemperature(1.0, 0.0),
        processors.Typical(1.0),
        processors.Epsilon(0.0),
        processors.Eta(0.0),
        processors.TopA(0.0),
        processors.MinTokens(3, [2, -1]),
    ]
    for processor in neutral:
        np.testing.assert_array_equal(processor(PROMPT, OUTPUT, row), row)


def test_a_temperature_of_zero_keeps_the_first_token_unscaled():
    assert processors.Temperature(0.0)(PROMPT, OUTPUT, ROW).tolist() == [2, -INF, -INF, -INF, -INF]


@pytest.mark.parametrize(
    "kind",
    [
        *(processors.Temperature, processors.MinP, processors.TopP, processors.TopNSigma),
        *(processors.Typical, processors.Epsilon, processors.Eta, processors.TopA),
        lambda spread: processors.DynamicTemperature(1.0, spread),
    ],
)
def test_nan_in_a_row_or_a_traced_setting_is_never_hidden(kind):
    assert np.isnan(jax.jit(lambda traced: kind(traced)(PROMPT, OUTPUT, ROW))(np.nan)).all()
    assert np.isnan(kind(0.5)(PROMPT, OUTPUT, np.float32([9, 0, np.nan, 0, 0]))[2])


def test_a_chain_is_a_pytree_that_vmap_can_spread_over_rows():
    both = js.chain(processors.PresencePenalty(np.float32([0.5, 3])), processors.TopK(np.int32([2, 3])))
    rows = jax.vmap(lambda f: f(None, OUTPUT, ROW))(both)
    assert rows.tolist() == [[1.5, -INF, 2, -INF, -INF], [-1, -INF, 2, -INF, 1]]


def test_a_request_can_put_the_built_in_processors_in_its_own_order():
    own = [processors.AllowedIds([1, 3, 4]), processors.LogitBias([1], [5]), processors.MinTokens(9, [1])]
    params = [js.SamplingParams(temperature=0, logits_processors=own[:count]) for count in range(4)]
    batch = js.compile_params(params, js.SamplerConfig(vocab_size=5))
    assert js.sample([ROW] * 4, batch, position=0).tokens.tolist() == [0, 4, 1, 4]


def test_a_history_that_is_read_cannot_be_none():
    with pytest.raises(js.ParameterError, match="prompt=None"):
        processors.RepetitionPenalty(2)(None, OUTPUT, ROW)
