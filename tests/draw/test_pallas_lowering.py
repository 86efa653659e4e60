"""The Pallas kernel is lowered for CUDA, which needs no plugin, and is refused where it cannot run."""

import functools
import subprocess
import sys

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from jaxsample._kernels import pallas
from tests.draw.cut_cases import random_call
from tests.draw.test_orders import EVERY_FORM
from tests.draw.test_pallas import Case

pytestmark = pytest.mark.each_jax

ROWS = 3
draw = functools.partial(js.draw, implementation="pallas")


def lowered(function, *args, platform="cuda"):
    return jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def logits(width, dtype=jnp.float32):
    return jax.ShapeDtypeStruct((ROWS, width), dtype)


def mesh_of(device_kind):
    device = jax.sharding.AbstractDevice(device_kind, num_cores=None, platform="gpu")
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((1,), ("x",), abstract_device=device))


def assert_is_one_kernel_with_no_loop(text):
    assert text.count("custom_call @mosaic_gpu") == 1
    assert "stablehlo.while" not in text and "stablehlo.sort" not in text and "chlo.top_k" not in text


@pytest.mark.slow
@pytest.mark.parametrize(("width", "dtype"), [(131072, jnp.float32), (50257, jnp.bfloat16), (5, jnp.float16)])
def test_a_draw_is_one_kernel(width, dtype):
    filtered = functools.partial(draw, top_k=3, top_p=0.9, min_p=0.01)
    assert_is_one_kernel_with_no_loop(lowered(filtered, jax.random.key(0), logits(width, dtype)))


@pytest.mark.slow
def test_a_draw_by_inverse_cdf_with_stats_is_one_kernel_under_x64():
    def invert(uniforms, logits):
        return draw(None, logits, uniforms=uniforms, top_k=8, top_p=0.9, stats=True, max_kept=8)

    with jax.enable_x64(True):
        assert_is_one_kernel_with_no_loop(lowered(invert, np.zeros(ROWS, np.float32), logits(32000)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"noise": "vllm", "watermark": js.WatermarkConfig(1), "logprobs_mode": "processed_logprobs"}],
)
def test_a_step_with_penalties_and_logprobs_is_one_kernel(options):
    pin = {"top_k", "top_p", "frequency_penalty", "logprobs", "logprob_token_ids"}
    config = js.SamplerConfig(vocab_size=32000, max_model_len=64, pin=pin, implementation="pallas", **options)
    assert_is_one_kernel_with_no_loop(lowered(js.step, js.init_state(config, ROWS), logits(32064)))


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["key", "vllm_words", "uniform", "every form of cut"])
def test_no_integer_array_is_selected_from_a_scalar(source):
    """Mosaic GPU would take the result for unsigned, and the compiled kernel would draw wrong tokens."""
    if source == "every form of cut":
        inputs, _ = random_call(0, 301, EVERY_FORM, ((), ()))
    else:
        case = Case(1, 4500, source=source, watermark=True)
        asked = {"ranking": case.query(2, 2, processed=True), "with_stats": True, "max_kept": 2}
        inputs = case.inputs(**asked if source != "key" else {})
    program = jax.make_jaxpr(pallas.draw)(inputs).jaxpr
    (kernel,) = [eqn for eqn in program.eqns if eqn.primitive.name == "custom_vmap_call"]
    selections = [eqn for eqn in equations(kernel.params["call"].jaxpr) if eqn.params.get("name") == "_where"]
    integers = [
        eqn for eqn in selections if eqn.outvars[0].aval.dtype == np.int32 and eqn.outvars[0].aval.ndim
    ]
    assert integers and [eqn for eqn in integers if not eqn.invars[1].aval.ndim] == []


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_other_platforms_are_refused(platform):
    with pytest.raises(js.ParameterError, match=f"NVIDIA GPUs, not on {platform}"):
        lowered(draw, jax.random.key(0), logits(8), platform=platform)


def test_the_cpu_is_served_only_inside_the_interpreter():
    with pallas.interpreter("plain"):
        assert pallas.why_unavailable("cpu") is None
    assert pallas.why_unavailable("cpu") is not None


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a real GPU is asked for its own architecture")
def test_a_gpu_that_is_not_hopper_is_refused_before_it_is_compiled_for():
    for kind in ("NVIDIA H100 80GB HBM3", "NVIDIA H200", "NVIDIA GH200 480GB"):
        with mesh_of(kind):
            assert pallas.why_unavailable("cuda") is None
    key = np.zeros(2, np.uint32)
    for kind in ("NVIDIA A100-SXM4-80GB", "NVIDIA B200", "Tesla T4"):
        with mesh_of(kind), pytest.raises(js.ParameterError, match=f"Hopper.*{kind}"):
            lowered(draw, key, logits(8))


def test_an_untried_release_of_jax_is_refused(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 13, 0))
    assert "needs jax 0.10.2 to 0.12" in pallas.why_unavailable("cuda")


@pytest.mark.slow
def test_asking_about_the_kernel_imports_no_pallas_and_starts_no_backend():
    program = """
import sys
from jax._src import xla_bridge
from jaxsample._kernels import pallas
from tests.draw.test_pallas import Case
pallas.why_unavailable("cpu")
print("jax.experimental.pallas" in sys.modules, xla_bridge.backends_are_initialized())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False False"


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["none", "vmap", "shard_map"])
def test_a_step_with_every_feature_has_two_kernels_and_no_loop(wrapper):
    config = js.SamplerConfig(vocab_size=32000, max_model_len=512, pin=True, implementation="pallas")
    step, arguments = js.step, (js.init_state(config, ROWS), jnp.zeros((ROWS, 32000)))
    if wrapper != "none":
        step, arguments = jax.vmap(step), jax.tree.map(lambda leaf: leaf[None], arguments)
    if wrapper == "shard_map":
        mesh = jax.sharding.Mesh(jax.devices()[:1], ("data",))
        step = jax.shard_map(step, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    text = lowered(step, *arguments)
    assert text.count("custom_call @mosaic_gpu") == 2 and "stablehlo.while" not in text
