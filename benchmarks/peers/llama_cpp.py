"""llama.cpp's sampler chains, one to a core. Filling the candidates counts; widening bfloat16 does not."""

import ctypes
import os
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_bool, c_float, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxsample as js
from benchmarks.timing import Contestant, MethodPeer

PACKAGE = "llama.cpp=9222=cpu*"


def make_chain(library: ctypes.CDLL, params: js.SamplingParams, history: Sequence[int] = ()) -> c_void_p:
    """The stages that `params` needs. Top-k goes as early as it can, which leaves the others little to do."""

    def create(name: str, *args: Any) -> c_void_p:
        function = getattr(library, f"llama_sampler_{name}")
        function.restype = c_void_p
        return c_void_p(function(*args))

    dry = [c_void_p(), c_int(len(history)), c_float(params.dry_multiplier), c_float(params.dry_base)]
    dry += [c_int(params.dry_allowed_length), c_int(params.dry_penalty_last_n), c_void_p(), c_size_t(0)]
    dynamic = params.temperature, params.dynatemp_range, params.dynatemp_exponent
    xtc = c_float(params.xtc_probability), c_float(params.xtc_threshold), c_size_t(1), c_int(0)
    stages = [
        (params.dry_multiplier > 0, "dry", *dry),  # With no breakers, it needs no vocabulary.
        (params.top_n_sigma > 0, "top_n_sigma", c_float(params.top_n_sigma)),
        (params.dynatemp_range > 0, "temp_ext", *map(c_float, dynamic)),
        (params.top_k > 0, "top_k", c_int(params.top_k)),
        (params.temperature not in (0, 1) and not params.dynatemp_range, "temp", c_float(params.temperature)),
        (params.min_p > 0, "min_p", c_float(params.min_p), c_size_t(1)),
        (params.top_p < 1, "top_p", c_float(params.top_p), c_size_t(1)),
        (params.typical_p < 1, "typical", c_float(params.typical_p), c_size_t(1)),
        (params.xtc_probability > 0, "xtc", *xtc),
        (
            params.mirostat,
            "mirostat_v2",
            c_int(0),
            c_float(params.mirostat_tau),
            c_float(params.mirostat_eta),
        ),
        (params.temperature > 0 and not params.mirostat, "dist", c_int(0)),
        (params.temperature == 0, "greedy"),
    ]
    chain = create("chain_init", c_bool(True))  # With its own timers off.
    for used, name, *args in stages:
        if used:
            library.llama_sampler_chain_add(chain, create(f"init_{name}", *args))
    for token in history:
        library.llama_sampler_accept(chain, c_int(token))
    return chain


def load(cache: Path) -> MethodPeer:
    prefix = cache / "llama.cpp"
    if not (prefix / "lib/libllama.so").exists():
        print("micromamba create", PACKAGE, flush=True)
        subprocess.run(
            ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", PACKAGE], check=True
        )
    library = ctypes.CDLL(str(prefix / "lib/libllama.so"))
    feeder = Path(__file__).with_name("llama_rows.c")
    subprocess.run(
        ["cc", "-O3", "-march=native", "-shared", "-fPIC", feeder, "-o", prefix / "rows.so"], check=True
    )
    draw_rows = ctypes.CDLL(str(prefix / "rows.so")).draw_rows
    cores = len(os.sched_getaffinity(0))
    pool = ThreadPoolExecutor(cores)

    def enter(
        params: js.SamplingParams,
        buffers: Sequence[jax.Array],
        graph: bool,
        histories: np.ndarray | None = None,
    ) -> Contestant | None:
        if params.no_repeat_ngram_size or params.epsilon_cutoff or params.eta_cutoff or params.top_a:
            return None
        rows, width = buffers[0].shape
        threads = min(cores, rows)
        logits = [np.array_split(np.asarray(buffer, np.float32), threads) for buffer in buffers]
        chains = np.array_split(np.zeros(rows, np.uintp), threads)
        if histories is not None and (
            params.dry_multiplier or params.mirostat
        ):  # Each row has its own state.
            own = [make_chain(library, params, history).value for history in histories.tolist()]
            chains = np.array_split(np.array(own, np.uintp), threads)
        else:
            for share in chains:
                share[:] = make_chain(library, params).value
        scratch = [np.zeros((width, 3), np.int32) for _ in range(threads)]
        tokens = np.zeros(rows, np.int32)
        shares = np.array_split(tokens, threads)

        def work(i: int, thread: int) -> None:
            share = shares[thread]
            pointers = chains[thread].ctypes, scratch[thread].ctypes, logits[i][thread].ctypes
            draw_rows(library.llama_sampler_apply, *pointers, len(share), width, share.ctypes)

        def call(i: int) -> np.ndarray:
            others = [pool.submit(work, i, thread) for thread in range(1, threads)]
            work(i, 0)
            for other in others:
                other.result()
            return tokens

        return Contestant(call, len(buffers), wait=lambda tokens: None)

    return enter
