"""Each request's own list of processors. Which signatures exist is static; which a row runs is data."""

import dataclasses
import functools
from collections.abc import Sequence
from types import EllipsisType
from typing import Any, Self

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsample._core.arithmetic import widen
from jaxsample._core.branching import if_any, if_any_with_effect, select
from jaxsample._core.errors import ParameterError
from jaxsample._core.keys import Tag, derive
from jaxsample._core.manual_axes import vary_like
from jaxsample._core.pytrees import serializable
from jaxsample._core.status import Status
from jaxsample._core.tokens import PAD, round_up_to_power_of_two
from jaxsample._kernels.edits import EditedLogits
from jaxsample._kernels.interface import DrawInputs, DrawOutputs
from jaxsample._kernels.xla.edits import apply_edits
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._stages.arrays import is_pinned
from jaxsample._stages.built_in import BuiltInProcessor
from jaxsample._stages.context import Context
from jaxsample._stages.custom.chain import flatten
from jaxsample._stages.custom.checked import checked_processors
from jaxsample._stages.custom.functions import refusal
from jaxsample._stages.custom.host_functions import NO_FUNCTION, Lease, lease_on
from jaxsample._stages.custom.on_host import OnHost
from jaxsample._stages.custom.signature import Signature, split
from jaxsample._stages.plan import Plan
from jaxsample._stages.stage import Pin, PyTree, Stage

# For each signature, None or its states, each leaf `[R, L, ...]`: one for each row and place in the list.
States = list[PyTree]

_SHORTEST_LIST = 4


