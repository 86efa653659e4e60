"""From the body of a request to an LLM server to `SamplingParams`."""

import contextlib
import functools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from jaxsample._params import request_constraint, spellings
from jaxsample._params.errors import ParameterError, blame, quote
from jaxsample._params.generation_config import with_model_defaults
from jaxsample._params.json_text import JsonObject, parse_json
from jaxsample._params.other_samplers import is_one_of
from jaxsample._params.request_keys import check_keys
from jaxsample._params.validated import Validated

if TYPE_CHECKING:
    from jaxsample._params.sampling import SamplingParams

_Params = TypeVar("_Params", bound="SamplingParams")

_MAX_BIAS = 100.0
_TRANSLATED = ("logprobs", "top_logprobs", "include", "echo", *request_constraint.KEYS)


def read(cls: type[_Params], body: JsonObject, generation_config: JsonObject | None) -> _Params:
    """The parameters that a request asks for, on top of the model's defaults."""
    document = parse_json(body, functools.partial(ParameterError, "body", ...))
    given = spellings.given_keys(document)
    check_keys(given, {*cls._fields, *spellings.KEYS, *_TRANSLATED})
    is_chat = "messages" in given or "input" in given

    direct = {key: value for key, value in given.items() if key in cls._fields and key not in _TRANSLATED}
    fields = cls._parse_all(_with_bans(clamp_biases(direct)), strict=False)
    sent_as = {name: key for key, name in spellings.RENAMED.items() if key in given}
    for name, key in sent_as.items():
        with blame(key, given[key]):
            value = cls._parse(name, spellings.renamed_value(key, given[key]), strict=False)
        if name not in ("max_tokens", "extra_args") and fields.get(name, value) != value:
            raise ParameterError(key, given[key], f"contradicts {name}={quote(given[name])}. Keep one.")
        fields[name] = value
    fields |= spellings.implied_fields(given)
    fields["structured_outputs"] = cls._parse(
        "structured_outputs", request_constraint.read(given), strict=False
    )

    key, count = ("n_probs", fields.pop("logprobs")) if "n_probs" in given else _logprobs(cls, given)
    if not fields.get("logprob_token_ids"):  # Listed ids take the place of the likeliest.
        fields["logprobs"], sent_as["logprobs"] = count, key
    if is_one_of(given.get("echo"), [True]) and not is_chat and "prompt_logprobs" not in fields:
        fields["prompt_logprobs"], sent_as["prompt_logprobs"] = count, key

    try:
        unlimited = is_chat or document.get("options") is not None
        params = with_model_defaults(cls, fields, generation_config, unlimited=unlimited)._sent_as(sent_as)
    except ParameterError as error:
        if (key := sent_as.get(error.parameter, "")) in given:
            raise ParameterError(key, given[key], error.rule) from None
        raise
    spellings.check_penalty_scope(given, params)
    return params


def clamp_biases(fields: dict[str, Any]) -> dict[str, Any]:
    """Limits `logit_bias` to OpenAI's range. What is no number is left for validation to refuse."""
    if not isinstance(fields.get("logit_bias"), Mapping):
        return fields
    return {**fields, "logit_bias": {token: _clamp(bias) for token, bias in fields["logit_bias"].items()}}


def _with_bans(fields: dict[str, Any]) -> dict[str, Any]:
    """In llama.cpp, a bias of `false` bans its token."""
    if not isinstance(biases := fields.get("logit_bias"), Mapping):
        return fields
    return {**fields, "logit_bias": {token: -math.inf if x is False else x for token, x in biases.items()}}


def _clamp(bias: Any) -> Any:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if abs(float(bias)) > _MAX_BIAS:
            return _MAX_BIAS if float(bias) > 0 else -_MAX_BIAS
    return bias


def _logprobs(cls: type[Validated], given: Mapping[str, Any]) -> tuple[str, int | None]:
    """The key that counts the logprobs, and the count.

    A completion's `logprobs` is a count. A chat's is a switch, with the count in `top_logprobs`.
    """
    included = given.get("include")  # The Responses API's switch.
    is_included = isinstance(included, list | tuple) and "message.output_text.logprobs" in included
    logprobs = given.get("logprobs", is_included)
    if isinstance(logprobs, str):
        logprobs = {"true": True, "false": False}.get(logprobs.strip().lower(), logprobs)
    with blame("top_logprobs", given.get("top_logprobs")):
        top = cls._parse("logprobs", given.get("top_logprobs"), strict=False)
    if logprobs is True or (top and (is_one_of(logprobs, [1]) or "input" in given)):
        return "top_logprobs", top or 0
    if top:
        raise ParameterError("top_logprobs", top, 'needs "logprobs": true. Set that, or remove it.')
    return "logprobs", None if logprobs is False else cls._parse("logprobs", logprobs, strict=False)
