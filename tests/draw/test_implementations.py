"""Which implementation serves a call, and how a draw fares under JAX's transformations."""

import jax
import numpy as np
import pytest

import jaxsample as js
from jaxsample._kernels import native
from tests.draw import rows
from tests.implementations import NATIVE

pytestmark = pytest.mark.each_jax

KEY = np.uint32([1, 2])
LOGITS = rows.logits(np.random.default_rng(0), 4, 200)


def lowered(platform="cpu", **options):
    draw = jax.jit(lambda logits: js.draw(KEY, logits, **options))
    return draw.trace(LOGITS).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("name", [NATIVE])
def test_the_kernel_is_the_default_on_cpu_alone(name):
    def calls_the_kernel(*arguments, **options):
        return "custom_call @jaxsample" in lowered(*arguments, **options)

    assert calls_the_kernel() and calls_the_kernel(implementation=name)
    assert not any(
        [calls_the_kernel(implementation="xla"), calls_the_kernel("cuda"), calls_the_kernel("tpu")]
    )


def test_without_the_kernel_the_default_is_xla_and_its_name_is_refused(monkeypatch):
    monkeypatch.setattr(native, "why_unavailable", lambda: "it was not built")
    assert "custom_call @jaxsample" not in lowered(temperature=np.ones(4))
    with pytest.raises(js.ParameterError, match=r"implementation='native'.*it was not built"):
        lowered(implementation="native", temperature=np.ones(4))


@pytest.mark.parametrize(
    ("name", "platform", "reason"),
    [("native", "tpu", "runs on CPU"), ("pallas", "cpu", "GPU"), ("cuda", "cpu", '"xla", "native" or')],
)
def test_a_name_that_cannot_serve_is_refused_with_the_reason(name, platform, reason):
    with pytest.raises(js.ParameterError, match=reason):
        lowered(platform, implementation=name)


def requests():
    params = js.SamplingParams(seed=1, top_p=0.9, presence_penalty=2, logit_bias={3: 1}, logprobs=2)
    return js.compile_params([params, params.clone(seed=2)], js.SamplerConfig(vocab_size=200, stats=True))


def test_vmap_gives_each_batch_its_own_histories():
    logits = np.zeros((3, 2, 200), np.float32)
    logits[..., :6] = 9
    outputs = js.Tokens(np.arange(6, dtype=np.int32).reshape(3, 2, 1), np.ones((3, 2), np.int32))
    actual = jax.vmap(js.sample, (0, None, None, 0))(logits, requests(), None, outputs)
    for index in range(3):
        output = js.Tokens(outputs.ids[index], outputs.length[index])
        expected = js.reference.sample(logits[index], requests(), None, output)
        np.testing.assert_array_equal(actual.tokens[index], expected.tokens)
        np.testing.assert_allclose(actual.stats.logprob[index], expected.stats.logprob, atol=1e-5)


def halve(output, logits):
    return logits / 2


@pytest.mark.slow
def test_a_batch_and_a_result_survive_a_serialized_export():
    params = js.SamplingParams(
        temperature=0,
        logit_bias={3: 1},
        logprobs=1,
        logits_processors=[halve, js.processors.Temperature(2.0)],
    )
    batch = js.compile_params([params] * 4, js.SamplerConfig(vocab_size=200, eos_token_ids=[0]))
    arguments = LOGITS, batch, None, js.Tokens.from_lists([[1]] * 4)
    exported = jax.export.export(jax.jit(js.sample))(*arguments)
    result = jax.export.deserialize(exported.serialize()).call(*arguments)
    assert isinstance(result, js.Result)
    np.testing.assert_array_equal(
        result.logprobs.token_ids, js.reference.sample(*arguments).logprobs.token_ids
    )


def test_slots_survive_a_serialized_export():
    config = js.SamplerConfig(
        vocab_size=200, max_model_len=8, thinking=js.ThinkingMarkers([1], [2]), stats=True
    )
    state = jax.eval_shape(lambda: js.init_state(config, 4))
    exported = jax.export.deserialize(jax.export.export(jax.jit(lambda state: state))(state).serialize())
    assert exported.out_tree == jax.tree.structure(state)
