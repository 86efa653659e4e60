"""The suites, and their targets."""

import argparse
import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxsample as js
from benchmarks.bench import Bench
from benchmarks.cases import MIXED, REQUESTS, Case
from benchmarks.peers import JAX_PEERS, PEERS
from benchmarks.timing import FAR_BEHIND

ROWS, VOCAB_SIZE, HISTORY = 64, 131072, 128
# The most that a request may take on CPU, in multiples of the floor: at 131,072 ids, and at 32,000.
CPU_FLOORS = {"greedy": 1, "temperature": 1.25, "min_p": 1.25, "top_k+top_p": 1.5, "top_p": 2, "mixed": 4}
CPU_FLOORS |= {"watermark": 10, "vllm_noise": 10, "inverse_cdf": 10}
SMALL_VOCAB_SIZE = 32000
SMALL_CPU_FLOORS = {"greedy": 1.25, "temperature": 2, "min_p": 2, "top_k+top_p": 2.5, "top_p": 3}
CPU_LEADS_OVER_JAX = {"greedy": 4, "temperature": 20, "top_k+top_p": 2, "top_p": 20}
SLOW_SECONDS = 0.05
# Each is a kind of row, its request, and the request of the ordinary rows.
CLIFFS: dict[str, tuple[str, dict, dict]] = {
    f"{kind} {name}": (kind, REQUESTS[name], REQUESTS[name])
    for kind, name in itertools.product(("flat", "tied"), ("temperature", "top_k+top_p", "top_p"))
} | {
    "top_p=0.999": ("real", {"top_p": 0.999}, REQUESTS["top_p"]),
    "top_k=5000": ("real", {"top_k": 5000}, {"top_k": 50}),
    "temperature=2": ("real", {"temperature": 2}, REQUESTS["temperature"]),
    "temperature=2 top_p": ("real", {"temperature": 2, "top_p": 0.9}, REQUESTS["top_p"]),
}
XLA = {"implementation": "xla"}
# Its limits, in multiples of the floor. The last two are `top_p` with statistics or processed logprobs.
XLA_FLOORS = {"temperature": 5, "top_k+top_p": 5, "top_p": 10, "statistics": 30, "processed": 30}
XLA_CLIFFS = [name for name in CLIFFS if not name.startswith("temperature=2")]
LLAMA_CPP_REQUEST = {"top_k": 40, "top_p": 0.95, "min_p": 0.05, "temperature": 0.8}  # In its own order.
LINES = [*CPU_FLOORS, "everything", "filter_order", "statistics", "processed", *CLIFFS]


