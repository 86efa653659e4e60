"""What a pool reports of its load, and of how its outputs have ended."""

import collections
import dataclasses
from typing import NamedTuple, Self


@dataclasses.dataclass(frozen=True)
class PoolMetrics:
    """A snapshot from `RequestPool.metrics`. It counts outputs, so a request counts `n` times.

    Attributes:
        waiting: How many outputs wait for `fill`.
        running: How many hold a slot.
        uncollected: How many steps have been started and not collected.
        preemptions: How often an output has lost its slot so far, by `preempt` or by a failure under drafts.
        finished: How many outputs have ended so far, by `(finish_reason, cause)`. The cause is `""` unless
            the reason is `"error"`. Then it is `"grammar"`, `"lost_state"`, `"caller"` for
            `abort(error=)`, or a `Status` in lower case, such as `"invalid_logits"`.
        mask_seconds: The host's time so far in computing grammar masks.
    """

    waiting: int
    running: int
    uncollected: int
    preemptions: int
    finished: dict[tuple[str, str], int]
    mask_seconds: float


class Totals(NamedTuple):
    """The counts so far. They are replaced and never changed, so any thread can read them."""

    preemptions: int
    finished: collections.Counter[tuple[str, str]]

    def with_finished(self, reason: str, cause: str, count: int = 1) -> Self:
        """The totals once more outputs have ended. Only an error has a cause."""
        finished = self.finished.copy()
        finished[reason, cause if reason == "error" else ""] += count
        return self._replace(finished=finished)
