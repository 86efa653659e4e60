"""One row's own list of processors, with their keys and states."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._core.keys import typed_key
from jaxsample._core.tokens import PAD
from jaxsample._stages.custom.functions import Function, unwrap
from jaxsample._stages.custom.on_host import OnHost, call_on_host
from jaxsample._stages.custom.stateful import Stateful
from jaxsample._stages.custom.user_list import States, UserProcessors
from jaxsample._stages.mirostat import Mirostat
from jaxsample._stages.xtc import XTC
from jaxsample.reference._arithmetic import Floats, floats
from jaxsample.reference._filters import Filters
from jaxsample.reference._history import History
from jaxsample.reference._methods import next_mu
from jaxsample.reference._noise import Key, Tag, derive
from jaxsample.reference._settings import first_mu, method_settings
from jaxsample.reference._transforms import filtered, transformed


@dataclasses.dataclass
class UserList:
    """A row of `UserProcessors`. Running it changes `states`, whose leaves are `[L, ...]`, in place."""

    packed: UserProcessors
    history: History
    states: States

    @classmethod
    def of(cls, packed: UserProcessors, history: History, states: States | None) -> "UserList":
        """With a copy of some states or, given None, with those before the first token."""
        own = cls(packed, history, [])

        def initial(index: int) -> Any:
            processors = (own._at(index, place) for place in range(len(packed.order)))
            if isinstance(own._at(index, 0), Mirostat):
                return np.stack([first_mu(processor) for processor in processors])
            each = [_users(processor).init(history.tokens("prompt")) for processor in processors]
            return jax.tree.map(lambda *leaves: jnp.stack([jnp.asarray(leaf) for leaf in leaves]), *each)

        if states is None:
            states = [initial(i) if each.has_state else None for i, each in enumerate(packed.signatures)]
        own.states = jax.tree.map(np.array, states)
        return own

    @property
    def has_state(self) -> bool:
        return any(self.packed.signatures[index].has_state for _, index in self._places())

    def run(self, row: Floats, step_key: Key | None) -> Iterator[tuple[str, Floats]]:
        """Each processor's name, and the row after it."""
        for place, index in self._places():
            processor = self._at(index, place)
            words = None if step_key is None else derive(step_key, Tag.PROCESSOR, place)
            if isinstance(processor, XTC):
                settings = method_settings(processor, words)
                row = filtered(row, Filters(**settings, xtc_spared_ids=self.history.end_ids))
            elif isinstance(processor, Mirostat):
                mu = np.nan if np.isnan(floats(processor.eta)) else floats(self._state(index, place)).item()
                row = filtered(row, Filters(mirostat_mu=mu))
            elif isinstance(processor, Function | OnHost | Stateful):
                key = None if words is None else typed_key(jnp.array(words, jnp.uint32))
                # A processor cannot hide that an earlier one failed.
                row = np.where(np.isnan(row), row, floats(self._call(processor, index, place, key, row)))
            else:
                row = transformed(processor, row, self.history)
            yield self.packed.signatures[index].name, row

    def update(self, token: int, logprob: float, surprise: Floats) -> None:
        for place, index in self._places():
            if isinstance(own := self._at(index, place), Mirostat):
                self._keep(index, place, next_mu(self._state(index, place), surprise, own.tau, own.eta))
            elif self.packed.signatures[index].has_state:
                processor, state = _users(self._at(index, place)), self._state(index, place)
                self._keep(index, place, processor.update(state, jnp.int32(token), jnp.float32(logprob)))

    def _call(
        self, processor: Function | OnHost | Stateful, index: int, place: int, key: Any, row: Floats
    ) -> Any:
        reads_prompt = isinstance(processor, Stateful) or processor.reads_prompt
        names = ("prompt", "output") if reads_prompt else ("output",)
        if isinstance(processor, OnHost):
            return call_on_host(int(processor.handle), [getattr(self.history, name) for name in names], row)
        arguments = *map(self.history.tokens, names), jnp.asarray(row)
        if isinstance(processor, Function):
            keywords = {"key": key} if processor.takes_key else {}
            return jax.tree.map(jnp.asarray, processor.call)(*arguments, **keywords)
        new, state = _users(processor).apply(self._state(index, place), key, *arguments)
        self._keep(index, place, state)
        return new

    def _places(self) -> list[tuple[int, int]]:
        return [(place, index) for place, index in enumerate(self.packed.order.tolist()) if index != PAD]

    def _at(self, index: int, place: int) -> Any:
        values = [np.asarray(leaf[place]) for leaf in self.packed.leaves[index]]
        return jax.tree.unflatten(self.packed.signatures[index].structure, values)

    def _state(self, index: int, place: int) -> Any:
        return jax.tree.map(lambda leaf: jnp.array(leaf[place]), self.states[index])

    def _keep(self, index: int, place: int, state: Any) -> None:
        for table, leaf in zip(jax.tree.leaves(self.states[index]), jax.tree.leaves(state), strict=True):
            table[place] = leaf


def _users(processor: Stateful) -> Any:
    return unwrap(jax.tree.map(jnp.asarray, processor.processor))
