"""The two ways to run a function of one row over a batch. Both give the same tokens."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

T = TypeVar("T")


@jax.custom_batching.custom_vmap
def _any_row(wanted: jax.Array) -> jax.Array:
    """Under `vmap`, `any` over the rows. JAX allows no collective over them inside a caller's `shard_map`."""
    return wanted


_any_row.def_vmap(lambda _count, _is_batched, wanted: (wanted.any(0), False))


@dataclasses.dataclass(frozen=True)
class Schedule:
    """How rows share the device.

    Attributes:
        lockstep: Whether all rows run at once, under `vmap`, or each in its turn, with branches of its own.
        blocks_per_trip: How many blocks the race scores before it looks at their bounds again.
        tokens_per_trip: How much of a history is read at a time, so that its length, not its capacity, costs.
    """

    lockstep: bool
    blocks_per_trip: int
    tokens_per_trip: int

    def map(self, f: Callable[..., T], *rows: Any) -> T:
        """Stacks `f` of each row of some arrays."""
        return jax.vmap(f)(*rows) if self.lockstep else lax.map(lambda row: f(*row), rows)

    def some_row(self, wanted: jax.Array) -> jax.Array:
        """Whether any row that runs together with this one wants something."""
        return _any_row(wanted) if self.lockstep else wanted


# A row stays in a CPU's cache, and pays for its own request alone. An accelerator wants few, wide steps.
CPU = Schedule(lockstep=False, blocks_per_trip=8, tokens_per_trip=256)
ACCELERATOR = Schedule(lockstep=True, blocks_per_trip=128, tokens_per_trip=2**31)

# Tests run either schedule on any backend with `with forced(schedule):`. It is a part of jit's cache key.
forced = jax.make_user_context(None)


def for_platform(f: Callable[[Schedule], T]) -> T:
    """Calls `f` with the schedule for the platform that the program is lowered for."""
    if forced.value is not None:
        return f(forced.value)
    return lax.platform_dependent(cpu=lambda: f(CPU), default=lambda: f(ACCELERATOR))


def select(condition: jax.Array, a: T, b: T) -> T:
    """`jnp.where` over two pytrees."""
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), a, b)


def take(tree: T, index: Any) -> T:
    """Indexes the first axis of every leaf. The index is in range."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf).at[index].get(wrap_negative_indices=False), tree)