@serializable
@flax.struct.dataclass
class UserProcessors(Stage):
    """Each row runs `signatures[order[0]]`, `signatures[order[1]]` and so on, until a -1.

    Until it is padded, a request has no `order`, a signature for each place, and leaves with no axis `L`.

    Attributes:
        order: int32 `[R, L]`.
        leaves: For each signature, its leaves, each `[R, L, ...]`: one for each row and place in the list.
        signatures: The distinct ones.
    """

    order: Any
    leaves: list[list[Any]]
    signatures: tuple[Signature, ...] = flax.struct.field(pytree_node=False)

    field = "logits_processors"
    pin = Pin.EVERY
    limit = None

    def __post_init__(self) -> None:
        # JAX runs this on the result of every transformation, and with any placeholders for the leaves.
        pairs = zip(self.signatures, self.leaves, strict=False) if isinstance(self.leaves, list) else ()
        numbers = jax.tree.leaves([own for signature, own in pairs if signature.runs_on_host])
        vars(self)["_leases"] = [lease_on(leaf) for leaf in numbers]

    @classmethod
    def pack(cls, request: Request) -> Self | None:
        if not (parts := [split(own) for own in checked_processors(request.params, request.config)]):
            return None
        return cls(None, [leaves for _, leaves in parts], tuple(signature for signature, _ in parts))

    @classmethod
    def pinned(cls, config: SamplerConfig) -> Self | None:
        processors = flatten(config.processors)
        for processor in processors:
            try:
                processor._check_ranges(config.vocab_size)
            except ParameterError as error:
                raise ParameterError("processors", ..., f"has a processor that is refused: {error}") from None
        if is_pinned("on_host", config):
            processors += [OnHost(NO_FUNCTION, reads_prompt=False), OnHost(NO_FUNCTION, reads_prompt=True)]
        signatures = list(dict.fromkeys(split(processor)[0] for processor in processors))
        return cls._blank(signatures, max(len(processors), _SHORTEST_LIST)) if signatures else None

    @classmethod
    def fit(cls, rows: Sequence[Self]) -> Self:
        distinct = dict.fromkeys(signature for row in rows for signature in row.signatures)
        length = round_up_to_power_of_two(max(_SHORTEST_LIST, *(len(row.signatures) for row in rows)))
        # In an order that does not depend on the rows', so that moving a request does not recompile.
        return cls._blank(sorted(distinct, key=Signature.sort_key), length)

    @classmethod
    def _blank(cls, signatures: Sequence[Signature], length: int) -> Self:
        leaves = [signature.blank_leaves(length) for signature in signatures]
        return cls(np.full(length, PAD, np.int32), leaves, tuple(signatures))

    def pad(self, shapes: Self) -> Self:
        padded = self._blank(shapes.signatures, shapes.order.shape[0])
        if len(self.signatures) > len(padded.order):
            rule = f"is a list of {len(self.signatures)}, and the pin has room for {len(padded.order)}."
            raise refusal(..., f"{rule} Put a list this long in the config's processors.")
        for place, (signature, leaves) in enumerate(zip(self.signatures, self.leaves, strict=True)):
            fitting = [i for i, pinned in enumerate(shapes.signatures) if pinned == signature]
            fitting = fitting or [i for i, pinned in enumerate(shapes.signatures) if pinned.holds(signature)]
            if not fitting:
                raise self.outside_the_pin(signature.name)
            padded.order[place] = fitting[0]
            for table, leaf in zip(padded.leaves[fitting[0]], leaves, strict=True):
                table[place] = leaf
        return padded

    def describe(self) -> str:
        return f"lists of up to {self.order.shape[1]} from {list(self.signatures)}"

    @classmethod
    def outside_the_pin(cls, value: str | EllipsisType = ...) -> ParameterError:
        rule = (
            "is not in the pin. Put the same function, or a pytree of the same type, shapes and dtypes, in "
            'the config\'s processors; or, for on_host, add "on_host" to its pin.'
        )
        return refusal(value, rule)

    def init(self, context: Context) -> States:
        def of_signature(index: int) -> PyTree:
            states = [self._at(index, place).init(context) for place in range(self.order.shape[1])]
            return jax.tree.map(lambda *leaves: jnp.stack(leaves, axis=1), *states)

        return [of_signature(i) if own.has_state else None for i, own in enumerate(self.signatures)]

    def plan(self, plan: Plan, context: Context) -> Plan:
        """Makes the edits so far on a copy of the logits, and runs the lists on it."""
        given, vocab_size = plan.start.values, context.vocab_size
        # Neither a mask nor a processor may hide that the model's logits were unusable.
        plan = plan.failing(~(widen(given[:, :vocab_size]) < jnp.inf).all(1), Status.INVALID_LOGITS)
        logits = apply_edits(plan.logits(), vocab_size)[:, :vocab_size]
        states = plan.states.get(self.field, [None] * len(self.signatures))
        logits, states = self._run_lists(logits, states, context.only_if(plan.status == 0))
        logits = jnp.pad(logits, [(0, 0), (0, given.shape[1] - vocab_size)], constant_values=-jnp.inf)
        plan = plan.replace(start=EditedLogits(logits), edits={}, raw=plan.start)
        return plan.replace(states=plan.states | {self.field: states}) if self.has_state else plan

    def amend_draw(self, inputs: DrawInputs, context: Context) -> DrawInputs:
        stateful = {i: self._at(i, 0) for i, signature in enumerate(self.signatures) if signature.has_state}
        if indices := [index for index, processor in stateful.items() if processor.reads_surprise]:
            inputs = inputs.with_surprise(self._rows_with(indices))
        reads_logprob = any(processor.reads_logprob for processor in stateful.values())
        return dataclasses.replace(inputs, with_stats=inputs.with_stats or reads_logprob)

    def update(self, states: States, drawn: DrawOutputs) -> States:
        def of_signature(index: int) -> PyTree:
            def at_place(place: jax.Array, state: PyTree) -> PyTree:
                updated = self._at(index, place).update(state, drawn)
                return select(self.order[:, place] == index, updated, state)

            return jax.vmap(at_place, (0, 1), 1)(jnp.arange(self.order.shape[1]), states[index])

        return [of_signature(i) if own.has_state else None for i, own in enumerate(self.signatures)]

    @property
    def takes_key(self) -> bool:
        return any(signature.takes_key for signature in self.signatures)

    def uses_key(self, vocab_size: int) -> bool:
        return any(_uses_key(signature, vocab_size) for signature in self.signatures if signature.takes_key)

    @property
    def has_state(self) -> bool:
        return any(signature.has_state for signature in self.signatures)

    @property
    def runs_on_host(self) -> bool:
        return any(signature.runs_on_host for signature in self.signatures)

    def rows_with_state(self, used: jax.Array) -> jax.Array:
        return self._rows_with([i for i, own in enumerate(self.signatures) if own.has_state])

    def rows_on_host(self) -> jax.Array:
        """Which rows have a processor that runs on the host."""
        return self._rows_with([i for i, own in enumerate(self.signatures) if own.runs_on_host])

    def rows_without_drafts(self, used: jax.Array) -> jax.Array:
        return self._rows_with(
            [i for i, own in enumerate(self.signatures) if own.has_state or own.runs_on_host]
        )

    def leases(self) -> list[Lease]:
        return vars(self)["_leases"]

    def released(self, row: jax.Array) -> Self:
        leaves = [
            [leaf.at[row].set(NO_FUNCTION) for leaf in own] if signature.runs_on_host else own
            for signature, own in zip(self.signatures, self.leaves, strict=True)
        ]
        return dataclasses.replace(self, leaves=leaves)

    def _run_lists(self, logits: jax.Array, states: States, context: Context) -> tuple[jax.Array, States]:
        """Runs the lists on whole rows `[R, V]`. The context's key is that of the draw."""

        def run_place(logits: jax.Array, own: tuple[jax.Array, States]) -> tuple[jax.Array, States]:
            place, states = own
            key = derive(context.key, Tag.PROCESSOR, place) if self.takes_key else None
            new_states = []
            for index, state in enumerate(states):
                here = dataclasses.replace(context.only_if(self.order[:, place] == index), given_key=key)
                run = functools.partial(self._run, index, place, logits, state, here)
                branch = if_any_with_effect if self.signatures[index].runs_on_host else if_any
                logits, state = branch(here.used, run, (logits, state))
                new_states.append(state)
            return logits, new_states

        places = jnp.arange(self.order.shape[1], dtype=jnp.int32)
        logits, by_place = lax.scan(run_place, vary_like(logits, context.used), (places, _swap_axes(states)))
        return logits, _swap_axes(by_place)

    def _run(
        self, index: int, place: jax.Array, logits: jax.Array, state: PyTree, context: Context
    ) -> tuple[jax.Array, PyTree]:
        # The other rows run it too, with blank fields. What it makes of them must not reach their gradients.
        processor, given = self._at(index, place), select(context.used, logits, lax.stop_gradient(logits))
        return select(context.used, processor.apply_with_state(state, given, context), (logits, state))

    def _at(self, index: int, place: jax.Array | int) -> BuiltInProcessor:
        """One signature's processor, with each row's values at a place in its list."""
        return self.signatures[index].with_leaves([leaf[:, place] for leaf in self.leaves[index]])

    def _rows_with(self, indices: list[int]) -> jax.Array:
        return (self.order[..., None] == jnp.array(indices, jnp.int32)[None, None]).any((1, 2))


@functools.lru_cache(maxsize=256)
def _uses_key(signature: Signature, vocab_size: int) -> bool:
    return signature.with_leaves(signature.blank_leaves()).uses_key(vocab_size)


def _swap_axes(states: States) -> States:
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), states)
