"""The jobs that time one sampler each, beside one read of the logits."""

import dataclasses
import functools
import importlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxsample as js
from jaxsample._params.config import Implementation
from jaxsample._self_test import peers
from jaxsample._self_test.checks import THREADS, Check, attempt, result_difference

FLOOR = "logits.max(-1)"
STATISTICS = "top_p=0.9, with statistics"
REQUESTS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "temperature=0.8": {"temperature": 0.8},
    "top_k=50, top_p=0.9": {"top_k": 50, "top_p": 0.9},
    "top_p=0.9": {"top_p": 0.9},
    STATISTICS: {"top_p": 0.9},
}
_BUFFERS, _CHECKED_ROWS, _ROUNDS = 4, 8, 3

_Call = Callable[[jax.Array], js.Result]


@dataclasses.dataclass(frozen=True)
class Workload:
    """What to time: each of some `REQUESTS` at each batch size, in turns of at least `turn_seconds`."""

    batches: Sequence[int]
    vocab_size: int = 131_072
    requests: Sequence[str] = tuple(REQUESTS)
    turn_seconds: float = 0.02


class Time(NamedTuple):
    """The seconds that a call took, and those of the floor in the same process."""

    request: str
    rows: int
    seconds: float
    floor_seconds: float


def ours(workload: Workload, implementation: Implementation, *, is_sharded: bool) -> Iterator[Check | Time]:
    """Times `sample`, on one device or with the vocabulary over all. Each program is checked first."""
    devices = jax.local_devices()[: None if is_sharded else 1]
    mesh, axis = jax.sharding.Mesh(np.array(devices), ("vocab",)), "vocab" if is_sharded else None
    vocab_size = workload.vocab_size // len(devices) * len(devices)
    sample = jax.jit(lambda logits, batch: js.sample(logits, batch, position=0))

    def batch(request: str, seeds: Sequence[int], **options: Any) -> js.Batch:
        config = js.SamplerConfig(vocab_size=vocab_size, stats=request == STATISTICS, **options)
        params = [js.SamplingParams(seed=seed, **REQUESTS[request]) for seed in seeds]
        return js.compile_params(params, config)

    def compile_call(request: str, logits: jax.Array) -> _Call:
        own = batch(request, range(len(logits)), implementation=implementation, vocab_axis=axis)
        own = jax.device_put(own, jax.NamedSharding(mesh, jax.P()))
        with jax.set_mesh(mesh):
            program = sample.lower(logits, own).compile()
        return lambda logits: program(logits, own)

    def fault(request: str, compiled: Future[_Call], logits: jax.Array) -> str | None:
        rows = np.unique(np.linspace(0, len(logits) - 1, _CHECKED_ROWS, dtype=int))
        expected = js.reference.sample(np.asarray(logits)[rows], batch(request, rows.tolist()), position=0)
        return result_difference(
            jax.tree.map(lambda x: np.asarray(x)[rows], compiled.result()(logits)), expected
        )

    for rows in workload.batches:
        buffers = jax.device_put(_buffers(rows, vocab_size), jax.NamedSharding(mesh, jax.P(None, axis)))
        with ThreadPoolExecutor(THREADS) as pool:
            compiled = {name: pool.submit(compile_call, name, buffers[0]) for name in workload.requests}
        faults = {name: attempt(fault, name, each, buffers[0]) for name, each in compiled.items()}
        found = "; ".join(f"{name}: {fault}" for name, fault in faults.items() if fault)
        yield Check(f"against the reference: the timed calls at batch {rows}", found or None)
        for name in workload.requests:
            if not faults[name]:
                calls = [functools.partial(compiled[name].result(), logits) for logits in buffers]
                yield _time(name, calls, buffers, workload)


def categorical(workload: Workload) -> Iterator[Time]:
    """Times `jax.random.categorical`, which serves only a temperature."""

    def draw(logits: jax.Array, key: jax.Array, params: js.SamplingParams) -> jax.Array:
        return jax.random.categorical(key, logits / params.temperature)

    return jax_peer(dataclasses.replace(workload, requests=["temperature=0.8"]), lambda: draw)


def jax_peer(workload: Workload, load: Callable[[], peers.JaxDraw]) -> Iterator[Time]:
    draw, key = jax.jit(load(), static_argnums=2), jax.random.key(0)
    for name, params, buffers in _peer_cases(workload):
        program = draw.lower(buffers[0], key, params).compile()
        yield _time(name, [functools.partial(program, logits, key) for logits in buffers], buffers, workload)


def torch_peer(workload: Workload, load: Callable[[], peers.Prepare]) -> Iterator[Time]:
    torch, prepare = importlib.import_module("torch"), load()
    for name, params, buffers in _peer_cases(workload):
        tensors = [torch.from_dlpack(logits) for logits in buffers]
        draw = prepare(params, tensors[0])
        calls = [functools.partial(draw, logits) for logits in tensors]
        yield _time(name, calls, buffers, workload, wait=lambda tokens: tokens.cpu())


def _peer_cases(workload: Workload) -> Iterator[tuple[str, js.SamplingParams, list[jax.Array]]]:
    for rows in workload.batches:
        buffers = jax.block_until_ready(jax.device_put(_buffers(rows, workload.vocab_size)))
        for name in workload.requests:
            if name != STATISTICS:
                yield name, js.SamplingParams(**REQUESTS[name]), buffers


def _buffers(rows: int, vocab_size: int) -> list[np.ndarray]:
    """Batches of logits that follow Zipf's law, with nuclei of about the sizes that a language model's have.

    At `top_p=0.95` the median row keeps about 6 tokens, and one row in ten keeps over 200.
    """
    rng = np.random.default_rng(0)
    by_id = -np.log(rng.permutation(np.arange(1, vocab_size + 1, dtype=np.float32)))
    exponents = 1 + np.maximum(rng.lognormal(0.26, 0.75, (_BUFFERS, rows)), 0.35).astype(np.float32)
    return [np.stack([np.roll(by_id, rng.integers(vocab_size)) * x for x in own]) for own in exponents]


_floor = jax.jit(lambda logits: logits.max(-1))


def _time(
    request: str,
    calls: Sequence[Callable[[], Any]],
    buffers: Sequence[jax.Array],
    workload: Workload,
    wait: Callable[[Any], object] = jax.block_until_ready,
) -> Time:
    """The calls, one for each buffer, take turns with the floor. A time is the median of its turns."""
    floors = [functools.partial(_floor, logits) for logits in buffers]
    wait(calls[0]())
    jax.block_until_ready(floors[0]())
    turn = functools.partial(_turn, least_seconds=workload.turn_seconds)
    turns = [(turn(calls, wait), turn(floors, jax.block_until_ready)) for _ in range(_ROUNDS)]
    return Time(request, len(buffers[0]), *map(statistics.median, zip(*turns, strict=True)))


def _turn(calls: Sequence[Callable[[], Any]], wait: Callable[[Any], object], least_seconds: float) -> float:
    """The mean time of a call, in the first run of them that is long enough."""
    repeats = 1
    while True:
        start = time.perf_counter()
        results = [call() for call in itertools.chain(*[calls] * repeats)]
        for result in results if jax.default_backend() == "cpu" else results[-1:]:  # A CPU may reorder calls.
            wait(result)
        if (seconds := time.perf_counter() - start) >= least_seconds:
            return seconds / len(results)
        repeats *= 4
