"""From prompts to finished outputs, over any model."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from jaxsample._core.errors import ParameterError
from jaxsample._core.extras import import_extra
from jaxsample._core.tokens import round_up_to_power_of_two
from jaxsample._generation.calling import check_cache
from jaxsample._generation.decode import Decoder, final_length
from jaxsample._generation.drafter import check_drafter
from jaxsample._generation.inputs import Prompts, open_stream, read_config, read_count, read_prompts
from jaxsample._generation.model import Cache, Model
from jaxsample._generation.prefill import DEFAULT_CHUNK, MAX_CHUNK, BadPrompt, cache_length, prefill
from jaxsample._params.admission import resolve
from jaxsample._params.beam import BeamSearchParams
from jaxsample._params.config import SamplerConfig
from jaxsample._params.outputs import check_fit_for_several
from jaxsample._params.sampling import SamplingParams
from jaxsample._pool.output import StartedOutput
from jaxsample._pool.pool import RequestPool, add_stream
from jaxsample._sampler.compile import missing_key, needs_key, pin_for
from jaxsample._sampler.packing import pack
from jaxsample._stages.registry import pinned_shapes
from jaxsample._streams.outputs import RequestOutput
from jaxsample._streams.stream import RequestStream

_DEFAULT_DRAFTS = 4  # With a draft model.
_MAX_DRAFTS = 64
_MAX_STEPS = 1024
_MAX_SLOTS = 2**20


def generate(
    model: Model,
    prompts: Prompts,
    params: SamplingParams | Sequence[SamplingParams] | None = None,
    *,
    key: jax.Array | None = None,
    config: SamplerConfig | None = None,
    num_slots: int = 8,
    prefill_chunk: int = DEFAULT_CHUNK,
    num_drafts: int = 0,
    draft_model: Model | None = None,
    num_steps: int = 1,
    on_output: Callable[[RequestOutput], object] | None = None,
    progress: bool = False,
) -> list[RequestOutput]:
    """Runs requests to their end, with continuous batching. All are checked before the model runs.

    Given the same logits, the tokens do not depend on `num_slots`, `prefill_chunk`, `num_steps` or drafts.

    Args:
        model: Any `Model`, such as `jaxsample.demo.load_model()`.
        prompts: One prompt or a list of them, each as text or as token ids. No chat template is applied.
        params: One request for all prompts, or one for each. Left out, it is `SamplingParams()`.
        key: The source of randomness for requests that have no `seed`.
        config: Replaces `model.sampler_config`. Without a pin, it gets the narrowest that fits the requests.
        num_slots: How many outputs are decoded at a time. The others wait for a slot.
        prefill_chunk: The most prompt tokens that the model reads, and that are scored, at a time.
        num_drafts: How many tokens to draft at each step. With a `draft_model`, 0 stands for 4. Without
            one, drafts come from looking for the latest tokens earlier in the text.
        draft_model: A smaller model with the same tokenizer. It drafts with each request's own noise.
        num_steps: How many tokens to decode for each visit to the host, as `RequestPool.decode` does.
        on_output: Called with each result as it comes, in the request's `output_kind`.
        progress: Whether to show a bar of finished outputs on standard error. Needs the `text` extra.

    Returns:
        For each prompt, all its `n` outputs in full. `request_id` is the prompt's index, as a string.
        An output that meets an error status ends with `finish_reason="error"`, and the others go on.
    """
    config = read_config(model, config)
    num_slots = read_count("num_slots", num_slots, 1, _MAX_SLOTS)
    prefill_chunk = read_count("prefill_chunk", prefill_chunk, 1, MAX_CHUNK)
    num_drafts = read_count("num_drafts", num_drafts, 0, _MAX_DRAFTS)
    if draft_model is not None and not num_drafts:
        num_drafts = _DEFAULT_DRAFTS
    num_steps = read_count("num_steps", num_steps, 1, _MAX_STEPS)
    if num_drafts and num_steps > 1:
        raise ParameterError("num_steps", num_steps, "cannot be combined with drafts. Leave one of them out.")
    if on_output is not None and not callable(on_output):
        raise ParameterError("on_output", on_output, "must be a function of one RequestOutput, or left out.")
    inputs = read_prompts(model, prompts)
    requests = _one_each(params, len(inputs))
    streams = [open_stream(model, inputs[i], request, config, i) for i, request in enumerate(requests)]
    if not streams:
        return []
    pinned = _pinned(model, requests, config, key)
    total = sum(request.n for request in requests)
    longest = max(final_length(s, len(p.ids), config) for s, p in zip(streams, inputs, strict=True))
    length = cache_length(longest, config)
    num_slots = min(num_slots, round_up_to_power_of_two(total))

    pool = RequestPool(pinned, num_slots, tokenizer=model.tokenizer, key=key)
    check_cache(model, num_slots, length)
    models = [model]
    if draft_model is not None:
        check_drafter(draft_model, model, longest, num_slots)
        models, length = [model, draft_model], min(length, draft_model.sampler_config.max_model_len)
    decoder = Decoder(models, pool, length=length, num_drafts=num_drafts, num_steps=num_steps)
    uses = collections.Counter(
        id(processor) for request in requests for processor in request.logits_processors
    )
    for request in requests:
        for processor in request.logits_processors:
            if request.n > 1 or uses[id(processor)] > 1:
                check_fit_for_several(processor)
    latest: tuple[list[int], list[Cache]] = [], []  # The newest prompt, and each model's cache of it.

    def prefill_all(ids: list[int], stream: RequestStream) -> list[Cache]:
        return [prefill(each, ids, stream, config, length, prefill_chunk) for each in models]

    def cache_of(started: StartedOutput) -> list[Cache]:
        if started.token_ids == latest[0]:
            return latest[1]
        # The pool has preempted it, since a step with drafts failed.
        return prefill_all(started.token_ids, streams[int(started.request_id)])

    def report(results: Iterable[RequestOutput | None], num_ended: int) -> None:
        for result in results:
            if result and on_output:
                on_output(result)
        if bar is not None:
            bar.update(num_ended)

    def step() -> None:
        running = decoder.running
        results = decoder.step()
        report(results, sum(streams[int(each.request_id)].is_finished(each.index) for each in running))
        decoder.fill(cache_of)

    with _progress_bar(total) if progress else contextlib.nullcontext() as bar:
        for prompt, request, stream in zip(inputs, requests, streams, strict=True):
            try:
                latest = prompt.ids, prefill_all(prompt.ids, stream)
            except BadPrompt as error:
                report([stream.fail(str(error), index=index) for index in range(request.n)], request.n)
                continue
            if stream.finished:  # It asked for no tokens.
                report([stream.result()], request.n)
                continue
            is_shared = any(uses[id(processor)] > 1 for processor in request.logits_processors)
            add_stream(pool, stream, copy_processors=is_shared)
            decoder.fill(cache_of)
            while pool.active.all():
                step()
        while pool.num_unfinished:
            step()
    return [stream.result() for stream in streams]


def _one_each(params: Any, count: int) -> list[SamplingParams]:
    if isinstance(params, BeamSearchParams):
        raise ParameterError("params", params, "asks for a search. Call beam_search instead.")
    if not isinstance(params, list | tuple):
        return [SamplingParams() if params is None else params] * count
    if len(params) != count:
        rule = f"has {len(params)} requests for {count} prompts. Give one for each, or one for all."
        raise ParameterError("params", ..., rule)
    return list(params)


def _pinned(
    model: Model, requests: Sequence[SamplingParams], config: SamplerConfig, key: jax.Array | None
) -> SamplerConfig:
    """The config of the slots. What the pool would refuse later is refused here."""
    distinct = {id(request): request for request in requests}.values()
    resolved = [resolve(request, config, tokenizer=model.tokenizer) for request in distinct]
    if key is None and any(map(needs_key, resolved)):
        raise missing_key()
    pinned = pin_for(resolved, config)
    shapes = pinned_shapes(pinned)
    for request in resolved:
        pack([request], pinned, shapes)
    return pinned


def _progress_bar(total: int) -> Any:
    return import_extra("tqdm.auto", "text").tqdm(total=total, unit="output", miniters=0)
