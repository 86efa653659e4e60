"""Processors in ordinary Python, reached through a callback."""

import collections
import dataclasses
import itertools
import logging
import threading
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback

from jaxsample._draw.arithmetic import flush
from jaxsample._features.context import Context
from jaxsample._processors.built_in import BuiltInProcessor
from jaxsample._processors.functions import Processor, form_of, keep_nan, refusal
from jaxsample._tokens import PAD, Tokens


class _Registry:
    """The functions that were last admitted or called, by the numbers that the device knows them by.

    A batch holds only arrays, so that a new function does not recompile. The functions must therefore be kept
    here, for the whole process. The device cannot say when it is done with one, but that of a running request
    is called at every step, and so stays.
    """

    _CAPACITY = 4096

    def __init__(self) -> None:
        self._functions: collections.OrderedDict[int, Processor] = collections.OrderedDict()
        self._handles = itertools.count()
        self._lock = threading.Lock()

    def new_handle(self) -> int:
        return next(self._handles) % 2**31

    def remember(self, handle: int, function: Processor) -> None:
        with self._lock:
            self._functions[handle] = function
            self._functions.move_to_end(handle)
            if len(self._functions) > self._CAPACITY:
                self._functions.popitem(last=False)

    def recall(self, handle: int) -> Processor:
        self.remember(handle, function := self._functions[handle])
        return function


_REGISTRY = _Registry()


def call_on_host(handle: int, histories: Sequence[list[int]], logits: np.ndarray) -> np.ndarray:
    """Runs one function on one row. If it fails, the row becomes NaN."""
    row = np.array(logits)
    try:
        result = _REGISTRY.recall(handle)(*histories, row)
        return np.asarray(row if result is None else result, np.float32).reshape(row.shape)
    except Exception:
        logging.getLogger("jaxsample").exception("A host processor failed, so its row gets an error status.")
        return np.full(row.shape, np.nan, np.float32)


def _call_each(handles: jax.Array, histories: list[Tokens], logits: jax.Array) -> np.ndarray:
    rows, buffers = np.array(logits), [(np.asarray(h.ids), np.asarray(h.length)) for h in histories]
    for row, handle in enumerate(np.asarray(handles).tolist()):
        if handle != PAD:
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

    handle: Any
    reads_prompt: bool
    function: Processor | None = None

    def tree_flatten(self) -> tuple[tuple[Any], bool]:
        if self.function is not None:
            _REGISTRY.remember(self.handle, self.function)
        return (self.handle,), self.reads_prompt

    @classmethod
    def tree_unflatten(cls, reads_prompt: bool, leaves: tuple[Any]) -> "OnHost":
        return cls(leaves[0], reads_prompt)

    def __reduce__(self) -> tuple[Any, ...]:
        return on_host, (self.function,)  # The number means nothing in another process.

    def for_one_output(self) -> "OnHost | Processor":
        clone = getattr(self.function, "clone", None)
        return on_host(clone()) if callable(clone) else self

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        histories = (context.prompt, context.output) if self.reads_prompt else (context.output,)
        is_called, axes = context.used, context.shard.replica_axes
        if axes:  # Several devices hold these rows. The first one calls, and the others take its result.
            is_called &= lax.axis_index(axes) == 0
        # JAX may drop or repeat a `pure_callback`, but runs this one exactly once.
        result = io_callback(
            _call_each,
            jax.ShapeDtypeStruct(logits.shape, logits.dtype),
            jnp.where(is_called, self.handle, PAD),
            [history.tokens() for history in histories],
            _without_gradient(logits),
        )
        return keep_nan(logits, flush(lax.all_gather(result, axes)[0] if axes else result))


def on_host(function: Processor) -> Processor:
    """Makes a processor of ordinary Python, which may have state. Its whole batch waits for it at each step.

    Args:
        function: `f(prompt, output, logits)` or `f(output, logits)`, of lists of ints and a float32 NumPy row
            `[V]`. It returns the new row, or None if it edited the row in place. If it raises, the error
            is logged and that row alone gets `Status.INVALID_LOGITS`. It is called once for each token,
            and its row accepts no drafts. With `n > 1`, each output gets `function.clone()` if that method
            exists, and otherwise they share the function. So pass an object with a state, and not its method.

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
    return OnHost(_REGISTRY.new_handle(), form.reads_prompt, function)
