"""From the body of a request to an LLM server to `SamplingParams`."""

import contextlib
import functools
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from jaxsample._core.errors import ParameterError, blame, quote
from jaxsample._params import processor_json
from jaxsample._params.json_text import JsonObject, parse_json
from jaxsample._params.validated import Validated, field_names, parse_field, sent_as
from jaxsample._requests import biases, dialects, nested_settings, request_constraint, sampler_chain
from jaxsample._requests.dialects import RENAMED, DialectName
from jaxsample._requests.dialects.table import Dialect
from jaxsample._requests.generation_config import with_model_defaults
from jaxsample._requests.request_keys import check_keys
from jaxsample._requests.tool_format import ToolFormat
from jaxsample._requests.values import clamp, is_between, is_one_of, token_limit

_Params = TypeVar("_Params", bound=Validated)

# Keys that are more than the value of one field.
_TRANSLATED = (
    *("logit_bias", "logits_processors", "samplers"),
    *("logprobs", "top_logprobs", "n_probs", "include", "echo"),
    *dialects.NEWLINE_KEYS,
    *request_constraint.KEYS,
)
_MAX_PROCESSORS = 32
_LIMITS = ("max_tokens", *(key for key, name in RENAMED.items() if name == "max_tokens"))
# What a form sends for an empty box.
_EMPTY = {"stop": "", "grammar": "", "guided_grammar": "", "format": "", "logit_bias": [], "n_probs": 0}


def read(
    cls: type[_Params],
    body: JsonObject,
    generation_config: JsonObject | None,
    dialect_name: DialectName | None,
    tool_format: str | None,
    makers: processor_json.Makers,
) -> _Params:
    """The parameters that a request asks for, on top of the model's defaults."""
    calls = None if tool_format is None else ToolFormat(tool_format)
    document = parse_json(body, functools.partial(ParameterError, "body", ...))
    dialect = dialects.named(dialect_of(cls, document) if dialect_name is None else dialect_name)
    given = _without_blanks(nested_settings.flat_body(cls, document), dialect)
    is_chat = "messages" in given or "input" in given

    faults: list[ParameterError] = []
    fields, keys_used = _plain_fields(cls, given, dialect, faults)
    if "logit_bias" in given:
        with _noting(faults):
            fields |= biases.read(cls, given["logit_bias"], dialect)
            keys_used["logit_bias_text"] = "logit_bias"
    if "samplers" in given and not (dialect.mirostat_runs_alone and fields.get("mirostat")):
        with _noting(faults):
            fields |= sampler_chain.read_samplers(cls, given["samplers"], fields)
            keys_used["filter_order"] = "samplers"
    if not is_one_of(given.get("logits_processors", ()), [[], ()]):
        with _noting(faults):
            fields["logits_processors"] = _named_processors(cls, given["logits_processors"], makers)
    check_keys(given, {*field_names(cls), *RENAMED, *_TRANSLATED}, faults)

    if (constraint := request_constraint.read(given, calls)) is not None:
        fields["structured_outputs"] = parse_field(cls, "structured_outputs", constraint, strict=False)
    key, count = _logprobs(cls, given)
    if count is not None and not fields.get("logprob_token_ids"):  # Listed ids replace the likeliest.
        fields["logprobs"], keys_used["logprobs"] = count, key
    if is_one_of(given.get("echo"), [True]) and not is_chat and "prompt_logprobs" not in fields:
        fields["prompt_logprobs"], keys_used["prompt_logprobs"] = count, key

    try:
        params = with_model_defaults(
            cls,
            sampler_chain.with_dialect(cls, fields, dialect),
            generation_config,
            unlimited=is_chat or not dialect.limits_completions,
            do_sample="do_sample" in given,
        )
    except ParameterError as error:
        if (key := keys_used.get(error.parameter, "")) in given:
            raise ParameterError(key, given[key], error.rule) from None
        raise
    for key in dialects.NEWLINE_KEYS:
        if key in given and not is_one_of(given[key], [True]) and sampler_chain.has_penalties(params):
            rule = "would spare the newline, which is not offered. Remove it, or turn the penalties off."
            raise ParameterError(key, given[key], rule)
    if dialect.filter_order:
        params = sampler_chain.without_idle_settings(params, fields)
    return sent_as(params, keys_used)


def dialect_of(cls: type[Validated], document: Mapping[str, Any]) -> DialectName:
    """The server that a body was written for."""
    if document.get("options") is not None:  # Many of Ollama's options have llama.cpp's names.
        return "ollama"
    return dialects.detect(nested_settings.flat_body(cls, document))


