"""Calling a host processor once for each token, however often the pool draws that token."""

import math
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxsample._stages.custom.on_host import is_plain_function


class HostCalls:
    """One output's use of one host function, which may have a state that nobody can save or rewind.

    A token is drawn again after a preemption or a recovery. It then gets the row that the function returned
    the first time.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._rows: dict[int, np.ndarray | None] = {}  # By position. None if the call did not return.
        self._num_final: float = 0
        self._lock = threading.RLock()  # A step that was given up may still run beside a new one.

    def stand_in(self) -> Callable[..., np.ndarray | None]:
        """What a slot calls in place of the function. It does not keep the function alive."""
        reference = weakref.ref(self)
        return lambda *arguments: None if (calls := reference()) is None else calls._call(*arguments)

    def forget_before(self, position: int) -> None:
        """Lets go of the rows of tokens that will never be drawn again."""
        self._num_final = position
        for earlier in [each for each in list(self._rows) if each < position]:
            del self._rows[earlier]

    def hand_over(self) -> dict[int, np.ndarray | None]:
        """The rows that it holds. Until `forget_before`, no step that is still running calls the function."""
        with self._lock:
            self._num_final = math.inf
            return dict(self._rows)

    def take_over(self, rows: dict[int, np.ndarray | None]) -> None:
        """Starts with the rows that the function has returned in another pool."""
        self._rows = dict(rows)

    def _call(self, *arguments: Any) -> np.ndarray | None:
        *_, output, logits = arguments
        with self._lock:
            if (position := len(output)) not in self._rows and position >= self._num_final:
                try:
                    row = self._function(*arguments)
                    self._rows[position] = np.array(logits if row is None else row, np.float32)
                except BaseException as error:
                    # An interrupt may have left an object's state half changed. A plain function has none.
                    if isinstance(error, Exception) or not is_plain_function(self._function):
                        self._rows[position] = None
                    raise
            row = self._rows.get(position)
        return np.full_like(logits, np.nan) if row is None else row
