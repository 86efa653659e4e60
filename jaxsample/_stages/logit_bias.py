"""Constants added to some logits."""

from typing import ClassVar, Self

import jax.numpy as jnp
import numpy as np

from jaxsample._core.id_lists import IdLists
from jaxsample._core.pytrees import pytree_dataclass
from jaxsample._kernels.edits import Edit, Operation
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._stages.arrays import empty_id_list, id_list, list_capacity
from jaxsample._stages.built_in import EditingProcessor
from jaxsample._stages.context import Context, Values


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

    field = "logit_bias"
    request_fields: ClassVar = {"ids": "allowed_token_ids", "biases": "logit_bias"}

    @classmethod
    def pack(cls, request: Request) -> Self | None:
        bias = request.params.logit_bias
        return cls(id_list(bias), np.fromiter(bias.values(), np.float32)) if bias else None

    @classmethod
    def pinned(cls, config: SamplerConfig) -> Self:
        return cls(empty_id_list(list_capacity(config)), np.empty(list_capacity(config), np.float32))

    def _check(self, vocab_size: int) -> None:
        super()._check(vocab_size)
        ids, biases = self._known("ids"), self._known("biases")
        if ids is not None and len(np.unique(ids[ids >= 0])) < np.count_nonzero(ids >= 0):
            raise self._refusal("ids", "holds an id twice. List it once, with the sum of its biases.")
        if ids is not None and biases is not None and biases.size not in (1, ids.size):
            raise self._refusal("biases", f"does not have {ids.size} numbers. Give one for each id.")

    def edits(self, context: Context) -> tuple[Edit, ...]:
        ids, biases = jnp.broadcast_arrays(context.lists(self.ids), context.lists(self.biases, jnp.float32))
        return (Edit(Operation.ADD_EACH, IdLists.of(ids), context.used, biases),)
