"""Loading the kernel's shared library, if it fits this source and this jaxlib."""

import ctypes
from pathlib import Path

from jaxsample._kernels.native import build_flags

PATH = Path(__file__).with_name("_kernel.abi3.so")


def load(path: Path) -> ctypes.CDLL | str:
    """The library, or the reason why it cannot be used."""
    if not path.exists():
        return "it was not built. Install a C++17 compiler (GCC or Clang), and then install jaxsample again."
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        return f"it cannot be loaded ({error}). Install jaxsample again on this machine."

    # A kernel from other source would misread its arrays, and give wrong tokens with no error.
    other_source = "it was built from another version of jaxsample's source. Install jaxsample again."
    try:
        library.JaxsampleInstructionSet.restype = ctypes.c_char_p
        library.JaxsampleSourceDigest.restype = library.JaxsampleJaxlibRelease.restype = ctypes.c_uint64
    except AttributeError:
        return other_source
    if library.JaxsampleSourceDigest() != build_flags.source_digest():
        return other_source
    # XLA serves handlers that were built with its older headers, but may refuse those built with newer ones.
    if (release := library.JaxsampleJaxlibRelease()) > build_flags.jaxlib_release():
        return (
            f"it was built for jaxlib {release // 10**6}.{release // 1000 % 1000}.{release % 1000} or later. "
            "Upgrade jaxlib, or install jaxsample again with pip's --no-build-isolation."
        )
    return library
