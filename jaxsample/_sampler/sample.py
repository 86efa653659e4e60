"""Sampling a batch of requests."""

from typing import Any

import jax
from jax.typing import ArrayLike

from jaxsample._draw.draw import Result
from jaxsample._draw.inputs import as_array
from jaxsample._params.errors import ParameterError
from jaxsample._sampler.batch import Batch
from jaxsample._sampler.job import Call, Requests, map_jobs
from jaxsample._sampler.pipeline import process_row, sample_row
from jaxsample._tokens import Tokens


def sample(
    logits: ArrayLike,
    batch: Batch,
    prompt: Tokens | None = None,
    output: Tokens | None = None,
    *,
    position: ArrayLike | None = None,
    grammar_mask: ArrayLike | None = None,
    uniforms: ArrayLike | None = None,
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

    Returns:
        `tokens` and `status`, int32 `[B]`, and `logprobs` if some request asks for them.

    Examples:
        >>> import jaxsample as js
        >>> params = js.SamplingParams(temperature=0, logit_bias={2: 5.0})
        >>> batch = js.compile_params([params], js.SamplerConfig(vocab_size=3))
        >>> sample([[1.0, 3.0, 0.0]], batch).tokens.tolist()
        [2]
    """
    requests = requests_of(batch, prompt, output)
    call = call_of(position=position, grammar_mask=grammar_mask, uniforms=uniforms)
    return _sample(as_array("logits", logits), requests, call)


def process(
    logits: ArrayLike,
    batch: Batch,
    prompt: Tokens | None = None,
    output: Tokens | None = None,
    *,
    position: ArrayLike | None = None,
    grammar_mask: ArrayLike | None = None,
) -> jax.Array:
    """The logits that `sample` draws from, given the same arguments.

    Returns:
        float32, in the shape of `logits`: transformed, divided by the temperature, and -inf where a token is
        not kept. A greedy row is neither divided nor cut. A row that `sample` would fail is NaN or, if no
        token is left, -inf.

    Examples:
        >>> import jaxsample as js
        >>> params = js.SamplingParams(temperature=0.5, top_k=2, seed=0)
        >>> process([[1.0, 3.0, 0.0]], js.compile_params([params], js.SamplerConfig(vocab_size=3))).tolist()
        [[2.0, 6.0, -inf]]
    """
    requests, call = requests_of(batch, prompt, output), call_of(position=position, grammar_mask=grammar_mask)
    return _process(as_array("logits", logits), requests, call)


def requests_of(batch: Batch, prompt: Tokens | None, output: Tokens | None) -> Requests:
    if not isinstance(batch, Batch):
        raise ParameterError("batch", batch, "is not a Batch. Make one with compile_params.")
    return Requests(batch, _history("prompt", prompt), _history("output", output))


def _history(name: str, tokens: Tokens | None) -> Tokens | None:
    if tokens is None:
        return None
    if not isinstance(tokens, Tokens):
        raise ParameterError(name, tokens, "is not Tokens. Make them with Tokens.from_lists.")
    return Tokens(as_array(name, tokens.ids), as_array(name, tokens.length))


def call_of(**given: Any) -> Call:
    return Call(**{name: as_array(name, value) for name, value in given.items() if value is not None})


@jax.jit
def _sample(logits: jax.Array, requests: Requests, call: Call) -> Result:
    return map_jobs(sample_row, logits, requests, call)


@jax.jit
def _process(logits: jax.Array, requests: Requests, call: Call) -> jax.Array:
    return map_jobs(process_row, logits, requests, call, returns_rows=True)
