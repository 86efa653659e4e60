"""What one request asks for."""

import enum
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field

from jaxsample._core.errors import ParameterError, quote, warn
from jaxsample._params import stored
from jaxsample._params.fields import (
    Bool,
    Count,
    Distinct,
    Float,
    Fraction,
    Int,
    List,
    Ordered,
    Positive,
    Tuple,
    Word,
    plain,
)
from jaxsample._params.filter_order import FILTER_FIELDS, OFF_WHEN_GREEDY, FilterNames, filters_in_use
from jaxsample._params.frozen import FrozenDict, FrozenList, freeze
from jaxsample._params.json_text import JsonObject
from jaxsample._params.outputs import check_fit_for_several, for_one_output
from jaxsample._params.repetition import RepetitionDetectionParams
from jaxsample._params.static_types import (
    BoolField,
    Converted,
    FloatField,
    FloatLike,
    IdListsField,
    IdsField,
    IntField,
    IntLike,
    NestedField,
    OneOrManyIdsField,
    OneOrManyStringsField,
)
from jaxsample._params.structured import StructuredOutputsParams
from jaxsample._params.validated import (
    Validated,
    field,
    field_default,
    flag,
    nested,
    unchecked_clone,
)
from jaxsample._requests import biases, nested_settings, request_body, vllm_objects
from jaxsample._requests.dialects import DialectName
from jaxsample._requests.generation_config import with_model_defaults

if TYPE_CHECKING:
    from jaxsample._params.static_types import clone_like

MAX_CHILDREN = 2**20
_MIN_TEMPERATURE = 0.01
_MAX_FLOAT32 = float(np.finfo(np.float32).max)


class SamplingType(enum.IntEnum):
    """How a request picks its tokens."""

    GREEDY = 0
    """It takes the likeliest token."""
    RANDOM = 1
    """It draws at random, and has no seed."""
    RANDOM_SEED = 2
    """It draws at random, from its seed."""


class RequestOutputKind(enum.Enum):
    """What a stream returns."""

    CUMULATIVE = 0
    """Everything so far."""
    DELTA = 1
    """Only what is new."""
    FINAL_ONLY = 2
    """One result, at the end."""


def _raise_tiny(temperature: float) -> float:
    if 0 < temperature < _MIN_TEMPERATURE:
        warn(f"temperature={temperature} was raised to {_MIN_TEMPERATURE}. Use 0 for greedy decoding.")
        return _MIN_TEMPERATURE
    return temperature


def _safe_bias(bias: float) -> float:
    if not (abs(bias) <= _MAX_FLOAT32 or bias == -math.inf):
        raise ValueError(f"{bias} is not a finite float32")
    return bias


def _output_kind(value: object) -> RequestOutputKind:
    value = value.name if isinstance(value, enum.Enum) else plain(value)
    if isinstance(value, str):
        value = RequestOutputKind.__members__.get(value.upper(), value)
    return RequestOutputKind(value)


def _fits_64_bits(value: object) -> Any:
    if isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            _fits_64_bits(item)
    elif isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise ValueError("it holds an integer beyond 64 bits")
    return value


def _unset_if_minus_one(value: int) -> int | None:
    return None if value == -1 else value


def _bool_to_int(value: object) -> Any:
    return int(value) if isinstance(value, bool | np.bool_) else value


Processor = Callable[..., Any]
Temperature = Annotated[Float, Field(ge=0, le=2), AfterValidator(_raise_tiny)]
_Penalty = Annotated[Float, Field(ge=-2, le=2)]
_CountOrOff = Annotated[Int, Field(ge=-1)]
_Seed = Annotated[Int, Field(ge=-(2**63), lt=2**63), AfterValidator(_unset_if_minus_one)]
_Logprobs = Annotated[_CountOrOff, BeforeValidator(_bool_to_int)]
_BiasedId = Annotated[Int, BeforeValidator(lambda key: int(key) if isinstance(key, str) else key)]
_Bias = Annotated[Float, AfterValidator(_safe_bias)]
_AS_DICT = BeforeValidator(lambda value: dict(value) if isinstance(value, Mapping) else value)
_Biases = Annotated[dict[_BiasedId, _Bias], _AS_DICT, AfterValidator(FrozenDict)]
_TextBiases = Annotated[dict[Word, _Bias], _AS_DICT, AfterValidator(FrozenDict)]
_Sequences = List[Ordered[Annotated[List[Int], Field(min_length=1)]]]
_Cutoff = Annotated[Float, Field(ge=0, lt=1)]
_UpTo100 = Annotated[Float, Field(ge=0, le=100)]
_ExtraArgs = Annotated[dict[Any, Any], AfterValidator(freeze), AfterValidator(_fits_64_bits)]

