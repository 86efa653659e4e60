"""`sample` and `process` in NumPy."""

import operator
from collections.abc import Iterator

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxsample._core.errors import ParameterError
from jaxsample._core.processor_state import ProcessorState
from jaxsample._core.result import Result
from jaxsample._core.status import Status
from jaxsample._core.tokens import Tokens
from jaxsample._sampler.batch import Batch
from jaxsample.reference._arithmetic import Floats, floats
from jaxsample.reference._asked import asked_by
from jaxsample.reference._draw import checked_logits, per_row
from jaxsample.reference._history import History
from jaxsample.reference._request import Request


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
    """`jaxsample.sample` in NumPy: logits `[B, V]` to `tokens`, `status` `[B]` and `logprobs` `[B, 1 + N]`.

    Logprobs' values are worked out in float64, so they agree only to float32 rounding.

    Examples:
        >>> import jaxsample as js
        >>> params = js.SamplingParams(temperature=0, logit_bias={2: 5.0})
        >>> sample([[1.0, 3.0, 0.0]], js.compile_params([params], js.SamplerConfig(vocab_size=3))).tokens
        array([2], dtype=int32)
    """
    requests = each_request(logits, batch, prompt, output, position, grammar_mask, uniforms, processor_state)
    results = [request.result(row) for request, row in requests]
    return jax.tree.map(lambda *rows: np.stack(rows), *results)


def process(
    logits: ArrayLike,
    batch: Batch,
    prompt: Tokens | None = None,
    output: Tokens | None = None,
    *,
    position: ArrayLike | None = None,
    grammar_mask: ArrayLike | None = None,
    processor_state: ProcessorState | None = None,
) -> np.ndarray:
    """`jaxsample.process` in NumPy: logits `[B, V]` to float32 `[B, V]`.

    The kept sets are the same. The division by the temperature agrees only to float32 rounding.
    """
    result = np.full(np.shape(logits), -np.inf, np.float32)
    requests = each_request(logits, batch, prompt, output, position, grammar_mask, None, processor_state)
    for index, (request, row) in enumerate(requests):
        status, _, row = request.rows(row)
        if status == Status.OK:
            result[index, : len(row)] = floats(request.scaled(row))
        elif status == Status.INACTIVE:
            result[index, : len(row)] = np.where(np.isnan(row), -np.inf, row)
        elif status != Status.ALL_MASKED:
            result[index] = np.nan
    return result


def each_request(
    logits: ArrayLike,
    batch: Batch,
    prompt: Tokens | None,
    output: Tokens | None,
    position: ArrayLike | None,
    grammar_mask: ArrayLike | None,
    uniforms: ArrayLike | None,
    processor_state: ProcessorState | None = None,
) -> Iterator[tuple[Request, Floats]]:
    """Each request, and its row of logits without padding."""
    logits, count, vocab_size = checked_logits(logits), len(batch.active), batch.config.vocab_size
    if logits.shape[:-1] != (count,) or logits.shape[-1] < vocab_size:
        rule = f"has the shape {logits.shape}. Pass {(count, vocab_size)}, or more columns."
        raise ParameterError("logits", ..., rule)
    batch, processor_state = jax.tree.map(np.asarray, (batch, processor_state))
    positions = per_row("position", np.asarray(position), (count,))
    uniforms = per_row("uniforms", np.asarray(None) if uniforms is None else floats(uniforms), (count,))
    for index, row in enumerate(logits):
        mask = None if grammar_mask is None else np.asarray(grammar_mask)[index]
        own, state = jax.tree.map(operator.itemgetter(index), (batch, processor_state))
        asked = asked_by(own)
        history = History({"prompt": prompt, "output": output}, index, positions[index], asked.end_ids)
        yield Request(asked, history, mask, uniforms[index], state), row[:vocab_size]
