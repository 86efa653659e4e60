"""The protocol of all that a request can ask of the sampler. docs/architecture.md shows how to add one."""

import dataclasses
import enum
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, ClassVar, Self

import jax
import numpy as np

from jaxsample._core.errors import ParameterError
from jaxsample._core.tokens import round_up_to_power_of_two
from jaxsample._kernels.interface import DrawInputs, DrawOutputs
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._params.sampling import SamplingParams
from jaxsample._stages.arrays import blank, count, is_pinned, number
from jaxsample._stages.context import Context
from jaxsample._stages.custom.host_functions import Lease
from jaxsample._stages.plan import Plan

PyTree = Any

_SPECS = {spec.name: spec for spec in dataclasses.fields(SamplingParams)}
_SHORTEST_LIST = 8


class Pin(enum.Enum):
    """Which pins have a stage."""

    EVERY = enum.auto()
    FULL = enum.auto()
    """`pin=True`, and one that names it."""
    NAMED = enum.auto()


class Stage:
    """One thing that a request can ask for, as a pytree. A subclass overrides only what it needs.

    On the host, an instance holds one request's NumPy scalars and flat lists. A batch stacks these, so on the
    device each leaf has the row as its first axis. There a stage acts on the rows that its context `used`.

    Attributes:
        field: The request's field that turns it on. It names the stage in a batch and in refusals.
        request_fields: For each attribute that is a number or a list of ids, the request's field that has its
            meaning and its range. If all are numbers, no more is needed to pack the stage.
        pin: Which pins have it. Its name in a pin is declared with its field.
        limit: The config's field that sets the capacity of its lists under a pin, if one does.
    """

    field: ClassVar[str]
    request_fields: ClassVar[dict[str, str]] = {}
    pin: ClassVar[Pin] = Pin.FULL
    limit: ClassVar[str | None] = "max_list_ids"

    # Packing, on the host.

    @classmethod
    def is_on(cls, params: SamplingParams) -> bool:
        """Whether a request uses it. A field's default is its off value."""
        return getattr(params, cls.field) != _SPECS[cls.field].default

    @classmethod
    def pack(cls, request: Request) -> Self | None:
        """What a request asks, or None if it does not use the stage."""
        if not cls.is_on(request.params):
            return None
        fields = cls.request_fields.items()
        return cls(**{name: _scalar(field, getattr(request.params, field)) for name, field in fields})

    @classmethod
    def pinned(cls, config: SamplerConfig) -> Self | None:
        """A row in the shapes that a pin has, or None if the config rules the stage out."""
        return cls(**{name: _scalar(field, 0) for name, field in cls.request_fields.items()})

    @classmethod
    def is_in_pin(cls, config: SamplerConfig) -> bool:
        if cls.pin is Pin.FULL and (config.pin is True or is_pinned("all", config)):
            return True
        return cls.pin is Pin.EVERY or is_pinned(cls.field, config) or is_pinned(cls._pin_name(), config)

    @classmethod
    def fit(cls, rows: Sequence[Self]) -> Self:
        """A row in shapes that hold each of these."""

        def fit(*leaves: np.ndarray) -> np.ndarray:
            if not leaves[0].ndim:
                return leaves[0]
            return np.empty(round_up_to_power_of_two(max(_SHORTEST_LIST, *map(len, leaves))), leaves[0].dtype)

        return jax.tree.map(fit, *rows)

    def pad(self, shapes: Self) -> Self:
        """This row in the shapes of another, or its refusal."""

        def pad(leaf: np.ndarray, like: np.ndarray) -> np.ndarray:
            if leaf.shape == like.shape:
                return leaf
            if len(leaf) > like.shape[0]:
                raise self.past_the_pin(len(leaf), like.shape[0])
            return np.concatenate([leaf, blank(like)[len(leaf) :]])

        return jax.tree.map(pad, self, shapes)

    def describe(self) -> str:
        """What is static about a batch's rows, for `Batch.why_recompile`."""
        sizes = [leaf.shape[1] for leaf in jax.tree.leaves(self) if leaf.ndim > 1]
        return f"room for {max(sizes)}" if sizes else "used"

    @classmethod
    def outside_the_pin(cls, value: str | EllipsisType = ...) -> ParameterError:
        rule = f'is not in the pin. Add "{cls._pin_name()}" to the config\'s pin.'
        return ParameterError(cls.field, value, rule)

    @classmethod
    def past_the_pin(cls, size: int, capacity: int) -> ParameterError:
        rule = (
            f"has {size} entries, over the pin's {capacity}. Send fewer, or raise the config's {cls.limit}."
        )
        return ParameterError(cls.field, ..., rule)

    @classmethod
    def _pin_name(cls) -> str:
        name = _SPECS[cls.field].metadata["pin"]
        return name if isinstance(name, str) else cls.field

    # One step, on the device, in the order of the calls.

    def ending_ids(self) -> jax.Array | None:
        """int32 `[R, n]`, padded with -1: ids that would end the output, which some other stages spare."""
        return None

    def init(self, context: Context) -> PyTree:
        """The state before the first token, if it `has_state`. Later it is `plan.states[field]`."""
        return None

    def plan(self, plan: Plan, context: Context) -> Plan:
        """Adds its edits or its cut: its part in the distribution that the token is drawn from."""
        return plan

    def amend_draw(self, inputs: DrawInputs, context: Context) -> DrawInputs:
        """Changes how the token is picked, or asks the draw for more. `process` does not call it."""
        return inputs

    def update(self, state: PyTree, drawn: DrawOutputs) -> PyTree:
        """The state after the draw."""
        return state

    def is_finished(self, context: Context) -> jax.Array | None:
        """bool `[R]`: the outputs that it ends. The context's output holds the new token."""
        return None

    # What it needs.

    @property
    def takes_key(self) -> bool:
        """Whether its context must have a key."""
        return False

    def uses_key(self, vocab_size: int) -> bool:
        """Whether one request's result depends on that key, so that the request needs a seed."""
        return self.takes_key

    @property
    def has_state(self) -> bool:
        return False

    @property
    def runs_on_host(self) -> bool:
        return False

    def rows_with_state(self, used: jax.Array) -> jax.Array:
        """If it `has_state`, which of the rows that use it need theirs."""
        return used

    def rows_without_drafts(self, used: jax.Array) -> jax.Array:
        """If it `has_state` or `runs_on_host`, which of those rows must see each token once, in order."""
        return used

    def leases(self) -> list[Lease]:
        """What keeps its host functions alive."""
        return []

    def released(self, row: jax.Array) -> Self:
        """Without what one row keeps alive on the host."""
        return self


def _scalar(field: str, value: Any) -> np.ndarray:
    return number(value) if isinstance(_SPECS[field].default, float) else count(value)