TEMPERATURE_RULE = "must be a number in [0, 2]. Use 0 to always pick the likeliest token."
_TEMPERATURE_RULE = (
    "must be a number in [0, 2], or up to 100 if a filter that is on comes before it in filter_order. "
    "Use 0 to always pick the likeliest token."
)
_PENALTY_RULE = "must be a number in [-2, 2]. Use 0 for no penalty."
_LOGPROBS_RULE = "must be an integer from 0, or -1 for all. Leave it out for none."
_MAX_TOKENS_RULE = (
    "must be an integer from 1, or 0 in a request that scores its prompt. Use None for no limit."
)
IDS_RULE = "must be a list of integer token ids. Tokenize text first."
_SEQUENCES_RULE = "must be a list of non-empty lists of token ids, such as [[5], [7, 8]]."
_CUTOFF_RULE = "must be a number in [0, 1). Use 0 to keep every token."


class SamplingParams(Validated):
    """One request's settings: immutable, checked on construction, with vLLM's names and meanings.

    Every argument is a keyword. NumPy and JAX values are converted to Python's own, any iterable may stand
    for a list (but not a set, where the order matters), and a dict may stand for a nested parameter class.
    Token ids and the server's limits are checked later, at admission: in `compile_params`, `admit` or
    `RequestStream`.

    Attributes:
        n: The number of outputs. It must be 1 at temperature 0. `children()` gives a request for each.
        presence_penalty: In [-2, 2]. Subtracted once from the logit of each token that is in the output.
        frequency_penalty: In [-2, 2]. Subtracted from a token's logit for each time it is in the output.
        repetition_penalty: In [1e-6, 1e6]. For a token in the prompt or the output, it divides a positive
            logit and multiplies a negative one.
        temperature: In [0, 2], or up to 100 if a filter that is on comes before it. It divides the logits. 0
            is greedy, and turns off every filter, from `top_p` to `mirostat`. Any other value under 0.01
            becomes 0.01, with a warning.
        top_p: In (0, 1]. Keeps the fewest tokens that hold this share of what `min_p` and `top_k` left.
        top_k: Keeps this many of the likeliest tokens. 0 and -1 keep all.
        min_p: In [0, 1]. Keeps the tokens that are at least this likely, relative to the likeliest.
        seed: A signed 64-bit integer that fixes the request's randomness. -1 is the same as None.
        sample_index: Which of a seed's independent random streams to use. `children()` sets it.
        logit_bias: A number to add to the logit of each listed token id. It must be finite in float32,
            or -inf to ban the token.
        allowed_token_ids: The only ids that may be generated.
        bad_words: Words never to complete, with or without a space before them. They need a tokenizer,
            whose padding and truncation are not applied.
        bad_words_token_ids: Sequences of ids never to complete.
        structured_outputs: A schema, pattern, grammar or list of choices that the text must follow.
        logits_processors: Functions `f(output, logits)` or `f(prompt, output, logits)` that change this
            request's row of logits. They run in order.
        thinking_token_budget: The most tokens in a thought before its end is forced. It needs the config's
            `thinking`. -1 is the same as None, which is no limit.
        trace_decode_token_ids: Tokens to emit instead of sampling, up to `max_tokens`, with their true
            logprobs. Stop strings, stop ids and EOS do not end such a request.
        watermarking: Whether to watermark the output. None follows the config. Greedy requests and traces
            cannot be marked, so True is refused for them.
        max_tokens: The most tokens to generate. None runs to the config's `max_model_len`. 0 is allowed only
            in a request that scores its prompt. Left out, it is 16 or, in `rollout`, the call's limit.
        min_tokens: Until the output is this long, EOS and stop ids are masked, and stop strings and
            repetition do not end it.
        stop: One or more strings that end the output. They are matched against its text, by exact code
            points. One that holds a special token matches even while those are skipped.
        stop_token_ids: Ids that end the output.
        ignore_eos: Whether to go on past the model's EOS ids.
        repetition_detection: When to end an output that repeats itself.
        logprobs: Reports each output token's logprob, and those of this many of the likeliest; -1 for all.
        logprob_token_ids: Ids whose logprobs are reported in place of the likeliest.
        prompt_logprobs: The same as `logprobs`, for the prompt's tokens.
        prompt_logprob_token_ids: Ids to score in the prompt, as one list for each scored position.
        prompt_logprob_start: Only the prompt's tokens after this position are scored.
        flat_logprobs: Whether logprobs come as parallel lists, and not as a dict for each token.
        detokenize: False gives no text, and needs no tokenizer.
        skip_special_tokens: Whether special tokens are left out of the text.
        spaces_between_special_tokens: False drops the spaces that some decoders put between added tokens.
        include_stop_str_in_output: Whether the text of the stop string or stop token is kept.
        output_kind: What a stream returns: a `RequestOutputKind`, or its name.
        stream_interval: The fewest tokens between two results of a stream. The config's applies if larger.
        skip_clone: Carried for the engine, and never read here.
        skip_reading_prefix_cache: Carried for the engine. None becomes whether the prompt is scored.
        routed_experts_prompt_start: Carried for the engine: a position in the prompt.
        extra_args: Carried for the engine: a free-form dict. Admission refuses a sampling setting in it.
        no_repeat_ngram_size: Bans each token that would repeat an n-gram of this size from the prompt or the
            output. 0 is off.
        dry_multiplier: In [0, 1e6]. DRY ("don't repeat yourself") lowers the logit of a token that would
            extend a repeat of `n` tokens by `dry_multiplier * dry_base ** (n - dry_allowed_length)`.
        dry_base: In [1, 1e6]. The factor by which DRY's penalty grows with each repeated token.
        dry_allowed_length: The length of the shortest repeat whose extension DRY penalises.
        dry_penalty_last_n: How many of the last tokens DRY searches. -1 is all, and 0 turns DRY off.
        dry_sequence_breakers: Strings that a repeat cannot reach back over. They need a tokenizer. If this
            field and the next are both None, they are a newline, `:`, `"` and `*`.
        dry_sequence_breaker_ids: The same, as sequences of ids. An empty list alone means no breakers.
        top_n_sigma: In [-1e6, 1e6]. Keeps the logits within this many standard deviations of the greatest.
            0 or less is off.
        dynatemp_range: In [0, 100]. Moves the temperature by up to this much: down where the entropy is low,
            and up where it is high. 0 is off. It is refused at temperature 0.
        dynatemp_exponent: In [0, 100]. The power to which the entropy, as a share of its maximum, is raised.
        typical_p: In (0, 1]. Keeps the tokens whose surprise is nearest to the entropy, up to this share of
            the mass. 1 is off.
        epsilon_cutoff: In [0, 1). Keeps the tokens that are at least this probable.
        eta_cutoff: In [0, 1). Like `epsilon_cutoff`, but the cutoff falls where the entropy is high.
        xtc_probability: In [0, 1]. The chance at each step that XTC ("exclude top choices") removes all
            tokens at or over `xtc_threshold`, except the least likely of them.
        xtc_threshold: In [0, 1]. The probability from which a token is a top choice. Over 0.5, XTC is off.
        mirostat: 2 for Mirostat 2, which cuts the tail so as to hold the mean surprise steady. 0 is off.
        mirostat_tau: In [0, 100]. The mean surprise that mirostat aims for, in bits.
        mirostat_eta: In [0, 10]. How fast mirostat corrects its cutoff.
        filter_order: The filters to run first, in this order. The others follow in the default order. A
            filter before `"temperature"` sees the row at temperature 1.
        penalty_last_n: If set, all three penalties count this many of the last tokens of the prompt and the
            output together, as llama.cpp's do. -1 is all of them, and 0 turns the penalties off.
        logit_bias_text: A number to add to the logit of each token of a text, on top of `logit_bias`. It
            needs a tokenizer, and `"logit_bias"` in a pin.
        ban_eos: Whether the model's EOS ids are never drawn. It needs `"logit_bias"` in a pin.
        top_a: In [0, 1]. Keeps the tokens whose probability is at least this times the square of the
            greatest. 0 is off.

    Raises:
        ParameterError: A field is unknown, or breaks its rule.

    Examples:
        >>> params = SamplingParams(temperature=0.8, stop="END")
        >>> params.clone(seed=7)
        SamplingParams(temperature=0.8, seed=7, stop=['END'])
    """

    n: IntField[Positive] = field("must be an integer from 1. Use 1 for a single output.", default=1)
    presence_penalty: FloatField[_Penalty] = field(_PENALTY_RULE, default=0.0, pin="penalties")
    frequency_penalty: FloatField[_Penalty] = field(_PENALTY_RULE, default=0.0, pin="penalties")
    repetition_penalty: FloatField[Annotated[Float, Field(ge=1e-6, le=1e6)]] = field(
        "must be a number in [1e-6, 1e6]. Use 1 for no penalty.", default=1.0, pin="penalties"
    )
    temperature: FloatField[Annotated[_UpTo100, AfterValidator(_raise_tiny)]] = field(
        _TEMPERATURE_RULE, default=1.0, pin=True
    )
    top_p: FloatField[Annotated[Float, Field(gt=0, le=1)]] = field(
        "must be a number in (0, 1]. Use 1 to keep every token, or temperature=0 for the likeliest.",
        default=1.0,
        pin=True,
    )
    top_k: IntField[_CountOrOff] = field(
        "must be an integer from -1. Use 0 or -1 to keep every token.", default=0, pin=True
    )
    min_p: FloatField[Fraction] = field(
        "must be a number in [0, 1]. Use 0 to keep every token.", default=0.0, pin=True
    )
    seed: IntField[_Seed | None] = field(
        "must be an integer in [-2**63, 2**63). Leave it out for an unseeded request.", default=None, pin=True
    )
    sample_index: IntField[Annotated[Count, Field(lt=2**30)]] = field(
        "must be an integer in [0, 2**30). Leave it out: children() sets it.", default=0
    )

    logit_bias: Converted[_Biases | None, Mapping[Any, FloatLike]] = field(
        "must map integer token ids to finite float32 numbers. Use -inf to ban a token.",
        default=None,
        pin=True,
    )
    allowed_token_ids: IdsField[List[Int] | None] = field(IDS_RULE, default=None, pin=True)
    bad_words: OneOrManyStringsField[Distinct[Word]] = field(
        "must be a list of non-empty strings.", default=FrozenList(), pin=True
    )
    bad_words_token_ids: IdListsField[_Sequences | None] = field(_SEQUENCES_RULE, default=None)
    structured_outputs: NestedField[
        Annotated[StructuredOutputsParams | None, nested(StructuredOutputsParams)]
    ] = field("must be a StructuredOutputsParams, or a dict of its arguments.", default=None, pin=True)
    logits_processors: Converted[Ordered[Tuple[Processor]], Processor | Iterable[Processor] | None] = field(
        "must be a list of callables: f(output, logits) or f(prompt, output, logits).",
        default=(),
        pin=True,
        hashed=False,
    )
    thinking_token_budget: IntField[Annotated[_CountOrOff, AfterValidator(_unset_if_minus_one)] | None] = (
        field("must be an integer from 0. Use -1, or leave it out, for no limit.", default=None, pin=True)
    )
    trace_decode_token_ids: IdsField[Ordered[List[Int]] | None] = field(
        IDS_RULE, default=None, pin="trace_replay"
    )
    watermarking: BoolField[Bool | None] = field(
        "must be True or False. Leave it out to follow the config.", default=None, pin=True
    )

    max_tokens: IntField[Count | None] = field(_MAX_TOKENS_RULE, default=16)
    min_tokens: IntField[Count] = field("must be an integer from 0 to max_tokens.", default=0, pin=True)
    stop: OneOrManyStringsField[Distinct[Word]] = field(
        "must be a non-empty string, or a list of them.", default=FrozenList()
    )
    stop_token_ids: OneOrManyIdsField[Distinct[Int]] = field(IDS_RULE, default=FrozenList(), pin=True)
    ignore_eos: BoolField[Bool] = flag(default=False)
    repetition_detection: NestedField[
        Annotated[RepetitionDetectionParams | None, nested(RepetitionDetectionParams)]
    ] = field("must be a RepetitionDetectionParams, or a dict of its arguments.", default=None, pin=True)

    logprobs: IntField[_Logprobs | None] = field(_LOGPROBS_RULE, default=None, pin=True)
    logprob_token_ids: IdsField[List[Int] | None] = field(IDS_RULE, default=None, pin=True)
    prompt_logprobs: IntField[_Logprobs | None] = field(_LOGPROBS_RULE, default=None)
    prompt_logprob_token_ids: IdListsField[Ordered[List[List[Int]]] | None] = field(
        "must be a list of lists of token ids, one list for each scored prompt position.", default=None
    )
    prompt_logprob_start: IntField[Int | None] = field(
        "must be an integer position in the prompt.", default=None
    )
    flat_logprobs: BoolField[Bool] = flag(default=False)

    detokenize: BoolField[Bool] = flag(default=True)
    skip_special_tokens: BoolField[Bool] = flag(default=True)
    spaces_between_special_tokens: BoolField[Bool] = flag(default=True)
    include_stop_str_in_output: BoolField[Bool] = flag(default=False)
    output_kind: Converted[
        Annotated[RequestOutputKind, BeforeValidator(_output_kind)], enum.Enum | str | IntLike
    ] = field("must be CUMULATIVE, DELTA or FINAL_ONLY.", default=RequestOutputKind.CUMULATIVE)
    stream_interval: IntField[Positive | None] = field(
        "must be an integer from 1. Use 1 for every token.", default=None
    )

    # Carried for the engine, and never read here.
    skip_clone: BoolField[Bool] = flag(default=False)
    skip_reading_prefix_cache: BoolField[Bool | None] = field(
        "must be True or False, or left out.", default=None
    )
    routed_experts_prompt_start: IntField[Int] = field(
        "must be an integer position in the prompt.", default=0
    )
    extra_args: _ExtraArgs | None = field(
        "must be a dict, whose integers fit in 64 bits.", default=None, hashed=False
    )

    # The methods of transformers and llama.cpp, in the order of their stages.
    no_repeat_ngram_size: IntField[Count] = field(
        "must be an integer from 0. Use 0 to allow repeats.",
        default=0,
        pin="no_repeat_ngram",
        help="never repeat N tokens in a row",
    )
    dry_multiplier: FloatField[Annotated[Float, Field(ge=0, le=1e6)]] = field(
        "must be a number in [0, 1e6]. Use 0 for no penalty.",
        default=0.0,
        pin="dry",
        help="DRY: penalise a token that extends a repeat, by this much at first",
    )
    dry_base: FloatField[Annotated[Float, Field(ge=1, le=1e6)]] = field(
        "must be a number in [1, 1e6]. For no penalty, use dry_multiplier=0.",
        default=1.75,
        help="DRY: the penalty's growth with each repeated token",
    )
    dry_allowed_length: IntField[Count] = field(
        "must be an integer from 0. The usual one is 2.",
        default=2,
        help="DRY: the shortest repeat that counts",
    )
    dry_penalty_last_n: IntField[_CountOrOff] = field(
        "must be an integer from -1. Use -1 to search the whole prompt and output.",
        default=-1,
        help="DRY: how many of the last tokens to search",
    )
    dry_sequence_breakers: Converted[Annotated[List[Word], Field(max_length=1024)] | None, Iterable[str]] = (
        field("must be a list of up to 1024 non-empty strings. Use [] for no breakers.", default=None)
    )
    dry_sequence_breaker_ids: IdListsField[_Sequences | None] = field(_SEQUENCES_RULE, default=None)
    top_n_sigma: FloatField[Annotated[Float, Field(ge=-1e6, le=1e6)]] = field(
        "must be a number in [-1e6, 1e6]. Use 0 to keep every token.",
        default=0.0,
        pin=True,
        help="keep logits within X standard deviations of the greatest",
    )
    dynatemp_range: FloatField[_UpTo100] = field(
        "must be a number in [0, 100]. Use 0 for a fixed temperature.",
        default=0.0,
        pin="dynatemp",
        help="move the temperature by up to X, with the entropy",
    )
    dynatemp_exponent: FloatField[_UpTo100] = field(
        "must be a number in [0, 100]. The usual one is 1.",
        default=1.0,
        help="the power to which that entropy is raised",
    )
    typical_p: FloatField[Annotated[Float, Field(gt=0, le=1)]] = field(
        "must be a number in (0, 1]. Use 1 to keep every token.",
        default=1.0,
        pin="typical",
        help="keep the most typical tokens with this share of the mass",
    )
    epsilon_cutoff: FloatField[_Cutoff] = field(
        _CUTOFF_RULE, default=0.0, pin="epsilon", help="keep tokens at least this probable"
    )
    eta_cutoff: FloatField[_Cutoff] = field(
        _CUTOFF_RULE, default=0.0, pin="eta", help="the same, with a cutoff that falls as the entropy rises"
    )
    xtc_probability: FloatField[Fraction] = field(
        "must be a number in [0, 1]. Use 0 to keep the top choices.",
        default=0.0,
        pin="xtc",
        help="XTC: the chance of excluding the top choices at a step",
    )
    xtc_threshold: FloatField[Fraction] = field(
        "must be a number in [0, 1]. The usual one is 0.1.",
        default=0.1,
        help="XTC: the probability from which a token is a top choice",
    )
    mirostat: IntField[Annotated[Int, Field(ge=0, le=2, multiple_of=2)]] = field(
        "must be 0 for off, or 2 for Mirostat 2. Version 1 is not offered.",
        default=0,
        pin=True,
        help="2 holds the mean surprise steady, with Mirostat 2",
    )
    mirostat_tau: FloatField[_UpTo100] = field(
        "must be a number of bits in [0, 100]. The usual one is 5.",
        default=5.0,
        help="mirostat: the surprise to aim for, in bits",
    )
    mirostat_eta: FloatField[Annotated[Float, Field(ge=0, le=10)]] = field(
        "must be a number in [0, 10]. The usual one is 0.1.",
        default=0.1,
        help="mirostat: the rate of correction",
    )
    filter_order: Converted[FilterNames | None, Iterable[str]] = field(
        f"must be a list of distinct names from {', '.join(FILTER_FIELDS)}.", default=None, pin=True
    )
    penalty_last_n: IntField[_CountOrOff | None] = field(
        "must be an integer from -1. Use -1 for the whole prompt and output.",
        default=None,
        pin="penalties",
        help="make the penalties count the last N tokens, the prompt's too; -1 for all",
    )
    logit_bias_text: Converted[_TextBiases | None, Mapping[str, FloatLike]] = field(
        "must map non-empty strings to finite float32 numbers. Use -inf to ban a text's tokens.", default=None
    )
    ban_eos: BoolField[Bool] = flag(default=False)
    top_a: FloatField[Fraction] = field(
        "must be a number in [0, 1]. Use 0 to keep every token.",
        default=0.0,
        pin=True,
        help="keep tokens at least as probable as X times the square of the greatest probability",
    )

    if TYPE_CHECKING:

        @clone_like(lambda: SamplingParams)
        def clone(self) -> None: ...  # type: ignore[override]

    @classmethod
    def from_optional(cls, *, generation_config: JsonObject | None = None, **values: Any) -> Self:
        """Like the constructor, but None means unset and biases are clamped to [-100, 100].

        Args:
            generation_config: A model's generation_config.json, whose defaults fill the unset fields.
            **values: The fields. `max_tokens=None` means the model's limit or, as in vLLM, none. An entry of
                `extra_args` that names an unset field sets that field.
        """
        given = {
            name: value for name, value in values.items() if value is not None or name not in cls._fields
        }
        fields = biases.clamped(nested_settings.flat_fields(cls, given))
        return with_model_defaults(cls, fields, generation_config, unlimited="max_tokens" in values)

    @classmethod
    def from_request(
        cls,
        body: JsonObject,
        *,
        generation_config: JsonObject | None = None,
        dialect: DialectName | None = None,
        tool_format: str | None = None,
        processors: Mapping[str, Callable[..., Any]] | None = None,
    ) -> Self:
        """Reads a chat or completion request in the style of OpenAI, vLLM, llama.cpp or Ollama.

        The body means what its own server would make of it, but a setting that it leaves out stays off.
        Keys that do not concern sampling, such as `model`, are passed over, and a null is unset. Keys that
        are unknown or cannot be applied are refused, all in one message. A forced tool call becomes
        `structured_outputs`. Refusals, here and at admission, name the key that the request used.

        Args:
            body: The request's JSON, as a dict, text or bytes.
            generation_config: A model's generation_config.json, whose defaults fill the unset fields.
            dialect: The server that the body is for: `"openai"`, which includes vLLM, `"llama.cpp"` or
                `"ollama"`. With None, a key that only one of the last two has decides, and any other body
                is OpenAI's.
            tool_format: How the model writes a call, with the placeholders `{name}` and `{arguments}`, such
                as `'<function={name}>{arguments}</function>'`. Where calls are optional, a strict tool,
                `"parallel_tool_calls": false` and `allowed_tools` are enforced with it, and refused without.
            processors: The processors that the body may name, such as `{"boost": Boost}` for the entry
                `{"name": "boost", "args": {"amount": 2.0}}` in its `logits_processors`. Each is a class, or
                a function that makes a processor. Nothing is ever imported by name.

        Examples:
            >>> SamplingParams.from_request({"model": "m", "top_k": "50", "seed": None})
            SamplingParams(top_k=50)
        """
        return request_body.read(cls, body, generation_config, dialect, tool_format, processors or {})

    @classmethod
    def from_vllm(cls, params: Any) -> Self:
        """Copies a `vllm.SamplingParams`. A field that is set there and unknown here is refused.

        An entry of its `extra_args` that names a field which vLLM lacks, such as `typical_p`, sets it.
        """
        return cls(**nested_settings.flat_fields(cls, vllm_objects.read(cls, params)))

    @classmethod
    def from_json(cls, text: JsonObject) -> Self:
        """Reads what `to_json` wrote."""
        return cls(**stored.read(cls, text))

    def to_json(self) -> str:
        """The stored form: strict JSON, with a `version` and every field that is not at its default.

        Of processors, it holds only those of `jaxsample.processors`.
        """
        return stored.write(self)

    def children(self) -> list[Self]:
        """The `n` one-row requests. They keep the seed, and count `sample_index` up from this request's.

        With `n > 1`, each gets its own copy of any host processor that has a `clone` method. One that is
        an object without that method is refused.
        """
        if self.n > MAX_CHILDREN:
            raise ParameterError("n", self.n, f"is over the limit of {MAX_CHILDREN}. Ask for fewer outputs.")
        if self.n > 1:
            for processor in self.logits_processors:
                check_fit_for_several(processor)
        return [self._child(index) for index in range(self.n)]

    def _child(self, index: int) -> Self:
        changes: dict[str, Any] = {"n": 1, "sample_index": self.sample_index + index}
        if self.n > 1:
            processors = tuple(map(for_one_output, self.logits_processors))
            # Packing recognises siblings by the identity of their fields, so an unchanged tuple is kept.
            if any(map(operator.is_not, processors, self.logits_processors)):
                changes["logits_processors"] = processors
        return unchecked_clone(self, **changes)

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
    def _sets_max_tokens(self) -> bool:
        return "max_tokens" in vars(self)

    def _check(self) -> None:
        if self.max_tokens == 0 and not scores_prompt(self):
            raise ParameterError("max_tokens", 0, _MAX_TOKENS_RULE)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            rule = f"is over max_tokens={quote(self.max_tokens)}. Raise max_tokens, or set it to None."
            raise ParameterError("min_tokens", self.min_tokens, rule)
        if self.stop and not self.detokenize:
            rule = "needs text to search, but detokenize=False. Use stop_token_ids, or detokenize."
            raise ParameterError("stop", self.stop, rule)
        if self.temperature > 2 and filters_in_use(self)[0] == "temperature":
            raise ParameterError("temperature", self.temperature, _TEMPERATURE_RULE)
        if self.temperature == 0:
            if self.n > 1:
                rule = "would give identical outputs at temperature=0. Use n=1, or raise the temperature."
                raise ParameterError("n", self.n, rule)
            if self.dynatemp_range > 0:
                rule = "has no temperature to move at temperature=0. Set it to 0, or raise the temperature."
                raise ParameterError("dynatemp_range", self.dynatemp_range, rule)
            self._set(**{name: field_default(SamplingParams, name) for name in OFF_WHEN_GREEDY})
        if self.skip_reading_prefix_cache is None:
            self._set(skip_reading_prefix_cache=scores_prompt(self))

    def _non_default(self) -> dict[str, Any]:
        values = super()._non_default()
        if self._sets_max_tokens and "max_tokens" not in values:  # To `rollout`, a stated 16 is no default.
            values["max_tokens"] = self.max_tokens
            values = {name: values[name] for name in self._fields if name in values}
        if self.skip_reading_prefix_cache == scores_prompt(self):
            del values["skip_reading_prefix_cache"]
        return values


def scores_prompt(params: SamplingParams) -> bool:
    """Whether the request asks for any logprobs of its prompt."""
    return params.prompt_logprobs is not None or params.prompt_logprob_token_ids is not None
