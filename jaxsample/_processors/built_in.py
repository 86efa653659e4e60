"""What the library's own processors have in common.

To users, each is a function of one row. Inside, it works on a batch, and each of its leaves has the row as
its first axis.
"""

import abc
from typing import ClassVar

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._draw.arithmetic import flush, widen
from jaxsample._draw.edits import Edit, EditedLogits
from jaxsample._draw.id_lists import IdLists
from jaxsample._draw.manual_axes import vary_like
from jaxsample._draw.shard import Shard
from jaxsample._draw.xla.edits import apply_edits
from jaxsample._features.context import Context
from jaxsample._params.errors import ParameterError
from jaxsample._params.internal import parse_field
from jaxsample._params.sampling import SamplingParams
from jaxsample._pytrees import jit_by_class
from jaxsample._tokens import Tokens


class BuiltInProcessor(abc.ABC):
    """A processor that is written for a batch."""

    # For some of its attributes, the field of `SamplingParams` whose range a request is held to.
    _checked_as: ClassVar[dict[str, str]] = {}

    @abc.abstractmethod
    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        """Maps whole rows, float32 `[R, V]`, to others. Only those that the context `used` count."""

    def __call__(self, prompt: Tokens | None, output: Tokens | None, logits: jax.Array) -> jax.Array:
        """Maps one row of logits `[V]` to float32 `[V]`. A history that is not read may be None."""
        return _apply_to_one_row(self, prompt, output, logits)


class EditingProcessor(BuiltInProcessor):
    """A processor that changes only some listed ids. The draw makes its edits without copying the logits."""

    @abc.abstractmethod
    def edits(self, context: Context) -> tuple[Edit, ...]:
        """What it does to the rows that the context `used`."""

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        return apply_edits(EditedLogits(logits, edits=self.edits(context)), context.shard)


def check_ranges(processor: BuiltInProcessor) -> None:
    """Refuses a value that the request's field of the same meaning would refuse."""
    for attribute, field in processor._checked_as.items():
        value = np.asarray(getattr(processor, attribute)).tolist()
        try:
            parse_field(SamplingParams, field, value, strict=isinstance(value, str))
        except ParameterError as error:
            part = f"{type(processor).__name__}.{attribute}"
            raise ParameterError("logits_processors", value, error.rule, part=part) from None


@jax.custom_jvp
def with_gradient_of(model: jax.Array, value: jax.Array) -> jax.Array:
    """`value`, with the gradient of `model`. A setting that is skipped when it is neutral still has one."""
    return value


with_gradient_of.defjvps(lambda tangent, *_: tangent, None)


@jit_by_class()
def _apply_to_one_row(*arguments: object) -> jax.Array:
    processor, prompt, output, logits = jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], arguments)
    chex.assert_rank(logits[0], 1)

    def history(tokens: Tokens | None) -> IdLists | None:
        if tokens is None:
            return None
        chex.assert_rank(tokens.ids[0], 1)
        return IdLists.of(tokens.ids, tokens.length)

    used, vocab_size = vary_like(jnp.ones(1, bool), arguments), logits.shape[1]
    position = None if output is None else output.length
    context = Context(used, Shard(vocab_size, vocab_size), history(prompt), history(output), position)
    return processor.apply(flush(widen(logits)), context)[0]
