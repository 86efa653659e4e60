"""A model's generation_config.json: its EOS ids, and the sampling defaults that its makers chose."""

import functools
import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from jaxsample._params.errors import ParameterError, quote_name, warn
from jaxsample._params.fields import Bool, Count, Distinct, Float, List, Word
from jaxsample._params.json_text import JsonObject, parse_json
from jaxsample._params.other_samplers import NEUTRAL, is_one_of
from jaxsample._params.spellings import RENAMED
from jaxsample._params.validated import Validated, field, flag

if TYPE_CHECKING:
    from jaxsample._params.sampling import SamplingParams

_Params = TypeVar("_Params", bound="SamplingParams")

# The keys that give a field its default.
_DEFAULTS = {"max_new_tokens": "max_tokens"} | {
    name: name
    for name in """
    temperature top_p top_k min_p repetition_penalty presence_penalty frequency_penalty no_repeat_ngram_size
    dry_multiplier dry_base dry_allowed_length dry_penalty_last_n dry_sequence_breakers
    dry_sequence_breaker_ids top_n_sigma dynatemp_range dynatemp_exponent typical_p epsilon_cutoff eta_cutoff
    xtc_probability xtc_threshold mirostat mirostat_tau mirostat_eta
    """.split()  # noqa: SIM905
}
_BREAKERS = {"dry_sequence_breakers", "dry_sequence_breaker_ids"}

# Keys about the model's special ids, the cache, the results' layout, and speed-ups that change no token.
_PASSED_OVER = frozenset(
    """
    assistant_confidence_threshold assistant_early_exit assistant_lookbehind bos_token_id cache_config
    cache_implementation compile_config continuous_batching_config decoder_start_token_id disable_compile
    is_assistant low_memory max_cache_len max_matching_ngram_size num_assistant_tokens
    num_assistant_tokens_schedule output_attentions output_hidden_states output_logits output_scores
    pad_token_id prefill_chunk_size prompt_lookup_num_tokens renormalize_logits return_dict_in_generate
    return_legacy_cache speculation_type target_lookbehind transformers_version use_cache use_mtp
    """.split()  # noqa: SIM905
)


class _OwnKeys(Validated):
    """The keys that are more than a field's default."""

    _outer = "generation_config"

    eos_token_id: Distinct[Count] = field("must be a token id, or a list of them.", default=())
    do_sample: Bool = flag(default=True)
    skip_special_tokens: Bool = flag(default=True)
    min_new_tokens: Count = field("must be an integer from 0.", default=0)
    stop_strings: Distinct[Word] = field("must be a list of non-empty strings.", default=())
    suppress_tokens: Distinct[Count] = field("must be a list of token ids.", default=())
    bad_words_ids: List[List[Count]] = field("must be a list of lists of token ids.", default=())
    sequence_bias: List[tuple[List[Count], Float]] = field("must be a list of [ids, bias] pairs.", default=())


def eos_token_ids(generation_config: JsonObject) -> tuple[int, ...]:
    """The ids that end the model's turn."""
    return tuple(_OwnKeys._parse("eos_token_id", _read(generation_config).get("eos_token_id"), strict=False))


def with_model_defaults(
    cls: type[_Params], fields: Mapping[str, Any], generation_config: JsonObject | None, *, unlimited: bool
) -> _Params:
    """A request's own `fields`, completed by the model's. If neither limits the tokens, `unlimited` does."""
    fallback: dict[str, Any] = {"max_tokens": None} if unlimited else {}
    if generation_config is None:
        return cls(**{**fallback, **fields})
    config = _read(generation_config)
    _warn_of_unused_keys(config)
    if not _OwnKeys._parse("do_sample", config.get("do_sample", True), strict=False):
        config["temperature"] = 0
    defaults = {_DEFAULTS[key]: _default(cls, key, config[key]) for key in config if key in _DEFAULTS}
    if is_one_of((defaults | dict(fields)).get("temperature"), [0]):  # It is refused there, not reset.
        defaults.pop("dynatemp_range", None)
    if fields.keys() & _BREAKERS:  # Either field replaces all the default breakers.
        defaults = {name: value for name, value in defaults.items() if name not in _BREAKERS}
    try:
        params = cls(**{**fallback, **defaults, **fields})
    except ParameterError as error:
        # These rules span fields, and would otherwise blame a value that the request never set.
        causes = {"n": "temperature", "dynatemp_range": "temperature", "min_tokens": "max_tokens"}
        name = causes.get(error.parameter)
        if name in defaults and name not in fields and f"{name}=" in error.rule:
            rule = f"{error.rule} That {name} comes from the model's generation_config."
            raise ParameterError(error.parameter, fields[error.parameter], rule) from None
        raise
    for key in (
        key for key in _OwnKeys._fields if key in config and key not in ("eos_token_id", "do_sample")
    ):
        try:
            changes = _changes(key, _OwnKeys._parse(key, config[key], strict=False), params, fields, config)
            params = params.clone(**changes)._sent_as(
                dict.fromkeys(changes.keys() - fields, "generation_config")
            )
        except ParameterError as error:
            subject = "it" if error.parameter == "generation_config" else error.parameter
            warn(f"generation_config.{key} is not applied, because {subject} {error.rule}")
    return params


