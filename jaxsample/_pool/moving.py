"""Taking an unfinished request out of one pool, and putting it into another."""

import dataclasses
import hashlib
from typing import Any, TypedDict

import jax
import numpy as np

from jaxsample._core.errors import ParameterError
from jaxsample._core.version import __version__
from jaxsample._params.backend import Backend
from jaxsample._params.config import SamplerConfig
from jaxsample._params.sampling import SamplingParams
from jaxsample._params.validated import field_values, unchecked_clone
from jaxsample._pool.device import DeviceSlots
from jaxsample._pool.output import Entry, Output
from jaxsample._stages.custom.chain import chain
from jaxsample._stages.custom.checked import with_settled_processors
from jaxsample._stages.custom.user_list import UserProcessors
from jaxsample._stages.registry import has_state, pinned_shapes
from jaxsample._streams.stream import RequestStream, StreamHistory, history_of, replay, request_of
from jaxsample._tokenizer.vocabulary import vocabulary_of

# These settings decide which requests a pool admits and how it computes, but not what a client is sent.
_MAY_DIFFER = frozenset(
    [
        "implementation",
        "max_bad_word_tokens",
        "max_list_ids",
        "max_logprob_token_ids",
        "max_logprobs",
        "max_n",
        "max_stop_strings",
        "pin",
        "processors",
        "vocab_axis",
    ]
)


class _MovedOutput(TypedDict):
    """An unfinished output. See `Output` for the parts."""

    key: np.ndarray
    cause: str | None
    state_leaves: list[np.ndarray]
    processors: tuple[Any, ...]  # Its own copies, if some run on the host.
    host_rows: list[dict[int, np.ndarray | None]]


@dataclasses.dataclass(frozen=True, eq=False)
class MovedRequest:
    """An unfinished request that `RequestPool.detach` has returned. Pass it to one pool's `attach`.

    It can be pickled if its processors can. It is no stored format: only the same release can attach it.

    Attributes:
        request_id: As given to `add`.
        release: The version of jaxsample that made it.
    """

    request_id: str
    release: str
    # They hold no private class, so that another release can open the pickle, and then say why it refuses.
    _settings: dict[str, Any] = dataclasses.field(repr=False)
    _tokenizer: str | None = dataclasses.field(repr=False)
    _params: SamplingParams = dataclasses.field(repr=False)
    _history: StreamHistory = dataclasses.field(repr=False)
    _outputs: dict[int, _MovedOutput] = dataclasses.field(repr=False)


def packed(entry: Entry, device: DeviceSlots, tokenizer: "Backend | None") -> MovedRequest:
    """A request as far as it has been collected. Its outputs call their host processors no more."""
    request, outputs = request_of(entry.stream), {}
    is_stateful = has_state(request)
    for index, output in entry.outputs.items():
        outputs[index] = _MovedOutput(
            key=device.key_of(output),
            cause=output.cause,
            state_leaves=jax.tree.leaves(output.save_processor_state()) if is_stateful else [],
            processors=_chained(output.params) if entry.runs_on_host else (),
            host_rows=[calls.hand_over() for calls in output.host_calls],
        )
    params, history = history_of(entry.stream)
    return MovedRequest(
        entry.request_id,
        __version__,
        _settings(request.config, is_stateful),
        tokenizer and vocabulary_of(tokenizer).digest,
        unchecked_clone(params, logits_processors=_chained(entry.params)),
        history,
        outputs,
    )


def unpacked(
    moved: MovedRequest, config: SamplerConfig, device: DeviceSlots, tokenizer: "Backend | None"
) -> Entry:
    """The request as a pool holds it, or else a refusal that names what differs."""
    _check_fits(moved, config, tokenizer)
    history = moved._history
    stream = RequestStream(
        moved._params,
        config,
        history["prompt_ids"],
        tokenizer,
        request_id=moved.request_id,
        prompt=history["prompt"],
    )
    replay(stream, history)
    entry = Entry(stream, copy_processors=False, max_masks=stream.max_masks_per_step)
    entry.outputs = {
        index: _unpacked_output(entry.outputs[index], own, device) for index, own in moved._outputs.items()
    }
    return entry


def _unpacked_output(output: Output, moved: _MovedOutput, device: DeviceSlots) -> Output:
    if moved["processors"]:
        params = unchecked_clone(output.params, logits_processors=moved["processors"])
        output = Output(output.entry, output.index, with_settled_processors(params, output.request.config))
    for calls, rows in zip(output.host_calls, moved["host_rows"], strict=True):
        calls.take_over(rows)
    output.key, output.cause = moved["key"], moved["cause"]
    if moved["state_leaves"]:
        output.state_row = device.processor_state_from(moved["state_leaves"]), 0
    return output


def _check_fits(moved: MovedRequest, config: SamplerConfig, tokenizer: "Backend | None") -> None:
    if not isinstance(moved, MovedRequest):
        raise ParameterError("moved", moved, "is not a moved request. Pass what pool.detach returned.")
    if moved.release != __version__:
        rule = f"made this request, and this is jaxsample {__version__}. Move it within one release."
        raise ParameterError("release", moved.release, rule)
    for name, own in _settings(config, is_stateful="processors" in moved._settings).items():
        if moved._settings[name] != own:
            rule = "differs from that of the pool that the request left. Give both configs the same."
            raise ParameterError(name, ..., rule)
    if moved._tokenizer and tokenizer and moved._tokenizer != vocabulary_of(tokenizer).digest:
        rule = "spells its tokens unlike that of the pool that the request left. Give both pools the same."
        raise ParameterError("tokenizer", ..., rule)


def _settings(config: SamplerConfig, is_stateful: bool) -> dict[str, Any]:
    """What two pools must agree on for a request to move, by the config's fields."""
    settings = {name: value for name, value in field_values(config).items() if name not in _MAY_DIFFER}
    settings["masked_token_ids"] = frozenset(config.masked_token_ids)
    if config.watermark:  # Its key must not travel.
        settings["watermark"] = hashlib.sha256(f"{config.watermark} {config.watermark.key}".encode()).digest()
    if is_stateful:  # A slot's state has a part for each stateful feature of the pin, in the pin's order.
        stages = pinned_shapes(config)
        users = stages.get(UserProcessors.field)
        settings["processors"] = (
            [each.name for each in users.signatures if each.has_state]
            if isinstance(users, UserProcessors)
            else []
        )
        settings["pin"] = [field for field, stage in stages.items() if stage.has_state]
    return settings


def _chained(params: SamplingParams) -> tuple[Any, ...]:
    """A request's processors, in a form that pickles by public names."""
    return (chain(*params.logits_processors),) if params.logits_processors else ()
