"""What the model and the server fix for every request."""

import functools
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from jaxsample._core.errors import ParameterError, quote
from jaxsample._params.fields import Bool, Count, Int, Ordered, Positive, Tuple, Word, one_or_many
from jaxsample._params.sampling import IDS_RULE, MAX_CHILDREN, Processor, SamplingParams
from jaxsample._params.static_types import (
    BoolField,
    BoolLike,
    Converted,
    IntField,
    NestedField,
    OneOrManyIdsField,
    OneOrManyStringsField,
)
from jaxsample._params.thinking import ThinkingMarkers
from jaxsample._params.validated import Validated, field, flag, nested, suggestion
from jaxsample._params.watermark import WatermarkConfig

if TYPE_CHECKING:
    from jaxsample._params.static_types import clone_like

MAX_VOCAB_SIZE = 2**20

LogprobsMode = Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]
Implementation = Literal["xla", "native", "pallas"]

_PINNED_FIELDS = {
    name: spec.metadata["pin"] for name, spec in SamplingParams._fields.items() if spec.metadata["pin"]
}
PIN_NAMES = frozenset(
    [
        "all",
        "wide_lists",
        "on_host",
        "structured_outputs",
        *_PINNED_FIELDS,
        *(pin for pin in _PINNED_FIELDS.values() if pin is not True),
    ]
)

_Ids = Annotated[Tuple[Int], AfterValidator(lambda ids: tuple(dict.fromkeys(ids)))]
_Names = Annotated[frozenset[str], BeforeValidator(lambda names: frozenset(_name_list(names)))]
_LIMIT_RULE = "must be an integer from 0."


def _name_list(names: Any) -> list[str]:
    listed = one_or_many(names)
    if names is None or not all(isinstance(name, str) for name in listed):
        raise ValueError("it is not a set of names")
    return listed


