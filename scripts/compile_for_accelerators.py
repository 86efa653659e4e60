"""Compiles the sampler for TPU or H100 with neither at hand, and reports what the compiler made of it.

libtpu looks for a cloud metadata server, so this runs only in an empty network namespace:

    pip install . "jax[tpu]"
    unshare -rn python scripts/compile_for_accelerators.py v5e v6e v7x

    pip install . jax==0.11.2 jax-cuda13-plugin==0.11.2 jax-cuda13-pjrt==0.11.2 nvidia-cuda-nvcc absl-py
    unshare -rn python scripts/compile_for_accelerators.py h100

Nothing is run. It exits with 1 if a product reaches a sum without its guard, if a random draw shows no guard,
or if a program is over its limits. docs/accelerators.md explains the counts.
"""

import argparse
import collections
import contextlib
import itertools
import math
import os
import re
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

if [name for _, name in socket.if_nameindex()] != ["lo"]:
    sys.exit("Run this under `unshare -rn`, where it has no network.")
os.environ.update(
    JAX_PLATFORMS="cpu",
    TPU_SKIP_MDS_QUERY="1",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_WORKER_ID="0",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
    ALLOW_MULTIPLE_LIBTPU_LOAD="1",
    MOSAIC_GPU_DUMP_PTX="1",
    XLA_FLAGS="--xla_gpu_enable_cub_radix_sort=false",  # That sort asks a real card for its scratch size.
)

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.topologies import get_topology_desc

import jaxsample as js

ROWS, VOCAB_SIZE, DRAFTS, SHARDS = 256, 131072, 3, 4
TPUS = {"v5e": "v5e:2x2", "v6e": "v6e:2x2", "v7x": "tpu7x:2x2x1"}
H100 = """platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" gpu_device_info {
    cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
    core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
    threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
    thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
    block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
    registers_per_block_limit: 65536 registers_per_core_limit: 65536
    shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
    l2_cache_size: 52428800 device_memory_size: 84942979072 memory_bandwidth: 3352320000000
    driver_version: "13.0.0" runtime_version: "13.0.0" }"""
REQUESTS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "temperature": {"temperature": 0.8},
    "top_k": {"top_k": 50},
    "top_k+top_p": {"top_k": 50, "top_p": 0.9},
    "top_p": {"top_p": 0.9},
    "typical": {"typical_p": 0.9},
}
INSTRUCTION = re.compile(
    r"^\s*(?:ROOT )?%(\S+) = \(?(\w+)\[([\d,]*)\].*?[ )]([a-z-]+)\((%[^)]*)?\)(.*)", re.M
)

# Every other step of a GPU program launches a kernel, a copy or a collective.
NOT_KERNELS = "While|Conditional|Sequential|CommandBuffer|AsyncStart|AsyncDone"
# The most that a program may have on one H100. One with the Pallas kernel may also have no loop or branch.
LIMITS: dict[tuple[str, str], dict[str, int]] = {
    ("pallas", "draw"): {"kernels": 6, "copies": 0},
    ("pallas", "step"): {"kernels": 100, "copies": 1},
    ("xla", "step"): {"kernels": 150, "loops": 5, "branches": 7, "temporary": 2},
}

Program = tuple[Callable[..., Any], tuple[int, ...], tuple[Any, ...]]


