"""The names that pickles of parameters and configs use.

A new pickle names only public objects, so the modules behind them are free to move. Releases 0.1 and 0.2
wrote the private modules of their day, and one table leads from each of those to today's object.
"""

import contextlib
import sys
import types
from typing import Any

from jaxsample._core.errors import ParameterError
from jaxsample._params.frozen import FrozenDict, FrozenList
from jaxsample._stages.custom.chain import chain
from jaxsample._stages.custom.functions import Chain

# What users pickle, and what those objects can hold, apart from the built-in processors.
_HELD = """
    BeamSearchParams MovedRequest ParameterError RepetitionDetectionParams RequestOutputKind SamplerConfig
    SamplingParams SamplingType StatefulProcessor StructuredOutputsParams ThinkingMarkers Tokens
    WatermarkConfig chain on_host
""".split()  # noqa: SIM905

# The modules of the two releases, and the names in each. All their exports are here, since a user's processor
# or `extra_args` may hold any of them.
_RELEASED = {
    "_draw.distinct": "draw_distinct",
    "_draw.draw": "draw",
    "_draw.keys": "request_key",
    "_draw.processor_state": "ProcessorState",
    "_draw.result": "Logprobs Result",
    "_draw.seam": "Stats",
    "_draw.status": "Status",
    "_generation.beam_search": "beam_search",
    "_generation.generate": "generate",
    "_generation.model": "Model",
    "_params.beam": "BeamSearchParams",
    "_params.config": "SamplerConfig",
    "_params.errors": "ParameterError",
    "_params.frozen": "FrozenDict FrozenList",
    "_params.repetition": "RepetitionDetectionParams",
    "_params.sampling": "RequestOutputKind SamplingParams SamplingType",
    "_params.structured": "StructuredOutputsParams",
    "_params.thinking": "ThinkingMarkers",
    "_params.watermark": "WatermarkConfig",
    "_pool.output": "StartedOutput",
    "_pool.pending": "PendingStep",
    "_pool.pool": "RequestPool",
    "_pool.warm_up": "warm_up",
    "_processors.allowed_ids": "AllowedIds",
    "_processors.bad_words": "BadWords",
    "_processors.chain": "chain",
    "_processors.dry": "DRY",
    "_processors.dynamic_temperature": "DynamicTemperature",
    "_processors.epsilon": "Epsilon",
    "_processors.eta": "Eta",
    "_processors.filters": "MinP Temperature TopK TopP",
    "_processors.frequency_penalty": "FrequencyPenalty",
    "_processors.functions": "Chain Function _Static chain",
    "_processors.grammar_mask": "GrammarMask",
    "_processors.logit_bias": "LogitBias",
    "_processors.min_tokens": "MinTokens",
    "_processors.mirostat": "Mirostat",
    "_processors.no_repeat_ngram": "NoRepeatNGram",
    "_processors.on_host": "on_host",
    "_processors.presence_penalty": "PresencePenalty",
    "_processors.repetition_penalty": "RepetitionPenalty",
    "_processors.stateful": "Stateful StatefulProcessor",
    "_processors.thinking_budget": "ThinkingBudget",
    "_processors.top_n_sigma": "TopNSigma",
    "_processors.typical": "Typical",
    "_processors.xtc": "XTC",
    "_race.draw": "Logprobs Result draw",
    "_race.keys": "request_key",
    "_race.status": "Status",
    "_sampler.batch": "Batch",
    "_sampler.compile": "compile_params",
    "_sampler.prompt_scores": "ScoredPrompt score_prompt",
    "_sampler.sample": "process sample",
    "_serving.state": "State admit init_state release",
    "_serving.step": "step",
    "_serving.verify": "verify",
    "_serving.warm_up": "warm_up",
    "_text.detector": "WatermarkDetection detect_watermark",
    "_text.logprobs": "FlatLogprobs Logprob",
    "_text.masks": "grammar_mask",
    "_text.outputs": "CompletionOutput RequestOutput",
    "_text.stream": "RequestStream",
    "_text.tokenizer": "Tokenizer load_tokenizer",
    "_tokens": "Tokens",
    "_training.rollout": "Rollout rollout",
    "_training.scores": "entropy log_prob log_prob_from_hidden",
}


class _ReleasedWrapper:
    """Opens one of the layers that the releases put around a user's processor in a chain."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.processor = _unwrapped(state["call"] if "call" in state else state["processor"])


def _unwrapped(part: Any) -> Any:
    return part.processor if isinstance(part, _ReleasedWrapper) else part


class _ReleasedChain(Chain):
    """Opens a chain of the releases, and then turns into what `chain` makes of the same processors.

    Release 0.1 took some processors that `chain` refuses. Such a pickle opens too, and its use is refused.
    """

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.processors = list(map(_unwrapped, state["transforms"]))
        with contextlib.suppress(ParameterError):
            self.__dict__ = vars(chain(*self.processors))
            self.__class__ = Chain  # type: ignore[assignment]

    def __getattr__(self, name: str) -> Any:
        if name not in Chain.__dataclass_fields__:
            raise AttributeError(name)
        return getattr(chain(*self.processors), name)

    def __repr__(self) -> str:
        return f"chain({', '.join(map(repr, self.processors))})"


_NEVER_PUBLIC = {
    "Chain": _ReleasedChain,
    "FrozenDict": FrozenDict,
    "FrozenList": FrozenList,
    "Function": _ReleasedWrapper,
    "Stateful": _ReleasedWrapper,
    "_Static": _ReleasedWrapper,
}


def install(package: types.ModuleType) -> None:
    """Gives the package's objects their public names, and lets the released names lead to them."""
    for module, names in ((package, _HELD), (package.processors, package.processors.__all__)):
        for name in names:
            getattr(module, name).__module__ = module.__name__

    today = vars(package) | vars(package.processors) | _NEVER_PUBLIC
    for path, listed in _RELEASED.items():
        _module(path.partition(".")[0])  # Python imports a module's parent first.
        for name in listed.split():
            vars(_module(path)).setdefault(name, today[name])


def _module(path: str) -> types.ModuleType:
    """Today's module at that path in the package, or else an empty one in its place."""
    name = f"jaxsample.{path}"
    return sys.modules.setdefault(name, types.ModuleType(name))
