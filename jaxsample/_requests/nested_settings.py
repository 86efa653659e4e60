"""Settings that arrive inside another value: Ollama's `options`, vLLM's `vllm_xargs`, and `extra_args`.

The last two carry an engine's own data, which the sampler never reads. Clients also use them for the settings
that vLLM has no key for, so such a setting is moved out, to where it takes effect.
"""

from collections.abc import Collection, Mapping
from typing import Any

from jaxsample._core.errors import ParameterError, quote, quote_name
from jaxsample._params.validated import (
    Validated,
    field_names,
    field_values,
    parse_fields,
)
from jaxsample._requests import request_constraint, request_keys
from jaxsample._requests.dialects import NEWLINE_KEYS, NOT_OFFERED, RENAMED
from jaxsample._requests.values import is_one_of

_FOR_THE_ENGINE = ("extra_args", "vllm_xargs")
_OTHER_SETTINGS = {
    *RENAMED,
    *NEWLINE_KEYS,
    *NOT_OFFERED,
    *request_constraint.GUIDED,
    *request_keys.ONLY_NEUTRAL,
    *("response_format", "samplers", "top_logprobs"),
} - {"version"}


def flat_body(cls: type[Validated], document: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that a body sets, with all its settings at the top level."""
    given = {key: value for key, value in document.items() if value is not None}
    options = given.pop("options", {})
    if not isinstance(options, Mapping):
        raise ParameterError("options", options, 'must be an object of settings, such as {"top_k": 40}.')
    _merge(given, options, "options")
    for source in _FOR_THE_ENGINE:
        if isinstance(entries := given.get(source), Mapping):
            _move_out(given, source, {key: value for key, value in entries.items() if _is_setting(cls, key)})
    if all(isinstance(given.get(source), Mapping) for source in _FOR_THE_ENGINE):
        given["extra_args"] = dict(given["extra_args"])
        _merge(given["extra_args"], given.pop("vllm_xargs"), "vllm_xargs")
    return given


def flat_fields(cls: type[Validated], fields: Mapping[str, Any]) -> dict[str, Any]:
    """Arguments of `cls`, where each entry of `extra_args` that names an unset field sets it."""
    flat = dict(fields)
    if isinstance(entries := flat.get("extra_args"), Mapping):
        unset = {key: value for key, value in entries.items() if key in field_names(cls) and key not in flat}
        _move_out(flat, "extra_args", parse_fields(cls, unset))
    return flat


def check_extra_args(params: Validated) -> None:
    """Refuses a setting that is still in `extra_args`, unless it asks for nothing more."""
    extra_args = field_values(params)["extra_args"]
    for key, value in (extra_args or {}).items():
        if value is not None and _is_setting(type(params), key):
            in_effect = [getattr(params, key)] if key in field_names(params) else NOT_OFFERED.get(key, ())
            if not is_one_of(value, in_effect):
                rule = f"holds the setting {key}, which is not read there. Set it in the request itself."
                raise ParameterError("extra_args", extra_args, rule)


def without_fields(body: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """A body without the keys that set some fields, however they are spelled and wherever they are."""
    nests = ("options", *_FOR_THE_ENGINE)
    return {
        key: without_fields(value, names) if key in nests and isinstance(value, Mapping) else value
        for key, value in body.items()
        if RENAMED.get(key, key) not in names
    }


def _is_setting(cls: type[Validated], key: object) -> bool:
    return key not in _FOR_THE_ENGINE and (key in field_names(cls) or key in _OTHER_SETTINGS)


def _move_out(given: dict[str, Any], source: str, settings: Mapping[str, Any]) -> None:
    if settings:
        if rest := {key: value for key, value in given.pop(source).items() if key not in settings}:
            given[source] = rest
        _merge(given, settings, source)


def _merge(given: dict[str, Any], entries: Mapping[str, Any], source: str) -> None:
    for key, value in entries.items():
        if value is not None and key in given and not is_one_of(given[key], [value]):
            rule = f"contradicts {quote_name(str(key))}={quote(value)} in {source}. Keep one."
            raise ParameterError(str(key), given[key], rule)
        if value is not None:
            given.setdefault(key, value)
