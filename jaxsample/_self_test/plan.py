"""The jobs of a self-test: one for each implementation, whole and sharded, and one for each peer."""

import dataclasses
import functools
import importlib.metadata
import importlib.util
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxsample._params.config import Implementation
from jaxsample._self_test import checks, peers, speed
from jaxsample._self_test.checks import Check
from jaxsample._self_test.machine import Machine
from jaxsample._self_test.speed import Time, Workload


@dataclasses.dataclass(frozen=True)
class Plan:
    """How much to do.

    Attributes:
        workload: What to time.
        num_seeds: How many times each case is compared with the reference, on other values each time.
        cases: The names of the cases to check. None is all of them.
        is_wide: Whether to time the peers too, and a sharded vocabulary if there are several devices.
        seconds: The time for everything, if it is limited.
    """

    workload: Workload
    num_seeds: int
    cases: Sequence[str] | None = None
    is_wide: bool = True
    seconds: float | None = 570


PLANS = {
    "self-test": Plan(Workload([64], requests=list(speed.REQUESTS)[:-1]), 3, is_wide=False, seconds=None),
    "full": Plan(Workload([64, 1, 256, 8]), 8),
    "small": Plan(Workload([3], 1024, ["temperature=0.8"], 0.001), 1, ["sample, float32, inverse CDF"]),
}


class Job(NamedTuple):
    """The work of one process. If a peer's job fails, the self-test does not."""

    name: str
    run: Callable[[], Iterable[Check | Time]]
    is_ours: bool


class _Peer(NamedTuple):
    package: str
    distribution: str
    time: Callable[[Workload, Any], Iterable[Time]]
    load: Callable[[peers.Find], Any]
    backends: Sequence[str] = ("cpu", "gpu", "tpu")


_PEERS = {
    "vLLM-Triton": _Peer("vllm", "vllm", speed.torch_peer, peers.vllm_triton, ["gpu"]),
    "vLLM-torch": _Peer("vllm", "vllm", speed.torch_peer, peers.vllm_pytorch, ["cpu", "gpu"]),
    "tpu-inference": _Peer("tpu_inference", "tpu-inference", speed.jax_peer, peers.tpu_inference),
    "MaxText": _Peer("maxtext", "maxtext", speed.jax_peer, peers.maxtext),
    "Tunix": _Peer("tunix", "google-tunix", speed.jax_peer, peers.tunix),
}


def jobs(plan: Plan, machine: Machine) -> Iterator[Job]:
    """The jobs, with those that matter most first."""
    for name in machine.implementations:
        yield Job(name, functools.partial(_check_and_time, plan, name), True)
    if not plan.is_wide:
        return
    for name in machine.implementations if machine.num_devices > 1 else ():
        run = functools.partial(speed.ours, plan.workload, name, is_sharded=True)
        yield Job(f"{name} over {machine.num_devices} devices", run, True)
    yield Job("jax.random.categorical", functools.partial(speed.categorical, plan.workload), False)
    for label, peer in _PEERS.items():
        if machine.backend in peer.backends and importlib.util.find_spec(peer.package):
            time = functools.partial(peer.time, plan.workload, functools.partial(peer.load, _installed))
            yield Job(f"{label} {version(peer.distribution)}", time, False)


def version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "(from source)"


def _check_and_time(plan: Plan, implementation: Implementation) -> Iterator[Check | Time]:
    yield from checks.check_all(implementation, plan.cases, plan.num_seeds)
    yield from speed.ours(plan.workload, implementation, is_sharded=False)


def _installed(name: str) -> Path:
    """The path of one of `peers.FILES` in this environment. Its package is not imported."""
    package, _, path = peers.FILES[name].partition("/")
    spec = importlib.util.find_spec(package)
    assert spec is not None and spec.submodule_search_locations
    return Path(next(iter(spec.submodule_search_locations)), path)
