"""Running each request's own list of processors. Which kinds exist is static; which a row runs is data."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsample._draw.branching import if_any, if_any_with_effect, select
from jaxsample._draw.keys import Tag, derive
from jaxsample._draw.manual_axes import vary_like
from jaxsample._draw.seam import DrawOutputs
from jaxsample._features.context import Context
from jaxsample._processors.mirostat import Mirostat
from jaxsample._processors.stateful import PyTree
from jaxsample._pytrees import Classes, serializable

# For each kind, None or its states, each leaf `[R, L, ...]`: one for each row and place in the list.
States = list[PyTree]


@dataclasses.dataclass(frozen=True)
class Kind:
    """All that is static about a processor."""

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

    @property
    def is_mirostat(self) -> bool:
        """Mirostat's state follows each token's exact surprise, and users' states its logprob."""
        return issubclass(self.structure.node_data()[0], Mirostat)

    def holds(self, other: "Kind") -> bool:
        """Whether another fits in this one's arrays, as `Scale(2)` does in those of `Scale(1.5)`."""
        if (self.structure, self.classes, self.shapes) != (other.structure, other.classes, other.shapes):
            return False
        return all(
            np.can_cast(its, own) or (its.kind == "i" and own.kind == "f")
            for own, its in zip(self.dtypes, other.dtypes, strict=True)
        )


@serializable
@flax.struct.dataclass
class UserProcessors:
    """Each row runs `kinds[order[0]]`, `kinds[order[1]]` and so on, until a -1.

    Attributes:
        order: int32 `[R, L]`.
        leaves: For each kind, its leaves, each `[R, L, ...]`: one for each row and place in the list.
        kinds: The distinct kinds.
    """

    order: Any
    leaves: list[list[Any]]
    kinds: tuple[Kind, ...] = flax.struct.field(pytree_node=False)

    @property
    def takes_key(self) -> bool:
        return any(kind.takes_key for kind in self.kinds)

    @property
    def has_state(self) -> bool:
        return any(kind.has_state for kind in self.kinds)

    @property
    def reads_token(self) -> bool:
        """Whether some state depends on the token and its logprob."""
        own = [i for i, kind in enumerate(self.kinds) if kind.has_state and not kind.is_mirostat]
        return any(self._at(index, 0).reads_token for index in own)

    def rows_with_mirostat(self) -> jax.Array | None:
        """None if no row can have it."""
        is_mirostat = [kind.is_mirostat for kind in self.kinds]
        return self._rows_with(is_mirostat) if any(is_mirostat) else None

    def rows_with_state(self) -> jax.Array:
        return self._rows_with([kind.has_state for kind in self.kinds])

    def rows_without_drafts(self) -> jax.Array:
        """The rows whose processors must see each token once, in order."""
        return self._rows_with([kind.has_state or kind.runs_on_host for kind in self.kinds])

    def init(self, context: Context) -> States:
        """The states before the first token."""

        def of_kind(index: int) -> PyTree:
            states = [self._at(index, place).init(context) for place in range(self.order.shape[1])]
            return jax.tree.map(lambda *leaves: jnp.stack(leaves, axis=1), *states)

        return [of_kind(index) if kind.has_state else None for index, kind in enumerate(self.kinds)]

    def apply(self, logits: jax.Array, states: States | None, context: Context) -> tuple[jax.Array, States]:
        """Runs the lists on whole rows `[R, V]`. The context's key is that of the draw."""

        def run_place(logits: jax.Array, own: tuple[jax.Array, States]) -> tuple[jax.Array, States]:
            place, states = own
            key = derive(context.key, Tag.PROCESSOR, place) if self.takes_key else None
            new_states = []
            for index, state in enumerate(states):
                here = dataclasses.replace(context.only_if(self.order[:, place] == index), given_key=key)
                run = functools.partial(self._run, index, place, logits, state, here)
                branch = if_any_with_effect if self.kinds[index].runs_on_host else if_any
                logits, state = branch(here.used, run, (logits, state))
                new_states.append(state)
            return logits, new_states

        places = jnp.arange(self.order.shape[1], dtype=jnp.int32)
        by_place = _swap_axes([None] * len(self.kinds) if states is None else states)
        logits, by_place = lax.scan(run_place, vary_like(logits, context.used), (places, by_place))
        return logits, _swap_axes(by_place)

    def update(self, states: States, drawn: DrawOutputs) -> States:
        """The states after each row's token."""

        def of_kind(index: int) -> PyTree:
            def at_place(place: jax.Array, state: PyTree) -> PyTree:
                processor, updated = self._at(index, place), state
                if self.kinds[index].is_mirostat:
                    updated = processor.update(state, drawn.surprise)
                elif drawn.stats is not None:
                    updated = processor.update(state, drawn.tokens, drawn.stats.logprob)
                return select(self.order[:, place] == index, updated, state)

            return jax.vmap(at_place, (0, 1), 1)(jnp.arange(self.order.shape[1]), states[index])

        return [of_kind(index) if kind.has_state else None for index, kind in enumerate(self.kinds)]

    def _run(
        self, index: int, place: jax.Array, logits: jax.Array, state: PyTree, context: Context
    ) -> tuple[jax.Array, PyTree]:
        # The other rows run it too, with blank fields. What it makes of them must not reach their gradients.
        processor, given = self._at(index, place), select(context.used, logits, lax.stop_gradient(logits))
        if self.kinds[index].has_state:
            return select(context.used, processor.apply_with_state(state, given, context), (logits, state))
        return select(context.used, processor.apply(given, context), logits), None

    def _at(self, index: int, place: jax.Array | int) -> Any:
        """One kind's processor, with each row's values at a place in its list."""
        leaves = [leaf[:, place] for leaf in self.leaves[index]]
        return jax.tree.unflatten(self.kinds[index].structure, leaves)

    def _rows_with(self, is_chosen: Sequence[bool]) -> jax.Array:
        chosen = jnp.array(np.flatnonzero(is_chosen), jnp.int32)
        return (self.order[..., None] == chosen[None, None]).any((1, 2))


def _swap_axes(states: States) -> States:
    return jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), states)
