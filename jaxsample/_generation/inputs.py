"""Reading the arguments that `generate` and `beam_search` share."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxsample._core.errors import ParameterError
from jaxsample._core.tokens import token_array
from jaxsample._generation.model import Model
from jaxsample._params.config import SamplerConfig
from jaxsample._params.fields import plain
from jaxsample._params.sampling import SamplingParams
from jaxsample._streams.stream import RequestStream
from jaxsample._tokenizer.tokenizer import backend_of, encode

Prompts = str | Sequence[int] | Iterable[str | Sequence[int]]


class Prompt(NamedTuple):
    """A prompt's tokens, and its text if it came as text."""

    text: str | None
    ids: list[int]


def read_config(model: Model, config: SamplerConfig | None) -> SamplerConfig:
    """The caller's config if it suits the model, or else the model's own."""
    own = getattr(model, "sampler_config", None)
    if not isinstance(own, SamplerConfig):
        rule = "has no sampler_config. Pass a js.Model, such as jaxsample.demo.load_model() gives."
        raise ParameterError("model", model, rule)
    if config is None:
        return own
    way_out = "Start from model.sampler_config.clone(...)."
    if not isinstance(config, SamplerConfig):
        raise ParameterError("config", ..., f"is not a SamplerConfig. {way_out}")
    for name in ("vocab_size", "max_model_len"):
        if getattr(config, name) > getattr(own, name):
            rule = f"is over the model's {getattr(own, name)}. {way_out}"
            raise ParameterError(name, getattr(config, name), rule)
    return config


def read_prompts(model: Model, prompts: Prompts) -> list[Prompt]:
    """One prompt or many, each as text or as ids."""
    given = plain(prompts)
    many = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    listed = [plain(item) for item in given] if many else [given]
    if many and listed and isinstance(listed[0], int):
        listed = [listed]
    return [_read_prompt(model, prompt) for prompt in listed]


def read_count(name: str, value: object, lowest: int, highest: int) -> int:
    """An integer argument, refused by `name` if it is out of range."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not lowest <= value <= highest:
        raise ParameterError(name, value, f"must be an integer in [{lowest}, {highest}], or left out.")
    return int(value)


def open_stream(
    model: Model, prompt: Prompt, params: SamplingParams, config: SamplerConfig, number: int
) -> RequestStream:
    """The stream of prompt `number`. Making it runs every check on the request."""
    if model.tokenizer is None and isinstance(params, SamplingParams):
        if params.stop:
            raise ParameterError("stop", params.stop, "needs a model with a tokenizer. Use stop_token_ids.")
        params = params.clone(detokenize=False)
    return RequestStream(
        params, config, prompt.ids, model.tokenizer, request_id=str(number), prompt=prompt.text
    )


def _read_prompt(model: Model, prompt: object) -> Prompt:
    if isinstance(prompt, str):
        if model.tokenizer is None:
            raise ParameterError(
                "prompts", prompt, "is text, but the model has no tokenizer. Pass token ids."
            )
        longest = model.sampler_config.max_model_len
        return Prompt(prompt, encode(backend_of(model.tokenizer), prompt, max_model_len=longest))
    if not isinstance(prompt, list | tuple | range) or not all(type(plain(i)) is int for i in prompt):
        rule = (
            "is neither text nor a list of token ids. "
            "For a chat, use tokenizer.apply_chat_template(messages, tokenize=True)."
        )
        raise ParameterError("prompts", prompt, rule)
    return Prompt(None, token_array("prompt_ids", prompt).tolist())
