"""The tokens that open and close a model's reasoning."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field

from jaxsample._core.errors import ParameterError, quote
from jaxsample._params.fields import Count, Ordered, Tuple
from jaxsample._params.static_types import IntLike
from jaxsample._params.validated import Validated, field

_Marker = Ordered[Annotated[Tuple[Count], Field(min_length=1)]]
_Ids = IntLike | Iterable[IntLike]
_RULE = "must be a non-empty list of token ids. Tokenize the marker's text first."


class ThinkingMarkers(Validated):
    """The token sequences around a model's reasoning.

    Attributes:
        start: Opens the reasoning, like `<think>`.
        natural_end: Closes it, like `</think>`.
        forced_end: What is forced when `thinking_token_budget` runs out. By default `natural_end`;
            it may put a phrase before it.
    """

    start: _Marker = field(_RULE)
    natural_end: _Marker = field(_RULE)
    forced_end: _Marker = field(_RULE)

    def __init__(self, start: _Ids, natural_end: _Ids, forced_end: _Ids | None = None) -> None:
        super().__init__(
            start=start, natural_end=natural_end, forced_end=natural_end if forced_end is None else forced_end
        )

    if TYPE_CHECKING:

        def clone(  # type: ignore[override]
            self, /, *, start: _Ids = ..., natural_end: _Ids = ..., forced_end: _Ids | None = ...
        ) -> Self: ...

    @classmethod
    def _from_dict(cls, values: Mapping[str, Any]) -> Self:
        for name in sorted(values.keys() - cls._fields):
            raise cls._unknown(name)
        for name in ("start", "natural_end"):
            if name not in values:
                raise cls._missing(name)
        return cls(**values)

    def _check(self) -> None:
        if not _contains(self.forced_end, self.natural_end):
            rule = f"lacks natural_end={quote(self.natural_end)}, so forcing would never end. Append that."
            raise ParameterError("forced_end", self.forced_end, rule)
        for name in ("natural_end", "forced_end"):
            if _contains(getattr(self, name), self.start):
                rule = f"holds start={quote(self.start)}, so it would reopen what it closes. Change one."
                raise ParameterError(name, getattr(self, name), rule)


def _contains(sequence: tuple[int, ...], part: tuple[int, ...]) -> bool:
    return any(sequence[offset : offset + len(part)] == part for offset in range(len(sequence)))
