import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxsample as js
from jaxsample._generation import prefill
from tests.generation.toy import Toy, speller, toy
from tests.implementations import preferred

CONFIG = js.SamplerConfig(vocab_size=300)
RNG = np.random.default_rng(0)
LOGITS = RNG.integers(-6, 6, (5, 310)).astype(np.float32)  # Full of ties, and wider than the vocabulary.
TOKENS = np.int32([0, 299, 128, 17, 200])
CANDIDATES = np.int32([[5, 299, -1]] * 5)


def score(logits=LOGITS, tokens=TOKENS, config=CONFIG):
    return jax.device_get(js.score_prompt(logits, tokens, config, num_logprobs=4, candidates=CANDIDATES))


@pytest.mark.parametrize(
    ("mode", "dtype", "way"),
    [("raw_logprobs", np.float32, None), ("processed_logits", jnp.bfloat16, "xla")],
)
def test_values_and_ranks_are_those_of_a_stable_sort(mode, dtype, way):
    with preferred(way):
        scored = score(LOGITS.astype(dtype), config=CONFIG.clone(logprobs_mode=mode))
    assert not scored.status.any()
    for row, logits in enumerate(LOGITS[:, :300].astype(np.float64)):
        values = logits - np.logaddexp.reduce(logits) * mode.endswith("logprobs")
        order = np.argsort(-logits, kind="stable").tolist()
        ids = [TOKENS[row], *order[:4]]
        assert scored.logprobs.token_ids[row].tolist() == ids
        assert scored.logprobs.ranks[row].tolist() == [order.index(token) + 1 for token in ids]
        np.testing.assert_allclose(scored.logprobs.values[row], values[ids], atol=1e-5)
        np.testing.assert_allclose(scored.candidates[row], [values[5], values[299], -np.inf], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_logits_get_the_same_scores(kind):
    with jax.set_mesh(jax.make_mesh((2,), ("model",), axis_types=(kind,))):
        logits = jax.device_put(LOGITS, jax.P(None, "model"))
        scored = score(logits, config=CONFIG.clone(vocab_axis="model"))
    for got, unsharded in zip(jax.tree.leaves(scored), jax.tree.leaves(score()), strict=True):
        np.testing.assert_allclose(got, unsharded, atol=1e-5)


def test_a_bad_position_gets_a_status_and_leaves_the_others_alone():
    logits = LOGITS.copy()
    logits[0, 7], logits[1] = np.nan, -np.inf
    scored, status = score(logits, np.int32([0, 0, -1, 300, 200])), js.Status
    assert scored.status.tolist() == [
        status.INVALID_LOGITS,
        status.ALL_MASKED,
        status.INACTIVE,
        status.INVALID_SETTINGS,
        status.OK,
    ]
    assert (scored.logprobs.token_ids[:4] == -1).all() and (scored.candidates[:4] == -np.inf).all()
    for got, clean in zip(jax.tree.leaves(scored), jax.tree.leaves(score()), strict=True):
        np.testing.assert_array_equal(got[4], clean[4])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("logits", LOGITS[:, :299]),
        ("logits", LOGITS[None]),
        ("token_ids", TOKENS[:4]),
        ("token_ids", TOKENS * 1.0),
        ("token_ids", 3),
        ("candidates", TOKENS),
        ("num_logprobs", 21),
        ("num_logprobs", -1),
        ("num_logprobs", None),
        ("token_ids", "text"),
        ("candidates", [[1], [1, 2]]),
        ("config", None),
    ],
)
def test_bad_arguments_are_refused_by_name(name, value):
    with pytest.raises(js.ParameterError) as refusal:
        js.score_prompt(**{"logits": LOGITS, "token_ids": TOKENS, "config": CONFIG, name: value})
    assert refusal.value.parameter == name


