"""What a stage may know of its rows."""

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxsample._core.arithmetic import flush
from jaxsample._core.errors import ParameterError
from jaxsample._core.id_lists import IdLists
from jaxsample._core.tokens import PAD
from jaxsample._params.config import SamplerConfig

Values = ArrayLike | list[int] | list[float]
"""A built-in processor's field, as users may give it."""


@dataclasses.dataclass(frozen=True)
class Context:
    """The `R` rows that a stage works on. To read what the caller did not pass fails while tracing.

    Attributes:
        used: bool `[R]`: the rows that it applies to.
        config: The batch's. Any columns of the logits past its `vocab_size` are padding.
        given_prompt: Each row's prompt.
        given_output: Each row's output so far.
        given_position: int32 `[R]`: how many tokens each row has generated.
        given_key: uint32 `[R, 2]`: the key of a stage that takes one.
        end_ids: int32 `[R, n]`, padded with -1: the ids that would end each row's output, which n-gram bans,
            DRY and XTC spare. None outside a request.
        has_grammar_mask: Whether the call has a `grammar_mask`.
        secret: The watermark's keys, uint32 `[R, keys, 2]`.
    """

    used: jax.Array
    config: SamplerConfig
    given_prompt: IdLists | None = None
    given_output: IdLists | None = None
    given_position: jax.Array | None = None
    given_key: jax.Array | None = None
    end_ids: jax.Array | None = None
    has_grammar_mask: bool = False
    secret: jax.Array | None = None

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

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
