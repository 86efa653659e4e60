"""Splitting a processor into its arrays, which are data in a batch, and the rest, which is static."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxsample._core.pytrees import Classes, classes_in
from jaxsample._stages.built_in import BuiltInProcessor
from jaxsample._stages.custom.functions import refusal


@dataclasses.dataclass(frozen=True)
class Signature:
    """All that is static about a processor. Those with one signature share a part of the program."""

    name: str
    structure: Any
    classes: Classes
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]
    takes_key: bool
    has_state: bool
    runs_on_host: bool

    def __repr__(self) -> str:
        return self.name

    def with_leaves(self, leaves: Sequence[Any]) -> Any:
        """The inverse of `split`."""
        return jax.tree.unflatten(self.structure, leaves)

    def blank_leaves(self, *leading: int) -> list[np.ndarray]:
        types = zip(self.shapes, self.dtypes, strict=True)
        return [np.zeros((*leading, *shape), dtype) for shape, dtype in types]

    def holds(self, other: "Signature") -> bool:
        """Whether another fits in this one's arrays, as `Scale(2)` does in those of `Scale(1.5)`."""
        if (self.structure, self.classes, self.shapes) != (other.structure, other.classes, other.shapes):
            return False
        return all(
            np.can_cast(its, own) or (its.kind == "i" and own.kind == "f")
            for own, its in zip(self.dtypes, other.dtypes, strict=True)
        )

    def sort_key(self) -> str:
        """It is the same in every process."""
        return f"{self.name} {self.shapes} {self.dtypes} {self.structure}"


def split(processor: BuiltInProcessor) -> tuple[Signature, list[np.ndarray]]:
    """A processor's static part, and copies of its arrays."""
    leaves, structure = jax.tree.flatten(processor)
    name = getattr(processor, "name", "on_host" if processor.runs_on_host else type(processor).__name__)
    try:
        arrays = [_array(leaf) for leaf in leaves]
    except (TypeError, ValueError, OverflowError) as error:
        rule = "has a field that no array can hold. Declare it with flax.struct.field(pytree_node=False)."
        raise refusal(name, rule) from error
    shapes, dtypes = tuple(array.shape for array in arrays), tuple(array.dtype for array in arrays)
    needs = processor.takes_key, processor.has_state, processor.runs_on_host
    return Signature(name, structure, classes_in(processor), shapes, dtypes, *needs), arrays


def _array(leaf: Any) -> np.ndarray:
    """A copy of a field. Python's numbers take 32 bits even under x64, as they would beside the logits."""
    array = np.array(leaf, {int: np.int32, float: np.float32}.get(type(leaf)) or jax.dtypes.result_type(leaf))
    if array.dtype.kind in "iu" and not np.array_equal(array, leaf):
        raise OverflowError(f"it does not fit {array.dtype}")
    return array
