"""The logits processors of transformers, in its own order, and then the draw that its `generate` makes."""

import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxsample as js
from benchmarks.peers.sources import pip
from benchmarks.peers.vllm import Draw, Tensor, as_peer, import_torch
from benchmarks.timing import Contestant, MethodPeer

PACKAGE = "transformers==5.27.1"
LACKS = ("dry_multiplier", "top_n_sigma", "dynatemp_range", "xtc_probability", "mirostat", "top_a")


def import_processors(cache: Path) -> Any:
    """The processors of the environment's transformers, or else of one that is installed in the cache."""
    sys.path.append(str(cache / "transformers"))
    if not importlib.util.find_spec("transformers"):
        pip("install", "--target", cache / "transformers", PACKAGE)
        importlib.invalidate_caches()
    return importlib.import_module("transformers.generation.logits_process")


def load(cache: Path) -> MethodPeer:
    torch = import_torch(cache)
    module = import_processors(cache)

    def enter(
        params: js.SamplingParams,
        buffers: Sequence[jax.Array],
        graph: bool,
        histories: np.ndarray | None = None,
    ) -> Contestant | None:
        if any(getattr(params, name) for name in LACKS):
            return None
        stages = [
            (params.no_repeat_ngram_size, 0, module.NoRepeatNGramLogitsProcessor),
            (params.temperature, 1, module.TemperatureLogitsWarper),
            (params.top_k, 0, module.TopKLogitsWarper),
            (params.top_p, 1, module.TopPLogitsWarper),
            (params.min_p, 0, module.MinPLogitsWarper),
            (params.typical_p, 1, module.TypicalLogitsWarper),
            (params.epsilon_cutoff, 0, module.EpsilonLogitsWarper),
            (params.eta_cutoff, 0, module.EtaLogitsWarper),
        ]
        processors = module.LogitsProcessorList(make(value) for value, off, make in stages if value != off)
        ids = torch.as_tensor(
            [] if histories is None else histories, device=torch.from_dlpack(buffers[0]).device
        )

        def draw(logits: Tensor) -> Tensor:
            return torch.multinomial(processors(ids, logits).softmax(-1), 1)[:, 0]

        def prepare(*_: object) -> Draw:
            return draw

        return as_peer(torch, prepare)(params, buffers, graph)

    return enter
