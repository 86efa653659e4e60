"""Changes to logits, described and not yet made, so that a kernel can make them without a copy."""

import enum

import flax.struct
import jax

from jaxsample._core.id_lists import IdLists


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
    BAN_REPEATS = 8
    """An id that would extend a repeat, as `Repeats` defines it, gets -inf."""
    LOWER_REPEATS = 9
    """Such an id gets `x - amounts[0] * amounts[1] ** (n - shortest)`, where `n` is its longest repeat.

    `amounts[0]` is positive and `amounts[1]` is at least 1. docs/methods-spec.md defines the power.
    """


@flax.struct.dataclass
class Repeats:
    """Which repeats an edit looks for in each row's list.

    An id extends a repeat of length `n` if the `n` ids before one of its places are also the list's last `n`.
    No repeat is longer than the count of ids after the last breaker, and an id that is a breaker on its own
    extends none.

    Attributes:
        window: int32 `[R]`, from 0. Only this many of the list's last ids are read.
        shortest: int32 `[R]`, from 0. Shorter repeats do not count.
        breaker_mask: uint32 `[R, words]`. Id `t` is a breaker if bit `t % 32` of word `t // 32` is set.
        breaker_ids: int32 `[R, n]`: further breakers, as sequences end to end.
        breaker_remaining: int32 `[R, n]`: how many ids of its sequence follow each, and -1 after the last.
        spared_ids: int32 `[R, n]`, padded with -1: ids that the edit leaves alone. They break no repeat.
    """

    window: jax.Array
    shortest: jax.Array
    breaker_mask: jax.Array | None = None
    breaker_ids: jax.Array | None = None
    breaker_remaining: jax.Array | None = None
    spared_ids: jax.Array | None = None


@flax.struct.dataclass
class Edit:
    """One operation on each row's list of ids.

    Attributes:
        operation: What is done. Static.
        ids: Each row's list.
        used: bool `[R]`: the rows that it applies to.
        amounts: float32 `[R, n]`, flushed, as the operation says; None if it needs none.
        repeats: What `BAN_REPEATS` and `LOWER_REPEATS` look for.
        window: int32 `[R]`, from 0: only this many of the last ids of each row's list count as listed. None
            for all of them. Only `ADD`, `ADD_PER_OCCURRENCE` and `SCALE` have one.
    """

    operation: Operation = flax.struct.field(pytree_node=False)
    ids: IdLists
    used: jax.Array
    amounts: jax.Array | None = None
    repeats: Repeats | None = None
    window: jax.Array | None = None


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
