"""Builds the native CPU kernel. It is optional: without a compiler, the install goes on and XLA serves."""

from glob import glob
from importlib.resources import files

from setuptools import Extension, setup

kernel = Extension(
    "jaxsample._draw.native._kernel",
    sources=sorted(glob("jaxsample/_draw/native/*.cc")),
    depends=sorted(glob("jaxsample/_draw/native/*.h")),
    extra_compile_args=[
        *("-std=c++17", "-O3", "-g0", "-fno-fast-math", "-fvisibility=hidden"),
        *("-isystem", str(files("jaxlib") / "include")),
    ],
    language="c++",
    optional=True,
    py_limited_api=True,  # ctypes loads the library, so one build serves every version of Python.
)
setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
