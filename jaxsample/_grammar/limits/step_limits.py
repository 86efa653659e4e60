"""The counts that bound one step of a request's grammar."""

import dataclasses
import math
from typing import Any

from jaxsample._core.extras import import_extra
from jaxsample._grammar.limits.shape import Shape

DEFAULT_WORK = 50_000  # Parser items in one step.
_DEFAULT_WORK_OF_RULES = 12_500  # The items of Lark and GBNF rules can cost far more than a schema's.
_MAX_WORK = 1 << 40  # No step comes near this, and llguidance's counters hold it.

# At 50,000, these give llguidance's own defaults.
_WORK_PER_ROW_ITEM = 25
_LEXER_FUEL_PER_WORK = 4
_LEXER_STATES_PER_WORK = 5

_LEAST_ROW_ITEMS = 500
_LEAST_ROWS_IN_STEP = 30
_ROW_ITEMS_PER_WIDTH = 1.25  # A schema's widest row has more items than `measure_unions` counts.
_MAX_SHARES = 4  # With a smaller share, an ambiguous grammar of arithmetic would not run.

# How many masks at the default limits take some 50 ms in all, at the most.
_MASKS_IN_STEP = 8
_PLAIN_MASKS_IN_STEP = 64
_SQUARED_WIDTHS_IN_STEP = 45_000_000  # A mask costs the square of its widest row.


@dataclasses.dataclass(frozen=True)
class Limits:
    """The limits of one request.

    Attributes:
        work: The `max_grammar_work` that they come from.
        is_lowered: Whether the config has set that below its default.
        for_llguidance: The `LLParserLimits`, for each mask.
        masks_in_step: How many masks its outputs and their drafts should have in one step.
    """

    work: int
    is_lowered: bool
    for_llguidance: Any
    masks_in_step: int


def limits_for(shape: Shape, max_grammar_work: int | None, *, kind: str, outputs: int) -> Limits:
    """Raises ValueError for a grammar whose rules alone go over them.

    Args:
        shape: The grammar.
        max_grammar_work: The config's.
        kind: The field of `StructuredOutputsParams` that it comes from.
        outputs: How many rows of the batch the request can take.
    """
    has_rules = kind == "grammar"
    holds_wide_schema = shape.union_width > _LEAST_ROW_ITEMS // 2 and shape.ambiguity == 1
    default = _DEFAULT_WORK_OF_RULES if has_rules and not holds_wide_schema else DEFAULT_WORK
    work = min(max_grammar_work or default, _MAX_WORK)
    step_items, row_items = work, max(work // _WORK_PER_ROW_ITEM, _LEAST_ROW_ITEMS)
    for count, limit, what in (
        (shape.width, row_items, "alternatives and optional parts at one place in its rules"),
        (shape.size, 30 * row_items, "alternatives and optional parts in its rules"),
        (
            shape.union_width,
            2 * row_items,
            "parser items for the alternatives and optional keys of one value",
        ),
        (
            shape.pairs,
            5000 * max(work // default, 1),
            "pairs of an overlapping alternative and one around it",
        ),
    ):
        if count > limit:
            raise ValueError(f"it needs {count} {what}, and max_grammar_work={work} allows {limit}")
    row_items = max(row_items, math.ceil(_ROW_ITEMS_PER_WIDTH * shape.union_width))
    if shape.ambiguity > 1:
        # Its time grows as about the square of these counts, and each output adds its own.
        divisor = shape.ambiguity * min(math.sqrt(outputs), _MAX_SHARES)
        least = _LEAST_ROWS_IN_STEP * shape.width / shape.ambiguity
        step_items = min(work, math.ceil(max(work / divisor, least)))
        row_items = min(row_items, shape.width + shape.union_width + math.ceil(row_items / divisor))
    lexer_work = min(max_grammar_work or DEFAULT_WORK, _MAX_WORK)
    limits = import_extra("llguidance", "structured").LLParserLimits(
        step_max_items=step_items,
        max_items_in_row=row_items,
        step_lexer_fuel=_LEXER_FUEL_PER_WORK * lexer_work,
        max_lexer_states=_LEXER_STATES_PER_WORK * max(lexer_work, DEFAULT_WORK),
        verbose_errors=False,
    )
    is_plain = kind == "choice" or (shape.is_plain_schema and not has_rules)
    masks = _PLAIN_MASKS_IN_STEP if is_plain else _MASKS_IN_STEP
    masks = min(masks, _SQUARED_WIDTHS_IN_STEP // max(shape.union_width, 1) ** 2)
    if has_rules and holds_wide_schema:  # Its own rules have all the items that the schema needs.
        masks = 1
    return Limits(work, work < default, limits, max(masks, 1) * max(work // default, 1))
