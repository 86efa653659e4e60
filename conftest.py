"""Set-up for the tests and for the docstrings' examples."""

import gc
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import compiling

jax.config.update("jax_num_cpu_devices", 8)
# Compiling is most of the tests' time, so a second run is quick.
if jax.config.jax_compilation_cache_dir is None:
    jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parent / ".cache" / "xla"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
gc.set_threshold(100_000)  # JAX's caches hold millions of objects, and each full collection visits them all.
compiling.spend_little_effort()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "optimized: gets XLA's default options; see tests/compiling.py")
    config.addinivalue_line("markers", "each_jax: rests on what JAX changes, so CI runs it on the newest too")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Iterator[None]:
    with compiling.optimized(item.get_closest_marker("optimized") is not None):
        return (yield)


@pytest.fixture(autouse=True)
def _names_for_examples(doctest_namespace: dict) -> None:
    doctest_namespace.update(jax=jax, jnp=jnp, np=np)
