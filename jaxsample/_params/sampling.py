"""What one request asks for."""

import enum
import math
import operator
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field

from jaxsample._params import foreign, request_body, stored
from jaxsample._params.errors import ParameterError, quote, warn
from jaxsample._params.fields import (
    Bool,
    Count,
    Distinct,
    Float,
    Fraction,
    Int,
    List,
    Positive,
    Tuple,
    Word,
    plain,
)
from jaxsample._params.frozen import FrozenDict, FrozenList, freeze
from jaxsample._params.generation_config import with_model_defaults
from jaxsample._params.json_text import JsonObject
from jaxsample._params.outputs import for_one_output
from jaxsample._params.repetition import RepetitionDetectionParams
from jaxsample._params.structured import StructuredOutputsParams
from jaxsample._params.validated import Validated, field, flag, nested

MAX_CHILDREN = 2**20
_MIN_TEMPERATURE = 0.01
_MAX_FLOAT32 = float(np.finfo(np.float32).max)


class SamplingType(enum.IntEnum):
    """How a request picks its tokens."""

    GREEDY = 0
    RANDOM = 1
    RANDOM_SEED = 2


class RequestOutputKind(enum.Enum):
    """What a stream returns: everything so far, only what is new, or one result at the end."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


def _raise_tiny(temperature: float) -> float:
    if 0 < temperature < _MIN_TEMPERATURE:
        warn(f"temperature={temperature} was raised to {_MIN_TEMPERATURE}. Use 0 for greedy decoding.")
        return _MIN_TEMPERATURE
    return temperature


def _safe_bias(bias: float) -> float:
    if not (abs(bias) <= _MAX_FLOAT32 or bias == -math.inf):
        raise ValueError(f"{bias} is not a finite float32")
    return bias


def _output_kind(value: Any) -> RequestOutputKind:
    value = value.name if isinstance(value, enum.Enum) else plain(value)
    if isinstance(value, str):
        value = RequestOutputKind.__members__.get(value.upper(), value)
    return RequestOutputKind(value)


def _fits_64_bits(value: Any) -> Any:
    if isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            _fits_64_bits(item)
    elif isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise ValueError("it holds an integer beyond 64 bits")
    return value


def _unset_if_minus_one(value: int) -> int | None:
    return None if value == -1 else value


def _bool_to_int(value: Any) -> Any:
    return int(value) if isinstance(value, bool | np.bool_) else value


Temperature = Annotated[Float, Field(ge=0, le=2), AfterValidator(_raise_tiny)]
_Penalty = Annotated[Float, Field(ge=-2, le=2)]
_CountOrOff = Annotated[Int, Field(ge=-1)]
_Seed = Annotated[Int, Field(ge=-(2**63), lt=2**63), AfterValidator(_unset_if_minus_one)]
_Logprobs = Annotated[_CountOrOff, BeforeValidator(_bool_to_int)]
_BiasedId = Annotated[Int, BeforeValidator(lambda key: int(key) if isinstance(key, str) else key)]
_Biases = Annotated[
    dict[_BiasedId, Annotated[Float, AfterValidator(_safe_bias)]],
    BeforeValidator(lambda value: dict(value) if isinstance(value, Mapping) else value),
    AfterValidator(FrozenDict),
]
_ExtraArgs = Annotated[dict[Any, Any], AfterValidator(freeze), AfterValidator(_fits_64_bits)]

TEMPERATURE_RULE = "must be a number in [0, 2]. Use 0 to always pick the likeliest token."
_PENALTY_RULE = "must be a number in [-2, 2]. Use 0 for no penalty."
_LOGPROBS_RULE = "must be an integer from 0, or -1 for all. Leave it out for none."
_MAX_TOKENS_RULE = (
    "must be an integer from 1, or 0 in a request that scores its prompt. Use None for no limit."
)
IDS_RULE = "must be a list of integer token ids. Tokenize text first."


class SamplingParams(Validated):
    """One request's settings: immutable, checked on construction, with vLLM's names and meanings.

    docs/parameters.md lists every field with its default and range.

    Raises:
        ParameterError: A field is unknown, or breaks its rule.

    Examples:
        >>> params = SamplingParams(temperature=0.8, stop="END")
        >>> params.clone(seed=7)
        SamplingParams(temperature=0.8, seed=7, stop=['END'])
    """

    n: Positive = field("must be an integer from 1. Use 1 for a single output.", default=1)
    presence_penalty: _Penalty = field(_PENALTY_RULE, default=0.0, pin="penalties")
    frequency_penalty: _Penalty = field(_PENALTY_RULE, default=0.0, pin="penalties")
    repetition_penalty: Annotated[Float, Field(ge=1e-6, le=1e6)] = field(
        "must be a number in [1e-6, 1e6]. Use 1 for no penalty.", default=1.0, pin="penalties"
    )
    temperature: Temperature = field(TEMPERATURE_RULE, default=1.0, pin=True)
    top_p: Annotated[Float, Field(gt=0, le=1)] = field(
        "must be a number in (0, 1]. Use 1 to keep every token, or temperature=0 for the likeliest.",
        default=1.0,
        pin=True,
    )
    top_k: _CountOrOff = field(
        "must be an integer from -1. Use 0 or -1 to keep every token.", default=0, pin=True
    )
    min_p: Fraction = field("must be a number in [0, 1]. Use 0 to keep every token.", default=0.0, pin=True)
    seed: _Seed | None = field(
        "must be an integer in [-2**63, 2**63). Leave it out for an unseeded request.", default=None, pin=True
    )
    sample_index: Annotated[Count, Field(lt=2**30)] = field(
        "must be an integer in [0, 2**30). Leave it out: children() sets it.", default=0
    )

    logit_bias: _Biases | None = field(
        "must map integer token ids to finite float32 numbers. Use -inf to ban a token.",
        default=None,
        pin=True,
    )
    allowed_token_ids: List[Int] | None = field(IDS_RULE, default=None, pin=True)
    bad_words: Distinct[Word] = field("must be a list of non-empty strings.", default=FrozenList(), pin=True)
    bad_words_token_ids: List[Annotated[List[Int], Field(min_length=1)]] | None = field(
        "must be a list of non-empty lists of token ids, such as [[5], [7, 8]].", default=None
    )
    structured_outputs: Annotated[StructuredOutputsParams | None, nested(StructuredOutputsParams)] = field(
        "must be a StructuredOutputsParams, or a dict of its arguments.", default=None, pin=True
    )
    logits_processors: Tuple[Callable[..., Any]] = field(
        "must be a list of callables: f(output, logits) or f(prompt, output, logits).",
        default=(),
        pin=True,
        hashed=False,
    )
    thinking_token_budget: Annotated[_CountOrOff, AfterValidator(_unset_if_minus_one)] | None = field(
        "must be an integer from 0. Use -1, or leave it out, for no limit.", default=None, pin=True
    )
    trace_decode_token_ids: List[Int] | None = field(IDS_RULE, default=None, pin="trace_replay")
    watermarking: Bool | None = field(
        "must be True or False. Leave it out to follow the config.", default=None, pin=True
    )

    max_tokens: Count | None = field(_MAX_TOKENS_RULE, default=16)
    min_tokens: Count = field("must be an integer from 0 to max_tokens.", default=0, pin=True)
    stop: Distinct[Word] = field("must be a non-empty string, or a list of them.", default=FrozenList())
    stop_token_ids: Distinct[Int] = field(IDS_RULE, default=FrozenList(), pin=True)
    ignore_eos: Bool = flag(default=False)
    repetition_detection: Annotated[RepetitionDetectionParams | None, nested(RepetitionDetectionParams)] = (
        field("must be a RepetitionDetectionParams, or a dict of its arguments.", default=None, pin=True)
    )

    logprobs: _Logprobs | None = field(_LOGPROBS_RULE, default=None, pin=True)
    logprob_token_ids: List[Int] | None = field(IDS_RULE, default=None, pin=True)
    prompt_logprobs: _Logprobs | None = field(_LOGPROBS_RULE, default=None)
    prompt_logprob_token_ids: List[List[Int]] | None = field(
        "must be a list of lists of token ids, one list for each scored prompt position.", default=None
    )
    prompt_logprob_start: Int | None = field("must be an integer position in the prompt.", default=None)
    flat_logprobs: Bool = flag(default=False)

    detokenize: Bool = flag(default=True)
    skip_special_tokens: Bool = flag(default=True)
    spaces_between_special_tokens: Bool = flag(default=True)
    include_stop_str_in_output: Bool = flag(default=False)
    output_kind: Annotated[RequestOutputKind, BeforeValidator(_output_kind)] = field(
        "must be CUMULATIVE, DELTA or FINAL_ONLY.", default=RequestOutputKind.CUMULATIVE
    )
    stream_interval: Positive | None = field(
        "must be an integer from 1. Use 1 for every token.", default=None
    )

    # Carried for the engine, and never read here.
    skip_clone: Bool = flag(default=False)
    skip_reading_prefix_cache: Bool | None = field("must be True or False, or left out.", default=None)
    routed_experts_prompt_start: Int = field("must be an integer position in the prompt.", default=0)
    extra_args: _ExtraArgs | None = field(
        "must be a dict, whose integers fit in 64 bits.", default=None, hashed=False
    )

    @classmethod
    def from_optional(cls, *, generation_config: JsonObject | None = None, **values: Any) -> Self:
        """Like the constructor, but None means unset and biases are clamped to [-100, 100].

        Args:
            generation_config: A model's generation_config.json, whose defaults fill the unset fields.
            **values: The fields. As in vLLM, `max_tokens=None` is a value: no limit.
        """
        given = {
            name: value for name, value in values.items() if value is not None or name not in cls._fields
        }
        fields = request_body.clamp_biases(given)
        return with_model_defaults(cls, fields, generation_config, unlimited="max_tokens" in values)

    @classmethod
    def from_request(cls, body: JsonObject, *, generation_config: JsonObject | None = None) -> Self:
        """Reads an OpenAI- or vLLM-style chat or completion request.

        Keys that do not concern sampling, such as `model`, are passed over, and unknown ones refused.
        A null is unset. A chat request, one with `messages`, has no token limit by default.

        Args:
            body: The request's JSON, as a dict, text or bytes.
            generation_config: A model's generation_config.json, whose defaults fill the unset fields.

        Examples:
            >>> SamplingParams.from_request({"model": "m", "top_k": "50", "seed": None})
            SamplingParams(top_k=50)
        """
        return request_body.read(cls, body, generation_config)

    @classmethod
    def from_vllm(cls, params: Any) -> Self:
        """Copies a `vllm.SamplingParams`. A field that is set there and unknown here is refused."""
        return cls(**foreign.read(cls, params))

    @classmethod
    def from_json(cls, text: JsonObject) -> Self:
        """Reads what `to_json` wrote."""
        return cls(**stored.read(cls, text))

    def to_json(self) -> str:
        """The stored form: strict JSON, with a `version` and every field that is not at its default."""
        return stored.write(self)

    def children(self) -> list[Self]:
        """The `n` one-row requests. They keep the seed, and count `sample_index` up from this request's.

        With `n > 1`, each gets its own copy of any host processor that has a `clone` method.
        """
        if self.n > MAX_CHILDREN:
            raise ParameterError("n", self.n, f"is over the limit of {MAX_CHILDREN}. Ask for fewer outputs.")
        return [self._child(index) for index in range(self.n)]

    def _child(self, index: int) -> Self:
        changes: dict[str, Any] = {"n": 1, "sample_index": self.sample_index + index}
        if self.n > 1:
            processors = tuple(map(for_one_output, self.logits_processors))
            # Packing recognises siblings by the identity of their fields, so an unchanged tuple is kept.
            if any(map(operator.is_not, processors, self.logits_processors)):
                changes["logits_processors"] = processors
        return self._unchecked(**changes)

    @property
    def sampling_type(self) -> SamplingType:
        """Greedy, random, or random with a seed."""
        if self.temperature == 0:
            return SamplingType.GREEDY
        return SamplingType.RANDOM if self.seed is None else SamplingType.RANDOM_SEED

    @property
    def num_logprobs(self) -> int | None:
        """How many logprobs come beside the chosen token's: -1 for all, None if not even that one."""
        if self.logprobs is None and self.logprob_token_ids:
            return len(self.logprob_token_ids)
        return self.logprobs

    @property
    def output_text_buffer_length(self) -> int:
        """How many characters a stream holds back, since they could begin a stop string."""
        return 0 if self.include_stop_str_in_output else max(map(len, self.stop), default=1) - 1

    @property
    def all_stop_token_ids(self) -> frozenset[int]:
        """`stop_token_ids` as a set. The model's EOS ids join them at admission."""
        return frozenset(self.stop_token_ids)

    @property
    def _scores_prompt(self) -> bool:
        return self.prompt_logprobs is not None or self.prompt_logprob_token_ids is not None

    def _check(self) -> None:
        if self.max_tokens == 0 and not self._scores_prompt:
            raise ParameterError("max_tokens", 0, _MAX_TOKENS_RULE)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            rule = f"is over max_tokens={quote(self.max_tokens)}. Raise max_tokens, or set it to None."
            raise ParameterError("min_tokens", self.min_tokens, rule)
        if self.stop and not self.detokenize:
            rule = "needs text to search, but detokenize=False. Use stop_token_ids, or detokenize."
            raise ParameterError("stop", self.stop, rule)
        if self.temperature == 0:
            if self.n > 1:
                rule = "would give identical outputs at temperature=0. Use n=1, or raise the temperature."
                raise ParameterError("n", self.n, rule)
            self._set(top_p=1.0, top_k=0, min_p=0.0)
        if self.skip_reading_prefix_cache is None:
            self._set(skip_reading_prefix_cache=self._scores_prompt)

    def _non_default(self) -> dict[str, Any]:
        values = super()._non_default()
        if self.skip_reading_prefix_cache == self._scores_prompt:
            del values["skip_reading_prefix_cache"]
        return values
