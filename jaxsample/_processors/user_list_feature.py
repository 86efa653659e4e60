"""Packing each request's own list of processors."""

import functools
from collections.abc import Sequence
from types import EllipsisType
from typing import Any

import jax
import numpy as np

from jaxsample._features.feature import Feature, is_pinned
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._params.errors import ParameterError
from jaxsample._processors.built_in import BuiltInProcessor, check_ranges
from jaxsample._processors.chain import flatten
from jaxsample._processors.functions import refusal
from jaxsample._processors.mirostat import Mirostat
from jaxsample._processors.on_host import OnHost
from jaxsample._processors.stateful import Stateful
from jaxsample._processors.user_list import Kind, UserProcessors
from jaxsample._pytrees import classes_in
from jaxsample._tokens import PAD, round_up_to_power_of_two

_SHORTEST_LIST = 4


class UserProcessorsFeature(Feature[UserProcessors]):
    """Until it is padded, a row has a kind for each place in its list, and leaves with no axis for that."""

    field = "logits_processors"
    pin = None

    def pack(self, request: Request) -> UserProcessors | None:
        processors = flatten(request.params.logits_processors)
        for processor in processors:
            check_ranges(processor)
        parts = [_split(processor) for processor in processors]
        if not parts:
            return None
        return UserProcessors(None, [leaves for _, leaves in parts], tuple(kind for kind, _ in parts))

    def pinned(self, config: SamplerConfig) -> UserProcessors | None:
        processors = flatten(config.processors)
        if is_pinned("on_host", config):
            processors += [OnHost(PAD, reads_prompt=False), OnHost(PAD, reads_prompt=True)]
        kinds = list(dict.fromkeys(_split(processor)[0] for processor in processors))
        return _blank(kinds, max(len(processors), _SHORTEST_LIST)) if kinds else None

    def fit(self, rows: Sequence[UserProcessors]) -> UserProcessors:
        # In an order that does not depend on the rows', so that moving a request does not recompile.
        kinds = sorted(dict.fromkeys(kind for row in rows for kind in row.kinds), key=_description)
        return _blank(kinds, round_up_to_power_of_two(max(_SHORTEST_LIST, *(len(row.kinds) for row in rows))))

    def pad(self, row: UserProcessors, shapes: UserProcessors) -> UserProcessors:
        padded = _blank(shapes.kinds, shapes.order.shape[0])
        if len(row.kinds) > len(padded.order):
            rule = f"is a list of {len(row.kinds)}, and the pin has room for {len(padded.order)}."
            raise refusal(..., f"{rule} Put a list this long in the config's processors.")
        for place, (kind, leaves) in enumerate(zip(row.kinds, row.leaves, strict=True)):
            fitting = [i for i, pinned in enumerate(shapes.kinds) if pinned == kind]
            fitting = fitting or [i for i, pinned in enumerate(shapes.kinds) if pinned.holds(kind)]
            if not fitting:
                raise self.outside_the_pin(kind.name)
            padded.order[place] = fitting[0]
            for table, leaf in zip(padded.leaves[fitting[0]], leaves, strict=True):
                table[place] = leaf
        return padded

    def describe(self, rows: UserProcessors) -> str:
        return f"lists of up to {rows.order.shape[1]} from {list(rows.kinds)}"

    def outside_the_pin(self, value: str | EllipsisType = ...) -> ParameterError:
        rule = (
            "is not in the pin. Put the same function, or a pytree of the same type, shapes and dtypes, in "
            'the config\'s processors; or, for on_host, add "on_host" to its pin.'
        )
        return refusal(value, rule)


USER_PROCESSORS = UserProcessorsFeature()


def processors_use_key(request: Request) -> bool:
    """Whether one of a request's processors draws random numbers."""
    packed = USER_PROCESSORS.pack(request)
    return packed is not None and any(_uses_key(kind, request.config.vocab_size) for kind in packed.kinds)


def processors_have_state(request: Request) -> bool:
    """Whether a request has a state to save, of its own processors or of the `mirostat` field."""
    processors = flatten(request.params.logits_processors)
    return bool(request.params.mirostat) or any(isinstance(own, Stateful | Mirostat) for own in processors)


@functools.lru_cache(maxsize=256)
def _uses_key(kind: Kind, vocab_size: int) -> bool:
    if not kind.has_state or kind.is_mirostat:
        return kind.takes_key
    leaves = map(np.zeros, kind.shapes, kind.dtypes)
    return jax.tree.unflatten(kind.structure, leaves).uses_key(vocab_size)


def _description(kind: Kind) -> str:
    return f"{kind.name} {kind.shapes} {kind.dtypes} {kind.structure}"


def _blank(kinds: Sequence[Kind], length: int) -> UserProcessors:
    leaves = [
        [np.zeros((length, *shape), dtype) for shape, dtype in zip(kind.shapes, kind.dtypes, strict=True)]
        for kind in kinds
    ]
    return UserProcessors(np.full(length, PAD, np.int32), leaves, tuple(kinds))


def _array(leaf: Any) -> np.ndarray:
    """A copy of a field. Python's numbers take 32 bits even under x64, as they would beside the logits."""
    array = np.array(leaf, {int: np.int32, float: np.float32}.get(type(leaf)) or jax.dtypes.result_type(leaf))
    if array.dtype.kind in "iu" and not np.array_equal(array, leaf):
        raise OverflowError(f"it does not fit {array.dtype}")
    return array


def _split(processor: BuiltInProcessor) -> tuple[Kind, list[np.ndarray]]:
    """A processor's static part, and its arrays."""
    leaves, structure = jax.tree.flatten(processor)
    has_state, runs_on_host = isinstance(processor, Stateful | Mirostat), isinstance(processor, OnHost)
    name = getattr(processor, "name", "on_host" if runs_on_host else type(processor).__name__)
    try:
        arrays = [_array(leaf) for leaf in leaves]
    except (TypeError, ValueError, OverflowError) as error:
        rule = "has a field that no array can hold. Declare it with flax.struct.field(pytree_node=False)."
        raise refusal(name, rule) from error
    shapes, dtypes = tuple(array.shape for array in arrays), tuple(array.dtype for array in arrays)
    takes_key = isinstance(processor, Stateful) or getattr(processor, "takes_key", False)
    kind = Kind(name, structure, classes_in(processor), shapes, dtypes, takes_key, has_state, runs_on_host)
    return kind, arrays
