"""vLLM's PyTorch path and its Triton kernels, as contestants.

Its C++ kernel for x86 is not here, since its wheel on PyPI does not hold it.
"""

import functools
import importlib.util
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax

import jaxsample as js
from benchmarks.peers.sources import pip, source
from benchmarks.timing import GRAPH_CALLS, Contestant, Peer
from jaxsample._self_test import peers
from jaxsample._self_test.peers import Tensor

TORCH = "torch==2.13.0"

Draw = Callable[[Tensor], Tensor]


def import_torch(cache: Path) -> Any:
    """The environment's PyTorch, or else one that is installed in the cache."""
    sys.path.append(str(cache / "torch"))
    if not importlib.util.find_spec("torch"):
        pip("install", "--target", cache / "torch", TORCH)
        importlib.invalidate_caches()
    return importlib.import_module("torch")


def as_peer(torch: Any, prepare: peers.Prepare) -> Peer:
    def enter(params: js.SamplingParams, buffers: Sequence[jax.Array], graph: bool) -> Contestant:
        tensors = [torch.from_dlpack(buffer) for buffer in buffers]
        first = tensors[0]
        draw = prepare(params, first)
        if not first.is_cuda:
            return Contestant(lambda i: draw(tensors[i]), len(tensors), wait=lambda tokens: None)

        def wait(tokens: Tensor) -> None:
            torch.cuda.synchronize()

        start = time.perf_counter()
        wait(draw(first))
        if not graph:
            seconds = time.perf_counter() - start
            return Contestant(lambda i: draw(tensors[i]), len(tensors), wait=wait, compile_seconds=seconds)
        recording = torch.cuda.CUDAGraph()
        with torch.cuda.graph(recording, capture_error_mode="thread_local"):
            results = [draw(tensor) for tensor in tensors[:GRAPH_CALLS]]

        def replay(i: int, keep_alive: Any = (draw, tensors)) -> Tensor:
            recording.replay()
            return results[0]

        return Contestant(replay, 1, wait=wait, joined=len(results))

    return enter


def pytorch(cache: Path) -> Peer:
    return as_peer(import_torch(cache), peers.vllm_pytorch(functools.partial(source, cache)))


def triton(cache: Path) -> Peer:
    return as_peer(import_torch(cache), peers.vllm_triton(functools.partial(source, cache)))
