"""Sampling a batch of requests."""

import jax
from jax import lax
from jax.typing import ArrayLike

from jaxsample._core.processor_state import ProcessorState
from jaxsample._core.result import Result
from jaxsample._core.tokens import Tokens
from jaxsample._sampler.arguments import RequestTable, StepArrays
from jaxsample._sampler.batch import Batch
from jaxsample._sampler.inputs import as_array
from jaxsample._sampler.pipeline import process_rows, sample_rows
from jaxsample._sampler.rows import run_on_rows


def sample(
    logits: ArrayLike,
    batch: Batch,
    prompt: Tokens | None = None,
    output: Tokens | None = None,
    *,
    position: ArrayLike | None = None,
    grammar_mask: ArrayLike | None = None,
    uniforms: ArrayLike | None = None,
    processor_state: ProcessorState | None = None,
) -> Result:
    """Draws each request's next token.

    Args:
        logits: `[B, V]`, in float32, bfloat16 or float16. Columns past the config's `vocab_size` are ignored.
        batch: From `compile_params`.
        prompt: The prompts, `[B, capacity]`. May be None if no feature in use reads them.
        output: The tokens generated so far, likewise.
        position: How many tokens each request has generated, a scalar or `[B]`. By default `output.length`.
        grammar_mask: int32 `[B, ceil(V / 32)]`, packed as llguidance does. It applies to every row.
        uniforms: Numbers in [0, 1], `[B]`, to draw by inverse CDF. They take the place of seeds and keys.
        processor_state: The last result's. A stateful processor needs it after its first token.

    Returns:
        `tokens` and `status`, int32 `[B]`, and `logprobs` if some request asks for them.
        Nothing in the result has a gradient.

    Examples:
        >>> import jaxsample as js
        >>> params = js.SamplingParams(temperature=0, logit_bias={2: 5.0})
        >>> batch = js.compile_params([params], js.SamplerConfig(vocab_size=3))
        >>> sample([[1.0, 3.0, 0.0]], batch).tokens.tolist()
        [2]
    """
    table = RequestTable.of(batch, prompt, output, processor_state)
    arrays = StepArrays.of(position=position, grammar_mask=grammar_mask, uniforms=uniforms)
    return _sample(as_array("logits", logits), table, arrays)


def process(
    logits: ArrayLike,
    batch: Batch,
    prompt: Tokens | None = None,
    output: Tokens | None = None,
    *,
    position: ArrayLike | None = None,
    grammar_mask: ArrayLike | None = None,
    processor_state: ProcessorState | None = None,
) -> jax.Array:
    """The logits that `sample` draws from, given the same arguments.

    Returns:
        The logits as float32, after the transforms and the temperature, with -inf where a token is
        not kept. A greedy row is neither divided nor cut. A row that `sample` would fail is NaN or, if no
        token is left, -inf. It has the true gradient, with the set of kept tokens held constant.

    Examples:
        >>> import jaxsample as js
        >>> params = js.SamplingParams(temperature=0.5, top_k=2, seed=0)
        >>> process([[1.0, 3.0, 0.0]], js.compile_params([params], js.SamplerConfig(vocab_size=3))).tolist()
        [[2.0, 6.0, -inf]]
    """
    table = RequestTable.of(batch, prompt, output, processor_state)
    arrays = StepArrays.of(position=position, grammar_mask=grammar_mask)
    return _process(as_array("logits", logits), table, arrays)


@jax.jit
def _sample(logits: jax.Array, table: RequestTable, arrays: StepArrays) -> Result:
    return run_on_rows(sample_rows, *lax.stop_gradient((logits, table, arrays)))


@jax.jit
def _process(logits: jax.Array, table: RequestTable, arrays: StepArrays) -> jax.Array:
    return run_on_rows(process_rows, logits, table, arrays, returns_logits=True)
