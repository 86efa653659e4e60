"""A model's generation_config.json: its EOS ids, and the sampling defaults that its makers chose."""

import functools
import math
import re
from collections.abc import Mapping
from typing import Any, TypeVar

import jax

from jaxsample._core.errors import ParameterError, quote_name, warn
from jaxsample._params.fields import Bool, Count, Distinct, Float, List, Word
from jaxsample._params.filter_order import OFF_WHEN_GREEDY
from jaxsample._params.json_text import JsonObject, parse_json
from jaxsample._params.validated import (
    Validated,
    field,
    field_default,
    field_names,
    field_values,
    flag,
    parse_field,
    parse_fields,
    sent_as,
)
from jaxsample._requests.dialects import NOT_OFFERED, RENAMED, TUNING
from jaxsample._requests.values import is_one_of, token_limit

_Params = TypeVar("_Params", bound=Validated)

_BREAKERS = {"dry_sequence_breakers", "dry_sequence_breaker_ids"}

# Keys about the model's special ids, the cache, the results' layout, and speed-ups that change no token.
_PASSED_OVER = frozenset(
    """
    assistant_confidence_threshold assistant_early_exit assistant_lookbehind bos_token_id cache_config
    cache_implementation compile_config continuous_batching_config decoder_start_token_id disable_compile
    is_assistant low_memory max_cache_len max_matching_ngram_size num_assistant_tokens
    num_assistant_tokens_schedule output_attentions output_hidden_states output_logits output_scores
    pad_token_id prefill_chunk_size prompt_lookup_num_tokens remove_invalid_values renormalize_logits
    return_dict_in_generate return_legacy_cache speculation_type target_lookbehind transformers_version
    use_cache use_mtp
    """.split()  # noqa: SIM905
)
# These only tune a beam search, which `num_beams` asks for.
_BEAM_TUNING = frozenset(["diversity_penalty", "early_stopping", "length_penalty", "num_beam_groups"])
# These change tokens, in ways that no field does. Those of `NOT_OFFERED` do so too, at other values.
_NEVER_NEUTRAL = frozenset(
    """
    begin_suppress_tokens constraints dola_layers exponential_decay_length_penalty force_words_ids
    forced_bos_token_id forced_decoder_ids forced_eos_token_id watermarking_config
    """.split()  # noqa: SIM905
)
# These say how long or how many the outputs are, or fix their noise. That is the caller's to decide.
_LEFT_TO_THE_CALLER = {
    "max_length": "Use it as the config's max_model_len.",
    "max_time": "Abort the request when its time is up.",
    "num_return_sequences": "Set n in the request.",
    "seed": "Set it in the request.",
}


class _OwnKeys(Validated):
    """The keys that are more than a field's default."""

    _outer = "generation_config"

    eos_token_id: Distinct[Count] = field("must be a token id, or a list of them.", default=())
    do_sample: Bool = flag(default=True)
    min_new_tokens: Count = field("must be an integer from 0.", default=0)
    stop_strings: Distinct[Word] = field("must be a list of non-empty strings.", default=())
    suppress_tokens: Distinct[Count] = field("must be a list of token ids.", default=())
    bad_words_ids: List[List[Count]] = field("must be a list of lists of token ids.", default=())
    sequence_bias: List[tuple[List[Count], Float]] = field("must be a list of [ids, bias] pairs.", default=())


def eos_token_ids(generation_config: JsonObject) -> tuple[int, ...]:
    """The ids that end the model's turn."""
    return tuple(
        parse_field(_OwnKeys, "eos_token_id", _read(generation_config).get("eos_token_id"), strict=False)
    )


