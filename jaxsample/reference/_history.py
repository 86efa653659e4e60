"""One row's tokens so far."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from jaxsample._core.errors import ParameterError
from jaxsample._core.tokens import PAD, Tokens


@dataclasses.dataclass(frozen=True)
class History:
    """A row of the caller's buffers. To read one that was not passed is an error.

    `end_ids` are the ids that would end the output.
    """

    buffers: dict[str, Tokens | None]
    row: int
    given_position: int | None
    end_ids: frozenset[int] = frozenset()

    @property
    def prompt(self) -> list[int]:
        return self._ids("prompt")

    @property
    def output(self) -> list[int]:
        return self._ids("output")

    @property
    def position(self) -> int:
        if self.given_position is not None:
            return self.given_position
        if self.buffers["output"] is None:
            raise ParameterError("position", None, "is needed. Pass the outputs as Tokens, or position=.")
        return len(self.output)

    @property
    def is_valid(self) -> bool:
        """Whether the position is not negative, and each length fits its buffer."""
        given = (tokens for tokens in self.buffers.values() if tokens is not None)
        fits = all(0 <= np.asarray(tokens.length)[self.row] <= tokens.ids.shape[1] for tokens in given)
        return fits and (self.given_position or 0) >= 0

    def tokens(self, name: str) -> Tokens:
        """The prompt or the output, as a user's processor sees it."""
        ids = self._ids(name)
        padding = [PAD] * (self._buffer(name).ids.shape[1] - len(ids))
        return Tokens(jnp.array(ids + padding, jnp.int32), jnp.int32(len(ids)))

    def _ids(self, name: str) -> list[int]:
        tokens = self._buffer(name)
        return np.asarray(tokens.ids)[self.row, : np.asarray(tokens.length)[self.row]].tolist()

    def _buffer(self, name: str) -> Tokens:
        if (tokens := self.buffers[name]) is None:
            raise ParameterError(name, None, f"is read by a feature in use. Pass the {name}s as Tokens.")
        return tokens


def ends_with(ids: list[int], pattern: Sequence[int] | np.ndarray) -> bool:
    return len(pattern) <= len(ids) and ids[len(ids) - len(pattern) :] == list(pattern)


def last_start(ids: list[int], pattern: Sequence[int]) -> int:
    """Where the last whole copy of a pattern begins, or -1."""
    return max((i for i in range(len(ids)) if ids[i : i + len(pattern)] == list(pattern)), default=-1)
