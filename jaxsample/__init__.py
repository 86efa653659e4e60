"""An exact, fast and reproducible LLM token sampler for JAX."""

import sys

from jaxsample import _pickles, processors, reference
from jaxsample._core.errors import ParameterError
from jaxsample._core.keys import request_key
from jaxsample._core.processor_state import ProcessorState
from jaxsample._core.result import Logprobs, Result, Stats
from jaxsample._core.status import Status
from jaxsample._core.tokens import Tokens
from jaxsample._core.version import __version__ as __version__
from jaxsample._generation.beam_search import beam_search
from jaxsample._generation.check import check_model
from jaxsample._generation.generate import generate
from jaxsample._generation.model import Model
from jaxsample._params.beam import BeamSearchParams
from jaxsample._params.config import SamplerConfig
from jaxsample._params.repetition import RepetitionDetectionParams
from jaxsample._params.sampling import RequestOutputKind, SamplingParams, SamplingType
from jaxsample._params.structured import StructuredOutputsParams
from jaxsample._params.thinking import ThinkingMarkers
from jaxsample._params.watermark import WatermarkConfig
from jaxsample._pool.metrics import PoolMetrics
from jaxsample._pool.moving import MovedRequest
from jaxsample._pool.output import StartedOutput
from jaxsample._pool.pending import PendingStep
from jaxsample._pool.pool import RequestPool
from jaxsample._pool.warm_up import warm_up
from jaxsample._sampler.batch import Batch
from jaxsample._sampler.compile import compile_params
from jaxsample._sampler.distinct import draw_distinct
from jaxsample._sampler.draw import draw
from jaxsample._sampler.prompt_scores import ScoredPrompt, score_prompt
from jaxsample._sampler.sample import process, sample
from jaxsample._slots.draft import draft
from jaxsample._slots.several_steps import decode
from jaxsample._slots.state import State, admit, init_state, release
from jaxsample._slots.step import step
from jaxsample._slots.verify import verify
from jaxsample._stages.custom.chain import chain
from jaxsample._stages.custom.on_host import on_host
from jaxsample._stages.custom.stateful import StatefulProcessor
from jaxsample._streams.logprobs import FlatLogprobs, Logprob
from jaxsample._streams.masks import grammar_mask
from jaxsample._streams.outputs import CompletionOutput, RequestOutput
from jaxsample._streams.stream import RequestStream
from jaxsample._tokenizer.tokenizer import Tokenizer, load_tokenizer
from jaxsample._training.rollout import Rollout, rollout
from jaxsample._training.scores import Scores, entropy, log_prob, log_prob_from_hidden, scores_from_hidden
from jaxsample._watermark_detection import WatermarkDetection, detect_watermark

_pickles.install(sys.modules[__name__])

__all__ = [
    "Batch",
    "BeamSearchParams",
    "CompletionOutput",
    "FlatLogprobs",
    "Logprob",
    "Logprobs",
    "Model",
    "MovedRequest",
    "ParameterError",
    "PendingStep",
    "PoolMetrics",
    "ProcessorState",
    "RepetitionDetectionParams",
    "RequestOutput",
    "RequestOutputKind",
    "RequestPool",
    "RequestStream",
    "Result",
    "Rollout",
    "SamplerConfig",
    "SamplingParams",
    "SamplingType",
    "ScoredPrompt",
    "Scores",
    "StartedOutput",
    "State",
    "StatefulProcessor",
    "Stats",
    "Status",
    "StructuredOutputsParams",
    "ThinkingMarkers",
    "Tokenizer",
    "Tokens",
    "WatermarkConfig",
    "WatermarkDetection",
    "admit",
    "beam_search",
    "chain",
    "check_model",
    "compile_params",
    "decode",
    "detect_watermark",
    "draft",
    "draw",
    "draw_distinct",
    "entropy",
    "generate",
    "grammar_mask",
    "init_state",
    "load_tokenizer",
    "log_prob",
    "log_prob_from_hidden",
    "on_host",
    "process",
    "processors",
    "reference",
    "release",
    "request_key",
    "rollout",
    "sample",
    "score_prompt",
    "scores_from_hidden",
    "step",
    "verify",
    "warm_up",
]
