"""The draw on CPU as one call of a C++ kernel, through the XLA FFI. Start reading at draw_row.h."""

import ctypes
import dataclasses
import itertools
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsample._kernels.interface import DrawInputs, DrawOutputs, output_types
from jaxsample._kernels.native import library

_TARGET = "jaxsample_draw"

# A serialized executable calls the kernel without a trace, so it is registered as soon as it is imported.
_kernel = library.load(library.PATH)
if not isinstance(_kernel, str):
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(_kernel.JaxsampleDraw), platform="cpu")


def why_unavailable() -> str | None:
    """None if the kernel can be used. If not, the end of the sentence "The kernel is not in use, because"."""
    return _kernel if isinstance(_kernel, str) else None


def warn_if_set_aside() -> None:
    """An install may well lack the kernel. But one that was built and is not used needs mending."""
    if isinstance(_kernel, str) and library.PATH.exists():
        message = f"jaxsample draws with XLA, and not with its faster native kernel, because {_kernel}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


def _library() -> ctypes.CDLL:
    if isinstance(_kernel, str):
        raise RuntimeError(f"The native kernel is not available, because {_kernel}")
    return _kernel


def instruction_sets() -> list[str]:
    """Those of "avx512", "avx2" and "baseline" that this processor has, best first."""
    names = map(_library().JaxsampleInstructionSet, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


def instruction_set() -> str:
    """The one that the kernel uses on this processor."""
    return instruction_sets()[0]


def draw(inputs: DrawInputs, *, instruction_set: str = "") -> DrawOutputs:
    """The draw. Tests name an `instruction_set`; without one, the processor that runs the program chooses."""
    arrays, input_tree = jax.tree.flatten(inputs)
    types, output_tree = jax.tree.flatten(output_types(inputs))
    places = {
        "inputs": jax.tree.unflatten(input_tree, range(len(arrays))),
        "outputs": jax.tree.unflatten(output_tree, range(len(types))),
    }
    lines = _outline("call", places)
    results = jax.ffi.ffi_call(_TARGET, types)(
        *arrays,
        names="".join(line.name for line in lines),
        numbers=np.array([(len(line.name), line.value, line.num_inside) for line in lines], np.int32).ravel(),
        instruction_set=instruction_set,
        source_digest=np.uint64(_library().JaxsampleSourceDigest()),
    )
    return jax.tree.unflatten(output_tree, results)


class _Line(NamedTuple):
    """A node's name, its integer or its form as a cut, and how many of the next lines are inside it."""

    name: str
    value: int
    num_inside: int


def _outline(name: str, node: Any) -> list[_Line]:
    """A tree of integers, from its root down and without the Nones. read_call.h finds its parts by name."""
    if dataclasses.is_dataclass(node):
        parts = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    elif isinstance(node, tuple):
        parts = dict(zip(getattr(node, "_fields", map(str, range(len(node)))), node, strict=True))
    elif isinstance(node, dict):
        parts = node
    else:
        return [] if node is None else [_Line(name, int(node), 0)]
    inside = [line for key, part in parts.items() for line in _outline(key, part)]
    return [_Line(name, getattr(node, "form", 0), len(inside)), *inside]
