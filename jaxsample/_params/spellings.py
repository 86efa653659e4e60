"""Other servers' ways to write a field: OpenAI's, vLLM's, llama.cpp's and Ollama's."""

import contextlib
import json
import math
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from jaxsample._params.errors import ParameterError, quote, quote_name
from jaxsample._params.other_samplers import is_between, is_one_of

if TYPE_CHECKING:
    from jaxsample._params.sampling import SamplingParams

# Each key's field. Of two limits on the tokens, the later one here wins, as it does in those servers.
RENAMED = {
    "max_output_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "vllm_xargs": "extra_args",
    # llama.cpp's server, and Ollama
    "n_predict": "max_tokens",
    "num_predict": "max_tokens",
    "n_cmpl": "n",
    "n_probs": "logprobs",
    "repeat_penalty": "repetition_penalty",
    # llama.cpp's command line, and its Python bindings
    "dynatemp_exp": "dynatemp_exponent",
    "mirostat_ent": "mirostat_tau",
    "mirostat_lr": "mirostat_eta",
    "mirostat_mode": "mirostat",
    "temp": "temperature",
    "top_nsigma": "top_n_sigma",
    "typical": "typical_p",
}

_NO_PENALTIES = {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}
# Keys that narrow what the penalties act on, with the values at which they do not, and the way out.
_PENALTY_SCOPE: dict[str, tuple[tuple[object, ...], str]] = {
    "repeat_last_n": ((-1, 0), "Set it to -1 to penalise all tokens, or to 0 for no penalties."),
    "penalize_nl": ((True,), "Remove it, or turn the penalties off."),
    "penalize_newline": ((True,), "Remove it, or turn the penalties off."),
}
KEYS = (*RENAMED, *_PENALTY_SCOPE)


def given_keys(document: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that a body sets, including those in Ollama's `options`, with values in our own forms."""
    given = {key: value for key, value in document.items() if value is not None}
    options = given.pop("options", {})
    if not isinstance(options, Mapping):
        raise ParameterError("options", options, 'must be an object of settings, such as {"top_k": 40}.')
    for key, value in options.items():
        if value is not None and not is_one_of(given.setdefault(key, value), [value]):
            rule = f"contradicts {quote_name(key)}={quote(value)} in options. Keep one."
            raise ParameterError(key, given[key], rule)

    for key, nothing in {"stop": "", "grammar": "", "format": "", "logit_bias": [], "n_probs": 0}.items():
        if is_one_of(given.get(key), [nothing]):  # What a form sends for an empty box.
            del given[key]
    if is_one_of(given.get("max_tokens"), [-1]):  # No limit, in llama.cpp, where this key is n_predict too.
        given.setdefault("n_predict", given["max_tokens"])
        del given["max_tokens"]
    if is_between(given.get("adaptive_target"), -math.inf, 0):
        del given["adaptive_target"]
    if is_between(given.get("dry_base"), 0, 1) and is_one_of(given.get("dry_multiplier", 0), [0]):
        del given["dry_base"]  # One more way to say that DRY is off.
    if isinstance(breakers := given.get("dry_sequence_breakers"), str):  # A list in a text box.
        with contextlib.suppress(ValueError, RecursionError):
            given["dry_sequence_breakers"] = json.loads(breakers) if breakers.startswith("[") else breakers
    if isinstance(pairs := given.get("logit_bias"), list):
        with contextlib.suppress(TypeError, ValueError):
            if all(isinstance(pair, list) for pair in pairs) and len(dict(pairs)) == len(pairs):
                given["logit_bias"] = dict(pairs)
    return given


def renamed_value(key: str, value: Any) -> Any:
    """The value that a key of `RENAMED` gives its field."""
    return None if key in ("n_predict", "num_predict") and is_one_of(value, [-1, -2]) else value


def implied_fields(given: Mapping[str, Any]) -> dict[str, float]:
    """The fields that another key overrides. In llama.cpp, a window of no tokens turns every penalty off."""
    return _NO_PENALTIES if is_one_of(given.get("repeat_last_n"), [0]) else {}


def check_penalty_scope(given: Mapping[str, Any], params: "SamplingParams") -> None:
    """Refuses a key that would exempt some tokens from a penalty that is on."""
    active = [name for name, off in _NO_PENALTIES.items() if getattr(params, name) != off]
    for key, (neutral, way_out) in _PENALTY_SCOPE.items():
        if active and key in given and not is_one_of(given[key], neutral):
            rule = f"would exempt some tokens from {active[0]}, which is not offered. {way_out}"
            raise ParameterError(key, given[key], rule)


def without_fields(body: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """A body without the keys that set some fields, however they are spelled."""
    return {
        key: without_fields(value, names) if key == "options" and isinstance(value, Mapping) else value
        for key, value in body.items()
        if RENAMED.get(key, key) not in names
    }
