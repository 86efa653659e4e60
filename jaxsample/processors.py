"""The built-in processors. Each is a pytree, called as `f(prompt, output, logits)` on one row `[V]`."""

from jaxsample._params import processor_json as _processor_json
from jaxsample._stages.allowed_ids import AllowedIds
from jaxsample._stages.bad_words import BadWords
from jaxsample._stages.dry import DRY
from jaxsample._stages.dynamic_temperature import DynamicTemperature
from jaxsample._stages.epsilon import Epsilon
from jaxsample._stages.eta import Eta
from jaxsample._stages.frequency_penalty import FrequencyPenalty
from jaxsample._stages.grammar_mask import GrammarMask
from jaxsample._stages.logit_bias import LogitBias
from jaxsample._stages.min_p import MinP
from jaxsample._stages.min_tokens import MinTokens
from jaxsample._stages.mirostat import Mirostat
from jaxsample._stages.no_repeat_ngram import NoRepeatNGram
from jaxsample._stages.presence_penalty import PresencePenalty
from jaxsample._stages.repetition_penalty import RepetitionPenalty
from jaxsample._stages.temperature import Temperature
from jaxsample._stages.thinking_budget import ThinkingBudget
from jaxsample._stages.top_a import TopA
from jaxsample._stages.top_k import TopK
from jaxsample._stages.top_n_sigma import TopNSigma
from jaxsample._stages.top_p import TopP
from jaxsample._stages.typical import Typical
from jaxsample._stages.xtc import XTC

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
    "TopA",
    "TopK",
    "TopNSigma",
    "TopP",
    "Typical",
]

_processor_json.BUILT_IN.update({name: globals()[name] for name in __all__})
