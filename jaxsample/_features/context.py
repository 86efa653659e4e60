"""What the maths of a feature may know of its rows."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxsample._draw.arithmetic import flush
from jaxsample._draw.id_lists import IdLists
from jaxsample._draw.shard import Shard
from jaxsample._params.config import Implementation
from jaxsample._params.errors import ParameterError
from jaxsample._tokens import PAD

Values = ArrayLike | list[int] | list[float]
"""A built-in processor's field, as users may give it."""


@dataclasses.dataclass(frozen=True)
class Context:
    """The `R` rows that a feature works on. To read what the caller did not pass fails while tracing.

    Attributes:
        used: bool `[R]`: the rows that it applies to.
        shard: Which ids the logits' columns are.
        given_prompt: Each row's prompt.
        given_output: Each row's output so far.
        given_position: int32 `[R]`: how many tokens each row has generated.
        given_key: uint32 `[R, 2]`: the key of the processor that is running, if any of its list takes one.
        implementation: The config's choice for the draw.
    """

    used: jax.Array
    shard: Shard
    given_prompt: IdLists | None = None
    given_output: IdLists | None = None
    given_position: jax.Array | None = None
    given_key: jax.Array | None = None
    implementation: Implementation | None = None

    @property
    def prompt(self) -> IdLists:
        if self.given_prompt is None:
            raise ParameterError("prompt", None, "is read by a feature in use. Pass the prompts as Tokens.")
        return self.given_prompt

    @property
    def output(self) -> IdLists:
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

    @property
    def key(self) -> jax.Array:
        if self.given_key is None:
            rule = "is needed by a processor, and comes from its request. List it in logits_processors."
            raise ParameterError("key", None, rule)
        return self.given_key

    def only_if(self, wanted: jax.Array) -> "Context":
        return dataclasses.replace(self, used=self.used & wanted)

    def scalars(self, field: Values, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """A field with one value a row, as `[R]`. Floats are flushed, as the exact arithmetic takes them."""
        return self._array(field, dtype).reshape(len(self.used))

    def lists(self, field: Values, dtype: DTypeLike = jnp.int32) -> jax.Array:
        """A field with a list for each row, as `[R, n]` with `n >= 1`. Floats are flushed."""
        array = self._array(field, dtype)
        return array.reshape(len(self.used), -1) if array.size else jnp.full((len(self.used), 1), PAD, dtype)

    def _array(self, field: Values, dtype: DTypeLike) -> jax.Array:
        # A Python list is a pytree, so each of its items has got an axis of rows.
        array = jax.vmap(lambda own: jnp.asarray(own).astype(dtype), axis_size=len(self.used))(field)
        return flush(array) if dtype == jnp.float32 else array
