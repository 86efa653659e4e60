"""Keeping a host function alive for exactly as long as some array could make the device call it.

The device knows a function only by its number, so that a new one does not recompile. The table here is weak.
What keeps a function alive is a `Lease`, which a batch takes on the numbers in its arrays whenever it is
built. JAX builds it anew as the result of `jit`, `device_put` or `tree.map`, so the lease follows the values.
"""

import contextlib
import itertools
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

NO_FUNCTION = 0

_COUNTER = itertools.count()
_FUNCTIONS: weakref.WeakValueDictionary[int, "HostFunction"] = weakref.WeakValueDictionary()
_NOT_FINALIZED: set[int] = set()
_LEASES: weakref.WeakSet["Lease"] = weakref.WeakSet()


class HostFunction:
    """A user's callable, under a positive int32 that no other living one has."""

    def __init__(self, call: Callable[..., Any]) -> None:
        numbers = (1 + count % (2**31 - 1) for count in _COUNTER)
        self.call, self.number = call, next(number for number in numbers if number not in _FUNCTIONS)
        _FUNCTIONS[self.number] = self
        _NOT_FINALIZED.add(self.number)

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        """Outlives the steps that have been started, since one of them may not have called it yet."""
        if is_exiting():  # The globals may be gone.
            return
        is_collected = self.number not in _FUNCTIONS  # The cycle collector clears weak references first.
        _FUNCTIONS[self.number] = self
        _NOT_FINALIZED.discard(self.number)
        if not is_collected:  # The collector may run under any lock, so it must not wait.
            with contextlib.suppress(Exception):  # A step that has failed raises where its result is read.
                jax.effects_barrier()
        # The barrier covers only this thread's steps. Any others show by their results.
        if (is_collected or threading.active_count() > 1) and (pending := _pending_arrays()):
            threading.Thread(target=self._outlive, args=(pending,), daemon=True).start()

    def _outlive(self, pending: list[jax.Array]) -> None:
        while pending:
            array = pending.pop()
            with contextlib.suppress(Exception):
                array.block_until_ready()
                continue
            if array.is_deleted():  # It was donated, so a later step's results stand for it.
                pending = _pending_arrays()


def _pending_arrays() -> list[jax.Array]:
    pending = []
    for array in jax.live_arrays():
        with contextlib.suppress(RuntimeError):  # Another thread has just donated it.
            pending += [] if array.is_ready() else [array]
    return pending


def function_of(number: int) -> Callable[..., Any]:
    """The callable that a step asks for. If the collector has just found it, it is back in a moment."""
    for _ in range(1000):
        may_return = number in _NOT_FINALIZED
        if (function := _FUNCTIONS.get(number)) is not None:
            return function.call
        if not may_return:
            break
        time.sleep(0.005)
    raise LookupError("Its function is gone. Compile the request again in this process.")


class Lease:
    """Keeps some functions alive."""

    def __init__(self, functions: Iterable[HostFunction]) -> None:
        self.functions = tuple(functions)
        if self.functions:
            _LEASES.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return lease_on, (np.array([function.number for function in self.functions], np.int32),)


def lease_on(numbers: Any, *, always: bool = False) -> Lease:
    """A lease on the functions that a pytree's leaf names. A tracer or a placeholder names none."""
    if isinstance(numbers, np.ndarray | np.integer | int):
        named = np.unique(numbers).tolist() if np.asarray(numbers).dtype.kind in "iu" else []
        return Lease(filter(None, map(_FUNCTIONS.get, named)))
    is_concrete = isinstance(numbers, jax.Array) and not isinstance(numbers, jax.core.Tracer)
    # Reading an array waits for the device. A batch's comes from another batch's, so it needs a lease only if
    # some batch has one.
    if not is_concrete or not (_LEASES or always) or numbers.is_deleted():
        return Lease(())
    # The array holds the lease too, since it may outlive its batch, as a leaf or as a constant of a program.
    if "_jaxsample_lease" not in vars(numbers):
        shards = jax.device_get([shard.data for shard in numbers.addressable_shards])
        vars(numbers)["_jaxsample_lease"] = lease_on(np.concatenate(shards, axis=None))
    return vars(numbers)["_jaxsample_lease"]


def keep_in_program(leases: Iterable[Lease]) -> None:
    """Under `jit`, known numbers become constants. The compiled program must then hold their leases."""
    held = [lease for lease in leases if lease.functions]
    if held and isinstance(jnp.zeros(()), jax.core.Tracer):
        jax.debug.callback(lambda _=held: None)
