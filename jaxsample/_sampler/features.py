"""Every feature that a request can use, the order of the stages, and what a pin has."""

import functools
from typing import Any

from jaxsample._features.feature import Feature, is_pinned
from jaxsample._features.grammar import GRAMMAR
from jaxsample._features.logprobs import LISTED_LOGPROBS, TOP_LOGPROBS
from jaxsample._features.repetition_detection import REPETITION_DETECTION
from jaxsample._features.stop_strings import STOP_STRINGS
from jaxsample._features.stops import STOPS
from jaxsample._features.trace_replay import TRACE_REPLAY
from jaxsample._features.watermark import WATERMARK
from jaxsample._params.config import SamplerConfig
from jaxsample._processors.allowed_ids import ALLOWED_IDS
from jaxsample._processors.bad_words import BAD_WORDS
from jaxsample._processors.dry import DRY_PENALTY
from jaxsample._processors.dynamic_temperature import DYNAMIC_TEMPERATURE
from jaxsample._processors.epsilon import EPSILON
from jaxsample._processors.eta import ETA
from jaxsample._processors.frequency_penalty import FREQUENCY_PENALTY
from jaxsample._processors.logit_bias import LOGIT_BIAS
from jaxsample._processors.min_tokens import MIN_TOKENS
from jaxsample._processors.mirostat import MIROSTAT
from jaxsample._processors.no_repeat_ngram import NO_REPEAT_NGRAM
from jaxsample._processors.presence_penalty import PRESENCE_PENALTY
from jaxsample._processors.repetition_penalty import REPETITION_PENALTY
from jaxsample._processors.thinking_budget import THINKING_BUDGET
from jaxsample._processors.top_n_sigma import TOP_N_SIGMA
from jaxsample._processors.typical import TYPICAL
from jaxsample._processors.user_list_feature import USER_PROCESSORS
from jaxsample._processors.xtc import EXCLUDE_TOP_CHOICES

# The order in which a row is processed, after the masks and before the temperature and the filters.
STAGES: tuple[Feature, ...] = (
    ALLOWED_IDS,
    LOGIT_BIAS,
    MIN_TOKENS,
    REPETITION_PENALTY,
    FREQUENCY_PENALTY,
    PRESENCE_PENALTY,
    BAD_WORDS,
    NO_REPEAT_NGRAM,
    DRY_PENALTY,
    USER_PROCESSORS,
    THINKING_BUDGET,
)

# The decoding methods that the draw applies, as it does the temperature, min-p, top-k and top-p.
METHODS: tuple[Feature, ...] = (
    TOP_N_SIGMA,
    DYNAMIC_TEMPERATURE,
    TYPICAL,
    EPSILON,
    ETA,
    EXCLUDE_TOP_CHOICES,
    MIROSTAT,
)

_OTHERS: tuple[Feature, ...] = (
    GRAMMAR,
    WATERMARK,
    TRACE_REPLAY,
    TOP_LOGPROBS,
    LISTED_LOGPROBS,
    STOPS,
    STOP_STRINGS,
    REPETITION_DETECTION,
)

FEATURES = {feature.field: feature for feature in (*STAGES, *METHODS, *_OTHERS)}

Packed = dict[str, Any]
"""One row's features, by field."""


@functools.lru_cache(maxsize=32)
def pinned_shapes(config: SamplerConfig) -> Packed:
    """One row of each feature in the config's pin. Only its shapes mean anything."""

    def is_in_pin(feature: Feature) -> bool:
        if feature.in_full_pin and (config.pin is True or is_pinned("all", config)):
            return True
        return feature.pin is None or is_pinned(feature.pin, config) or is_pinned(feature.field, config)

    rows = {field: feature.pinned(config) for field, feature in FEATURES.items() if is_in_pin(feature)}
    return {field: row for field, row in rows.items() if row is not None}
