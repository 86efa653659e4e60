"""Other stacks' samplers, for the report and the benchmark. Settings are static, and what is off is left out.

Only the files that hold a sampler are run, since importing a whole stack needs its pins, or claims the chip.
Each function here takes `find`, which gives the path of such a file from its name in `FILES`.
"""

import builtins
import importlib
import math
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax

import jaxsample as js

Find = Callable[[str], Path]
JaxDraw = Callable[[jax.Array, jax.Array, js.SamplingParams], jax.Array]
"""`draw(logits, key, params)` gives the tokens for float32 logits. No stack in JAX has min-p."""
Tensor = Any
Prepare = Callable[[js.SamplingParams, Tensor], Callable[[Tensor], Tensor]]
"""`prepare(params, example)` gives a draw in PyTorch, for logits that are like the example."""

FILES = {
    "binary_search": "tpu_inference/layers/common/binary_search.py",
    "inference_utils": "maxtext/inference/inference_utils.py",
    "sampler": "tunix/generate/sampler.py",
    "topk_topp_sampler": "vllm/v1/sample/ops/topk_topp_sampler.py",
    "topk_topp_triton": "vllm/v1/sample/ops/topk_topp_triton.py",
    "gumbel": "vllm/v1/worker/gpu/sample/gumbel.py",
    "min_p": "vllm/v1/worker/gpu/sample/min_p.py",
    "draft_logits": "vllm/v1/worker/gpu/spec_decode/draft_logits.py",
}
_REAL_IMPORTS = {"jax", "numpy", "torch", *sys.stdlib_module_names}


def tpu_inference(find: Find) -> JaxDraw:
    module = _load(find("binary_search"))

    def draw(logits: jax.Array, key: jax.Array, params: js.SamplingParams) -> jax.Array:
        if params.temperature == 0:
            return logits.argmax(-1)
        logits /= params.temperature
        if params.top_k > 0:
            logits = module.topk_mask(logits, params.top_k, -1e12)
        if params.top_p < 1:
            logits = module.topp_mask(logits, params.top_p, -1e12)
        return jax.random.categorical(key, logits)

    return draw


def maxtext(find: Find) -> JaxDraw:
    module = _load(find("inference_utils"))
    algorithms = [["weighted", "nucleus"], ["topk", "composite"]]

    def draw(logits: jax.Array, key: jax.Array, params: js.SamplingParams) -> jax.Array:
        if params.temperature == 0:
            return module.sampling(logits, key, "greedy")
        # MaxText would truncate before it applies the temperature, and so keep other tokens.
        algorithm = algorithms[params.top_k > 0][params.top_p < 1]
        return module.sampling(logits / params.temperature, key, algorithm, params.top_k, params.top_p)

    return draw


def tunix(find: Find) -> JaxDraw:
    module = _load(find("sampler"))

    def draw(logits: jax.Array, key: jax.Array, params: js.SamplingParams) -> jax.Array:
        if params.temperature == 0:
            return module.sample_best(logits[:, None])[0]
        return module.sample_top_p(logits[:, None], key, params.temperature, params.top_p, params.top_k)[0]

    return draw


def vllm_pytorch(find: Find) -> Prepare:
    """vLLM's PyTorch path. It masks in place, so, as in vLLM, it works on a copy."""
    torch = importlib.import_module("torch")
    truncate = _load(find("topk_topp_sampler")).apply_top_k_top_p_pytorch

    def prepare(params: js.SamplingParams, example: Tensor) -> Callable[[Tensor], Tensor]:
        top_k = _per_row(example, params.top_k, torch.int32) if params.top_k > 0 else None
        top_p = _per_row(example, params.top_p, torch.float32) if params.top_p < 1 else None

        def draw(logits: Tensor) -> Tensor:
            if params.temperature == 0:
                return logits.argmax(-1)
            logits = logits.float() / params.temperature
            if params.min_p:
                least = logits.amax(-1, keepdim=True) + math.log(params.min_p)
                logits.masked_fill_(logits < least, -math.inf)
            probabilities = truncate(logits, top_k, top_p, allow_cpu_sync=not logits.is_cuda).softmax(-1)
            return probabilities.div_(torch.empty_like(probabilities).exponential_()).argmax(-1)

        return draw

    return prepare


def vllm_triton(find: Find) -> Prepare:
    """vLLM's Triton kernels, which also mask a copy."""
    torch, triton = importlib.import_module("torch"), importlib.import_module("triton")
    provided = {"triton": triton, "tl": triton.language, "current_platform.is_rocm.return_value": False}
    provided["draft_logits_row"] = _load(find("draft_logits"), **provided).draft_logits_row
    gumbel = _load(find("gumbel"), **provided)
    apply_min_p = _load(find("min_p"), **provided).apply_min_p
    truncate = _load(find("topk_topp_triton"), **provided).apply_top_k_top_p_triton

    def prepare(params: js.SamplingParams, example: Tensor) -> Callable[[Tensor], Tensor]:
        temperature = _per_row(example, params.temperature, torch.float32)
        min_p = _per_row(example, params.min_p, torch.float32)
        top_k = _per_row(example, params.top_k, torch.int32) if params.top_k > 0 else None
        top_p = _per_row(example, params.top_p, torch.float32) if params.top_p < 1 else None
        position = _per_row(example, 0, torch.int64)
        seed = torch.arange(len(example), device=example.device)
        slot = seed.int()
        masks = params.min_p > 0 or params.top_k > 0 or params.top_p < 1

        def draw(logits: Tensor) -> Tensor:
            if masks:  # Otherwise the draw's own kernel applies the temperature, with no copy.
                logits = logits.to(torch.float32, copy=True)
                if params.temperature != 1:
                    gumbel.apply_temperature(logits, slot, temperature)
                if params.min_p:
                    apply_min_p(logits, slot, min_p)
                logits = truncate(logits, top_k, top_p)
            return gumbel.gumbel_sample(
                logits, slot, temperature, seed, position, apply_temperature=not masks, is_drafting=False
            )

        return draw

    return prepare


def _per_row(logits: Tensor, value: float, dtype: object) -> Tensor:
    return logits.new_full(logits.shape[:1], value, dtype=dtype)


def _load(path: Path, **provided: Any) -> Any:
    """Runs one file. What it imports from the rest of its stack comes from `provided`, or is a mock."""

    def import_or_mock(module: str, *args: Any) -> Any:
        if module.partition(".")[0] in _REAL_IMPORTS:
            return builtins.__import__(module, *args)
        return mock.MagicMock(**provided)

    module = types.ModuleType(f"peer_{path.stem}")
    vars(module).update(__file__=str(path), __builtins__=vars(builtins) | {"__import__": import_or_mock})
    sys.modules[module.__name__] = module
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module
