"""Set-up for the tests and for the docstrings' examples."""

import gc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

jax.config.update("jax_num_cpu_devices", 8)
if (
    jax.config.jax_compilation_cache_dir is None
):  # Compiling is most of the tests' time, so a second run is quick.
    jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parent / ".cache" / "xla"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
gc.set_threshold(100_000)  # JAX's caches hold millions of objects, and each full collection visits them all.


@pytest.fixture(autouse=True)
def _names_for_examples(doctest_namespace: dict) -> None:
    doctest_namespace.update(jax=jax, jnp=jnp, np=np)
