"""One request's step, run by the NumPy reference, with its row after every stage."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxsample._core.errors import ParameterError
from jaxsample._core.masks import mask_words
from jaxsample._core.processor_state import ProcessorState
from jaxsample._core.status import Status
from jaxsample._core.tokens import Tokens, token_array
from jaxsample._params.config import SamplerConfig
from jaxsample._params.sampling import SamplingParams
from jaxsample._params.validated import unchecked_clone
from jaxsample._sampler.compile import compile_params
from jaxsample._sampler.sample import process
from jaxsample._stages.built_in import BuiltInProcessor
from jaxsample._stages.custom.chain import flatten
from jaxsample._tokenizer.tokenizer import AnyTokenizer
from jaxsample.plot._settings import Settings, field_settings, processor_name, processor_settings
from jaxsample.reference._arithmetic import Floats
from jaxsample.reference._draw import checked_logits
from jaxsample.reference._filters import only, status_of
from jaxsample.reference._request import Request
from jaxsample.reference._sample import each_request
from jaxsample.reference._transforms import STAGES


class Snapshot(NamedTuple):
    """A row `[V]` after one stage, the temperature by then, and the processor if the request listed it."""

    stage: str
    logits: Floats
    temperature: float = 1.0
    processor: BuiltInProcessor | None = None

    def settings(self, params: SamplingParams) -> Settings:
        if self.processor is None:
            return field_settings(self.stage, params)
        return processor_settings(self.processor)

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
    logits: ArrayLike,
    params: SamplingParams,
    config: SamplerConfig | None,
    prompt_ids: Sequence[int],
    output_ids: Sequence[int],
    *,
    key: jax.Array | None,
    tokenizer: AnyTokenizer | None,
    grammar_mask: ArrayLike | None,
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
        snapshots.append(Snapshot(name, row))

    status, _, row = request.rows(first, watch)
    if (
        status not in (Status.MISSING_MASK, Status.INVALID_SETTINGS)
        and status_of(first) != Status.INVALID_LOGITS
    ):
        _name_processors(snapshots, request, params)
    if status == Status.OK:
        _, *stages = request.filters.stages(row)
        snapshots += [Snapshot(name, only(row, ids), temperature) for name, ids, temperature in stages]
    return Step(request, status, row, snapshots)


def _name_processors(snapshots: list[Snapshot], request: Request, params: SamplingParams) -> None:
    """Finds the request's own processors by their place, since one may have the name of a field."""
    later_fields = STAGES[STAGES.index("logits_processors") + 1 :]
    end = len(snapshots) - sum(request.stage(field) is not None for field in later_fields)
    processors = flatten(params.logits_processors)
    for place, processor in enumerate(processors, end - len(processors)):
        snapshots[place] = snapshots[place]._replace(stage=processor_name(processor), processor=processor)


def check_params(params: object) -> None:
    if not isinstance(params, SamplingParams):
        raise ParameterError("params", params, "is not a SamplingParams. Pass one request.")


def _one_row(name: str, array: np.ndarray) -> np.ndarray:
    """A row, or a batch of one, as a batch of one."""
    if not array.ndim or array.size != array.shape[-1]:
        raise ParameterError(name, ..., f"has the shape {array.shape}. Pass one row, such as {name}[0].")
    return array.reshape(1, -1)


def _checked_mask(grammar_mask: ArrayLike, config: SamplerConfig) -> np.ndarray:
    mask, words = _one_row("grammar_mask", np.asarray(grammar_mask)), mask_words(config.vocab_size)
    if mask.dtype not in (np.int32, np.uint32) or mask.size < words:
        rule = f"is {mask.dtype}[{mask.size}]. Pass packed int32 [{words}], a bit for each token."
        raise ParameterError("grammar_mask", ..., rule)
    return mask
