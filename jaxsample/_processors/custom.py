"""Each request's own list of processors. Which kinds exist is static; which a row runs, and when, is data."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, Self

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._draw.row import Row
from jaxsample._draw.schedule import take
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._processors import feature
from jaxsample._processors.functions import as_transforms, refusal
from jaxsample._processors.on_host import OnHost
from jaxsample._processors.transform import Context, Transform, apply_if
from jaxsample._pytrees import classes_in
from jaxsample._tokens import PAD, round_up_to_power_of_two

_SHORTEST_LIST = 4
_serials = itertools.count()


@dataclasses.dataclass(frozen=True)
class _Kind:
    """All that is static about a processor."""

    name: str
    structure: Any
    classes: tuple[type, ...]
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]

    def __repr__(self) -> str:
        return self.name

    def holds(self, other: "_Kind") -> bool:
        """Whether another fits in this one's arrays, as `Scale(2)` does in those of `Scale(1.5)`."""
        if (self.structure, self.classes, self.shapes) != (other.structure, other.classes, other.shapes):
            return False
        return all(
            np.can_cast(its, own) or (its.kind == "i" and own.kind == "f")
            for own, its in zip(self.dtypes, other.dtypes, strict=True)
        )


@functools.lru_cache(maxsize=1024)
def _serial(kind: _Kind) -> int:
    """Numbers kinds as they are first seen. Names and hashes cannot order them: two lambdas share both."""
    return next(_serials)


def _array(leaf: Any) -> np.ndarray:
    """A copy of a field. Python's numbers take 32 bits even under x64, as they would beside the logits."""
    array = np.array(leaf, {int: np.int32, float: np.float32}.get(type(leaf)) or jax.dtypes.result_type(leaf))
    if array.dtype.kind in "iu" and not np.array_equal(array, leaf):
        raise OverflowError(f"it does not fit {array.dtype}")
    return array


def _split(transform: Transform) -> tuple[_Kind, list[np.ndarray]]:
    leaves, structure = jax.tree.flatten(transform)
    name = getattr(
        transform, "name", "on_host" if isinstance(transform, OnHost) else type(transform).__name__
    )
    try:
        arrays = [_array(leaf) for leaf in leaves]
    except (TypeError, ValueError, OverflowError) as error:
        rule = "has a field that no array can hold. Declare it with flax.struct.field(pytree_node=False)."
        raise refusal(name, rule) from error
    shapes, dtypes = tuple(a.shape for a in arrays), tuple(a.dtype for a in arrays)
    return _Kind(name, structure, classes_in(transform), shapes, dtypes), arrays


@flax.struct.dataclass
class CustomProcessors(Transform):
    """Runs `kinds[order[0]]`, `kinds[order[1]]` and so on, until a -1.

    Attributes:
        order: int32 `[L]`.
        leaves: For each kind, its leaves, each with a first axis `[L]` for the place in the list.
        kinds: The distinct kinds.
    """

    order: Any
    leaves: list[list[Any]]
    kinds: tuple[_Kind, ...] = flax.struct.field(pytree_node=False)

    field = "logits_processors"
    pin = None

    @classmethod
    def _blank(cls, kinds: Sequence[_Kind], length: int) -> Self:
        leaves = [
            [np.zeros((length, *shape), dtype) for shape, dtype in zip(kind.shapes, kind.dtypes, strict=True)]
            for kind in kinds
        ]
        return cls(np.full(length, PAD, np.int32), leaves, tuple(kinds))

    @classmethod
    def pack(cls, request: Request) -> Self | None:
        # Until it is padded, a row has a kind for each place in its list, and leaves with no axis for that.
        parts = [_split(transform) for transform in as_transforms(request.params.logits_processors)]
        return cls(None, [leaves for _, leaves in parts], tuple(kind for kind, _ in parts)) if parts else None

    @classmethod
    def room(cls, config: SamplerConfig) -> Self | None:
        transforms = as_transforms(config.processors)
        if feature.is_pinned("on_host", config):
            transforms += [OnHost(PAD, reads_prompt=False), OnHost(PAD, reads_prompt=True)]
        kinds = list(dict.fromkeys(_split(transform)[0] for transform in transforms))
        return cls._blank(kinds, max(len(transforms), _SHORTEST_LIST)) if kinds else None

    @classmethod
    def fit(cls, rows: Sequence[Self]) -> Self:
        kinds = sorted(dict.fromkeys(kind for row in rows for kind in row.kinds), key=_serial)
        return cls._blank(
            kinds, round_up_to_power_of_two(max(_SHORTEST_LIST, *(len(row.kinds) for row in rows)))
        )

    def padded(self, shapes: Self) -> Self:
        padded = self._blank(shapes.kinds, shapes.order.shape[0])
        if len(self.kinds) > len(padded.order):
            rule = f"is a list of {len(self.kinds)}, and the pin has room for {len(padded.order)}."
            raise refusal(..., f"{rule} Put a list this long in the config's processors.")
        for place, (kind, leaves) in enumerate(zip(self.kinds, self.leaves, strict=True)):
            fitting = [i for i, pinned in enumerate(shapes.kinds) if pinned == kind]
            fitting = fitting or [i for i, pinned in enumerate(shapes.kinds) if pinned.holds(kind)]
            if not fitting:
                raise self.outside_the_pin(kind.name)
            padded.order[place] = fitting[0]
            for table, leaf in zip(padded.leaves[fitting[0]], leaves, strict=True):
                table[place] = leaf
        return padded

    def describe(self) -> str:
        return f"lists of up to {self.order.shape[1]} from {list(self.kinds)}"

    def outside_the_pin(self, value: Any = ...) -> Exception:
        rule = (
            "is not in the pin. Put the same function, or a pytree of the same type, shapes and dtypes, in "
            'the config\'s processors; or, for on_host, add "on_host" to its pin.'
        )
        return refusal(value, rule)

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        def run_next(row: Row, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            place, logits = state
            for index, (kind, leaves) in enumerate(zip(self.kinds, self.leaves, strict=True)):
                transform = jax.tree.unflatten(kind.structure, take(leaves, place))
                logits = apply_if(self.order[place] == index, transform, logits, context.on(row))
            return place + 1, logits

        length = (self.order != PAD).sum(dtype=jnp.int32)
        return context.row.repeat(lambda state: state[0] < length, run_next, (jnp.int32(0), logits))[1]
