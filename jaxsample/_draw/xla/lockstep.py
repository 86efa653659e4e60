"""Control flow for a function of one row that runs under `vmap`.

All rows take a branch, or another trip of a loop, if any of them needs it. A row's `active` flag says whether
it does, so that the others cannot prolong the work that they only follow.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax import lax

from jaxsample._draw.branching import any_row, if_any, select
from jaxsample._draw.manual_axes import vary_like
from jaxsample._draw.xla.row import Row

T = TypeVar("T")


def when(
    row: Row, wanted: jax.Array | bool, f: Callable[[Row], T], otherwise: T, *, likely: bool = False
) -> T:
    """`f(row)` if it is wanted, else `otherwise`. A Python bool decides while tracing.

    If it is `likely` that some row wants it, there is no branch, which would make a GPU's host wait.
    """
    if isinstance(wanted, bool):
        return f(row) if wanted else otherwise
    row = row.only_if(wanted)

    def run() -> T:
        return select(row.active, f(row), otherwise)

    return run() if likely else if_any(row.active, run, otherwise, like=row.table)


def repeat(
    row: Row,
    unfinished: Callable[[T], jax.Array],
    f: Callable[[Row, T], T],
    state: T,
    *,
    likely: bool = False,
) -> T:
    """`while unfinished(state): state = f(row, state)`. The first trip may be `likely`, as in `when`."""

    def trip(state: T) -> T:
        running = row.only_if(unfinished(state))
        return vary_like(select(running.active, f(running, state), state), row.table)

    state = vary_like(state, row.table)
    return lax.while_loop(
        lambda state: any_row(row.active & unfinished(state)), trip, trip(state) if likely else state
    )