def programs(vocab_axis: str | None, implementation: str) -> Iterator[tuple[str, Program]]:
    """Functions of the logits and other arguments, each with the logits' shape and those arguments."""
    options = {"vocab_axis": vocab_axis, "implementation": implementation}
    config, shape = js.SamplerConfig(vocab_size=VOCAB_SIZE, **options), (ROWS, VOCAB_SIZE)
    tokens = js.Tokens.from_lists([[1]] * ROWS, capacity=128)

    def batch(name: str) -> js.Batch:
        return js.compile_params([js.SamplingParams(seed=0, **REQUESTS[name])] * ROWS, config)

    def draw(logits: jax.Array, key: jax.Array, settings: dict[str, jax.Array]) -> js.Result:
        return js.draw(key, logits, **settings, **options)

    settings = {name: np.zeros(ROWS, np.float32) for name in ("temperature", "min_p", "top_p")}
    yield "draw", (draw, shape, (np.zeros(2, np.uint32), settings | {"top_k": np.zeros(ROWS, np.int32)}))
    for name in REQUESTS:
        yield name, (js.sample, shape, (batch(name), tokens, tokens))
    state = js.init_state(config.clone(pin=True), ROWS)
    yield "step", (lambda logits, state: js.step(state, logits), shape, (state,))
    rows, drafts = (ROWS, DRAFTS + 1, VOCAB_SIZE), np.zeros((ROWS, DRAFTS), np.int32)
    yield "verify", (js.verify, rows, (drafts, batch("temperature"), tokens, tokens))


def mesh_of(target: str, shards: int) -> jax.sharding.Mesh:
    if target == "h100":
        topology = get_topology_desc(platform="cuda", target_config=H100, topology=f"1x1x{shards}")
    else:
        topology = get_topology_desc(TPUS[target], "tpu")
    return jax.sharding.Mesh(np.array(topology.devices[:shards]), ("vocab",))


def lower_for(target: str, shards: int, dtype: str, name: str, program: Program) -> jax.stages.Lowered:
    mesh = mesh_of(target, shards)
    function, shape, args = program

    def placed(shape: tuple[int, ...], dtype: Any, *spec: str | None) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P(*spec)))

    logits = placed(shape, dtype, *[None] * (len(shape) - 1), "vocab" if shards > 1 else None)
    args = jax.tree.map(lambda leaf: placed(leaf.shape, leaf.dtype), args)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(function, donate_argnums=1 if name == "step" else ()).lower(logits, *args)


