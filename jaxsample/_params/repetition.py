"""When an output counts as stuck in a loop."""

from typing import TYPE_CHECKING

from jaxsample._core.errors import quote
from jaxsample._params.fields import Count, Int
from jaxsample._params.static_types import IntField
from jaxsample._params.validated import (
    Validated,
    field,
    refusal,
)

if TYPE_CHECKING:
    from jaxsample._params.static_types import clone_like


class RepetitionDetectionParams(Validated):
    """Ends an output whose last tokens are `min_count` back-to-back copies of one block.

    Attributes:
        max_pattern_size: The longest block to look for, in tokens. 0 turns detection off.
        min_pattern_size: The shortest block. 0 acts as 1.
        min_count: How many copies end the output. At least 2.
    """

    _outer = "repetition_detection"

    max_pattern_size: IntField[Count] = field(
        "must be an integer from 0. Use 0 to turn detection off.", default=0
    )
    min_pattern_size: IntField[Count] = field("must be an integer from 0 to max_pattern_size.", default=0)
    min_count: IntField[Int] = field("must be an integer, 2 or more.", default=0)

    if TYPE_CHECKING:

        @clone_like(lambda: RepetitionDetectionParams)
        def clone(self) -> None: ...  # type: ignore[override]

    def _check(self) -> None:
        if self.min_pattern_size > self.max_pattern_size:
            rule = f"is over max_pattern_size={quote(self.max_pattern_size)}. Lower it, or raise that."
            raise refusal(self, "min_pattern_size", rule)
        if self.max_pattern_size and self.min_count < 2:
            rule = "must be 2 or more, since one copy is no repetition. Try 3."
            raise refusal(self, "min_count", rule)
