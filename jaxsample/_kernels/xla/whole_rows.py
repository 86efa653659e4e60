"""Work that must read a whole row. It runs on groups of the rows that need it, so the others pay nothing."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxsample._core.branching import any_row, if_any, select, take
from jaxsample._core.manual_axes import vary_like
from jaxsample._kernels.xla.row import ArrayRow
from jaxsample._kernels.xla.table import Table

A = TypeVar("A")
T = TypeVar("T")


def until_done(
    table: Table,
    step: Callable[[ArrayRow, A, T], T],
    arguments: A,
    state: T,
    is_unfinished: Callable[[T], jax.Array],
    *,
    is_common: bool = False,
) -> T:
    """Calls `step(row, its arguments, its state)` for each row, for as long as that is unfinished.

    The arguments and the state have the row as their first axis. Any row may fill up a group, and what `step`
    makes of it there is dropped. The work `is_common` if most rows are likely to need it.
    """
    step = _traced_once(step)

    def loop(size: int) -> T:
        def trip(state: T) -> T:
            return _serve(table, size, is_unfinished(state), step, (arguments, state), state)

        start = vary_like(state, table.logits)
        return lax.while_loop(lambda state: any_row(is_unfinished(state)), trip, start)

    return _for_each_platform(table, loop, is_common)


def for_rows(
    table: Table,
    is_wanted: jax.Array,
    f: Callable[[ArrayRow, A], T],
    arguments: A,
    otherwise: T,
    *,
    is_common: bool = False,
    is_certain: bool = False,
) -> T:
    """`f(row, its arguments)` in the rows where it is wanted, and `otherwise` in the others.

    If it `is_certain` that some row wants it, a single group needs no branch.
    """
    step = _traced_once(lambda row, own: (f(row, own), jnp.bool_(False)))

    def run(size: int) -> T:
        def trip(state: tuple[T, jax.Array]) -> tuple[T, jax.Array]:
            return _serve(table, size, state[1], step, (arguments,), state)

        if size < len(is_wanted):
            start = vary_like((otherwise, is_wanted), table.logits)
            return lax.while_loop(lambda state: any_row(state[1]), trip, start)[0]

        def of_all_rows() -> T:
            return trip((otherwise, jnp.ones_like(is_wanted)))[0]

        zeros = jax.tree.map(jnp.zeros_like, otherwise)
        results = of_all_rows() if is_certain else if_any(is_wanted, of_all_rows, zeros, like=table.logits)
        return select(is_wanted, results, otherwise)

    return _for_each_platform(table, run, is_common)


def _for_each_platform(table: Table, run: Callable[[int], T], is_common: bool) -> T:
    """Runs with the size of a group. An accelerator wants few trips, and a CPU wants to stay in its cache."""
    rows = len(table.index)
    cpu, default = (min(rows, 8), min(rows, 256)) if is_common else (1, min(-(-rows // 8), 32))
    if cpu == default:
        return run(cpu)
    return lax.platform_dependent(cpu=lambda: run(cpu), default=lambda: run(default))


def _serve(
    table: Table, size: int, is_waiting: jax.Array, step: Callable[..., T], own: tuple[object, ...], old: T
) -> T:
    """The results of `step(row, *its own)` for the first `size` rows that wait, and `old` for the others."""
    if size == len(is_waiting) == len(table.logits):  # One group of all rows needs no copy.
        results = jax.vmap(lambda logits, *own: step(table.row_of(logits), *own))(table.logits, *own)
        return vary_like(select(is_waiting, results, old), table.logits)
    place = jnp.cumsum(is_waiting, dtype=jnp.int32) - 1  # In the queue. The last row fills up a group.
    group = (place[None, :-1] < jnp.arange(size, dtype=jnp.int32)[:, None]).sum(1, dtype=jnp.int32)
    results = jax.vmap(lambda index, *own: step(table.row(index), *own))(*take((table.index, *own), group))
    return vary_like(
        select(is_waiting & (place < size), take(results, place.clip(0, size - 1)), old), table.logits
    )


def _traced_once(step: Callable[..., T]) -> Callable[..., T]:
    """So that the platforms share one trace."""
    jitted = jax.jit(lambda tokens, size, *own: step(ArrayRow(tokens, size), *own), static_argnums=1)
    return lambda row, *own: jitted(row.tokens, row.vocab_size, *own)
