"""Builds the native CPU kernel. It is optional: without a compiler, the install goes on and XLA serves.

ctypes loads the library, and it uses nothing of Python's. So it has the same name under every interpreter,
free-threaded or not, and its wheel is tagged for a platform alone.
"""

import runpy
from glob import glob

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext


class BuildLibrary(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return fullname.replace(".", "/") + ".abi3.so"


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


flags = runpy.run_path("jaxsample/_kernels/native/build_flags.py")["flags"]()
kernel = Extension(
    "jaxsample._kernels.native._kernel",
    sources=sorted(glob("jaxsample/_kernels/native/*.cc")),
    extra_compile_args=[*flags, "-O3", "-g0", "-fno-fast-math", "-fvisibility=hidden"],
    language="c++",
    optional=True,
)
setup(
    ext_modules=[kernel],
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": WheelForAnyPython},
    options={"build_ext": {"force": True}},  # A library in build/ may be from other source or another jaxlib.
)