def _without_blanks(keys: Mapping[str, Any], dialect: Dialect) -> dict[str, Any]:
    """The keys of a body that say something, and that no other key says already."""
    blank = {key for key, nothing in _EMPTY.items() if is_one_of(keys.get(key), [nothing])}
    unset = {"adaptive_target": (-math.inf, 0), **dialect.unset}
    blank |= {key for key, values in unset.items() if is_between(keys.get(key), *values)}
    for grammar, schema in (("grammar", "json_schema"), ("guided_grammar", "guided_json")):
        if grammar in keys and is_one_of(keys.get(schema), [{}]):  # A form sends both of its boxes.
            blank.add(schema)
    given = {key: value for key, value in keys.items() if key not in blank}

    for key, other in dialect.repeats.items():
        if other in given:
            given.pop(key, None)
    if _has_a_schema(given):  # That asks for JSON too, and says more.
        for key, any_json in {"response_format": {"type": "json_object"}, "format": "json"}.items():
            if is_one_of(given.get(key), [any_json]):
                del given[key]
    if is_between(given.get("dry_base"), 0, 1) and is_one_of(given.get("dry_multiplier", 0), [0]):
        del given["dry_base"]  # One more way to say that DRY is off.
        given["dry_multiplier"] = 0
    for key in ("stop", "stopping_strings"):
        if isinstance(given.get(key), list):  # A form's list can have empty boxes too.
            given[key] = [text for text in given[key] if text != ""]
    if isinstance(breakers := given.get("dry_sequence_breakers"), str):  # A list in a text box.
        with contextlib.suppress(ValueError, RecursionError):
            given["dry_sequence_breakers"] = json.loads(breakers) if breakers.startswith("[") else breakers
    return given


def _has_a_schema(given: Mapping[str, Any]) -> bool:
    constraint = given.get("structured_outputs")
    if isinstance(constraint, Mapping) and constraint.get("json") is not None:
        return True
    return "json_schema" in given or "guided_json" in given or isinstance(given.get("format"), Mapping)


def _plain_fields(
    cls: type[Validated], given: Mapping[str, Any], dialect: Dialect, faults: list[ParameterError]
) -> tuple[dict[str, Any], dict[str, str]]:
    """The fields that one key each sets, and the keys of those that go by another name."""
    fields: dict[str, Any] = {}
    keys: dict[str, str] = {}
    limit = next((key for key in (*dialect.limits, *_LIMITS) if key in given), None)
    for key in (*field_names(cls), *RENAMED):
        if key not in given or key in _TRANSLATED:
            continue
        name, value = RENAMED.get(key, key), given[key]
        if name in dialect.ranges:
            value = clamp(value, *dialect.ranges[name])
        with _noting(faults), blame(key, given[key]) if key != name else contextlib.nullcontext():
            value = parse_field(cls, name, token_limit(value) if key in _LIMITS else value, strict=False)
            if key in _LIMITS and key != limit:
                continue
            if fields.setdefault(name, value) != value:
                other = keys[name]
                raise ParameterError(key, given[key], f"contradicts {other}={quote(given[other])}. Keep one.")
            keys.setdefault(name, key)
    return fields, {name: key for name, key in keys.items() if key != name}


def _named_processors(cls: type[Validated], entries: object, makers: processor_json.Makers) -> list[Any]:
    if not makers:
        rule = "names processors, but this server offers none. It lists them in from_request(processors=...)."
        raise ParameterError("logits_processors", entries, rule)
    if isinstance(entries, list | tuple) and len(entries) > _MAX_PROCESSORS:
        rule = f"has {len(entries)} processors, over the limit of {_MAX_PROCESSORS}. Send fewer."
        raise ParameterError("logits_processors", entries, rule)
    return processor_json.read(cls, entries, makers)


@contextlib.contextmanager
def _noting(faults: list[ParameterError]) -> Iterator[None]:
    """Keeps a refusal for later, so that one message can list them all."""
    try:
        yield
    except ParameterError as error:
        faults.append(error)


def _logprobs(cls: type[Validated], given: Mapping[str, Any]) -> tuple[str, int | None]:
    """The key that counts the logprobs, and the count."""
    key, count = _openai_logprobs(cls, given)
    if "n_probs" not in given:
        return key, count
    with blame("n_probs", given["n_probs"]):
        n_probs = parse_field(cls, "logprobs", given["n_probs"], strict=False)
    if count and count != n_probs:
        raise ParameterError("n_probs", given["n_probs"], f"contradicts {key}={count}. Keep one.")
    return "n_probs", n_probs


def _openai_logprobs(cls: type[Validated], given: Mapping[str, Any]) -> tuple[str, int | None]:
    """A completion's `logprobs` is a count. A chat's is a switch, with the count in `top_logprobs`."""
    included = given.get("include")  # The Responses API's switch.
    is_included = isinstance(included, list | tuple) and "message.output_text.logprobs" in included
    logprobs = given.get("logprobs", is_included)
    if isinstance(logprobs, str):
        logprobs = {"true": True, "false": False}.get(logprobs.strip().lower(), logprobs)
    with blame("top_logprobs", given.get("top_logprobs")):
        top = parse_field(cls, "logprobs", given.get("top_logprobs"), strict=False)
    if logprobs is True or (top and (is_one_of(logprobs, [1]) or "input" in given)):
        return "top_logprobs", top or 0
    if top:
        raise ParameterError("top_logprobs", top, 'needs "logprobs": true. Set that, or remove it.')
    return "logprobs", None if logprobs is False else parse_field(cls, "logprobs", logprobs, strict=False)
