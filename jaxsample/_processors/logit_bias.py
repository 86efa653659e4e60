"""Constants added to some logits."""

import jax.numpy as jnp
import numpy as np

from jaxsample._draw.edits import Edit, Operation
from jaxsample._draw.id_lists import IdLists
from jaxsample._features.context import Context, Values
from jaxsample._features.feature import Feature, empty_id_list, id_list, list_capacity
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._processors.built_in import EditingProcessor
from jaxsample._pytrees import pytree_dataclass


@pytree_dataclass
class LogitBias(EditingProcessor):
    """Adds a bias to the logits of some ids. A masked token stays masked.

    Attributes:
        ids: int32 `[n]`, distinct, padded with -1.
        biases: float32 `[n]`.

    Examples:
        >>> LogitBias(jnp.array([2]), jnp.array([0.5]))(None, None, jnp.ones(3)).tolist()
        [1.0, 1.0, 1.5]
    """

    ids: Values
    biases: Values

    def edits(self, context: Context) -> tuple[Edit, ...]:
        ids, biases = jnp.broadcast_arrays(context.lists(self.ids), context.lists(self.biases, jnp.float32))
        return (Edit(Operation.ADD_EACH, IdLists.of(ids), context.used, biases),)


class LogitBiasFeature(Feature[LogitBias]):
    field = pin = "logit_bias"

    def pack(self, request: Request) -> LogitBias | None:
        bias = request.params.logit_bias
        return LogitBias(id_list(bias), np.fromiter(bias.values(), np.float32)) if bias else None

    def pinned(self, config: SamplerConfig) -> LogitBias:
        return LogitBias(empty_id_list(list_capacity(config)), np.empty(list_capacity(config), np.float32))


LOGIT_BIAS = LogitBiasFeature()
