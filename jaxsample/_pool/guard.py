"""Keeping a pool from going on after a call that did only a part of its work."""

import dataclasses
import threading
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from jaxsample._core.errors import ParameterError
from jaxsample._pool.metrics import Totals
from jaxsample._pool.output import Entry, Output, Progress

P = ParamSpec("P")
T = TypeVar("T")

_WAY_OUT = "A RequestPool goes on, with every unfinished output, once pool.recover() is called."


class _NeedsRecovery(RuntimeError):
    """The pool refuses all work until `recover`."""


@dataclasses.dataclass(slots=True, eq=False)
class Changes:
    """What one call is about to change, noted beforehand so that `recover` can undo it.

    Slots and the queue are not noted, since `recover` makes them anew.

    Attributes:
        have_begun: Whether the call is past its checks.
        added: The request that it adds.
        ended: The requests that it ends.
        scored: The request whose prompt scores it changes.
        progress: The outputs that it advances or ends, each with how far it had come.
        totals: The metrics' counts before it changed them.
    """

    have_begun: bool = False
    added: Entry | None = None
    ended: list[Entry] = dataclasses.field(default_factory=list)
    scored: Entry | None = None
    progress: list[tuple[Output, Progress]] = dataclasses.field(default_factory=list)
    totals: Totals | None = None


class Guard:
    """Runs a pool's calls, and remembers those that raised.

    Attributes:
        lock: For the streams and the queue. It is never held to wait for a step.
        failed: The changes of each call that has failed since the last recovery.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.failed: list[Changes] = []

    def run(self, call: Callable[Concatenate[Changes, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Returns the call's result, or else leaves the pool as it was, or else marks the pool as failed.

        A context manager would not do: an interrupt in its `__exit__` would lose the result unnoticed.
        """
        changes = Changes()
        try:
            self.check()
            return call(changes, *args, **kwargs)
        except _NeedsRecovery:
            raise
        except BaseException as error:
            # A refusal is told by its class alone, since a signal can interrupt a call of `isinstance`.
            if changes.have_begun or error.__class__ is not ParameterError:
                self.failed += [changes]
                error.add_note(_WAY_OUT)
            raise

    def check(self) -> None:
        """Refuses to work on a failed pool. Call it again with the lock, if another thread could fail."""
        if self.failed:
            raise _NeedsRecovery(f"An earlier call of this pool failed or was interrupted. {_WAY_OUT}")