def _default(cls: type[Validated], key: str, value: object) -> Any:
    try:
        if key == "max_new_tokens" and is_one_of(value, [0]):
            raise ParameterError(key, value, "must be an integer from 1.")
        return cls._parse(_DEFAULTS[key], value, strict=False)
    except ParameterError as error:
        raise ParameterError("generation_config", value, error.rule, part=key) from None


def _changes(
    key: str, value: Any, params: "SamplingParams", given: Mapping[str, Any], config: Mapping[str, Any]
) -> dict[str, Any]:
    """What one key changes. A request's own number or flag wins, and its own lists are extended."""
    if key == "skip_special_tokens":
        return {} if key in given else {key: value}
    if key == "min_new_tokens":
        fitting = value if params.max_tokens is None else min(value, params.max_tokens)
        return {} if "min_tokens" in given else {"min_tokens": fitting}
    if not value or params.trace_decode_token_ids is not None:  # A trace emits its tokens regardless.
        return {}
    if key == "stop_strings":
        return {"stop": [*params.stop, *value]}
    if key == "suppress_tokens":
        return _banning([[token] for token in value], params)
    if key == "bad_words_ids":  # As in transformers, this key cannot ban an EOS id.
        ends = [[token] for token in eos_token_ids(config)]
        return _banning([ids for ids in value if ids not in ends], params)
    if any(len(ids) > 1 and bias not in (0, -math.inf) for ids, bias in value):
        warn(f"generation_config.{key} is not applied to sequences of several tokens, unless it bans them.")
    biases = {ids[0]: bias for ids, bias in value if len(ids) == 1} | (params.logit_bias or {})
    bans = [ids for ids, bias in value if len(ids) > 1 and bias == -math.inf]
    return ({"logit_bias": biases} if biases else {}) | _banning(bans, params)


def _banning(sequences: list[list[int]], params: "SamplingParams") -> dict[str, Any]:
    return {"bad_words_token_ids": [*(params.bad_words_token_ids or ()), *sequences]} if sequences else {}


def _warn_of_unused_keys(config: Mapping[str, Any]) -> None:
    """An unknown key gets a warning too, since it may be a method that was added to transformers later."""
    for key, value in config.items():
        if key in _DEFAULTS or key in _OwnKeys._fields or key in _PASSED_OVER or key.startswith("_"):
            continue
        if key == "max_length":
            # transformers reads it only without max_new_tokens, and writes 20 where it is unset.
            if "max_new_tokens" not in config and not is_one_of(value, [20]):
                warn("generation_config.max_length is not applied. Use it as the config's max_model_len.")
        elif (name := RENAMED.get(key)) in _DEFAULTS:
            warn(f"generation_config.{key} is not applied. In this file it is called {name}.")
        elif key == "num_return_sequences" and not is_one_of(value, NEUTRAL[key]):
            warn(f"generation_config.{key} is not applied. Set n in the request.")
        elif not is_one_of(value, [*NEUTRAL.get(key, ()), [], {}]):
            warn(
                f"generation_config.{quote_name(key)} is not applied, since no field of SamplingParams means "
                "the same. Use a logits processor for it, or remove the key."
            )


def _read(generation_config: JsonObject) -> dict[str, Any]:
    refuse = functools.partial(ParameterError, "generation_config", generation_config)
    config = {key: value for key, value in parse_json(generation_config, refuse).items() if value is not None}
    if isinstance(config.get("sequence_bias"), Mapping):  # In Python, transformers also takes {ids: bias}.
        config["sequence_bias"] = [(_ids(ids), bias) for ids, bias in config["sequence_bias"].items()]
    return config


def _ids(key: object) -> object:
    """transformers saves a tuple of ids that is a key as its text, such as "(6, 7)"."""
    is_saved = isinstance(key, str) and re.fullmatch(r"\([\d, ]+\)", key)
    return re.findall(r"\d+", str(key)) if is_saved else key
