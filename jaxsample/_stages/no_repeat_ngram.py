"""Banning any n-gram from occurring twice."""

from typing import ClassVar

import jax.numpy as jnp

from jaxsample._core.pytrees import pytree_dataclass
from jaxsample._kernels.edits import Edit, Operation, Repeats
from jaxsample._stages.built_in import EditingProcessor
from jaxsample._stages.context import Context, Values
from jaxsample._stages.stage import Pin


@pytree_dataclass
class NoRepeatNGram(EditingProcessor):
    """Masks each token that would complete an n-gram that the prompt and the output already hold.

    In a request, it spares the tokens that would end the output.

    Attributes:
        size: Scalar: the `n`. 0 turns it off, and 1 masks every token of the prompt and the output.

    Examples:
        >>> from jaxsample import Tokens
        >>> prompt = Tokens(ids=jnp.array([0, 2]), length=jnp.array(2))
        >>> output = Tokens(ids=jnp.array([0]), length=jnp.array(1))
        >>> NoRepeatNGram(2)(prompt, output, jnp.ones(3)).tolist()
        [1.0, 1.0, -inf]
    """

    size: Values

    field = "no_repeat_ngram_size"
    pin = Pin.NAMED
    request_fields: ClassVar = {"size": "no_repeat_ngram_size"}

    def edits(self, context: Context) -> tuple[Edit, ...]:
        history, size = context.prompt + context.output, context.scalars(self.size, jnp.int32)
        repeats = Repeats(
            window=history.length, shortest=jnp.maximum(size, 1) - 1, spared_ids=context.end_ids
        )
        return (Edit(Operation.BAN_REPEATS, history, context.used & (size > 0), repeats=repeats),)
