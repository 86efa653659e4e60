"""Checking a request against the model, the server's limits and its prompt, and completing it."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

from jaxsample._core.errors import ParameterError, quote
from jaxsample._params.breakers import Breakers, dry_breakers
from jaxsample._params.config import SamplerConfig, check_config, check_ids
from jaxsample._params.frozen import FrozenDict, FrozenList
from jaxsample._params.sampling import SamplingParams, scores_prompt
from jaxsample._params.structured import read_constraint
from jaxsample._params.validated import (
    parse_field,
    refusal,
    unchecked_clone,
)
from jaxsample._params.words import TextEncoder, bad_words_token_ids, check_sizes, text_biases
from jaxsample._requests.nested_settings import check_extra_args

_ID_LISTS = (
    "stop_token_ids",
    "logit_bias",
    "allowed_token_ids",
    "logprob_token_ids",
    "trace_decode_token_ids",
)
_NOT_WITH_A_TRACE = (
    "prompt_logprobs",
    "prompt_logprob_token_ids",
    "structured_outputs",
    "repetition_detection",
    "thinking_token_budget",
    "bad_words",
    "bad_words_token_ids",
)


@dataclasses.dataclass(frozen=True)
class Request:
    """An admitted request.

    Attributes:
        params: The completed parameters. `watermarking` is a bool, `stop_token_ids` has the extra EOS
            ids, `bad_words_token_ids` has the tokenized `bad_words`, `logit_bias` has all the biases and
            bans, `prompt_logprob_token_ids` is rectangular, and `max_tokens` is a number if the prompt's
            length was given.
        config: The config that it was checked against.
        eos_token_id: The id that ends the output with no `stop_reason`. None under `ignore_eos`.
        all_stop_token_ids: The ids that `min_tokens` holds back, the EOS ids even under `ignore_eos`.
        end_token_ids: The ids that end the output, or that would if the request were no replay.
        dry_breakers: DRY's sequence breakers, as ids. None if DRY is off.
        sets_max_tokens: Whether the request itself gave `max_tokens`, and did not leave it at its default.
    """

    params: SamplingParams
    config: SamplerConfig
    eos_token_id: int | None
    all_stop_token_ids: frozenset[int]
    end_token_ids: frozenset[int]
    dry_breakers: Breakers | None = None
    sets_max_tokens: bool = True


def resolve(
    params: SamplingParams,
    config: SamplerConfig,
    *,
    prompt_length: int | None = None,
    tokenizer: TextEncoder | None = None,
) -> Request:
    """Admits a request, or raises `ParameterError`.

    Args:
        params: The request. It is not changed.
        config: The model's and the server's settings.
        prompt_length: If given, the checks that need it are made too.
        tokenizer: For `bad_words`, anything with `encode(text, add_special_tokens=False)`. DRY's string
            breakers need a `tokenizers.Tokenizer`, bare or wrapped.
    """
    if not isinstance(params, SamplingParams):
        raise ParameterError("params", params, "is not a SamplingParams. For a dict, use its from_request.")
    check_config(config)
    try:
        return _resolve(params, config, prompt_length, tokenizer)
    except ParameterError as error:
        if error.parameter in params._request_keys:
            raise refusal(params, error.parameter, error.rule) from None
        raise


def _resolve(
    params: SamplingParams, config: SamplerConfig, prompt_length: int | None, tokenizer: TextEncoder | None
) -> Request:
    check_sizes(params)
    check_extra_args(params)
    _check_against_config(params, config)
    room = None if prompt_length is None else _room(params, config, prompt_length)
    _check_prompt_positions(params, config, prompt_length)

    end_ids = frozenset((*params.stop_token_ids, *(() if params.ignore_eos else config.eos_token_ids)))
    changes: dict[str, Any] = {"watermarking": _is_watermarked(params, config)}
    if params.max_tokens is None:
        changes["max_tokens"] = room
    if params.prompt_logprob_token_ids:
        changes["prompt_logprob_token_ids"] = _rectangular(params.prompt_logprob_token_ids)
    if params.trace_decode_token_ids is not None:
        changes |= _replay(params, room)
        all_stop_ids: frozenset[int] = frozenset()
    else:
        all_stop_ids = frozenset((*params.stop_token_ids, *config.eos_token_ids))
        if len(config.eos_token_ids) > 1 and not params.ignore_eos:
            changes["stop_token_ids"] = FrozenList(
                dict.fromkeys([*params.stop_token_ids, *config.eos_token_ids[1:]])
            )
    if params.bad_words:
        changes["bad_words_token_ids"] = bad_words_token_ids(params, tokenizer, config.vocab_size)
    if params.logit_bias_text or params.ban_eos:
        biases = _all_biases(params, config, tokenizer)
        changes |= {"logit_bias": biases, "logit_bias_text": None}  # So a second admission adds nothing.

    sets_max_tokens, params = params._sets_max_tokens, unchecked_clone(params, **changes)
    eos_token_id = config.eos_token_ids[0] if config.eos_token_ids and not params.ignore_eos else None
    breakers = dry_breakers(params, tokenizer, config.vocab_size)
    request = Request(params, config, eos_token_id, all_stop_ids, end_ids, breakers, sets_max_tokens)
    _check_something_is_left(request)
    return request


def _check_limit(name: str, value: object, count: int, setting: str, limit: int | None) -> None:
    if limit is not None and count > limit:
        rule = (
            f"asks for {quote(count)}, over the limit of {limit}. "
            f"Ask for fewer, or raise the config's {setting}."
        )
        raise ParameterError(name, value, rule)


def _check_logprob_count(name: str, value: object, count: int, config: SamplerConfig) -> None:
    limit = config.vocab_size if config.max_logprobs == -1 else config.max_logprobs
    _check_limit(name, value, config.vocab_size if count == -1 else count, "max_logprobs", limit)


def _check_against_config(params: SamplingParams, config: SamplerConfig) -> None:
    _check_limit("n", params.n, params.n, "max_n", config.max_n)
    _check_limit("stop", params.stop, len(params.stop), "max_stop_strings", config.max_stop_strings)
    for name in _ID_LISTS:
        check_ids(name, getattr(params, name), config.vocab_size)
    for name in ("bad_words_token_ids", "dry_sequence_breaker_ids"):
        for sequence in getattr(params, name) or ():
            check_ids(name, sequence, config.vocab_size)
    for name in ("allowed_token_ids", "trace_decode_token_ids"):
        if getattr(params, name) == []:
            raise ParameterError(name, [], "leaves no token to generate. List some ids, or use None.")

    if ids := params.logprob_token_ids:
        _check_limit(
            "logprob_token_ids", ids, len(ids), "max_logprob_token_ids", config.max_logprob_token_ids
        )
        if params.logprobs not in (None, len(ids)):
            rule = f"has {len(ids)} ids, but logprobs={quote(params.logprobs)}. Leave logprobs out."
            raise ParameterError("logprob_token_ids", ids, rule)
    elif params.logprobs is not None:
        _check_logprob_count("logprobs", params.logprobs, params.logprobs, config)

    if params.thinking_token_budget is not None and config.thinking is None:
        rule = "needs the model's reasoning markers. Set the config's thinking=ThinkingMarkers(...)."
        raise ParameterError("thinking_token_budget", params.thinking_token_budget, rule)
    if params.structured_outputs is not None:
        read_constraint(params.structured_outputs)


def _check_prompt_positions(params: SamplingParams, config: SamplerConfig, prompt_length: int | None) -> None:
    routed = params.routed_experts_prompt_start
    if routed < 0 or (prompt_length is not None and routed > prompt_length):
        rule = "must lie between 0 and the prompt's length. Use 0 for the whole prompt."
        raise ParameterError("routed_experts_prompt_start", routed, rule)
    start, rows = params.prompt_logprob_start, params.prompt_logprob_token_ids
    if params.prompt_logprobs is not None:
        _check_logprob_count("prompt_logprobs", params.prompt_logprobs, params.prompt_logprobs, config)
    if start is not None:
        if not scores_prompt(params):
            rule = "needs prompt_logprobs or prompt_logprob_token_ids. Set one, or leave it out."
            raise ParameterError("prompt_logprob_start", start, rule)
        if start < 0 or (start and prompt_length is not None and start >= prompt_length - 1):
            rule = "must be a position before the prompt's last token. Use 0 to score the whole prompt."
            raise ParameterError("prompt_logprob_start", start, rule)
    if rows is not None:
        name = "prompt_logprob_token_ids"
        if not any(rows):
            raise ParameterError(name, rows, "holds no ids. List some, or use None.")
        _check_logprob_count(name, rows, max(map(len, rows)), config)
        for row in rows:
            check_ids(name, row, config.vocab_size, lowest=-1)
        if prompt_length is not None and len(rows) != (scored := prompt_length - 1 - (start or 0)):
            rule = (
                f"has {len(rows)} rows. Give {scored}: one for each prompt token after position {start or 0}."
            )
            raise ParameterError(name, rows, rule)


def _room(params: SamplingParams, config: SamplerConfig, prompt_length: int) -> int:
    """How many tokens fit after the prompt."""
    room = config.max_model_len - prompt_length
    if prompt_length < 1:
        raise ParameterError("prompt_ids", [], "is empty. Give at least one token.")
    if room < 1:
        rule = (
            f"has {prompt_length} tokens, which leaves no room in max_model_len={config.max_model_len}. "
            "Shorten the prompt, or raise that."
        )
        raise ParameterError("prompt_ids", ..., rule)
    if params.max_tokens is None and params.min_tokens > room:
        rule = f"is over the {room} tokens that fit after the prompt. Lower it, or shorten the prompt."
        raise ParameterError("min_tokens", params.min_tokens, rule)
    return room


def _is_watermarked(params: SamplingParams, config: SamplerConfig) -> bool:
    if config.watermark is None:
        if params.watermarking:
            rule = "needs a key. Set the config's watermark=WatermarkConfig(key=...), or leave it out."
            raise ParameterError("watermarking", True, rule)
        return False
    if params.temperature == 0 or params.trace_decode_token_ids is not None:
        if params.watermarking:
            rule = "cannot mark a greedy request or a replayed trace. Sample, or leave it out."
            raise ParameterError("watermarking", True, rule)
        return False
    return params.watermarking is not False or config.watermark.enforce


def _all_biases(params: SamplingParams, config: SamplerConfig, tokenizer: TextEncoder | None) -> FrozenDict:
    bans = [(token, -math.inf) for token in config.eos_token_ids] if params.ban_eos else []
    biases = dict(params.logit_bias or {})
    for token, bias in [*text_biases(params, tokenizer, config.vocab_size), *bans]:
        biases[token] = biases.get(token, 0.0) + bias
    return parse_field(SamplingParams, "logit_bias", biases)  # A sum may be too large.


def _rectangular(rows: list[list[int]]) -> FrozenList:
    width = max(map(len, rows))
    return FrozenList(FrozenList(row + [-1] * (width - len(row))) for row in rows)


def _replay(params: SamplingParams, room: int | None) -> dict[str, Any]:
    """The changes that make a request emit its trace and nothing else."""
    trace = params.trace_decode_token_ids or []
    conflicts = [name for name in _NOT_WITH_A_TRACE if getattr(params, name) not in (None, [])]
    if conflicts or params.n > 1:
        rule = f"cannot be combined with {(conflicts or ['n > 1'])[0]}. Remove one of the two."
        raise ParameterError("trace_decode_token_ids", trace, rule)
    trace = FrozenList(trace[:room])
    return {
        "trace_decode_token_ids": trace,
        "max_tokens": len(trace[: params.max_tokens]),
        "min_tokens": 0,
        "ignore_eos": True,
        "stop": FrozenList(),
        "stop_token_ids": FrozenList(),
    }


def _check_something_is_left(request: Request) -> None:
    """Refuses a request whose first step could have no token, whatever the logits."""
    params, config = request.params, request.config
    # Under a grammar, `min_tokens` gives way when only stop tokens remain.
    holds_back_stops = params.min_tokens > 0 and params.structured_outputs is None
    bans: dict[str, Collection[int]] = {
        "masked_token_ids": config._masked,
        "logit_bias": [token for token, bias in (params.logit_bias or {}).items() if bias == -math.inf],
        "bad_words" if params.bad_words else "bad_words_token_ids": [
            word[0] for word in params.bad_words_token_ids or () if len(word) == 1
        ],
        "min_tokens": request.all_stop_token_ids if holds_back_stops else (),
    }
    if params.allowed_token_ids is None and sum(map(len, bans.values())) < config.vocab_size:
        return
    left = set(params.allowed_token_ids or range(config.vocab_size))
    causes = []
    for name, banned in bans.items():
        if not left.isdisjoint(banned):
            left = left.difference(banned)
            causes.append(name)
    if not left:
        name = "allowed_token_ids" if params.allowed_token_ids else causes[-1]
        rule = f"leaves no token to generate: all are banned by {' and '.join(causes)}. Relax one of them."
        raise ParameterError(name, getattr(params, name), rule)
