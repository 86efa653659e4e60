"""`python -m jaxsample --self-test`: whether each implementation gives the right tokens, and how fast."""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import TypeVar

import jax

import jaxsample as js
from jaxsample._draw import implementations, native
from jaxsample._params.config import Implementation
from jaxsample._params.errors import shorten
from jaxsample._self_test import speed
from jaxsample._self_test.cases import all_cases
from jaxsample._self_test.checks import behind_a_head, checksums, difference, golden

T = TypeVar("T")

_RANDOM_SALTS = (1, 2, 3)


def main() -> int:
    """Prints each check and then the times. Returns 0 if all checks pass, else 1."""
    device = jax.devices()[0]
    print(f"jax {jax.__version__} on {jax.default_backend()} ({device.device_kind})")
    names = _report_implementations(_platform(device))
    with ThreadPoolExecutor(8) as pool:  # Compiling takes most of the time, and runs in parallel.
        failures = _print_check("bits of the arithmetic", difference(checksums(), golden()["arithmetic"]))
        passed: list[Implementation] = []
        for name in names:
            print(f"\nThe {name} implementation:", flush=True)
            own = sum(_print_check(*check) for check in _checks(pool, name))
            failures, passed = failures + own, passed + [name] * (own == 0)
        print(f"\nChecks that failed: {failures}." if failures else "\nAll checks passed.", flush=True)
        times = speed.times(pool, passed or ["xla"])
    print(f"\nsample, on synthetic float32 {list(speed.SHAPE)}:")
    for label, seconds in times.items():
        print(f"  {label:<30}{seconds * 1e3:9.3f} ms{seconds / times[speed.FLOOR]:8.1f} x the floor")
    return int(failures > 0)


def _platform(device: jax.Device) -> str:
    """The name that programs are lowered for."""
    if device.platform != "gpu":
        return device.platform
    return "cuda" if "cuda" in device.client.platform_version.lower() else "rocm"


def _report_implementations(platform: str) -> list[Implementation]:
    """Says which implementation is the default, and why any other cannot run. Returns those that can."""
    default = implementations.default_for(platform)
    print(f"implementation: {default}" + (f" ({native.instruction_set()})" if default == "native" else ""))
    reasons = {name: implementations.why_unavailable(name, platform) for name in implementations.NAMES}
    for name, reason in reasons.items():
        if reason:
            print(f"  {name} is not available: {reason.rstrip('.')}.")
    return sorted((name for name, reason in reasons.items() if not reason), key=lambda name: name != default)


def _print_check(name: str, fault: str | None) -> int:
    print(f"  FAILED  {name}: {fault}" if fault else f"  ok      {name}", flush=True)
    return int(fault is not None)


def _checks(pool: Executor, implementation: Implementation) -> Iterator[tuple[str, str | None]]:
    """Each check's name, and its fault if it has one."""

    def start(f: Callable[..., T], *arguments: object) -> Future[T]:
        def run() -> T:
            with implementations.preferred(implementation):
                return f(*arguments)

        return pool.submit(run)

    def fault(runs: list[Future], expected: list[int]) -> str | None:
        try:
            return difference([token for run in runs for token in run.result().tolist()], expected)
        except Exception as error:  # A kernel that has never met this chip may not compile.
            return f"{type(error).__name__}: {shorten(str(error))}"

    frozen = all_cases()
    plain = {name: start(case.tokens) for name, case in frozen.items()}
    heads = {name: start(behind_a_head, case) for name, case in frozen.items() if "bfloat16" in name}
    for way, runs in {"golden": plain, "golden, closed over and behind a head": heads}.items():
        for name, run in runs.items():
            yield f"{way}: {name}", fault([run], golden()[name])
    others = [all_cases(salt) for salt in _RANDOM_SALTS]
    for name in frozen:
        actual = [start(cases[name].tokens) for cases in others]
        expected = [token for cases in others for token in cases[name].tokens(js.reference).tolist()]
        yield f"against the reference: {name}", fault(actual, expected)
