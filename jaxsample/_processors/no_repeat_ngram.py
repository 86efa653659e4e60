"""Banning any n-gram from occurring twice."""

from typing import ClassVar

import jax.numpy as jnp

from jaxsample._draw.edits import Edit, Operation, Repeats
from jaxsample._features.context import Context, Values
from jaxsample._features.feature import Feature, count
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._processors.built_in import EditingProcessor
from jaxsample._pytrees import pytree_dataclass


@pytree_dataclass
class NoRepeatNGram(EditingProcessor):
    """Masks each token that would complete an n-gram that the prompt and the output already hold.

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

    _checked_as: ClassVar[dict[str, str]] = {"size": "no_repeat_ngram_size"}

    def edits(self, context: Context) -> tuple[Edit, ...]:
        history, size = context.prompt + context.output, context.scalars(self.size, jnp.int32)
        repeats = Repeats(window=history.length, shortest=jnp.maximum(size, 1) - 1)
        return (Edit(Operation.BAN_REPEATS, history, context.used & (size > 0), repeats=repeats),)


class NoRepeatNGramFeature(Feature[NoRepeatNGram]):
    field = "no_repeat_ngram_size"
    pin = "no_repeat_ngram"
    in_full_pin = False

    def pack(self, request: Request) -> NoRepeatNGram | None:
        size = request.params.no_repeat_ngram_size
        return NoRepeatNGram(count(size)) if size else None

    def pinned(self, config: SamplerConfig) -> NoRepeatNGram:
        return NoRepeatNGram(count(0))


NO_REPEAT_NGRAM = NoRepeatNGramFeature()
