"""Lowering needs no plugin. scripts/compile_for_accelerators.py goes on to compile."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax.extend.mlir import ir

import jaxsample as js

ROWS, VOCAB_SIZE, DRAFTS = 8, 32768, 2
WIDEST = 64 * 128  # The tokens of the 64 best blocks, whatever the size of the vocabulary.


@functools.cache
def traced(name):
    config = js.SamplerConfig(vocab_size=VOCAB_SIZE, eos_token_ids=[2], max_model_len=512)
    params = js.SamplingParams(seed=1, top_k=50, top_p=0.9, presence_penalty=1, logprobs=2)
    batch, tokens = js.compile_params([params] * ROWS, config), js.Tokens.from_lists([[1]] * ROWS)
    logits = jax.ShapeDtypeStruct((ROWS, VOCAB_SIZE), jnp.bfloat16)
    several = jax.ShapeDtypeStruct((ROWS, DRAFTS + 1, VOCAB_SIZE), jnp.float32)
    calls = {
        "draw": (functools.partial(js.draw, top_k=50, top_p=0.9, min_p=0.01), jax.random.key(0), logits),
        "sample": (js.sample, logits, batch, tokens, tokens),
        "step": (js.step, js.init_state(config, ROWS), logits),
        "verify": (js.verify, several, jnp.zeros((ROWS, DRAFTS), jnp.int32), batch, tokens, tokens),
    }
    function, *args = calls[name]
    return jax.jit(function).trace(*args)


def ordered_widths(lowered):
    """For each operation that sorts or selects the greatest, how many values it puts in order."""
    widths, names = [], ("name", "call_target_name", "dimension")

    def visit(operation):
        attributes = {name: operation.attributes[name] for name in names if name in operation.attributes}
        callee = attributes.get("name") or attributes.get("call_target_name") or ""
        if re.search("sort|top_?k", f"{operation.name} {callee}", re.IGNORECASE):
            axis = ir.IntegerAttr(attributes["dimension"]).value if "dimension" in attributes else -1
            widths.append(ir.RankedTensorType(operation.operands[0].type).shape[axis])
        return ir.WalkResult.ADVANCE

    lowered.compiler_ir().operation.walk(visit)
    return widths


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize(
    ("function", "width"),
    [
        (jnp.sort, VOCAB_SIZE),
        (jnp.argsort, VOCAB_SIZE),
        (lambda x: jnp.sort(x.T, axis=0), VOCAB_SIZE),
        (lambda x: jnp.sort(x, axis=None), ROWS * VOCAB_SIZE),
        (lambda x: jnp.sort(x[:, 1:]), VOCAB_SIZE - 1),
        (lambda x: jax.lax.cond(x[0, 0] > 0, lambda: jax.lax.map(jnp.sort, x), lambda: x), VOCAB_SIZE),
        (lambda x: jax.lax.top_k(x, 5), VOCAB_SIZE),
        (lambda x: jax.lax.approx_max_k(x, 5), VOCAB_SIZE),
    ],
)
def test_each_form_of_a_wide_sort_is_seen(function, width, platform):
    program = jax.jit(function).trace(jax.ShapeDtypeStruct((ROWS, VOCAB_SIZE), jnp.float32))
    assert max(ordered_widths(program.lower(lowering_platforms=(platform,)))) == width > WIDEST


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize("name", ["draw", "sample", "step", "verify"])
def test_accelerators_get_a_program_with_no_callback_and_no_wide_sort(name, platform):
    lowered = traced(name).lower(lowering_platforms=(platform,))
    text, rows = lowered.as_text(), ROWS * (DRAFTS + 1 if name == "verify" else 1)
    assert re.search(
        rf"chlo.top_k.*tensor<{rows}x{VOCAB_SIZE // 128}xf32>", text
    )  # All rows' blocks at once.
    assert max(ordered_widths(lowered)) <= WIDEST
    assert "callback" not in text
