"""Beam search: the host's side, which keeps the beams' tokens and grammars and ranks the results."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxsample._core.errors import ParameterError
from jaxsample._core.masks import pack_ids
from jaxsample._core.result import Stats
from jaxsample._core.status import Status
from jaxsample._generation.beam_step import Extensions, beam_step, repeat_row
from jaxsample._generation.calling import check_cache
from jaxsample._generation.decode import final_length
from jaxsample._generation.inputs import Prompt, Prompts, open_stream, read_config, read_count, read_prompts
from jaxsample._generation.model import Model
from jaxsample._generation.prefill import DEFAULT_CHUNK, MAX_CHUNK, cache_length, prefill
from jaxsample._grammar import Grammar, next_token_masks
from jaxsample._params.admission import resolve
from jaxsample._params.beam import BeamSearchParams
from jaxsample._params.config import SamplerConfig
from jaxsample._params.sampling import SamplingParams
from jaxsample._params.validated import field_names
from jaxsample._streams.outputs import CompletionOutput, RequestOutput
from jaxsample._streams.stream import RequestStream
from jaxsample._tokenizer.tokenizer import backend_of


@dataclasses.dataclass(frozen=True)
class _Beam:
    tokens: tuple[int, ...]
    total: float
    grammar: Grammar | None = None
    error: str | None = None

    def extended(self, token: int, total: float) -> "_Beam":
        grammar = self.grammar and self.grammar.fork()
        if grammar:
            grammar.advance(token)
        return _Beam((*self.tokens, token), total, grammar)

    def cost(self, length_penalty: float) -> float:
        """Rises as `total / length ** length_penalty` falls. As a logarithm, it cannot overflow."""
        if self.total >= 0:
            return -math.inf
        return math.log(-self.total) - length_penalty * math.log(max(len(self.tokens), 1))


def beam_search(
    model: Model,
    prompts: Prompts,
    params: BeamSearchParams,
    *,
    config: SamplerConfig | None = None,
    prefill_chunk: int = DEFAULT_CHUNK,
) -> list[RequestOutput]:
    """Searches for each prompt's likeliest continuations, one prompt at a time.

    Args:
        model: Any `Model`. Its cache gets `beam_width` rows.
        prompts: One prompt or a list of them, each as text or as token ids.
        params: The search's settings.
        config: Replaces `model.sampler_config`.
        prefill_chunk: The most prompt tokens that the model reads at a time.

    Returns:
        For each prompt, up to `beam_width` outputs, best first, each with its `cumulative_logprob`.
    """
    config = read_config(model, config)
    prefill_chunk = read_count("prefill_chunk", prefill_chunk, 1, MAX_CHUNK)
    request = _as_request(params, config)
    inputs = read_prompts(model, prompts)
    streams = [open_stream(model, prompt, request, config, number) for number, prompt in enumerate(inputs)]
    results = []
    for prompt, stream in zip(inputs, streams, strict=True):
        beams = _search(model, prompt, stream, params, config, prefill_chunk)
        outputs = [
            _output(index, beam, open_stream(model, prompt, request, config, 0), config)
            for index, beam in enumerate(beams)
        ]
        results.append(dataclasses.replace(stream.result(), outputs=outputs, finished=True))
    return results


def _as_request(params: BeamSearchParams, config: SamplerConfig) -> SamplingParams:
    """The greedy request that has the search's checks, stops and text."""
    if not isinstance(params, BeamSearchParams):
        rule = "is not a BeamSearchParams. Pass BeamSearchParams(beam_width=4, max_tokens=16), for example."
        raise ParameterError("params", params, rule)
    if params.watermarking:
        raise ParameterError("watermarking", True, "cannot mark a search, which draws nothing. Leave it out.")
    if config.logprobs_mode.endswith("logits"):
        rule = (
            "asks for logits, but a search adds up logprobs. "
            'Pass config=model.sampler_config.clone(logprobs_mode="raw_logprobs").'
        )
        raise ParameterError("logprobs_mode", config.logprobs_mode, rule)
    if params.beam_width > config.max_n:
        rule = f"is over the limit of {config.max_n}. Ask for fewer, or raise the config's max_n."
        raise ParameterError("beam_width", params.beam_width, rule)
    if params.allowed_token_ids is not None and params.structured_outputs:
        rule = "cannot be combined with structured_outputs in a search. Remove one of the two."
        raise ParameterError("allowed_token_ids", params.allowed_token_ids, rule)
    shared = set(field_names(params)) & set(field_names(SamplingParams))
    fields: dict[str, Any] = {name: getattr(params, name) for name in shared} | {"temperature": 0}
    return SamplingParams(**fields)


