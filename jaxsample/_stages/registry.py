"""Every stage, in the order in which they are planned, and what a pin has."""

import weakref

from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._stages.allowed_ids import AllowedIds
from jaxsample._stages.bad_words import BadWords
from jaxsample._stages.custom.user_list import UserProcessors
from jaxsample._stages.dry import DRY
from jaxsample._stages.dynamic_temperature import DynamicTemperature
from jaxsample._stages.epsilon import Epsilon
from jaxsample._stages.eta import Eta
from jaxsample._stages.filter_order import FilterOrder
from jaxsample._stages.frequency_penalty import FrequencyPenalty
from jaxsample._stages.grammar import Grammar
from jaxsample._stages.logit_bias import LogitBias
from jaxsample._stages.logprobs import ListedLogprobs, TopLogprobs
from jaxsample._stages.min_p import MinP
from jaxsample._stages.min_tokens import MinTokens
from jaxsample._stages.mirostat import Mirostat
from jaxsample._stages.no_repeat_ngram import NoRepeatNGram
from jaxsample._stages.penalty_window import PenaltyWindow
from jaxsample._stages.presence_penalty import PresencePenalty
from jaxsample._stages.repetition_detection import RepetitionDetection
from jaxsample._stages.repetition_penalty import RepetitionPenalty
from jaxsample._stages.rollout import ForRollout
from jaxsample._stages.stage import Stage
from jaxsample._stages.stops import Stops
from jaxsample._stages.thinking_budget import ThinkingBudget
from jaxsample._stages.top_a import TopA
from jaxsample._stages.top_k import TopK
from jaxsample._stages.top_n_sigma import TopNSigma
from jaxsample._stages.top_p import TopP
from jaxsample._stages.trace_replay import TraceReplay
from jaxsample._stages.typical import Typical
from jaxsample._stages.watermark import Watermark
from jaxsample._stages.xtc import XTC

# These are fields of `Batch` itself, which users may replace. They come before the others.
BATCH_FILTERS = (MinP, TopK, TopP)

_STAGES: tuple[type[Stage], ...] = (
    # Cuts are made last, in the rows' `filter_order`. They are planned first, so that a row with an invalid
    # setting calls no host function.
    TopNSigma,
    DynamicTemperature,
    Typical,
    Epsilon,
    Eta,
    TopA,
    XTC,
    FilterOrder,
    Grammar,
    Mirostat,
    # Edits are made in this order, after the masks.
    AllowedIds,
    LogitBias,
    MinTokens,
    RepetitionPenalty,
    FrequencyPenalty,
    PresencePenalty,
    PenaltyWindow,
    BadWords,
    NoRepeatNGram,
    DRY,
    UserProcessors,
    ThinkingBudget,
    # These leave the distribution as it is.
    Watermark,
    TraceReplay,
    TopLogprobs,
    ListedLogprobs,
    Stops,
    ForRollout,
    RepetitionDetection,
)
STAGES = {stage.field: stage for stage in _STAGES}

Packed = dict[str, Stage]
"""One row's stages, by field."""


def packed_stages(request: Request) -> Packed:
    """The stages that a request uses."""
    return {stage.field: row for stage in _STAGES if (row := stage.pack(request)) is not None}


def uses_key(request: Request) -> bool:
    """Whether one of a request's stages draws random numbers."""
    rows = (stage.pack(request) for stage in _STAGES if stage.takes_key is not Stage.takes_key)
    return any(row is not None and row.uses_key(request.config.vocab_size) for row in rows)


def has_state(request: Request) -> bool:
    """Whether a request has a state to save."""
    return any(stage.has_state for stage in packed_stages(request).values())


# It is weak, since a config may hold host functions.
_PINNED: weakref.WeakKeyDictionary[SamplerConfig, Packed] = weakref.WeakKeyDictionary()


def pinned_shapes(config: SamplerConfig) -> Packed:
    """One row of each stage in the config's pin. Only its shapes mean anything."""
    if (shapes := _PINNED.get(config)) is None:
        rows = {stage.field: stage.pinned(config) for stage in _STAGES if stage.is_in_pin(config)}
        shapes = _PINNED[config] = {field: row for field, row in rows.items() if row is not None}
    return shapes
