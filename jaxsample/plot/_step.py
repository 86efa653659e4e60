"""One request's step, run by the NumPy reference, with its row after every stage."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsample._draw.masks import mask_words
from jaxsample._draw.processor_state import ProcessorState
from jaxsample._draw.status import Status
from jaxsample._params.config import SamplerConfig
from jaxsample._params.errors import ParameterError
from jaxsample._params.internal import unchecked_clone
from jaxsample._params.sampling import SamplingParams
from jaxsample._sampler.compile import compile_params
from jaxsample._sampler.sample import process
from jaxsample._tokens import Tokens, token_array
from jaxsample.reference._arithmetic import Floats
from jaxsample.reference._draw import checked_logits
from jaxsample.reference._filters import only, status_of
from jaxsample.reference._request import Request
from jaxsample.reference._sample import each_request


class Snapshot(NamedTuple):
    """A row `[V]` after one stage, and the temperature that applies to it by then."""

    stage: str
    logits: Floats
    temperature: float = 1.0

    def probabilities(self) -> np.ndarray:
        """float64 `[V]`: all 0 if no token is left, and all NaN if the row is invalid."""
        if (status := status_of(self.logits)) != Status.OK:
            return np.full(len(self.logits), 0.0 if status == Status.ALL_MASKED else np.nan)
        weights = np.exp((self.logits.astype(np.float64) - self.logits.max()) / self.temperature)
        return weights / weights.sum()


@dataclasses.dataclass(frozen=True)
class Step:
    """A request, its status, the row that it draws from, and the snapshots from the model's to the last."""

    request: Request
    status: Status
    row: Floats
    snapshots: list[Snapshot]

    def failure(self) -> str:
        """Why a step whose status is not `OK` has no token."""
        if self.status == Status.MISSING_MASK:
            return "structured_outputs needs its mask. Pass grammar_mask=."
        if self.status == Status.INVALID_SETTINGS:
            return (
                "mirostat or a stateful processor needs its state after this output. Pass processor_state=."
            )
        stage = next(s.stage for s in self.snapshots if status_of(s.logits) == self.status)
        fault = "keeps no token" if self.status == Status.ALL_MASKED else "gives NaN or +inf"
        return f"the stage {stage!r} {fault}."


def run_step(
    logits: Any,
    params: SamplingParams,
    config: SamplerConfig | None,
    prompt_ids: Sequence[int],
    output_ids: Sequence[int],
    *,
    key: Any,
    tokenizer: Any,
    grammar_mask: Any,
    processor_state: ProcessorState | None = None,
) -> Step:
    """Checks one row's arguments and runs its stages. A host processor is called once."""
    logits = _one_row("logits", checked_logits(logits))
    config = SamplerConfig(vocab_size=logits.shape[1]) if config is None else config
    batch = compile_params([params], config, key, tokenizer)
    prompt, output = (
        Tokens.from_lists([token_array(name, ids, config.vocab_size).tolist()])
        for name, ids in {"prompt_ids": prompt_ids, "output_ids": output_ids}.items()
    )
    mask = None if grammar_mask is None else _checked_mask(grammar_mask, config)
    ((request, first),) = each_request(logits, batch, prompt, output, None, mask, None, processor_state)
    if params.logits_processors:
        # The reference would run a processor that the sampler, which traces it, refuses.
        unsharded = dataclasses.replace(batch, config=unchecked_clone(batch.config, vocab_axis=None))
        jax.eval_shape(process, logits, unsharded, prompt, output)

    snapshots = [Snapshot("model", first)]

    def watch(name: str, row: Floats) -> None:
        snapshots.append(Snapshot(name.rpartition("<locals>.")[2], row))

    status, _, row = request.rows(first, watch)
    if status == Status.OK:
        _, *stages = request.filters.stages(row)
        snapshots += [Snapshot(name, only(row, ids), temperature) for name, ids, temperature in stages]
    return Step(request, status, row, snapshots)


def check_params(params: Any) -> None:
    if not isinstance(params, SamplingParams):
        raise ParameterError("params", params, "is not a SamplingParams. Pass one request.")


def _one_row(name: str, array: np.ndarray) -> np.ndarray:
    """A row, or a batch of one, as a batch of one."""
    if not array.ndim or array.size != array.shape[-1]:
        raise ParameterError(name, ..., f"has the shape {array.shape}. Pass one row, such as {name}[0].")
    return array.reshape(1, -1)


def _checked_mask(grammar_mask: Any, config: SamplerConfig) -> np.ndarray:
    mask, words = _one_row("grammar_mask", np.asarray(grammar_mask)), mask_words(config.vocab_size)
    if mask.dtype not in (np.int32, np.uint32) or mask.size < words:
        rule = f"is {mask.dtype}[{mask.size}]. Pass packed int32 [{words}], a bit for each token."
        raise ParameterError("grammar_mask", ..., rule)
    return mask