def with_model_defaults(
    cls: type[_Params],
    fields: Mapping[str, Any],
    generation_config: JsonObject | None,
    *,
    unlimited: bool,
    do_sample: bool = False,
) -> _Params:
    """A request's own `fields`, completed by the model's.

    Args:
        cls: The class to make.
        fields: What the request sets.
        generation_config: The model's defaults, if they are wanted.
        unlimited: Whether there is no limit on the tokens, if neither sets one.
        do_sample: Whether the request asks in so many words to sample.
    """
    fallback: dict[str, Any] = {"max_tokens": None} if unlimited else {}
    if generation_config is None:
        return cls(**{**fallback, **fields})
    config = _read(generation_config)
    do_sample = do_sample or _asks_to_sample(cls, fields)
    _check_other_keys(cls, config, fields, has_own_decoding=do_sample or "temperature" in fields)
    defaults = _defaults(cls, config, fields, do_sample=do_sample)
    try:
        params = cls(**{**fallback, **defaults, **fields})
    except ParameterError as error:
        # This rule spans two fields, and would otherwise blame a value that the request never set.
        if error.parameter == "min_tokens" and "max_tokens" in defaults and "max_tokens=" in error.rule:
            rule = f"{error.rule} That max_tokens comes from the model's generation_config."
            raise ParameterError("min_tokens", {**defaults, **fields}["min_tokens"], rule) from None
        raise
    for key in (
        key for key in field_names(_OwnKeys) if key in config and key not in ("eos_token_id", "do_sample")
    ):
        changes = _changes(
            key, parse_field(_OwnKeys, key, config[key], strict=False), field_values(params), fields, config
        )
        try:
            params = params.clone(**changes)
        except ParameterError as error:
            rule = f"cannot be applied, because {error.parameter} {error.rule}"
            raise ParameterError("generation_config", config[key], rule, part=key) from None
        sent_as(params, dict.fromkeys(changes.keys() - fields, "generation_config"))
    return params


def _asks_to_sample(cls: type[Validated], fields: Mapping[str, Any]) -> bool:
    """Whether some of these arguments would be turned off or refused at temperature 0."""
    off = {name: field_default(cls, name) for name in (*OFF_WHEN_GREEDY, "n", "dynatemp_range")}
    off["watermarking"] = False
    values = parse_fields(cls, {name: fields.get(name) for name in off})
    if any(value >= 0 and value != off[name] for name, value in values.items()):  # -1 is off too.
        return True
    parts = jax.tree.leaves(fields.get("logits_processors"), is_leaf=lambda part: bool(_stands_for(part)))
    return any(_stands_for(part) & {*off, "temperature", "mirostat_tau"} for part in parts)


def _stands_for(processor: object) -> set[str]:
    """The fields whose work a built-in processor does. Any other processor has none."""
    return set(getattr(processor, "request_fields", {}).values())


def _defaults(
    cls: type[Validated], config: Mapping[str, Any], given: Mapping[str, Any], *, do_sample: bool
) -> dict[str, Any]:
    """The model's values for the fields that the request leaves unset."""
    # Of two keys for one field, the later one in the tables wins.
    keys = {RENAMED.get(key, key): key for key in (*field_names(cls), *RENAMED) if key in config}
    # Either field of DRY's breakers replaces all the default ones.
    overridden = {*given, *_LEFT_TO_THE_CALLER, *(_BREAKERS if given.keys() & _BREAKERS else ())}
    is_greedy = not (do_sample or _model_samples(config))
    defaults: dict[str, Any] = {"temperature": 0} if is_greedy else {}
    for name, key in keys.items():
        if name not in overridden and name not in defaults:
            defaults[name] = _default(cls, name, key, config[key])
    if do_sample and defaults.get("temperature") == 0:
        del defaults["temperature"]
    if is_one_of((defaults | dict(given)).get("temperature"), [0]):  # It is refused there, not reset.
        defaults.pop("dynatemp_range", None)
    return defaults


def _model_samples(config: Mapping[str, Any]) -> bool:
    return bool(parse_field(_OwnKeys, "do_sample", config.get("do_sample", True), strict=False))


def _default(cls: type[Validated], name: str, key: str, value: object) -> Any:
    try:
        if name == "max_tokens" and is_one_of(value, [0]):
            raise ParameterError(key, value, "must be an integer from 1.")
        return parse_field(cls, name, token_limit(value) if name == "max_tokens" else value, strict=False)
    except ParameterError as error:
        raise ParameterError("generation_config", value, error.rule, part=key) from None


