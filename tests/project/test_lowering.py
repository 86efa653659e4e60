"""Lowering needs no plugin. scripts/compile_for_accelerators.py goes on to compile."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jaxsample as js

ROWS, VOCAB_SIZE, DRAFTS = 8, 32768, 2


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


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize("name", ["draw", "sample", "step", "verify"])
def test_accelerators_get_a_program_with_no_callback_and_no_wide_sort(name, platform):
    text = traced(name).lower(lowering_platforms=(platform,)).as_text()
    rows = ROWS * (DRAFTS + 1 if name == "verify" else 1)
    selections = [line for line in text.splitlines() if "chlo.top_k" in line]
    assert any(f"tensor<{rows}x{VOCAB_SIZE // 128}xf32>" in line for line in selections)
    assert not any(f"x{VOCAB_SIZE}x" in line for line in selections)
    assert "callback" not in text
