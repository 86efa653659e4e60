"""What stateful processors carry from one token to the next."""

from typing import Any

import flax.struct
import jax

from jaxsample._core.pytrees import serializable


@serializable
@flax.struct.dataclass
class ProcessorState:
    """The states of a batch's processors. Pass it on as it is, or pick its rows with `jax.tree.map`.

    It fits only a batch of the same structure. A row at position 0 starts afresh, whatever it holds here.

    Attributes:
        position: int32 `[B]`: how many tokens each row's state has seen. At any other position, a row with a
            stateful processor gets `INVALID_SETTINGS`.
        values: The states, by the request's field. Each leaf has the row as its first axis.
    """

    position: jax.Array
    values: dict[str, Any]