def _changes(
    key: str, value: Any, current: Mapping[str, Any], given: Mapping[str, Any], config: Mapping[str, Any]
) -> dict[str, Any]:
    """What one key changes. A request's own number or flag wins, and its own lists are extended."""
    if key == "min_new_tokens":
        fitting = value if current["max_tokens"] is None else min(value, current["max_tokens"])
        return {} if "min_tokens" in given else {"min_tokens": fitting}
    if not value or current["trace_decode_token_ids"] is not None:  # A trace emits its tokens regardless.
        return {}
    if key == "stop_strings":
        return {"stop": [*current["stop"], *value]}
    if key == "suppress_tokens":
        return _banning([[token] for token in value], current)
    if key == "bad_words_ids":  # As in transformers, this key cannot ban an EOS id.
        ends = [[token] for token in eos_token_ids(config)]
        return _banning([ids for ids in value if ids not in ends], current)
    if any(len(ids) > 1 and bias not in (0, -math.inf) for ids, bias in value):
        rule = f"biases a sequence of several tokens, which can only be banned. {_way_out(key)}"
        raise ParameterError("generation_config", value, rule, part=key)
    biases = {ids[0]: bias for ids, bias in value if len(ids) == 1} | (current["logit_bias"] or {})
    bans = [ids for ids, bias in value if len(ids) > 1 and bias == -math.inf]
    return ({"logit_bias": biases} if biases else {}) | _banning(bans, current)


def _banning(sequences: list[list[int]], current: Mapping[str, Any]) -> dict[str, Any]:
    return {"bad_words_token_ids": [*(current["bad_words_token_ids"] or ()), *sequences]} if sequences else {}


def _check_other_keys(
    cls: type[Validated], config: Mapping[str, Any], given: Mapping[str, Any], *, has_own_decoding: bool
) -> None:
    """Refuses the keys that would change tokens and cannot be applied, and warns of the other unused ones."""
    idle = {*field_names(_OwnKeys), *RENAMED, *_PASSED_OVER, *_BEAM_TUNING, *TUNING}
    if has_own_decoding:  # These two take the place of greedy decoding or sampling, as a default.
        idle |= {"num_beams", "penalty_alpha"}
    if is_one_of(config.get("do_sample"), [True]):  # transformers then runs no contrastive search.
        idle.add("penalty_alpha")
    # transformers reads each of its older limits only without the newer one. Both count the prompt's tokens,
    # and it writes 20 for an unset max_length.
    if "max_new_tokens" in config or "max_tokens" in given or is_one_of(config.get("max_length"), [20]):
        idle.add("max_length")
    if "min_new_tokens" in config or "min_tokens" in given or is_one_of(config.get("min_length"), [1]):
        idle.add("min_length")

    refused = []
    for key, value in config.items():
        if key in idle or key.startswith("_") or is_one_of(value, [*NOT_OFFERED.get(key, ()), [], {}]):
            continue
        if key in _LEFT_TO_THE_CALLER:
            warn(f"generation_config.{key} is not applied. {_LEFT_TO_THE_CALLER[key]}")
        elif key in _NEVER_NEUTRAL or key in NOT_OFFERED:
            refused.append(key)
        elif key not in field_names(cls) and not key.endswith("_token_id"):
            # Models keep notes of their own here, which transformers does not read either.
            warn(f"generation_config.{quote_name(key)} is not applied, since it is no known setting.")
    if refused:
        key, *others = refused
        rule = "would change the tokens, and cannot be applied."
        rule += f" The same holds for {', '.join(others)}." if others else ""
        raise ParameterError("generation_config", config[key], f"{rule} {_way_out(key)}", part=key)


def _way_out(key: str) -> str:
    if key == "num_beams":
        return "Use beam_search, or set a temperature in the request."
    return "To generate without it, remove the key from the config that you pass."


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
