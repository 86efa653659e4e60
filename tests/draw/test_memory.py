"""A CPU reads the logits where they lie. A copy inside its loop over rows would cost quadratic time."""

import jax
import jax.numpy as jnp
import pytest

import jaxsample as js

pytestmark = pytest.mark.optimized


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_a_draw_holds_no_copy_of_the_logits(dtype):
    logits = jax.ShapeDtypeStruct((256, 32_000), dtype)
    draw = jax.jit(lambda key, logits, p: js.draw(key, logits, top_p=p))
    program = draw.lower(jax.random.key(0), logits, 0.9).compile()
    assert program.memory_analysis().temp_size_in_bytes < logits.size * logits.dtype.itemsize / 3
