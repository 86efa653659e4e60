"""The pool's slots on the device, and the few programs that it runs on them."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jaxsample._core.errors import ParameterError
from jaxsample._core.masks import mask_words
from jaxsample._core.processor_state import ProcessorState
from jaxsample._core.result import Result
from jaxsample._core.tokens import PAD
from jaxsample._pool.output import Output
from jaxsample._pool.pending import fewest_columns
from jaxsample._sampler.batch import column_of
from jaxsample._sampler.inputs import as_array
from jaxsample._sampler.mesh import mesh_of
from jaxsample._slots.decode import Forward
from jaxsample._slots.several_steps import decode
from jaxsample._slots.state import Admission, State, admission_key, admit_many, checked_state
from jaxsample._slots.step import step
from jaxsample._stages.logprobs import ListedLogprobs, TopLogprobs

Step = Callable[..., tuple[State, Result]]

_ADMITTED_AT_ONCE = 8


class DecodeCall(NamedTuple):
    """The arguments of `RequestPool.decode` that only the device reads."""

    forward: Forward[Any]
    carry: Any
    tokens: jax.Array | np.ndarray
    num_steps: int


class DeviceSlots:
    """Owns the state, and always passes it arguments in the same way, so that few programs are compiled.

    A slot is never released. Every step names its slots, and passes -1 for those that no output holds.
    """

    def __init__(self, state: State, own_step: Step | None, *, has_grammars: bool) -> None:
        self.state, self._own_step, self._has_grammars = state, own_step, has_grammars
        self._open_masks: dict[tuple[int, object], jax.Array] = {}  # By their rows and their sharding.
        self._blank_slot = jax.tree.map(lambda leaf: np.asarray(leaf)[:1].copy(), state)
        self._group = min(_ADMITTED_AT_ONCE, len(state.finished))

    @property
    def is_lost(self) -> bool:
        """Whether the state was donated to a call that did not return a new one."""
        return self.state.output.ids.is_deleted()

    def reset(self) -> None:
        """Makes the slots anew, on the devices of the old ones, so that the same programs serve them."""

        def like(old: jax.Array, blank: np.ndarray) -> jax.Array:
            return jax.device_put(blank.repeat(old.shape[0], 0), old.sharding if old.committed else None)

        self.state = jax.tree.map(like, self.state, self._blank_slot)

    def admit(self, outputs: Sequence[tuple[int, Output]]) -> None:
        """Writes each output to the slot that it is paired with."""
        for start in range(0, len(outputs), self._group):
            group = outputs[start : start + self._group]
            admissions = [_admission(slot, output) for slot, output in group]
            size = 1 if len(group) == 1 else self._group
            self.state = admit_many(self.state, admissions, [output.number for _, output in group], size)

    def key_of(self, output: Output) -> np.ndarray:
        """The two words of the key that an output gets in any slot. They do not reveal the pool's key."""
        return admission_key(self.state, output.number) if output.key is None else output.key

    def processor_state_from(self, leaves: list[np.ndarray]) -> ProcessorState:
        """One slot's state, from the leaves of that of another pool."""
        blank, structure = jax.tree.flatten(self._blank_slot._processor_state)
        if [(x.shape, x.dtype) for x in leaves] != [(x.shape, x.dtype) for x in blank]:
            rule = "have states unlike those of the pool that the request left. Give both configs the same."
            raise ParameterError("processors", ..., rule)
        return jax.tree.unflatten(structure, leaves)

    def step(
        self, logits: Any, slots: np.ndarray, mask: ArrayLike | None, drafts: np.ndarray | None
    ) -> Result:
        """Starts a step. A row whose slot is -1 takes no token."""
        if self._own_step is None:
            logits = as_array("logits", logits)
        returned = (self._own_step or _step)(
            checked_state(self.state),
            logits,
            slots=slots,
            commit=slots != PAD,
            grammar_mask=mask,
            drafts=drafts,
        )
        match returned:
            case (State(), Result(tokens=jax.core.Tracer())):
                rule = "is traced, but a pool works on the host. Pass your jit as RequestPool(step=)."
                raise ParameterError("logits", ..., rule)
            case (State() as state, Result() as result):
                if self._own_step and (fault := self._fault_in(state, result, len(slots), drafts)):
                    rule = f"returned {fault}. Pass its arrays to one js.step, and return what that returns."
                    raise ParameterError("step", self._own_step, rule)
                self.state = state
                return result
        raise ParameterError("step", self._own_step, "must return (state, result), as js.step does.")

    def decode(self, call: DecodeCall, slots: np.ndarray, mask: ArrayLike | None) -> tuple[Result, Any]:
        """Starts several steps, and returns their result and the new carry."""
        state = checked_state(self.state)
        sharding = state.finished.sharding if state.finished.committed else None
        # The program holds the model, so one serves whether or not a row has a grammar, and wherever the
        # tokens come from.
        if mask is None and self._has_grammars:
            if (len(slots), sharding) not in self._open_masks:
                shape = len(slots), mask_words(state.batch.config.vocab_size)
                self._open_masks[len(slots), sharding] = jax.device_put(
                    np.full(shape, -1, np.int32), sharding
                )
            mask = self._open_masks[len(slots), sharding]
        tokens, mask = jax.device_put((call.tokens, mask), sharding)
        if isinstance(tokens, jax.core.Tracer):
            raise ParameterError("tokens", ..., "is traced, but a pool works on the host. Use js.decode.")
        self.state, carry, result = decode(
            state, call.forward, call.carry, tokens, call.num_steps, slots, grammar_mask=mask
        )
        return result, carry

    def warm_up_decode(self, call: DecodeCall) -> Any:
        """Runs `decode` on rows of padding, and returns the carry."""
        padding = np.full(len(call.tokens), PAD, np.int32)
        self._admit_nothing()
        for _ in range(2):  # The first call may move the state and the carry to the model's devices.
            for _ in range(2):  # Once on the state that an admission leaves, and once on a call's.
                result, carry = self.decode(call, padding, None)
                call = call._replace(carry=carry)
            fewest_columns(result.logprobs, 1)
            self._admit_nothing()
        return jax.block_until_ready(call.carry)

    def warm_up(
        self,
        shapes: Iterable[tuple[int, ...]],
        inputs: Callable[[tuple[int, ...]], Any],
        mask_widths: Iterable[int | None],
    ) -> None:
        """Runs every program on rows of padding. Each of `shapes` is `(B,)` or, for drafts, `(B, K + 1)`."""
        variants = list(itertools.product(shapes, mask_widths))
        self._admit_nothing()
        # The first step may move the state to the logits' devices, and is then another program.
        for shape, mask_width in variants[:1] + variants:
            mask = None if mask_width is None else np.full((*shape, mask_width), -1, np.int32)
            drafts = np.full((shape[0], shape[1] - 1), PAD, np.int32) if len(shape) > 1 else None
            for _ in range(2):  # Once on the state that an admission leaves, and once on a step's.
                result = self.step(inputs(shape), np.full(shape[0], PAD, np.int32), mask, drafts)
            fewest_columns(result.logprobs, 1)
            self._admit_nothing()
        jax.block_until_ready(self.state)

    def _fault_in(self, state: State, result: Result, num_rows: int, drafts: np.ndarray | None) -> str | None:
        """How what a caller's own step returned differs from what `js.step` returns."""
        if state is self.state:
            return "the state that it was given"
        if state.output.ids.shape != self.state.output.ids.shape:
            return "the state of other slots"
        shape = (num_rows,) if drafts is None else (num_rows, drafts.shape[1] + 1)
        for name, expected in (("tokens", shape), ("status", shape[:1])):
            if (actual := np.shape(getattr(result, name))) != expected:
                return f"{name} of the shape {list(actual)}, and not {list(expected)}"
        batch = self.state.batch
        for name, is_needed in (
            ("logprobs", any((column_of(batch, TopLogprobs), column_of(batch, ListedLogprobs)))),
            ("stats", batch.config.stats),
            ("processor_state", self.state._processor_state),
        ):
            if is_needed and getattr(result, name) is None:
                return f"a result without {name}"
        return None

    def _admit_nothing(self) -> None:
        for size in (1, self._group, self._group, 1):
            self.state = admit_many(self.state, [], [], size)
        admission_key(self.state, 0)


def _admission(slot: int, output: Output) -> Admission:
    histories = output.entry.prompt_ids, output.token_ids
    return Admission(slot, output.request, *histories, output.save_processor_state(), output.key)


@functools.partial(jax.jit, donate_argnums=0)
def _step(state: State, logits: jax.Array, **arrays: Any) -> tuple[State, Result]:
    state, result = step(state, logits, **arrays)
    if (mesh := mesh_of(logits)).auto_axes:  # XLA could leave it sharded in another way after each program.
        state = jax.lax.with_sharding_constraint(state, NamedSharding(mesh, PartitionSpec()))
    return state, result
