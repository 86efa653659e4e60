"""The search of `repetition_detection` as a kernel, since the host waits for each trip of an XLA loop."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsample._core.id_lists import IdLists
from jaxsample._kernels.depth import BLOCK
from jaxsample._kernels.pallas.launch import launch
from jaxsample._kernels.pallas.row import Layouts, Ref, window
from jaxsample._kernels.rules.row import INT_MAX
from jaxsample._kernels.rules.tokens import ONE, ZERO


class _Inputs(NamedTuple):
    newest_first: Any
    min_size: Any
    max_size: Any
    copies: Any


def ends_in_copies(ids: IdLists, min_size: jax.Array, max_size: jax.Array, copies: jax.Array) -> jax.Array:
    """As the function of this name in `xla/repetition.py`."""
    back = jnp.arange(ids.capacity + BLOCK, dtype=jnp.int32)  # The spare block keeps every read in bounds.
    inputs = _Inputs(ids.at(ids.length[:, None] - 1 - back[None]), min_size, max_size, copies)
    output: Any = jax.ShapeDtypeStruct(max_size.shape, jnp.int32)
    return launch(_search_row, inputs, output, ()) > 0


def _search_row(inputs: _Inputs, is_found: Ref, scratch: tuple[()], layouts: Layouts) -> None:
    """Tries each size in turn, and compares a block of ids at a time with those one pattern before."""
    min_size, max_size, repeats = inputs.min_size, inputs.max_size, inputs.copies - ONE

    def read(start: jax.Array) -> jax.Array:
        return layouts.load(window(inputs.newest_first, start, BLOCK), (BLOCK,))

    def is_open(search: tuple[jax.Array, jax.Array]) -> jax.Array:
        num_failed, num_equal = search
        size = min_size + num_failed
        return (size <= max_size) & (num_equal < size * repeats)

    def compare(search: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        num_failed, num_equal = search
        size = min_size + num_failed
        places = num_equal + layouts.assign(lax.broadcasted_iota(np.int32, (BLOCK,), 0))
        differs = (read(num_equal) != read(num_equal + size)) & (places < size * repeats)
        has_failed = INT_MAX(differs.astype(np.int32))
        return num_failed + has_failed, (num_equal + np.int32(BLOCK)) * (ONE - has_failed)

    num_failed, _ = lax.while_loop(is_open, compare, (ZERO, ZERO))
    is_found[...] = (min_size + num_failed <= max_size).astype(np.int32)
