"""The other samplers, each with its best settings. A function of the cache folder fetches and loads each."""

import subprocess
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import jax

from benchmarks.peers import jax_stacks, llama_cpp, transformers, vllm

JAX_PEERS = {
    "tpu-inference": jax_stacks.tpu_inference,
    "MaxText": jax_stacks.maxtext,
    "Tunix": jax_stacks.tunix,
}
PEERS = {"llama.cpp": llama_cpp.load, "vLLM-torch": vllm.pytorch, "vLLM-Triton": vllm.triton} | JAX_PEERS
METHOD_PEERS = {"llama.cpp": llama_cpp.load, "transformers": transformers.load}
BACKENDS = {
    "transformers": ("cpu", "gpu"),
    "llama.cpp": ("cpu",),
    "vLLM-torch": ("cpu", "gpu"),
    "vLLM-Triton": ("gpu",),
}


def load_peers(
    names: Collection[str], cache: Path, loaders: Mapping[str, Callable[[Path], Any]] = PEERS
) -> tuple[dict[str, Any], dict[str, str]]:
    """The peers that are ready, and the reason why each of the others is skipped."""
    peers, skipped = {}, {}
    backend = jax.default_backend()
    for name in names:
        if name in BACKENDS and backend not in BACKENDS[name]:
            skipped[name] = f"it is not measured on a {backend.upper()}"
            continue
        try:
            peers[name] = loaders[name](cache)
        except (OSError, ImportError, subprocess.CalledProcessError) as error:
            skipped[name] = str(error)
    return peers, skipped