class SamplerConfig(Validated):
    """The settings that all requests share. Immutable and hashable, so it can be static under `jit`.

    Attributes:
        vocab_size: The number of token ids, at most 2**20. Logits may be wider. Required.
        eos_token_ids: The tokenizer's EOS id, then any others that end the model's turn.
        max_model_len: The most tokens in a prompt and its output together.
        max_logprobs: The most that `logprobs` and `prompt_logprobs` may ask for; -1 for all.
        logprobs_mode: `"raw_logprobs"`, `"raw_logits"`, `"processed_logprobs"` or `"processed_logits"`.
            Raw values follow only the grammar and `masked_token_ids`.
        masked_token_ids: Ids that no request may generate.
        stream_interval: The fewest tokens between two outputs of a stream.
        pin: True, or the names of some features, to fix the compiled structure whatever requests ask.
            A name is a field of `SamplingParams`, a decoding method such as `"dry"` or `"no_repeat_ngram"`,
            `"penalties"`, `"trace_replay"`, `"on_host"`, `"wide_lists"` or `"all"`. Only a traced `rollout`
            needs `"structured_outputs"`.
        processors: The custom processors, or lists of them, that requests may use under a pin.
        vocab_axis: The mesh axis, or axes, that the vocabulary is sharded over.
        noise: `"jaxsample"`, or `"vllm"` for the tokens that vLLM draws from the same seeds.
        thinking: The model's reasoning markers.
        watermark: The watermark's key and settings.
        max_n: The limit of `n`.
        max_logprob_token_ids: The limit on the length of `logprob_token_ids`.
        max_stop_strings: The limit on the number of stop strings; None for no limit.
        max_list_ids: Under a pin, the room for each list of ids: biases, allowed ids, stop ids.
        max_bad_word_tokens: Under a pin, the room for the tokens of all bad words together.
        max_grammar_work: The limit on the parser items that one row's grammar may use in a step. None
            means 50,000, or 12,500 for a `grammar`.
        implementation: `"xla"`, `"native"` (CPU) or `"pallas"` (GPU). None picks the fastest that can serve
            the call. Tokens never depend on the choice.
        stats: Whether results carry statistics of the distribution that each token was drawn from.
        max_kept: With `stats`, the room for the ids that truncation kept. A larger set is reported by
            its probability, as `Stats.kept_logmass`.

    Raises:
        ParameterError: A field is unknown, or breaks its rule.

    Examples:
        >>> SamplerConfig(vocab_size=49152, eos_token_ids=[2])
        SamplerConfig(vocab_size=49152, eos_token_ids=(2,))
    """

    vocab_size: IntField[Annotated[Positive, Field(le=MAX_VOCAB_SIZE)]] = field(
        f"must be an integer in [1, {MAX_VOCAB_SIZE}]: the number of ids that the tokenizer has."
    )
    eos_token_ids: OneOrManyIdsField[_Ids] = field(IDS_RULE, default=())
    max_model_len: IntField[Annotated[Int, Field(ge=2, lt=2**31)]] = field(
        "must be an integer in [2, 2**31): room for a prompt and its output.", default=8192
    )
    max_logprobs: IntField[Annotated[Int, Field(ge=-1)]] = field(
        f"{_LIMIT_RULE} Use -1 for no limit.", default=20
    )
    logprobs_mode: LogprobsMode = field(
        'must be "raw_logprobs", "raw_logits", "processed_logprobs" or "processed_logits".',
        default="raw_logprobs",
    )
    masked_token_ids: OneOrManyIdsField[_Ids] = field(IDS_RULE, default=())
    stream_interval: IntField[Positive] = field(
        "must be an integer from 1. Use 1 for every token.", default=1
    )
    pin: Converted[Bool | _Names, BoolLike | Iterable[str]] = field(
        "must be True, False or a set of feature names.", default=False
    )
    processors: Converted[
        Tuple[Processor | Tuple[Processor]], Processor | Iterable[Processor | Iterable[Processor]] | None
    ] = field("must be a list of processors, or of lists of processors.", default=())
    vocab_axis: OneOrManyStringsField[Ordered[Word | Annotated[Tuple[Word], Field(min_length=1)]] | None] = (
        field(
            "must be the name of a mesh axis, or a tuple of names. Leave it out if unsharded.", default=None
        )
    )
    noise: Literal["jaxsample", "vllm"] = field('must be "jaxsample" or "vllm".', default="jaxsample")
    thinking: NestedField[Annotated[ThinkingMarkers | None, nested(ThinkingMarkers)]] = field(
        "must be a ThinkingMarkers, or a dict of its arguments.", default=None
    )
    watermark: NestedField[Annotated[WatermarkConfig | None, nested(WatermarkConfig)]] = field(
        "must be a WatermarkConfig, or a dict of its arguments.", default=None, secret=True
    )
    max_n: IntField[Annotated[Positive, Field(le=MAX_CHILDREN)]] = field(
        f"must be an integer in [1, {MAX_CHILDREN}].", default=16384
    )
    max_logprob_token_ids: IntField[Count] = field(_LIMIT_RULE, default=256)
    max_stop_strings: IntField[Count | None] = field(f"{_LIMIT_RULE} Use None for no limit.", default=None)
    max_list_ids: IntField[Positive] = field("must be an integer from 1.", default=1024)
    max_bad_word_tokens: IntField[Positive] = field("must be an integer from 1.", default=2048)
    max_grammar_work: IntField[Positive | None] = field(
        "must be an integer from 1. Leave it out for the default limit.", default=None
    )
    implementation: Implementation | None = field(
        'must be "xla", "native" or "pallas". Leave it out for the fastest.', default=None
    )
    stats: BoolField[Bool] = flag(default=False)
    max_kept: IntField[Positive | None] = field(
        "must be an integer from 1. Leave it out to record no kept ids.", default=None
    )

    if TYPE_CHECKING:

        @clone_like(lambda: _ConfigChanges)
        def clone(self) -> None: ...  # type: ignore[override]

    @functools.cached_property
    def _masked(self) -> frozenset[int]:
        return frozenset(self.masked_token_ids)

    def _comparable(self, name: str) -> Any:
        if name != "processors":
            return getattr(self, name)
        # A processor may hold arrays, which neither hash nor compare to one bool.
        return tuple(
            tuple(map(id, item)) if isinstance(item, tuple) else id(item) for item in self.processors
        )

    def _check(self) -> None:
        if isinstance(self.pin, frozenset):
            for name in sorted(self.pin - PIN_NAMES):
                raise ParameterError("pin", name, f"is no feature. {suggestion(name, PIN_NAMES)}")
        check_ids("eos_token_ids", self.eos_token_ids, self.vocab_size)
        check_ids("masked_token_ids", self.masked_token_ids, self.vocab_size)
        if len(self.masked_token_ids) == self.vocab_size:
            raise ParameterError("masked_token_ids", self.masked_token_ids, "masks every token. Leave some.")
        if self.thinking is not None:
            check_ids("thinking", self.thinking.start + self.thinking.forced_end, self.vocab_size)
        if self.max_kept is not None and not self.stats:
            raise ParameterError("max_kept", self.max_kept, "needs stats=True. Set that, or leave it out.")


if TYPE_CHECKING:

    class _ConfigChanges(SamplerConfig):
        """The arguments of `clone`, where no field is required."""

        vocab_size: IntField[int] = field("", default=None)


def check_config(config: object) -> None:
    """Refuses an argument that is no config. It may hold a secret, so it is not shown."""
    if not isinstance(config, SamplerConfig):
        raise ParameterError("config", ..., "is not a SamplerConfig. Pass SamplerConfig(vocab_size=...).")


def check_ids(name: str, ids: Collection[int] | None, vocab_size: int, *, lowest: int = 0) -> None:
    """Refuses, by `name`, ids that the vocabulary does not have."""
    if ids and (min(ids) < lowest or max(ids) >= vocab_size):
        outside = min(ids) if min(ids) < lowest else max(ids)
        rule = (
            f"holds the id {quote(outside)}, outside [{lowest}, {vocab_size}). "
            "Use ids of this model's tokenizer."
        )
        raise ParameterError(name, ids, rule)