def _search(
    model: Model,
    prompt: Prompt,
    stream: RequestStream,
    params: BeamSearchParams,
    config: SamplerConfig,
    prefill_chunk: int,
) -> list[_Beam]:
    width, longest = params.beam_width, final_length(stream, len(prompt.ids), config)
    length = cache_length(longest, config)
    check_cache(model, 1, length)
    cache = repeat_row(prefill(model, prompt.ids, stream, config, length, prefill_chunk), width)
    allowed = _allowed_mask(params, config)
    count = len(set(params.allowed_token_ids or ())) or min(2 * width, config.vocab_size)
    end_ids = np.array(() if params.ignore_eos else config.eos_token_ids, np.int32)
    grammar = None
    if params.structured_outputs and model.tokenizer is not None:
        grammar = Grammar(resolve(stream.params, config), prompt.ids, backend_of(model.tokenizer))

    def best(beams: list[_Beam]) -> list[_Beam]:
        return sorted(beams, key=lambda beam: beam.cost(params.length_penalty))[:width]

    live: list[_Beam] = [_Beam((), 0.0, grammar)]
    finished: list[_Beam] = []
    totals = np.where(np.arange(width) == 0, 0, -np.inf).astype(np.float32)
    latest = Extensions(np.zeros(width, np.int32), np.full(width, prompt.ids[-1], np.int32), totals)
    for position in range(len(prompt.ids) - 1, longest - 1):
        grammars = [beam.grammar for beam in live] + [None] * (width - len(live))
        cache, *results = beam_step(
            model,
            cache,
            latest,
            np.int32(position),
            next_token_masks(grammars, config.vocab_size) & allowed,
            end_ids,
            np.float32(params.temperature or 1),
            count=count,
            vocab_size=config.vocab_size,
            vocab_axis=config.vocab_axis,
            implementation=config.implementation,
        )
        latest, ended, status = jax.device_get(results)
        if status.any():
            return _failed(live, Status(status.max()))
        finished = best([*finished, *_extend(live, ended)])
        parents, live = live, list(_extend(live, latest))
        if not live:
            return finished or _failed(parents, Status.ALL_MASKED)
    return best(finished + live)


def _allowed_mask(params: BeamSearchParams, config: SamplerConfig) -> np.ndarray:
    """The ids that the request and the config allow at every step, packed as a grammar's are."""
    allowed = pack_ids(params.allowed_token_ids or range(config.vocab_size), config.vocab_size)
    return allowed & ~pack_ids(config.masked_token_ids, config.vocab_size)


def _extend(beams: list[_Beam], extensions: Extensions) -> Iterator[_Beam]:
    for parent, token, total in zip(*(array.tolist() for array in extensions), strict=True):
        if total > -math.inf:
            yield beams[parent].extended(token, total)


def _failed(beams: list[_Beam], status: Status) -> list[_Beam]:
    return [dataclasses.replace(b, error=(b.grammar and b.grammar.error) or status.name) for b in beams]


def _greedy_stats(tokens: tuple[int, ...], config: SamplerConfig) -> Stats:
    """A search draws nothing, so each token is certain, as a greedy one is."""
    ids: Any = np.array(tokens, np.int32)
    zeros: Any = np.zeros(len(ids), np.float32)
    record = () if config.max_kept is None else (ids[:, None], zeros)
    return Stats(zeros, zeros, np.ones_like(ids), *record)


def _output(index: int, beam: _Beam, stream: RequestStream, config: SamplerConfig) -> CompletionOutput:
    stream.push(beam.tokens, stats=_greedy_stats(beam.tokens, config) if config.stats else None)
    if beam.error:
        stream.fail(beam.error)
    output = dataclasses.replace(stream.result().outputs[0], index=index, cumulative_logprob=beam.total)
    if output.finish_reason == "stop":
        output.stop_reason = beam.tokens[-1]
        if not stream.params.include_stop_str_in_output:
            _drop_last_token(output)
    return output


def _drop_last_token(output: CompletionOutput) -> None:
    output.token_ids.pop()
    for record in filter(None, (output.stats, output.sampling_mask)):
        for column in filter(None, vars(record).values()):
            column.pop()
