"""What all transforms of a row of logits have in common."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar

import chex
import jax
import jax.numpy as jnp

from jaxsample._draw.arithmetic import flush
from jaxsample._draw.row import Row
from jaxsample._draw.schedule import CPU
from jaxsample._draw.shard import Shard
from jaxsample._params.errors import ParameterError
from jaxsample._processors.feature import Feature
from jaxsample._processors.history import History
from jaxsample._pytrees import jit_by_class
from jaxsample._tokens import PAD, Tokens


@dataclasses.dataclass(frozen=True)
class Context:
    """What a transform may know of its row. To read what the caller did not pass fails while tracing."""

    row: Row
    given_prompt: History | None
    given_output: History | None
    given_position: jax.Array | None

    @property
    def shard(self) -> Shard:
        return self.row.shard

    @property
    def prompt(self) -> History:
        if self.given_prompt is None:
            raise ParameterError("prompt", None, "is read by a feature in use. Pass the prompts as Tokens.")
        return self.given_prompt

    @property
    def output(self) -> History:
        if self.given_output is None:
            raise ParameterError("output", None, "is read by a feature in use. Pass the outputs as Tokens.")
        return self.given_output

    @property
    def position(self) -> jax.Array:
        if self.given_position is None:
            rule = (
                "is needed, as each step must differ from the last. Pass the outputs as Tokens, or position=."
            )
            raise ParameterError("position", None, rule)
        return self.given_position

    def on(self, row: Row) -> "Context":
        return dataclasses.replace(self, row=row)

    def edit(
        self,
        logits: jax.Array,
        ids: jax.Array,
        f: Callable[[jax.Array], jax.Array],
        source: jax.Array | None = None,
    ) -> jax.Array:
        """Sets the logits of some ids to `f` of their values in `source`. Padding is passed over."""
        columns = self.shard.columns(jnp.where(self.row.active, jnp.asarray(ids, jnp.int32), PAD))
        old = (logits if source is None else source).at[columns].get(mode="clip", wrap_negative_indices=False)
        return logits.at[columns].set(flush(f(old)), mode="drop", wrap_negative_indices=False)

    def ban(self, logits: jax.Array, ids: jax.Array) -> jax.Array:
        return self.edit(logits, ids, lambda old: jnp.full_like(old, -jnp.inf))


class Transform(Feature):
    """The base of the built-in processors, which work on any shard of the vocabulary.

    Attributes:
        is_sparse: Whether it changes logits only through `Context.edit`, which passes over inactive rows.
    """

    is_sparse: ClassVar[bool] = False

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        """Maps an aligned row of float32 logits to another."""
        raise NotImplementedError

    def __call__(self, prompt: Tokens | None, output: Tokens | None, logits: jax.Array) -> jax.Array:
        """Maps one row of logits `[V]` to float32 `[V]`. A history that is not read may be None."""
        return _apply_alone(self, prompt, output, logits)


@jit_by_class()
def _apply_alone(
    transform: Transform, prompt: Tokens | None, output: Tokens | None, logits: jax.Array
) -> jax.Array:
    chex.assert_rank(logits, 1)

    def history(tokens: Tokens | None) -> History | None:
        if tokens is None:
            return None
        chex.assert_rank(tokens.ids, 1)
        return History.of(jax.tree.map(lambda x: jnp.asarray(x)[None], tokens), jnp.int32(0), 2**31)

    shard = Shard(len(logits), len(logits))
    row = Row.of(shard.align(logits), shard, CPU, jnp.bool_(True))
    context = Context(row, history(prompt), history(output), None if output is None else output.length)
    return shard.unalign(transform.apply(row.read_all().logit, context))


def number(value: jax.typing.ArrayLike) -> jax.Array:
    """A setting as the exact arithmetic takes it."""
    return flush(jnp.asarray(value, jnp.float32))


def apply_if(
    wanted: jax.Array, transform: Transform, logits: jax.Array, context: Context, *, likely: bool = False
) -> jax.Array:
    def apply(row: Row) -> jax.Array:
        return transform.apply(logits, context.on(row))

    return context.row.when(wanted, apply, logits, likely=likely, is_neutral=transform.is_sparse)
