"""The draw as one Pallas kernel for NVIDIA GPUs, with a program for each row.

`call.py` turns `DrawInputs` into a call, `launch.py` starts it, and `body.py` is where it begins.
`repetition.py` has a second, small kernel, which `step` needs.
"""

import re

import jax

from jaxsample._kernels.pallas.call import draw
from jaxsample._kernels.pallas.launch import interpreter
from jaxsample._kernels.pallas.repetition import ends_in_copies

__all__ = ["draw", "ends_in_copies", "interpreter", "why_unavailable"]

# The kernel has been compiled only for Hopper. For an A100, Mosaic GPU ends the process instead of raising.
_HOPPER_CAPABILITY, _HOPPER_NAME = "9.0", re.compile(r"\bG?H\d+\b")
# Mosaic GPU's interface is experimental, and changes between releases.
_OLDEST_JAX, _UNTRIED_JAX = (0, 10, 2), (0, 13)


def why_unavailable(platform: str) -> str | None:
    """Why the kernel cannot run on a platform, or None if it can."""
    if not _OLDEST_JAX <= jax.__version_info__ < _UNTRIED_JAX:
        return f"it needs jax 0.10.2 to 0.12, and this is {jax.__version__}"
    if platform == "cpu" and interpreter.value is not None:
        return None
    if platform != "cuda":
        return f"it runs on NVIDIA GPUs, not on {platform}"
    if others := _other_gpus():
        return f"it needs a Hopper GPU such as the H100 or H200, and this is the {others[0]}"
    return None


def _other_gpus() -> list[str]:
    """The GPUs here that are not Hopper. With none here, the mesh may name the one to compile for."""
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:
        target = jax.sharding.get_abstract_mesh().abstract_device
        is_other = (
            target is not None and target.platform == "gpu" and not _HOPPER_NAME.search(target.device_kind)
        )
        return [target.device_kind] if is_other else []
    return [device.device_kind for device in devices if device.compute_capability != _HOPPER_CAPABILITY]