@pytest.mark.parametrize("start", [0, 3, 4, 9])
def test_generate_scores_a_prompt_across_chunks(start):
    model, ids = speller(), list(b"abcabdhhgfe")
    rows = [[position] if position % 2 else [97, 98] for position in range(start + 1, len(ids))]
    params = js.SamplingParams(
        temperature=0,
        max_tokens=2,
        logit_bias={97: 50},
        prompt_logprobs=2,
        prompt_logprob_start=start,
        prompt_logprob_token_ids=rows,
    )
    (result,) = js.generate(model, ids, params, prefill_chunk=4)
    assert result.prompt_logprobs[: start + 1] == [None] * (start + 1)
    assert len(result.prompt_logprobs) == len(ids) and result.outputs[0].text == "aa"
    for row, position in enumerate(range(start + 1, len(ids))):
        expected, got = model.logprobs(ids[:position]), result.prompt_logprobs[position]
        order = np.argsort(-expected).tolist()
        assert list(got) == list(dict.fromkeys([ids[position], *order[:2]]))
        for token, entry in got.items():
            assert (entry.rank, entry.decoded_token) == (order.index(token) + 1, chr(token))
            assert entry.logprob == pytest.approx(expected[token], abs=1e-4)
        candidates = [*expected[rows[row]], -np.inf][:2]
        np.testing.assert_allclose(result.prompt_token_id_logprobs[row], candidates, atol=1e-4)


def test_a_prompt_of_one_token_has_nothing_to_score():
    (result,) = js.generate(speller(), "a", js.SamplingParams(seed=0, prompt_logprobs=1))
    assert result.prompt_logprobs == [None]


def test_nan_at_a_scored_position_ends_only_that_request():
    params = js.SamplingParams(seed=0, prompt_logprobs=2, max_tokens=3)
    model = speller().with_nan_after(ord("!"))
    bad, good = js.generate(model, ["a!b", "abc"], params, num_slots=1, prefill_chunk=4)
    assert (bad.outputs[0].finish_reason, bad.outputs[0].stop_reason) == ("error", "INVALID_LOGITS")
    assert bad.prompt_logprobs is None and bad.finished
    assert (len(good.prompt_logprobs), len(good.outputs[0].token_ids)) == (3, 3)


@flax.struct.dataclass
class Bigram(Toy):
    def __call__(self, cache, tokens, positions):
        return self.by_token[tokens], cache


def test_a_long_prompt_is_scored_without_ever_holding_all_its_logits(monkeypatch):
    length, vocab_size = 32768, 1024
    model = Bigram(**vars(toy(vocab_size, max_model_len=length + 1)))
    ids = np.random.default_rng(0).integers(vocab_size, size=length)
    held = []

    def watched(logits, *args, **kwargs):
        held.append(sum(array.nbytes for array in jax.live_arrays() if array.shape[-1:] == (vocab_size,)))
        return js.score_prompt(logits, *args, **kwargs)

    monkeypatch.setattr(prefill, "score_prompt", watched)
    stream = js.RequestStream(
        js.SamplingParams(prompt_logprobs=0, detokenize=False), model.sampler_config, ids
    )
    prefill.prefill(model, ids.tolist(), stream, model.sampler_config, length, prefill.DEFAULT_CHUNK)
    result = stream.result()
    assert len(held) > 1 and 0 < max(held) < length * vocab_size * 4 / 16
    table = model.by_token - np.logaddexp.reduce(model.by_token, axis=1, keepdims=True)
    got = [
        position[token].logprob for position, token in zip(result.prompt_logprobs[1:], ids[1:], strict=True)
    ]
    np.testing.assert_allclose(got, table[ids[:-1], ids[1:]], atol=1e-4)


def test_second_derivatives_are_those_of_plain_jax():
    logits, tokens = np.random.default_rng(0).normal(size=(2, 5)).astype(np.float32), np.int32([3, 0])

    def ours(x):
        return (js.score_prompt(x, tokens, js.SamplerConfig(vocab_size=5)).logprobs.values ** 2).sum()

    def plain(x):
        return (jax.nn.log_softmax(x)[np.arange(2), tokens] ** 2).sum()

    actual, expected = (jax.jit(jax.hessian(f))(logits) for f in (ours, plain))
    np.testing.assert_allclose(actual, expected, atol=1e-5)