def main(bench: Bench, options: argparse.Namespace) -> None:
    """Each kind of request at float32 `[64, 131072]`."""
    buffers = bench.buffers(ROWS, VOCAB_SIZE)
    rng = np.random.default_rng(0)
    everything = MIXED[3] | {
        "temperature": 0.8,
        "min_p": 0.01,
        "allowed_token_ids": list(range(1024)),
        "bad_words_token_ids": [[5], [1, 2], [3, 1, 4]],
        "min_tokens": 2 * HISTORY,
        "max_tokens": 4 * HISTORY,
        "thinking_token_budget": 4 * HISTORY,
    }
    markers = {"eos_token_ids": (2,), "thinking": js.ThinkingMarkers((7,), (8,), (8,))}
    grammar_mask = rng.integers(-(2**31), 2**31, (ROWS, VOCAB_SIZE // 32), np.int32)
    top_p = [REQUESTS["top_p"]]
    cases = {name: Case([request], buffers) for name, request in REQUESTS.items()} | {
        "mixed": Case(MIXED, buffers, HISTORY),
        "everything": Case([everything], buffers, HISTORY, markers, {"grammar_mask": grammar_mask}),
        "watermark": Case(top_p, buffers, HISTORY, {"watermark": js.WatermarkConfig(key=42)}),
        "vllm_noise": Case(top_p, buffers, config={"noise": "vllm"}),
        "inverse_cdf": Case(top_p, buffers, arrays={"uniforms": rng.random(ROWS, np.float32)}),
    }
    on_cpu = jax.default_backend() == "cpu"
    for name, case in cases.items():
        if not selected(name, options):
            continue
        [line] = bench.measure({name: case}, PEERS if name in REQUESTS else ())
        if name in (CPU_FLOORS if on_cpu else REQUESTS):
            bench.at_most(f"{name}, multiple of the floor", line.floors, CPU_FLOORS[name] if on_cpu else 2)
        if name in REQUESTS:
            bench.at_least(f"{name}, lead over the fastest peer", line.lead(PEERS), 3 if on_cpu else 1)
        if on_cpu and name in CPU_LEADS_OVER_JAX:
            bench.at_least(
                f"{name}, lead over the fastest JAX peer", line.lead(JAX_PEERS), CPU_LEADS_OVER_JAX[name]
            )
        if name in (*CPU_LEADS_OVER_JAX, "everything"):
            share = ratio(line.ours.temp_bytes, line.logits_bytes)
            bench.at_most(
                f"{name}, temporary bytes over the logits'", share, 2 if name == "everything" else 0.25
            )
    if selected("filter_order", options):
        reordered = LLAMA_CPP_REQUEST | {"filter_order": list(LLAMA_CPP_REQUEST)}
        ours, theirs = bench.measure(
            {"our order": Case([LLAMA_CPP_REQUEST], buffers), "llama.cpp's order": Case([reordered], buffers)}
        )
        bench.at_most("llama.cpp's order over ours", theirs.ours.seconds / ours.ours.seconds, 1.5)
    for name, limit in SMALL_CPU_FLOORS.items():
        if on_cpu and selected(name, options):
            label = f"{name} [{ROWS}, {SMALL_VOCAB_SIZE}]"
            [line] = bench.measure({label: Case([REQUESTS[name]], bench.buffers(ROWS, SMALL_VOCAB_SIZE))})
            bench.at_most(f"{label}, multiple of the floor", line.floors, limit)


def portable(bench: Bench, options: argparse.Namespace) -> None:
    """The XLA implementation, which a TPU, a GPU and an exported program get, beside the JAX peers."""
    buffers, top_p = bench.buffers(ROWS, VOCAB_SIZE), REQUESTS["top_p"]
    cases = {name: Case([request], buffers, config=XLA) for name, request in REQUESTS.items()} | {
        "statistics": Case([top_p], buffers, config=XLA | {"stats": True}),
        "processed": Case(
            [top_p | {"logprobs": 1}], buffers, config=XLA | {"logprobs_mode": "processed_logprobs"}
        ),
    }
    for name, case in cases.items():
        if not selected(name, options):
            continue
        [line] = bench.measure({name: case}, JAX_PEERS if name in REQUESTS else ())
        if name in XLA_FLOORS:
            bench.at_most(f"{name}, multiple of the floor", line.floors, XLA_FLOORS[name])
        if name in REQUESTS:
            bench.at_least(f"{name}, lead over the fastest JAX peer", line.lead(JAX_PEERS), 1)
    kinds = kinds_of_rows(buffers)
    for name in XLA_CLIFFS:
        if selected(name, options):
            one, none = bench.measure(one_and_none(name, kinds, XLA))
            bench.at_most(f"{name}, one such row over none", one.ours.seconds / none.ours.seconds, 1.5)


def compiles(bench: Bench, options: argparse.Namespace) -> None:
    """The time to trace and compile `draw`, beside that of `jax.random.categorical`."""
    key, logits = jax.random.key(0), jax.ShapeDtypeStruct((ROWS, VOCAB_SIZE), np.float32)

    def seconds(f: Callable[..., object]) -> float:
        jax.clear_caches()
        start = time.perf_counter()
        jax.jit(f).lower(key, logits).compile()
        return time.perf_counter() - start

    for name, request in REQUESTS.items():
        if selected(name, options):
            draw = functools.partial(js.draw, **request)
            ratios = [seconds(draw) / seconds(jax.random.categorical) for _ in range(5)]
            bench.at_most(f"{name}, time to compile draw over categorical", statistics.median(ratios), 3)


def shapes(bench: Bench, options: argparse.Namespace) -> None:
    """The plain requests over batches, vocabularies and dtypes."""
    # A peer that was slow and far behind at one shape is left out of those that are no smaller either way.
    lost: dict[tuple[str, str], list[tuple[int, int]]] = {
        key: [] for key in itertools.product(REQUESTS, PEERS)
    }
    leads = {}
    for vocab_size, rows, dtype in itertools.product(
        sorted(options.vocabs), sorted(options.batches), options.dtypes
    ):
        buffers = bench.buffers(rows, vocab_size, dtype)
        for name, request in REQUESTS.items():
            if not selected(name, options):
                continue
            peers = [p for p in PEERS if not any(b <= rows and v <= vocab_size for b, v in lost[name, p])]
            [line] = bench.measure({f"{name} {dtype}[{rows}, {vocab_size}]": Case([request], buffers)}, peers)
            times = {peer: result.seconds for peer, result in line.results.items() if peer in PEERS}
            for peer, seconds in times.items():
                if seconds > max(SLOW_SECONDS, FAR_BEHIND * min(times.values())):
                    lost[name, peer].append((rows, vocab_size))
            if lead := line.lead(PEERS):
                leads[line.label] = lead
    for label in [label for label, lead in leads.items() if lead < 1]:
        bench.at_least(f"{label}, lead over the fastest peer", leads[label], 1)
    bench.at_least("least lead over the fastest peer at any shape", min(leads.values(), default=None), 1)


def cliffs(bench: Bench, options: argparse.Namespace) -> None:
    """Rows and requests that defeat shortcuts: a whole batch of them, and one among ordinary rows."""
    kinds = kinds_of_rows(bench.buffers(ROWS, VOCAB_SIZE))
    for name, (kind, request, _) in CLIFFS.items():
        if not selected(name, options):
            continue
        cases = {f"{name}, every row": Case([request], kinds[kind])} | one_and_none(name, kinds, {})
        every, one, none = bench.measure(cases, JAX_PEERS)
        bench.at_least(f"{name}, lead over the fastest JAX peer", every.lead(JAX_PEERS), 1)
        bench.at_most(f"{name}, one such row over none", one.ours.seconds / none.ours.seconds, 2)


def serving(bench: Bench, options: argparse.Namespace) -> None:
    """The costs of slots and of the pin."""
    buffers = bench.buffers(ROWS, VOCAB_SIZE)
    endless = {"max_tokens": None}
    for name, request in REQUESTS.items():
        if selected(name, options):
            case = Case([request | endless], buffers, HISTORY)
            sample, step = bench.measure(
                {f"{name}, sample": case, f"{name}, step": case}, steps=[f"{name}, step"]
            )
            bench.at_most(f"{name}, pinned step over sample", step.ours.seconds / sample.ours.seconds, 1.3)
    if selected("mixed", options):
        requests = [request | endless for request in MIXED]
        cases = {
            f"mixed, step, max_model_len={n}": Case(requests, buffers, HISTORY, {"max_model_len": n})
            for n in (512, 32768)
        }
        short, long = bench.measure(cases, steps=cases)
        bench.at_most("mixed step, multiple of the floor", long.floors, 5)
        bench.at_most("step at max_model_len 32768 over 512", long.ours.seconds / short.ours.seconds, 1.2)
    compile_times = [line.ours.compile_seconds for line in bench.lines if ", step" in line.label]
    bench.at_most("seconds to compile the pinned step", max(filter(None, compile_times), default=None), 10)

    state = js.init_state(
        js.SamplerConfig(vocab_size=VOCAB_SIZE, max_model_len=8192), num_slots=256, key=jax.random.key(0)
    )
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(state))
    bench.at_most("MB of the state of 256 slots and 8192 positions", size / 1e6, 256)
    params, prompt, times = js.SamplingParams(**MIXED[3]), list(range(2000)), []
    for slot in range(33):
        jax.block_until_ready(state)
        start = time.perf_counter()
        state = js.admit(state, slot, params, prompt)
        times.append(time.perf_counter() - start)
    bench.at_most("ms of host time to admit a 2000-token prompt", statistics.median(times) * 1e3, 2)


def scaling(bench: Bench, options: argparse.Namespace) -> None:
    """The mixed batch at ten times the batch, the vocabulary and the history."""
    base = {"rows": 20, "vocab_size": 25600, "history": 400}
    sizes = {"base": base} | {f"10x {name}": base | {name: 10 * size} for name, size in base.items()}
    cases = {
        f"{name}: [{s['rows']}, {s['vocab_size']}], {s['history']} + {s['history']}": Case(
            MIXED, bench.buffers(s["rows"], s["vocab_size"]), s["history"]
        )
        for name, s in sizes.items()
    }
    small, *larger = bench.measure(cases)
    for name, line in zip(base, larger, strict=True):
        bench.at_most(f"10x {name}, time", line.ours.seconds / small.ours.seconds, 11)
        bench.at_most(f"10x {name}, temporary bytes", ratio(line.ours.temp_bytes, small.ours.temp_bytes), 11)


def kinds_of_rows(real: list[jax.Array]) -> dict[str, list[jax.Array]]:
    """The buffers of each kind of row in `CLIFFS`."""
    rng = np.random.default_rng(0)
    return {
        "real": real,
        "flat": [jax.device_put(0.1 * rng.standard_normal(buffer.shape, np.float32)) for buffer in real],
        "tied": [buffer * 0 + 1 for buffer in real],
    }


def one_and_none(cliff: str, kinds: dict[str, list[jax.Array]], config: dict[str, Any]) -> dict[str, Case]:
    """A batch with one hard row among ordinary ones, and a batch without it."""
    kind, request, ordinary = CLIFFS[cliff]
    one_hard_row = [real.at[0].set(hard[0]) for real, hard in zip(kinds["real"], kinds[kind], strict=True)]
    return {
        f"{cliff}, one row": Case([request] + [ordinary] * (ROWS - 1), one_hard_row, config=config),
        f"{cliff}, no row": Case([ordinary], kinds["real"], config=config),
    }


def selected(name: str, options: argparse.Namespace) -> bool:
    return not options.only or name in options.only


def ratio(numerator: int | None, denominator: int | None) -> float | None:
    return None if numerator is None or not denominator else numerator / denominator


SUITES = {suite.__name__: suite for suite in (main, portable, compiles, shapes, cliffs, serving, scaling)}
