"""N-gram bans, DRY and XTC spare the ids that would end the output."""

import jax
import numpy as np
import pytest
from jax import P

import jaxsample as js
from jaxsample import plot, processors
from jaxsample._kernels import pallas
from tests.implementations import NATIVE, preferred

SIZE, EOS, OTHER_EOS, STOP, WORD, LAST_CHOICE = 300, 2, 299, 140, 7, 8
CONFIG = js.SamplerConfig(vocab_size=SIZE, eos_token_ids=[EOS, OTHER_EOS], max_model_len=32)
LIKELY = [EOS, OTHER_EOS, STOP, WORD]
# Each likely token has followed 5, 6 before, and the output ends in 5, 6.
PROMPT, OUTPUT = [token for last in LIKELY for token in (5, 6, last)], [5, 6]
ROW = np.full(SIZE, -9, np.float32)
ROW[[*LIKELY, LAST_CHOICE]] = 1.4, 1.3, 1.2, 1.1, 1

METHODS = [
    {"no_repeat_ngram_size": 2},
    {"dry_multiplier": 0.8, "dry_sequence_breaker_ids": []},
    {"xtc_probability": 1},
    {"xtc_probability": 1, "top_k": 20},  # XLA then looks only at the first few tokens.
]
PROCESSORS = [processors.NoRepeatNGram(2), processors.DRY.of(0.8), processors.XTC(1.0)]
# More of the request's fields, and which of the likely tokens then keep their logits.
ENDINGS = [
    ({}, [EOS, OTHER_EOS]),
    ({"stop_token_ids": [STOP, 200]}, [EOS, OTHER_EOS, STOP]),
    ({"ignore_eos": True}, []),
    ({"ignore_eos": True, "stop_token_ids": [STOP, EOS]}, [EOS, STOP]),
    ({"min_tokens": 3}, []),
    ({"logit_bias": {EOS: -np.inf}}, [OTHER_EOS]),
    ({"trace_decode_token_ids": [5, 6, EOS], "stop_token_ids": [STOP]}, [EOS, OTHER_EOS, STOP]),
]


def assert_spared(process, methods, config=CONFIG):
    requests = [js.SamplingParams(seed=1, **method, **more) for method in methods for more, _ in ENDINGS]
    prompt, output = (js.Tokens.from_lists([ids] * len(requests)) for ids in (PROMPT, OUTPUT))
    arguments = np.tile(ROW, (len(requests), 1)), js.compile_params(requests, config), prompt, output
    rows = np.asarray(process(*jax.device_get(arguments)))
    spared = [[token for token in LIKELY if row[token] == ROW[token]] for row in rows]
    assert spared == [ids for _, ids in ENDINGS] * len(methods)
    np.testing.assert_array_equal(rows, js.reference.process(*arguments))


@pytest.mark.parametrize("way", [NATIVE, pytest.param("xla", marks=pytest.mark.slow)])
@pytest.mark.parametrize("pin", [False, {"all", "no_repeat_ngram", "dry", "xtc", "trace_replay"}])
@pytest.mark.slow
def test_each_method_spares_just_the_ids_that_would_end_the_output(way, pin):
    with preferred(way):
        assert_spared(js.process, METHODS, CONFIG.clone(pin=pin))


@pytest.mark.slow
def test_the_processors_in_a_request_spare_them_too():
    assert_spared(js.process, [{"logits_processors": [own]} for own in PROCESSORS])


@pytest.mark.slow
def test_a_sharded_vocabulary_spares_them_on_every_shard():
    mesh = jax.make_mesh((4,), ("v",), axis_types=(jax.sharding.AxisType.Auto,))
    process = jax.shard_map(
        js.process, mesh=mesh, in_specs=(P(None, "v"), P(), P(), P()), out_specs=P(None, "v")
    )
    assert_spared(jax.jit(process), METHODS, CONFIG.clone(vocab_axis="v"))


@pytest.mark.parametrize(
    "way", [NATIVE, *(pytest.param(x, marks=pytest.mark.slow) for x in ("xla", "pallas"))]
)
def test_a_turn_ends_where_the_model_wants_it_to(way):
    requests = [js.SamplingParams(seed=1, **method) for method in METHODS]
    logits = np.full((len(requests), SIZE), -30, np.float32)
    logits[:, [EOS, LAST_CHOICE]] = np.log([0.85, 0.15])
    prompt, output = (js.Tokens.from_lists([ids] * len(requests)) for ids in (PROMPT, OUTPUT))
    config = CONFIG.clone(implementation=way, stats=True)
    with pallas.interpreter("plain" if way == "pallas" else None):
        result = js.sample(logits, js.compile_params(requests, config), prompt, output)
    assert result.tokens.tolist() == [EOS] * len(requests)
    np.testing.assert_allclose(np.exp(result.stats.logprob), 0.85, rtol=1e-5)


def test_an_eos_id_does_not_break_a_repeat():
    request = js.SamplingParams(dry_multiplier=1, dry_base=2, dry_sequence_breaker_ids=[], seed=1)
    prompt, output = js.Tokens.from_lists([[5, EOS, 6, WORD]]), js.Tokens.from_lists([[5, EOS, 6]])
    row = js.reference.process(np.zeros((1, SIZE)), js.compile_params([request], CONFIG), prompt, output)[0]
    assert row[WORD] == -2


def test_a_replay_with_more_stop_ids_than_the_pin_holds_is_refused_by_their_name():
    request = js.SamplingParams(temperature=0, trace_decode_token_ids=[1], stop_token_ids=range(9))
    with pytest.raises(js.ParameterError, match=r"stop_token_ids.*max_list_ids"):
        js.compile_params([request], CONFIG.clone(pin={"trace_replay"}, max_list_ids=4))


def test_explain_spares_them_as_sample_does():
    params = js.SamplingParams(temperature=0, no_repeat_ngram_size=2)
    assert plot.explain(ROW, params, config=CONFIG, prompt_ids=PROMPT, output_ids=OUTPUT).token == EOS