@contextlib.contextmanager
def output_to(path: Path) -> Iterator[None]:
    """Sends the process's standard output to a file. Mosaic GPU prints its PTX there."""
    sys.stdout.flush()
    original = os.dup(1)
    with path.open("w") as file:
        os.dup2(file.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(original, 1)
        os.close(original)


def count_in_hlo(hlo: str, size: int) -> collections.Counter[str]:
    """Counts in an optimized program. A sort counts if it is as large as a device's logits."""
    counts = collections.Counter(dict.fromkeys(("sorts", "loops", "branches", "guards", "unguarded"), 0))
    products = set()
    for name, dtype, shape, operation, operands, rest in INSTRUCTION.findall(hlo):
        counts["sorts"] += operation == "sort" and math.prod(int(n) for n in shape.split(",") if n) >= size
        counts["loops"] += operation == "while"
        counts["branches"] += operation == "conditional"
        if dtype == "f32" and operation == "multiply" and not re.search("logprobs|filter", rest):
            products.add(name)
        elif products.intersection(re.findall(r"%([^\s,]+)", operands)):
            counts["guards"] += dtype == "s32" and operation in ("bitcast-convert", "bitcast")
            counts["unguarded"] += operation in ("add", "subtract")
    return counts


def count_in_ptx(ptx: str) -> dict[str, int]:
    """Guarded and unguarded products in a kernel. Any fused multiply-add counts as unguarded."""
    counts, products = {"guards": 0, "unguarded": 0}, set()
    for operation, result, operands in re.findall(r"^\s*([\w.]+)\s+(%\w+),(.*);", ptx, re.M):
        reads_product = bool(products.intersection(re.findall(r"%\w+", operands)))
        counts["guards"] += reads_product and operation == "and.b32"
        counts["unguarded"] += reads_product and bool(re.fullmatch(r"(add|sub)\..*f32", operation))
        counts["unguarded"] += bool(re.fullmatch(r"(fma|mad)\..*f32.*", operation))
        if re.fullmatch(r"mul\..*f32", operation):
            products.add(result)
    return counts


def count_copies(hlo: str, size: int) -> int:
    """The float arrays as large as a device's logits that are written anew. A GPU scatters in place."""
    return sum(
        any(
            math.prod(map(int, shape.split(","))) >= size for shape in re.findall(r"f\d+\[([\d,]+)\]", result)
        )
        for name, result in re.findall(r"^\s*(?:ROOT )?%(\S+) = (.*?) (?:fusion|copy)\(", hlo, re.M)
        if not re.search("scatter|dynamic.update.slice", name)
    )


def inspect(target: str, lowered: jax.stages.Lowered, size: int, dtype: str) -> tuple[dict[str, float], str]:
    """Compiles a program, and gives its figures and its optimized HLO."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with output_to(folder / "kernels"):
            compiled = lowered.compile({"xla_dump_to": name} if target == "h100" else None)
        hlo, logits_bytes = compiled.as_text(), size * jnp.dtype(dtype).itemsize
        figures = {"temporary": round(compiled.memory_analysis().temp_size_in_bytes / logits_bytes, 2)}
        counts = count_in_hlo(hlo, size)
        if target == "h100":
            (thunks,) = folder.glob("*.thunk_sequence.txt")
            figures["kernels"] = len(re.findall(rf"\d+: k(?!{NOT_KERNELS})", thunks.read_text()))
            figures["copies"] = count_copies(hlo, size)
            for ptx in (folder / "kernels").read_text().split(".entry")[1:]:
                counts.update(count_in_ptx(ptx))
        else:
            figures["accessed"] = round(compiled.cost_analysis()["bytes accessed"] / logits_bytes, 2)
    return figures | counts, hlo


def faults(name: str, implementation: str, is_one_gpu: bool, figures: dict[str, float]) -> Iterator[str]:
    limits = {"unguarded": 0, **(LIMITS.get((implementation, name), {}) if is_one_gpu else {})}
    if implementation == "pallas":
        limits |= {"loops": 0, "branches": 0}
    yield from (f"{key} over {limit}" for key, limit in limits.items() if figures[key] > limit)
    if name != "greedy" and not figures["guards"]:
        yield "no guard"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="+", choices=[*TPUS, "h100"])
    parser.add_argument("--only", nargs="+", choices=["draw", *REQUESTS, "step", "verify"])
    parser.add_argument("--implementations", nargs="+", default=["pallas", "xla"], choices=["pallas", "xla"])
    parser.add_argument("--shards", nargs="+", type=int, default=[1, SHARDS], choices=[1, SHARDS])
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--dump", type=Path, metavar="FOLDER", help="keep the optimized HLO there")
    options = parser.parse_args()
    print(
        "Bytes are multiples of one device's logits. Accessed: the costliest branch, and a loop's first trip."
    )
    has_failed = False
    for target, implementation, shards in itertools.product(
        options.targets, options.implementations, options.shards
    ):
        if implementation == "pallas" and target != "h100":
            continue
        print(f"\n{implementation} on {shards} {target}, {options.dtype} [{ROWS}, {VOCAB_SIZE}]")
        for name, program in programs("vocab" if shards > 1 else None, implementation):
            if options.only and name not in options.only:
                continue
            lowered = lower_for(target, shards, options.dtype, name, program)
            figures, hlo = inspect(target, lowered, math.prod(program[1]) // shards, options.dtype)
            is_one_gpu = (target, shards) == ("h100", 1)
            found = [f"FAILED: {fault}" for fault in faults(name, implementation, is_one_gpu, figures)]
            print(f"  {name:12}", *(f"{key} {value:<4}" for key, value in figures.items()), *found, sep="  ")
            has_failed |= bool(found)
            if options.dump:
                options.dump.mkdir(parents=True, exist_ok=True)
                (options.dump / f"{target}-{implementation}-{shards}-{name}.hlo").write_text(hlo)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
