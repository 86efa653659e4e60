"""A cost for each time that a token has been generated."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._draw.arithmetic import multiply
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._processors.transform import Context, Transform, number
from jaxsample._pytrees import pytree_dataclass


@pytree_dataclass
class FrequencyPenalty(Transform):
    """Lowers a token's logit by `penalty` for each time that the output holds it.

    Attributes:
        penalty: Scalar. 0 turns it off, and negative values favour repeats.

    Examples:
        >>> from jaxsample import Tokens
        >>> output = Tokens(ids=jnp.array([1, 1, 0, -1]), length=jnp.array(3))
        >>> FrequencyPenalty(0.5)(None, output, jnp.ones(3)).tolist()
        [0.5, 0.0, 1.0]
    """

    penalty: Any

    field = "frequency_penalty"
    pin = "penalties"
    is_sparse = True

    @classmethod
    def pack(cls, request: Request) -> Self | None:
        penalty = request.params.frequency_penalty
        return cls(np.array(penalty, np.float32)) if penalty else None

    @classmethod
    def room(cls, config: SamplerConfig) -> Self:
        return cls(np.array(0, np.float32))

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        output = context.output

        def count(counts: jax.Array, places: jax.Array) -> jax.Array:
            return counts.at[context.shard.columns(output.at(places))].add(1, mode="drop")

        counts = output.fold(count, jnp.zeros_like(logits, jnp.int32))

        def penalize(new: jax.Array, places: jax.Array) -> jax.Array:
            ids = output.at(places)
            times = counts.at[context.shard.columns(ids)].get(mode="clip").astype(jnp.float32)
            return context.edit(new, ids, lambda old: old - multiply(times, number(self.penalty)), logits)

        return output.fold(penalize, logits)
