"""Checking the arguments of a pool's step, on the host."""

import numpy as np
from jax.typing import ArrayLike

from jaxsample._draw.inputs import as_array
from jaxsample._params.errors import ParameterError
from jaxsample._tokens import PAD


def slots_of_rows(
    logits: object, slots: ArrayLike | None, commit: ArrayLike | None, num_slots: int
) -> list[int]:
    """Each row's slot, or -1 if the row is padding or is not committed."""
    if slots is None:
        # A caller's own step may take anything in place of logits.
        num_rows = (getattr(logits, "shape", None) or [num_slots])[0]
        if num_rows > num_slots:
            rule = f"has {num_rows} rows, and there are {num_slots} slots. Pass a row a slot, or slots=."
            raise ParameterError("logits", ..., rule)
        array = np.arange(num_rows)
    else:
        array = np.asarray(as_array("slots", slots))
        if array.ndim != 1 or array.dtype.kind not in "iu" or ((array < PAD) | (array >= num_slots)).any():
            rule = f"must have an integer in [0, {num_slots}) for each row, or -1 for padding."
            raise ParameterError("slots", array.tolist(), rule)
        array = array.astype(np.int32)
        if np.bincount(array[array != PAD], minlength=1).max() > 1:
            raise ParameterError("slots", array.tolist(), "names a slot twice. Give each slot one row.")
    if commit is not None:
        flags = np.asarray(as_array("commit", commit))
        if flags.dtype != bool or flags.shape not in ((), array.shape):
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
