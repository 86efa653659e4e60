"""Changes to logits, described and not yet made, so that a kernel can make them without a copy."""

import enum

import flax.struct
import jax

from jaxsample._draw.id_lists import IdLists


class Operation(enum.IntEnum):
    """What an edit does to a logit `x`. An id that is listed twice changes once. Results are flushed."""

    BAN = 0
    """A listed id gets -inf."""
    BAN_UNLESS_LAST = 1
    """As `BAN`, but it does nothing if every id that is not listed is at -inf."""
    KEEP_ONLY = 2
    """An id that is not listed gets -inf."""
    FORCE = 3
    """A listed id gets `amounts[0]`, and any other -inf. But NaN and +inf stay, to fail the row."""
    ADD = 4
    """A listed id gets `x + amounts[0]`."""
    ADD_EACH = 5
    """The id in place `i` of the one segment gets `x + amounts[i]`. The ids are distinct."""
    ADD_PER_OCCURRENCE = 6
    """An id that is listed `count` times gets `x + multiply(count, amounts[0])`."""
    SCALE = 7
    """A listed id gets `multiply(x, amounts[0] if x > 0 else amounts[1])`."""


@flax.struct.dataclass
class Edit:
    """One operation on each row's list of ids.

    Attributes:
        operation: What is done. Static.
        ids: Each row's list.
        used: bool `[R]`: the rows that it applies to.
        amounts: float32 `[R, n]`, flushed, as the operation says; None if it needs none.
    """

    operation: Operation = flax.struct.field(pytree_node=False)
    ids: IdLists
    used: jax.Array
    amounts: jax.Array | None = None


@flax.struct.dataclass
class EditedLogits:
    """Logits as they were given, with the changes that are to be made to them: the mask, then each edit.

    Attributes:
        values: `[R, W]`, in float32, bfloat16 or float16. They are widened and flushed as they are read.
        mask: int32 `[R, words]`, with at least a bit for each id. Token `t` gets -inf unless bit `t % 32` of
            word `t // 32` is set.
        edits: In order.
    """

    values: jax.Array
    mask: jax.Array | None = None
    edits: tuple[Edit, ...] = ()
