"""A built-in processor is held to the range of its field, wherever its values are known."""

import dataclasses
import functools
import pickle
import warnings
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from jaxsample import processors as p

CONFIG = js.SamplerConfig(vocab_size=4, max_model_len=8)
ROW, HISTORY = np.float32([0, 1, 2, 3]), js.Tokens(np.int32([1]), np.int32(1))
MARKERS = js.ThinkingMarkers([0], [1])

OUT_OF_RANGE = [
    (p.Temperature(-0.5), "temperature"),
    (p.Temperature(2.5), "temperature"),
    (p.Temperature(None), "temperature"),
    (p.TopP(95), "top_p"),
    (p.TopP(jnp.float32(0)), "top_p"),
    (p.MinP(5), "min_p"),
    (p.MinP(np.nan), "min_p"),
    (p.TopK(-2), "top_k"),
    (p.TopK(0.9), "top_k"),
    (p.TopK(True), "top_k"),
    (p.RepetitionPenalty(-1.0), "penalty"),
    (p.RepetitionPenalty(0), "penalty"),
    (p.FrequencyPenalty(np.inf), "penalty"),
    (p.PresencePenalty(np.float16(-3)), "penalty"),
    (p.AllowedIds([1, 4]), "ids"),
    (p.AllowedIds([-2, 1]), "ids"),
    (p.AllowedIds(np.array([True, False, True, False])), "ids"),
    (p.AllowedIds([[1], [2, 3]]), "ids"),
    (p.LogitBias([4], [1.0]), "ids"),
    (p.LogitBias([1.5], [1.0]), "ids"),
    (p.LogitBias([1, 2], [0.0, np.inf]), "biases"),
    (p.LogitBias([1], [np.nan]), "biases"),
    (p.BadWords.of([[1, 4]]), "ids"),
    (p.MinTokens(-1, [2]), "min_tokens"),
    (p.MinTokens(1, [4]), "stop_ids"),
    (p.GrammarMask([1, 0, 1, 0]), "words"),
    (p.GrammarMask([1.0]), "words"),
    (p.ThinkingBudget(-1, MARKERS), "budget"),
    (p.ThinkingBudget(1.5, MARKERS), "budget"),
    (p.ThinkingBudget(1, js.ThinkingMarkers([0], [4])), "markers"),
    (p.Typical(-1.0), "typical_p"),
    (p.Typical("0.9"), "typical_p"),
    (p.Epsilon(np.nan), "cutoff"),
    (p.Eta(2.0), "cutoff"),
    (p.TopA(1.5), "top_a"),
    (p.XTC(5.0), "probability"),
    (p.TopNSigma(np.nan), "n"),
    (p.Mirostat(tau=-3.0), "tau"),
    (p.NoRepeatNGram(-2), "size"),
    (p.DRY.of(0.8, last_n=-2), "last_n"),
    (p.DynamicTemperature(1.0, -1.0), "range"),
    (p.DRY.of(0.8, base=0.5), "base"),
]


@flax.struct.dataclass
class Holder:
    inner: Any

    def __call__(self, prompt, output, logits):
        return self.inner(prompt, output, logits)


def compiled(processor, config=CONFIG):
    return js.compile_params([js.SamplingParams(seed=0, logits_processors=[processor])], config)


def test_every_public_processor_has_a_case():
    assert {type(processor).__name__ for processor, _ in OUT_OF_RANGE} == set(p.__all__)


@pytest.mark.parametrize(("processor", "attribute"), OUT_OF_RANGE, ids=lambda x: type(x).__name__)
def test_a_value_outside_its_fields_range_is_refused_wherever_it_is_used(processor, attribute):
    uses = [
        lambda: processor(HISTORY, HISTORY, ROW),
        lambda: js.chain(p.TopK(2), js.chain(processor))(HISTORY, HISTORY, ROW),
        lambda: jax.eval_shape(lambda row: processor(HISTORY, HISTORY, row), ROW),
        lambda: compiled(processor),
        lambda: compiled(js.chain(processor)),
        lambda: compiled(Holder(processor)),
        lambda: compiled(pickle.loads(pickle.dumps(processor))),
        lambda: js.init_state(CONFIG.clone(processors=[processor]), 1),
        lambda: js.compile_params([None], CONFIG.clone(pin=set(), processors=[[js.chain(processor)]])),
    ]
    for use in uses:
        with pytest.raises(js.ParameterError, match=rf"{type(processor).__name__}\.{attribute}'="):
            use()


def test_a_refusal_quotes_the_rule_of_the_field():
    with pytest.raises(js.ParameterError) as of_field:
        js.SamplingParams(top_p=95)
    with pytest.raises(js.ParameterError) as of_processor:
        compiled(functools.partial(p.TopP(95), None))
    assert str(of_processor.value) == f"logits_processors.'TopP.top_p'=95 {of_field.value.rule}"


@pytest.mark.parametrize(
    ("processor", "cause"),
    [
        (p.AllowedIds([-1, -1]), "leaves no token"),
        (p.LogitBias([0, 0], [1.0, 1.0]), "an id twice"),
        (p.LogitBias([0, 1, 2], [1.0, 1.0]), "one for each id"),
        (p.TopP([0.5, 0.9]), "a single number"),
        (dataclasses.replace(p.BadWords.of([[1, 2]]), remaining=[0]), "BadWords.of"),
    ],
)
def test_what_cannot_run_is_refused_but_may_stand_for_its_shapes_in_a_pin(processor, cause):
    for use in (lambda: compiled(processor), lambda: processor(HISTORY, HISTORY, ROW)):
        with pytest.raises(js.ParameterError, match=cause):
            use()
    js.compile_params([None], CONFIG.clone(pin=set(), processors=[processor]))


@pytest.mark.parametrize("sequences", [[[]], [[1, -1]], [1, 2], [["a"]], [[1.5]]])
def test_bad_words_are_lists_of_ids(sequences):
    with pytest.raises(js.ParameterError, match="bad_words_token_ids"):
        p.BadWords.of(sequences)


def test_the_ends_of_a_range_are_admitted_without_a_warning():
    ends = [p.Temperature(0), p.Temperature(1e-3), p.Temperature(2), p.TopP(1), p.MinP(0), p.TopK(-1)]
    ends += [p.RepetitionPenalty(1e-6), p.PresencePenalty(-2), p.LogitBias([3, -1, -1], [-np.inf, 0, 0])]
    with warnings.catch_warnings(action="error"):
        compiled(js.chain(*ends, p.MinTokens(0, []), p.BadWords.of([]), p.ThinkingBudget(0, MARKERS)))


def test_a_traced_value_is_not_checked():
    assert jax.jit(lambda f: f(None, HISTORY, ROW))(p.PresencePenalty(3.0)).tolist() == [0, -2, 2, 3]
