"""Checking the arguments of a pool's step, on the host."""

from collections.abc import Sequence

import numpy as np
from jax.typing import ArrayLike

from jaxsample._core.errors import ParameterError
from jaxsample._core.tokens import PAD
from jaxsample._sampler.inputs import as_array


def slots_of_rows(
    name: str, rows: object, slots: ArrayLike | None, commit: ArrayLike | None, is_used: Sequence[object]
) -> list[int]:
    """Each row's slot, or -1 if the row is padding or is not committed.

    Args:
        name: The argument that has the `rows`.
        rows: The logits, or the tokens.
        slots: As the caller gave them.
        commit: Likewise.
        is_used: For each slot, something true if it holds an output.
    """
    num_slots = len(is_used)
    if slots is None:
        # A caller's own step may take anything in place of logits.
        num_rows = (getattr(rows, "shape", None) or [num_slots])[0]
        if num_rows > num_slots:
            rule = f"has {num_rows} rows, and there are {num_slots} slots. Pass a row a slot, or slots=."
            raise ParameterError(name, ..., rule)
        if any(is_used[num_rows:]):
            rule = f"has {num_rows} rows, and a later slot is in use. Pass a row a slot, or slots=."
            raise ParameterError(name, ..., rule)
        array = np.arange(num_rows)
    else:
        array = np.asarray(as_array("slots", slots))
        are_integers = array.dtype.kind in "iu" or not array.size
        if array.ndim != 1 or not are_integers or ((array < PAD) | (array >= num_slots)).any():
            rule = f"must have an integer in [0, {num_slots}) for each row, or -1 for padding."
            raise ParameterError("slots", array.tolist(), rule)
        array = array.astype(np.int32)
        if np.bincount(array[array != PAD], minlength=1).max() > 1:
            raise ParameterError("slots", array.tolist(), "names a slot twice. Give each slot one row.")
    if commit is not None:
        flags = np.asarray(as_array("commit", commit))
        if (flags.size and flags.dtype != bool) or flags.shape not in ((), array.shape):
            raise ParameterError("commit", flags.tolist(), f"must have a bool for each of {len(array)} rows.")
        array = np.where(flags, array, PAD)
    return array.tolist()


def drafts_of_rows(drafts: ArrayLike, num_rows: int) -> np.ndarray:
    """A new int32 `[B, K]`."""
    array = np.asarray(as_array("drafts", drafts))
    if array.ndim != 2 or len(array) != num_rows or (array.size and array.dtype.kind != "i"):
        rule = (
            f"has the type {array.dtype}{list(array.shape)}. Pass integers [{num_rows}, K], padded with -1."
        )
        raise ParameterError("drafts", ..., rule)
    return array.astype(np.int32)
