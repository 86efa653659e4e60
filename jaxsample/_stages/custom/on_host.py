"""Processors in ordinary Python, reached through a callback."""

import dataclasses
import inspect
import logging
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from jaxsample._core.arithmetic import flush
from jaxsample._core.tokens import Tokens
from jaxsample._params.sampling import Processor
from jaxsample._stages.built_in import BuiltInProcessor
from jaxsample._stages.context import Context
from jaxsample._stages.custom.functions import form_of, keep_nan, name_of, refusal
from jaxsample._stages.custom.held import parts_of, walk
from jaxsample._stages.custom.host_functions import NO_FUNCTION, HostFunction, Lease, function_of, lease_on


def call_on_host(handle: int, histories: Sequence[list[int]], logits: np.ndarray) -> np.ndarray:
    """Runs one function on one row. If it fails, the row becomes NaN."""
    row = np.array(logits)
    try:
        result = function_of(handle)(*histories, row)
        return np.asarray(row if result is None else result, np.float32).reshape(row.shape)
    except Exception:
        logging.getLogger("jaxsample").exception("A host processor failed, so its row gets an error status.")
        return np.full(row.shape, np.nan, np.float32)


def _call_each(handles: jax.Array, histories: list[Tokens], logits: jax.Array) -> np.ndarray:
    rows, buffers = np.array(logits), [(np.asarray(h.ids), np.asarray(h.length)) for h in histories]
    for row, handle in enumerate(np.asarray(handles).tolist()):
        if handle != NO_FUNCTION:
            lists = [ids[row, : lengths[row]].tolist() for ids, lengths in buffers]
            rows[row] = call_on_host(handle, lists, rows[row])
    return rows


@jax.custom_jvp
def _without_gradient(logits: jax.Array) -> jax.Array:
    return logits


@_without_gradient.defjvp
def _refuse_gradient(*_: object) -> NoReturn:
    raise refusal("on_host", "runs outside JAX, so it has no gradient. Write it as a JAX function.")


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class OnHost(BuiltInProcessor):
    """A pytree whose one leaf is the number of a function, so that a new function does not recompile."""

    runs_on_host = True

    handle: Any
    reads_prompt: bool
    owned: HostFunction | None = None  # None while the number is traced.

    @classmethod
    def of(cls, function: Processor, reads_prompt: bool) -> "OnHost":
        owned = HostFunction(function)
        return cls(owned.number, reads_prompt, owned)

    @property
    def function(self) -> Any:
        return self.owned and self.owned.call

    def tree_flatten(self) -> tuple[tuple[Any], bool]:
        return (self.handle,), self.reads_prompt

    @classmethod
    def tree_unflatten(cls, reads_prompt: bool, leaves: tuple[Any]) -> "OnHost":
        return cls(leaves[0], reads_prompt, next(iter(lease_on(leaves[0], always=True).functions), None))

    def __reduce__(self) -> tuple[Any, ...]:
        return on_host, (self.function,)  # The number means nothing in another process.

    def with_host_processors(self, change: Callable[["OnHost"], Any]) -> Any:
        return change(self)

    def wrapped(self, wrap: Callable[[Processor], Processor]) -> "OnHost":
        return OnHost.of(wrap(self.function), self.reads_prompt)

    def for_one_output(self) -> "OnHost | Processor":
        clone = getattr(self.function, "clone", None)
        if not callable(clone):
            return self
        if not callable(copy := clone()):
            rule = f"has a clone() that returned {type(copy).__name__}. Return the new processor."
            raise refusal(name_of(self.function), rule)
        return on_host(copy)

    def checked_for_several(self) -> "OnHost":
        if not callable(getattr(self.function, "clone", None)) and not is_plain_function(self.function):
            rule = (
                "is or holds an object whose state several outputs would share. Give on_host an object that "
                "has __call__ and a clone() method, or a plain function."
            )
            raise refusal(name_of(self.function), rule)
        return self

    def leases(self) -> list[Lease]:
        return [Lease(filter(None, [self.owned]))]

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        histories = (context.prompt, context.output) if self.reads_prompt else (context.output,)
        # JAX may drop or repeat a `pure_callback`, but runs this one exactly once.
        result = io_callback(
            _call_each,
            jax.ShapeDtypeStruct(logits.shape, logits.dtype),
            jnp.where(context.used, self.handle, NO_FUNCTION),
            [history.tokens() for history in histories],
            _without_gradient(logits),
        )
        return keep_nan(logits, flush(result))


def is_plain_function(function: Processor) -> bool:
    """Whether it is a function, or holds only frozen values. A closure may still give it a state."""
    return inspect.isfunction(function) or all(parts_of(part) is not None for _, part in walk(function))


def on_host(function: Processor) -> Processor:
    """Makes a processor of ordinary Python, which may have state. Its whole batch waits for it at each step.

    Args:
        function: `f(prompt, output, logits)` or `f(output, logits)`, of lists of ints and a float32 NumPy row
            `[V]`. It returns the new row, or None if it edited the row in place. If it raises, the error
            is logged and that row alone gets `Status.INVALID_LOGITS`. It is called once for each token,
            and its row accepts no drafts. With `n > 1`, each output gets `function.clone()`. Without that
            method, a plain function is shared, and an object, its method or a partial of it is refused.

    Examples:
        >>> def no_repeats(output, logits):
        ...     logits[output] = -np.inf
        ...     return logits
        >>> on_host(no_repeats)(None, Tokens(jnp.array([1]), jnp.array(1)), jnp.ones(3)).tolist()
        [1.0, -inf, 1.0]
    """
    form = form_of(function)
    if form.takes_key:
        raise refusal(function, "takes a key, which only a JAX processor gets. Pass it without on_host.")
    return OnHost.of(function, form.reads_prompt)
