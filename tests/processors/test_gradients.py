"""What has a gradient has the true one, and the rest is constant."""

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from jaxsample import processors

SIZE = 12
# Far enough apart that a small step changes no cut. One is exactly 0, which the arithmetic flushes.
ROW = np.float32([0.0, 1.3, -0.7, 2.1, 0.4, -1.5, 1.7, 0.9, -0.3, 2.6, -2.2, 0.65])
WEIGHTS = np.float32(np.sin(np.arange(SIZE) + 1))
PROMPT, OUTPUT = js.Tokens(np.int32([1, 2]), np.int32(2)), js.Tokens(np.int32([3, 5, 3, -1]), np.int32(3))
CONFIG = js.SamplerConfig(vocab_size=SIZE, eos_token_ids=[4])


def loss(logits):
    """A number that depends on every token that is left."""
    return jnp.where(logits > -jnp.inf, jax.nn.log_softmax(logits) * WEIGHTS, 0).sum()


def assert_true_gradient(f, x, step=1e-2):
    x = np.float32(x)
    steps = step * np.eye(x.size, dtype=np.float32).reshape(-1, *x.shape)
    f = jax.jit(f)
    expected = np.reshape([(f(x + h) - f(x - h)) / (2 * step) for h in steps], x.shape)
    assert np.abs(expected).max() > 0.01
    np.testing.assert_allclose(jax.jit(jax.grad(f))(x), expected, rtol=5e-3, atol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "processor",
    [
        processors.AllowedIds([0, 1, 3]),
        processors.BadWords.of([[1], [3, 6]]),
        processors.FrequencyPenalty(0.5),
        processors.GrammarMask([0b101111]),
        processors.LogitBias([3, 0], [0.5, -np.inf]),
        processors.MinP(0.2),
        processors.MinTokens(9, [2]),
        processors.PresencePenalty(0.5),
        processors.RepetitionPenalty(2.0),
        processors.Temperature(0.5),
        processors.Temperature(1.0),
        js.chain(processors.TopK(6), lambda output, logits: 2 * logits, processors.TopP(0.9)),
    ],
    ids=lambda processor: type(processor).__name__,
)
def test_a_processor_has_the_gradient_of_its_logits(processor):
    assert_true_gradient(lambda x: loss(processor(PROMPT, OUTPUT, x)), ROW)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (processors.Temperature, 0.7),
        (processors.Temperature, 1.0),
        (processors.RepetitionPenalty, 1.4),
        (processors.RepetitionPenalty, 1.0),
        (processors.FrequencyPenalty, 0.0),
        (processors.PresencePenalty, 0.3),
        (lambda bias: processors.LogitBias([3], bias[None]), 0.0),
    ],
)
def test_a_processor_has_the_gradient_of_its_setting_beside_masked_logits(kind, value):
    masked = np.where(np.arange(SIZE) == 2, -np.inf, ROW)
    assert_true_gradient(lambda x: loss(kind(x)(PROMPT, OUTPUT, masked)), value)


@flax.struct.dataclass
class Divide:
    divisor: float

    def __call__(self, output, logits):
        return logits / self.divisor


def processed(logits, batch):
    prompt, output = jax.tree.map(lambda x: np.stack([x] * len(logits)), (PROMPT, OUTPUT))
    return js.process(
        logits, batch, prompt, output, grammar_mask=np.full((len(logits), 1), ~(1 << 7), np.int32)
    )


EVERYTHING = js.SamplingParams(
    seed=0,
    temperature=0.8,
    top_k=8,
    top_p=0.97,
    logit_bias={0: 1.0},
    min_tokens=5,
    repetition_penalty=1.3,
    frequency_penalty=0.2,
    presence_penalty=0.1,
)


@pytest.mark.slow
def test_process_has_the_gradient_of_the_logits_whatever_its_neighbours_run():
    requests = [EVERYTHING, js.SamplingParams(temperature=0, logits_processors=[Divide(2.0)])]
    batch = js.compile_params(requests, CONFIG)
    assert_true_gradient(lambda x: jax.vmap(loss)(processed(x, batch)).sum(), [ROW, ROW])


def test_process_has_the_gradient_of_the_temperature():
    batch = js.compile_params([EVERYTHING], CONFIG)
    assert_true_gradient(lambda t: loss(processed(ROW[None], batch.replace(temperature=t))[0]), [0.8], 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bit_logits_get_the_same_gradient(dtype):
    batch, logits = js.compile_params([EVERYTHING], CONFIG), jnp.asarray(ROW[None], dtype)
    gradient = jax.jit(jax.grad(lambda x: loss(processed(x, batch)[0])))
    assert gradient(logits).dtype == dtype
    np.testing.assert_allclose(np.float32(gradient(logits)), gradient(jnp.float32(logits)), atol=2e-2)


def scores(logits, config):
    scored = js.score_prompt(logits, [3, -1], config, num_logprobs=2, candidates=[[0, -1], [1, 2]])
    return (scored.logprobs.values[0] * WEIGHTS[:3]).sum() + scored.candidates[0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["raw_logprobs", "raw_logits"])
def test_score_prompt_has_the_gradient_of_the_logits(mode):
    assert_true_gradient(lambda x: scores(x, CONFIG.clone(logprobs_mode=mode)), [ROW, ROW])


@pytest.mark.slow
def test_nan_in_padding_and_in_failed_rows_stays_out_of_a_scores_gradient():
    logits = np.float32([[*ROW, np.nan], [np.nan] * (SIZE + 1)])
    expected = np.pad(jax.grad(scores)(np.stack([ROW, ROW]), CONFIG), [(0, 0), (0, 1)])
    np.testing.assert_allclose(jax.grad(scores)(logits, CONFIG), expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_sharded_vocabulary_has_the_same_gradients(axis_type):
    def total(logits, config):
        rows = processed(logits, js.compile_params([EVERYTHING] * 2, config))
        return jnp.where(rows > -jnp.inf, rows * WEIGHTS, 0).sum(), js.score_prompt(logits, [3, 9], config)

    def gradient(logits, config):
        return jax.grad(lambda x: (both := total(x, config))[0] + both[1].logprobs.values.sum())(logits)

    logits = np.stack([ROW, ROW[::-1]])
    expected = gradient(logits, CONFIG)
    with jax.set_mesh(jax.make_mesh((2, 2), ("d", "v"), axis_types=(axis_type,) * 2)):
        actual = gradient(jax.device_put(logits, jax.P("d", "v")), CONFIG.clone(vocab_axis="v"))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.slow
def test_what_sample_and_draw_return_is_constant():
    batch = js.compile_params([js.SamplingParams(seed=1, logprobs=1)], CONFIG)

    def total(logits):
        drawn = js.draw(jax.random.key(0), logits, stats=True)
        return js.sample(logits, batch, position=0).logprobs.values.sum() + drawn.stats.entropy.sum()

    assert not jax.grad(total)(ROW[None]).any()


@pytest.mark.slow
def test_a_host_processor_refuses_a_gradient():
    params = js.SamplingParams(temperature=0, logits_processors=[js.on_host(lambda output, logits: logits)])
    with pytest.raises(js.ParameterError, match="has no gradient"):
        jax.grad(lambda x: loss(processed(x, js.compile_params([params], CONFIG))[0]))(ROW[None])
