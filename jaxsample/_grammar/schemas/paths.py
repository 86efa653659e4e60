"""Saying where in a user's schema a fault is."""

import contextlib
import json
import re
from collections.abc import Iterator

Path = tuple[str | int, ...]

_SHOWN_STEPS = 16
_SHOWN_CHARACTERS = 64


class SchemaError(ValueError):
    """A fault at one place in a schema.

    Attributes:
        owner: What the schema belongs to, such as `the tool "search"`, if the request has several parts.
    """

    def __init__(self, cause: str, path: Path, owner: str | None = None) -> None:
        super().__init__(cause)
        self.path, self.owner = path, owner

    @property
    def place(self) -> str:
        """Such as `at $.properties.tags of the tool "search"`."""
        steps = "".join(map(_written, self.path[-_SHOWN_STEPS:]))
        start = "$" if len(self.path) <= _SHOWN_STEPS else "$."
        return f"at {start}{steps}" + (f" of {self.owner}" if self.owner else "")


@contextlib.contextmanager
def faults_at(path: Path) -> Iterator[None]:
    """Gives a place to each ValueError that has none yet."""
    try:
        yield
    except SchemaError:
        raise
    except ValueError as error:
        raise SchemaError(str(error), path) from None


def _written(step: str | int) -> str:
    if isinstance(step, str) and re.fullmatch(r"[\w$]+", step[:_SHOWN_CHARACTERS]):
        return f".{step[:_SHOWN_CHARACTERS]}"
    return f"[{json.dumps(step[:_SHOWN_CHARACTERS] if isinstance(step, str) else step)}]"
