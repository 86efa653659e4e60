"""An exact, fast and reproducible LLM token sampler for JAX."""

from jaxsample import processors, reference
from jaxsample._draw.distinct import draw_distinct
from jaxsample._draw.draw import draw
from jaxsample._draw.keys import request_key
from jaxsample._draw.processor_state import ProcessorState
from jaxsample._draw.result import Logprobs, Result
from jaxsample._draw.seam import Stats
from jaxsample._draw.status import Status
from jaxsample._generation.beam_search import beam_search
from jaxsample._generation.generate import generate
from jaxsample._generation.model import Model
from jaxsample._params.beam import BeamSearchParams
from jaxsample._params.config import SamplerConfig
from jaxsample._params.errors import ParameterError
from jaxsample._params.repetition import RepetitionDetectionParams
from jaxsample._params.sampling import RequestOutputKind, SamplingParams, SamplingType
from jaxsample._params.structured import StructuredOutputsParams
from jaxsample._params.thinking import ThinkingMarkers
from jaxsample._params.watermark import WatermarkConfig
from jaxsample._pool.output import StartedOutput
from jaxsample._pool.pending import PendingStep
from jaxsample._pool.pool import RequestPool
from jaxsample._pool.warm_up import warm_up
from jaxsample._processors.chain import chain
from jaxsample._processors.on_host import on_host
from jaxsample._processors.stateful import StatefulProcessor
from jaxsample._sampler.batch import Batch
from jaxsample._sampler.compile import compile_params
from jaxsample._sampler.prompt_scores import ScoredPrompt, score_prompt
from jaxsample._sampler.sample import process, sample
from jaxsample._serving.state import State, admit, init_state, release
from jaxsample._serving.step import step
from jaxsample._serving.verify import verify
from jaxsample._text.detector import WatermarkDetection, detect_watermark
from jaxsample._text.logprobs import FlatLogprobs, Logprob
from jaxsample._text.masks import grammar_mask
from jaxsample._text.outputs import CompletionOutput, RequestOutput
from jaxsample._text.stream import RequestStream
from jaxsample._text.tokenizer import Tokenizer, load_tokenizer
from jaxsample._tokens import Tokens
from jaxsample._training.rollout import Rollout, rollout
from jaxsample._training.scores import entropy, log_prob, log_prob_from_hidden

__all__ = [
    "Batch",
    "BeamSearchParams",
    "CompletionOutput",
    "FlatLogprobs",
    "Logprob",
    "Logprobs",
    "Model",
    "ParameterError",
    "PendingStep",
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
    "compile_params",
    "detect_watermark",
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
    "step",
    "verify",
    "warm_up",
]
