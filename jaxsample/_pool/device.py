"""The pool's slots on the device, and the few programs that it runs on them."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jaxsample._draw.inputs import as_array
from jaxsample._draw.mesh import mesh_of
from jaxsample._draw.result import Result
from jaxsample._params.errors import ParameterError
from jaxsample._pool.output import Output
from jaxsample._pool.pending import fewest_columns
from jaxsample._serving.state import Admission, State, admit_many, checked_state
from jaxsample._serving.step import step
from jaxsample._tokens import PAD

Step = Callable[..., tuple[State, Result]]

_ADMITTED_AT_ONCE = 8


class DeviceSlots:
    """Owns the state, and always passes it arguments in the same way, so that few programs are compiled.

    A slot is never released. Every step names its slots, and passes -1 for those that no output holds.
    """

    def __init__(self, state: State, own_step: Step | None) -> None:
        self.state, self._own_step = state, own_step
        self._group = min(_ADMITTED_AT_ONCE, len(state.finished))

    def admit(self, outputs: Sequence[tuple[int, Output]]) -> None:
        """Writes each output to the slot that it is paired with."""
        for start in range(0, len(outputs), self._group):
            group = outputs[start : start + self._group]
            admissions = [_admission(slot, output) for slot, output in group]
            size = 1 if len(group) == 1 else self._group
            self.state = admit_many(self.state, admissions, [output.number for _, output in group], size)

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
                self.state = state
                return result
        raise ParameterError("step", self._own_step, "must return (state, result), as js.step does.")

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

    def _admit_nothing(self) -> None:
        for size in (1, self._group, self._group, 1):
            self.state = admit_many(self.state, [], [], size)


def _admission(slot: int, output: Output) -> Admission:
    return Admission(
        slot, output.request, output.entry.prompt_ids, output.token_ids, output.save_processor_state()
    )


@functools.partial(jax.jit, donate_argnums=0)
def _step(state: State, logits: jax.Array, **arrays: Any) -> tuple[State, Result]:
    state, result = step(state, logits, **arrays)
    if (mesh := mesh_of(logits)).auto_axes:  # XLA could leave it sharded in another way after each program.
        state = jax.lax.with_sharding_constraint(state, NamedSharding(mesh, PartitionSpec()))
    return state, result
