"""From the body of an OpenAI- or vLLM-style request to the fields of `SamplingParams`."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from jaxsample._params.errors import ParameterError
from jaxsample._params.json_text import JsonObject, parse_json
from jaxsample._params.validated import Validated, suggestion

_MAX_BIAS = 100.0
_Params = TypeVar("_Params", bound=Validated)

# Keys about the prompt, the transport, the response's layout or the server.
_PASSED_OVER = frozenset(
    """
    add_generation_prompt add_special_tokens audio cache_salt chat_template chat_template_kwargs
    continue_final_message documents echo functions include_reasoning kv_transfer_params media_io_kwargs
    messages metadata mm_processor_kwargs modalities model parallel_tool_calls prediction priority prompt
    prompt_cache_key prompt_cache_retention prompt_embeds reasoning_effort request_id return_token_ids
    return_tokens_as_token_ids safety_identifier service_tier store stream stream_options suffix tools
    truncate_prompt_tokens truncation_side user verbosity web_search_options
    """.split()  # noqa: SIM905
)

_FOR_BEAM_SEARCH = "asks for a beam search. Build a BeamSearchParams instead."
_FOR_A_CALL = "forces a tool call. Replace it with the tool's schema, in structured_outputs."
# Keys that do concern sampling, with the values at which they ask for nothing.
_ONLY_NEUTRAL: dict[str, tuple[tuple[Any, ...], str]] = {
    "best_of": ((1,), "asks to rank outputs, which is not offered. Use n, and compare cumulative_logprob."),
    "use_beam_search": ((False,), _FOR_BEAM_SEARCH),
    "length_penalty": ((1,), _FOR_BEAM_SEARCH),
    "tool_choice": (("auto", "none"), _FOR_A_CALL),
    "function_call": (("auto", "none"), _FOR_A_CALL),
    "logits_processors": (
        ([], ()),
        "cannot come from a request. Add them with clone(logits_processors=...).",
    ),
    "extra_body": (({},), "is an argument of OpenAI's client, not a key. Move its entries to the top level."),
}

_RENAMED = {"max_completion_tokens": "max_tokens", "vllm_xargs": "extra_args"}
_GUIDED = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "guided_whitespace_pattern": "whitespace_pattern",
    "structural_tag": "structural_tag",
}
_TRANSLATED = (*_RENAMED, *_GUIDED, "response_format", "top_logprobs")


def read(cls: type[_Params], body: JsonObject, defaults: Mapping[str, Any]) -> _Params:
    """The parameters that a request asks for, on top of the model's `defaults`."""
    document = parse_json(body, functools.partial(ParameterError, "body", ...))
    given = {key: value for key, value in document.items() if value is not None}
    _check_keys(cls, given)
    direct = {key: value for key, value in given.items() if key in cls._fields}
    for translated in ("logprobs", "structured_outputs"):
        direct.pop(translated, None)
    fields = cls._parse_all(clamp_biases(direct), strict=False)
    for key in given.keys() & _RENAMED:
        with _blame(key, given[key]):
            fields[_RENAMED[key]] = cls._parse(_RENAMED[key], given[key], strict=False)
    fields["logprobs"] = _logprobs(cls, given)
    fields["structured_outputs"] = cls._parse("structured_outputs", _constraint(given), strict=False)
    is_chat = "messages" in given
    if given.get("echo") is True and not is_chat:  # An echoed prompt comes with its logprobs.
        fields.setdefault("prompt_logprobs", fields["logprobs"])
    try:
        return cls(**{**({"max_tokens": None} if is_chat else {}), **defaults, **fields})
    except ParameterError as error:
        if error.parameter == "max_tokens" and "max_completion_tokens" in given:
            raise ParameterError("max_completion_tokens", fields["max_tokens"], error.rule) from None
        raise


def clamp_biases(fields: dict[str, Any]) -> dict[str, Any]:
    """Limits `logit_bias` to OpenAI's range. What is no number is left for validation to refuse."""
    if not isinstance(fields.get("logit_bias"), Mapping):
        return fields
    return {**fields, "logit_bias": {token: _clamp(bias) for token, bias in fields["logit_bias"].items()}}


def _clamp(bias: Any) -> Any:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if abs(float(bias)) > _MAX_BIAS:
            return _MAX_BIAS if float(bias) > 0 else -_MAX_BIAS
    return bias


def _check_keys(cls: type[Validated], given: Mapping[str, Any]) -> None:
    known = {*cls._fields, *_TRANSLATED, *_PASSED_OVER}
    for key, value in given.items():
        if key in _ONLY_NEUTRAL:
            neutral, rule = _ONLY_NEUTRAL[key]
            if value not in neutral and not (key == "best_of" and value == given.get("n")):
                raise ParameterError(key, value, rule)
        elif key not in known:
            raise ParameterError(key, ..., f"is not a known request key. {suggestion(key, known)}")


@contextlib.contextmanager
def _blame(key: str, value: Any) -> Iterator[None]:
    """Makes a field's refusal name the key that the request used for it."""
    try:
        yield
    except ParameterError as error:
        raise ParameterError(key, value, error.rule) from None


def _logprobs(cls: type[Validated], given: Mapping[str, Any]) -> int | None:
    """A completion's `logprobs` is a count. A chat's is a switch, with the count in `top_logprobs`."""
    logprobs = given.get("logprobs", False)
    if isinstance(logprobs, str):
        logprobs = {"true": True, "false": False}.get(logprobs.strip().lower(), logprobs)
    with _blame("top_logprobs", given.get("top_logprobs")):
        top = cls._parse("logprobs", given.get("top_logprobs"), strict=False)
    if logprobs is True:
        return top or (None if given.get("logprob_token_ids") else 0)
    if top:
        raise ParameterError("top_logprobs", top, 'needs "logprobs": true. Set that, or remove it.')
    return None if logprobs is False else cls._parse("logprobs", logprobs, strict=False)


def _constraint(given: Mapping[str, Any]) -> Any:
    """The one `structured_outputs` that its several spellings add up to."""
    explicit = given.get("structured_outputs", {})
    if not isinstance(explicit, Mapping):
        return explicit
    merged = {name: value for name, value in explicit.items() if value is not None}
    spellings = {key: {name: given[key]} for key, name in _GUIDED.items() if key in given}
    if "response_format" in given:
        spellings["response_format"] = _response_format(given["response_format"])
    for key, parts in spellings.items():
        if any(merged.get(name, part) != part for name, part in parts.items()):
            raise ParameterError(key, given[key], "contradicts another constraint in the request. Keep one.")
        merged |= parts
    return merged or None


def _response_format(value: Any) -> dict[str, Any]:
    match value:
        case {"type": "text"}:
            return {}
        case {"type": "json_object"} if value.get("schema") is None and value.get("json_schema") is None:
            return {"json_object": True}
        case {"type": "json_schema" | "json_object", "json_schema": {"schema": Mapping() | str() as schema}}:
            return {"json": schema}
        case {"type": "json_schema" | "json_object", "schema": Mapping() | str() as schema}:
            return {"json": schema}
        case {"type": "structural_tag"}:
            return {"structural_tag": value}
    rule = (
        'must have the "type" text, json_object, json_schema or structural_tag. '
        'A schema goes in {"type": "json_schema", "json_schema": {"schema": {...}}}.'
    )
    raise ParameterError("response_format", value, rule)
