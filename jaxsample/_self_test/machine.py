"""What the self-test runs on."""

import dataclasses
import os
import platform
from collections.abc import Iterator

import jax
import jaxlib
import numpy as np

from jaxsample._kernels import implementations, native
from jaxsample._params.config import Implementation


@dataclasses.dataclass(frozen=True)
class Machine:
    """The devices of this host.

    Attributes:
        backend: `"cpu"`, `"gpu"` or `"tpu"`.
        num_devices: How many there are.
        implementations: Those that can run there, the default first.
        description: Lines for the head of the report.
    """

    backend: str
    num_devices: int
    implementations: list[Implementation]
    description: list[str]


def look() -> Iterator[Machine]:
    """Yields this machine. It is a job, since looking at a chip takes hold of it."""
    devices = jax.local_devices()
    target = _lowering_platform(devices[0])
    default = implementations.default_for(target)
    reasons = {name: implementations.why_unavailable(name, target) for name in implementations.NAMES}
    description = [
        f"jax {jax.__version__} on {devices[0].platform} ({len(devices)} x {devices[0].device_kind})",
        f"host: {platform.system()}, {os.cpu_count()} {platform.machine()} cores,"
        f" Python {platform.python_version()}, jaxlib {jaxlib.__version__}, NumPy {np.__version__}",
        f"implementation: {default}" + (f" ({native.instruction_set()})" if default == "native" else ""),
        *(f"  {name} is not available: {why.rstrip('.')}." for name, why in reasons.items() if why),
    ]
    usable = sorted((name for name, why in reasons.items() if not why), key=lambda name: name != default)
    yield Machine(devices[0].platform, len(devices), usable, description)


def _lowering_platform(device: jax.Device) -> str:
    if device.platform != "gpu":
        return device.platform
    return "cuda" if "cuda" in device.client.platform_version.lower() else "rocm"
