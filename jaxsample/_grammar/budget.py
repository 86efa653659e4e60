"""A limit on our own work."""


class Budget:
    """A count of steps, so that whether a constraint is refused does not depend on the machine."""

    def __init__(self, steps: int, cause: str) -> None:
        self._left, self._cause = steps, cause

    def spend(self, steps: int) -> None:
        """Raises ValueError, with the cause, if there are not that many left."""
        self._left -= steps
        if self._left < 0:
            raise ValueError(self._cause)
