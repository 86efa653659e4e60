"""Processors in ordinary Python, reached through a callback."""

import collections
import dataclasses
import itertools
import logging
import threading
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._draw.arithmetic import flush
from jaxsample._processors.functions import Processor, keep_nan, reads_prompt
from jaxsample._processors.transform import Context, Transform
from jaxsample._tokens import PAD, Tokens

# The device knows a function by a number, and cannot say when it is done with it. So we keep the functions
# that were last admitted or called. That of a running request is called at every step, and stays.
_KEPT = 4096
_functions: collections.OrderedDict[int, Processor] = collections.OrderedDict()
_handles = itertools.count()
_lock = threading.Lock()


def _remember(handle: int, function: Processor) -> None:
    with _lock:
        _functions[handle] = function
        _functions.move_to_end(handle)
        if len(_functions) > _KEPT:
            _functions.popitem(last=False)


def _call(handle: Any, histories: list[Tokens], logits: Any) -> np.ndarray:
    row = np.array(logits)
    if (handle := int(handle)) == PAD:
        return row
    try:
        function = _functions[handle]
        _remember(handle, function)
        result = function(
            *(np.asarray(tokens.ids)[: int(tokens.length)].tolist() for tokens in histories), row
        )
        return np.asarray(row if result is None else result, np.float32).reshape(row.shape)
    except Exception:
        logging.getLogger("jaxsample").exception("A host processor failed, so its row gets an error status.")
        return np.full(row.shape, np.nan, np.float32)


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class OnHost(Transform):
    """A pytree whose one leaf is the number of a function, so that a new function does not recompile."""

    handle: Any
    reads_prompt: bool
    function: Processor | None = None

    def tree_flatten(self) -> tuple[tuple[Any], bool]:
        if self.function is not None:
            _remember(self.handle, self.function)
        return (self.handle,), self.reads_prompt

    @classmethod
    def tree_unflatten(cls, reads_prompt: bool, leaves: tuple[Any]) -> "OnHost":
        return cls(leaves[0], reads_prompt)

    def __reduce__(self) -> tuple[Any, ...]:
        return on_host, (self.function,)  # The number means nothing in another process.

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        shard = context.shard
        histories = (context.prompt, context.output) if self.reads_prompt else (context.output,)
        whole = shard.whole(logits)
        handle = jnp.where(context.row.active & (shard.start == 0), self.handle, PAD)
        arguments = (handle, [history.tokens() for history in histories], whole)
        result = jax.pure_callback(_call, whole, *arguments, vmap_method="sequential")
        return keep_nan(logits, shard.part(flush(shard.gather(result)[0])))


def on_host(function: Processor) -> Processor:
    """Makes a processor of ordinary Python, which may have state. Its whole batch waits for it at each step.

    Args:
        function: `f(prompt, output, logits)` or `f(output, logits)`, of lists of ints and a float32 NumPy row
            `[V]`. It returns the new row, or None if it edited the row in place. If it raises, the error
            is logged and that row alone gets `Status.INVALID_LOGITS`.

    Examples:
        >>> def no_repeats(output, logits):
        ...     logits[output] = -np.inf
        ...     return logits
        >>> on_host(no_repeats)(None, Tokens(jnp.array([1]), jnp.array(1)), jnp.ones(3)).tolist()
        [1.0, -inf, 1.0]
    """
    return OnHost(next(_handles) % 2**31, reads_prompt(function), function)
