"""The built-in processors. Each is a pytree, called as `f(prompt, output, logits)` on one row `[V]`."""

from jaxsample._processors.allowed_ids import AllowedIds
from jaxsample._processors.bad_words import BadWords
from jaxsample._processors.dry import DRY
from jaxsample._processors.dynamic_temperature import DynamicTemperature
from jaxsample._processors.epsilon import Epsilon
from jaxsample._processors.eta import Eta
from jaxsample._processors.filters import MinP, Temperature, TopK, TopP
from jaxsample._processors.frequency_penalty import FrequencyPenalty
from jaxsample._processors.grammar_mask import GrammarMask
from jaxsample._processors.logit_bias import LogitBias
from jaxsample._processors.min_tokens import MinTokens
from jaxsample._processors.mirostat import Mirostat
from jaxsample._processors.no_repeat_ngram import NoRepeatNGram
from jaxsample._processors.presence_penalty import PresencePenalty
from jaxsample._processors.repetition_penalty import RepetitionPenalty
from jaxsample._processors.thinking_budget import ThinkingBudget
from jaxsample._processors.top_n_sigma import TopNSigma
from jaxsample._processors.typical import Typical
from jaxsample._processors.xtc import XTC

__all__ = [
    "DRY",
    "XTC",
    "AllowedIds",
    "BadWords",
    "DynamicTemperature",
    "Epsilon",
    "Eta",
    "FrequencyPenalty",
    "GrammarMask",
    "LogitBias",
    "MinP",
    "MinTokens",
    "Mirostat",
    "NoRepeatNGram",
    "PresencePenalty",
    "RepetitionPenalty",
    "Temperature",
    "ThinkingBudget",
    "TopK",
    "TopNSigma",
    "TopP",
    "Typical",
]
