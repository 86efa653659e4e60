"""When the kernels are loaded, and when the native one is set aside."""

import _ctypes
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jaxlib.version
import numpy as np
import pytest
from jax.experimental import serialize_executable

import jaxsample as js
from jaxsample._kernels import native
from jaxsample._kernels.native import build_flags, library

needs_kernel = pytest.mark.skipif(native.why_unavailable() is not None, reason="the kernel is not built")

KEY, LOGITS = np.uint32([1, 2]), np.random.default_rng(0).normal(size=(4, 200)).astype(np.float32)


def output_of(script, *arguments):
    """What a script prints in a fresh process."""
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def lowered(**options):
    return jax.jit(lambda logits: js.draw(KEY, logits, **options).tokens).lower(LOGITS)


LOAD = """
import pickle, sys
import jax
from jax.experimental.serialize_executable import deserialize_and_load
import jaxsample

assert not jax._src.xla_bridge.backends_are_initialized()
serialized, logits = pickle.load(open(sys.argv[1], "rb"))
print(deserialize_and_load(*serialized, execution_devices=jax.devices()[:1])(logits).tolist())
"""


@needs_kernel
@pytest.mark.slow
def test_a_serialized_executable_runs_in_a_fresh_process(tmp_path):
    # An executable that came from the compile cache cannot be serialized whole, so this one is new each time.
    nonce = np.random.default_rng().integers(2**31 - 1, dtype=np.int32)
    program = jax.jit(lambda logits: js.draw(KEY, logits).tokens + nonce // 2).lower(LOGITS)
    assert "custom_call @jaxsample" in program.as_text()
    (tmp_path / "saved").write_bytes(
        pickle.dumps((serialize_executable.serialize(program.compile()), LOGITS))
    )
    assert output_of(LOAD, tmp_path / "saved") == str(
        (js.reference.draw(KEY, LOGITS).tokens + nonce // 2).tolist()
    )


FIRST_USE = """
import jax
import numpy as np
import jaxsample as js

traces = []
own = jax.jit(lambda x: traces.append(1) or x + 1)
own(1)
draw = jax.jit(lambda logits: js.draw(np.uint32([1, 2]), logits, implementation="pallas"))
draw.trace(np.zeros((2, 256), np.float32)).lower(lowering_platforms=("cuda",))
own(1)
print(len(traces))
"""


@pytest.mark.slow
def test_the_first_use_of_pallas_traces_none_of_the_users_functions_again():
    assert output_of(FIRST_USE) == "1"


@needs_kernel
@pytest.mark.parametrize("changed", [None, "call.h", "handler.cc", "added.h"])
def test_a_kernel_is_used_only_with_the_source_that_it_was_built_from(changed, tmp_path, monkeypatch):
    folder = shutil.copytree(library.PATH.parent, tmp_path / "native")
    monkeypatch.setattr(build_flags, "__file__", str(folder / "build_flags.py"))
    if changed:
        with (folder / changed).open("a") as file:
            file.write("// One more line.\n")
    assert ("built from another version" in str(library.load(library.PATH))) == bool(changed)


@pytest.mark.skipif(not hasattr(_ctypes, "__file__"), reason="it needs some other shared library")
def test_a_kernel_that_does_not_name_its_source_is_not_used():
    assert "built from another version" in library.load(Path(_ctypes.__file__))


@needs_kernel
def test_a_kernel_is_not_used_under_an_older_jaxlib_than_it_was_built_for(monkeypatch):
    monkeypatch.setattr(jaxlib.version, "__version_info__", (0, 9, 30))
    assert "built for jaxlib 0.1" in library.load(library.PATH)
    monkeypatch.setattr(jaxlib.version, "__version_info__", (1, 0, 0))
    assert not isinstance(library.load(library.PATH), str)


def test_a_missing_or_broken_library_has_its_reason(tmp_path):
    assert "was not built" in library.load(tmp_path / "kernel.so")
    (tmp_path / "kernel.so").write_text("not a library")
    assert "cannot be loaded" in library.load(tmp_path / "kernel.so")


@needs_kernel
def test_a_kernel_that_is_set_aside_gives_way_to_xla_and_says_why(monkeypatch):
    monkeypatch.setattr(native, "_kernel", "it is stale.")
    with pytest.warns(RuntimeWarning, match="because it is stale"):
        assert "custom_call @jaxsample" not in lowered(temperature=np.ones((4,)), top_k=1).as_text()
    with pytest.raises(js.ParameterError, match="it is stale"):
        lowered(implementation="native", temperature=np.ones((4,)), top_k=1)


@needs_kernel
def test_a_program_that_was_compiled_for_another_kernel_is_refused(monkeypatch):
    monkeypatch.setattr(native._kernel, "JaxsampleSourceDigest", lambda: 1)
    with pytest.raises(jax.errors.JaxRuntimeError, match="another version of jaxsample"):
        js.draw(KEY, LOGITS[:3, :77]).tokens.block_until_ready()
