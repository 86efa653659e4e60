"""The transcript of an episode, to which each turn adds a prompt or a reply, and then an output."""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxsample._core.branching import select
from jaxsample._core.result import Stats
from jaxsample._core.tokens import PAD, Tokens
from jaxsample._slots.decode import padded_stats

T = TypeVar("T")


class Transcript(NamedTuple):
    """All that the rows have read and written, `[B, L]`. `stats` is None until an output has had some."""

    tokens: Tokens
    generated: jax.Array
    stats: Stats | None = None

    @classmethod
    def empty(cls, rows: int, capacity: int) -> "Transcript":
        tokens = Tokens(jnp.full((rows, capacity), PAD, jnp.int32), jnp.zeros(rows, jnp.int32))
        return cls(tokens, jnp.zeros((rows, capacity), bool))

    def with_prompts(self, prompts: Tokens) -> "Transcript":
        """With tokens that the model is given. Those that do not fit are lost."""
        length = jnp.minimum(self.tokens.length + prompts.length, self.generated.shape[1])
        ids = self._appended(self.tokens.ids, prompts.ids, prompts.length)
        return self._replace(tokens=Tokens(ids, length))

    def with_outputs(self, outputs: Tokens, stats: Stats | None) -> "Transcript":
        """With tokens that were drawn, and their statistics."""
        earlier = self.stats
        if earlier is None and stats is not None:
            zeros = jax.tree.map(lambda x: jnp.zeros(self.generated.shape + x.shape[2:], x.dtype), stats)
            earlier = padded_stats(self.generated, zeros)
        generated, stats = self._appended((self.generated, earlier), (outputs.mask, stats), outputs.length)
        return Transcript(self.with_prompts(outputs).tokens, generated, stats)

    def _appended(self, old: T, new: T, count: jax.Array) -> T:
        """Writes the first `count` columns of each row of `new` after the row's tokens."""
        if not jax.tree.leaves(new)[0].shape[1]:
            return old
        column = jnp.arange(self.generated.shape[1], dtype=jnp.int32)[None] - self.tokens.length[:, None]
        shifted = jax.tree.map(
            lambda leaf: jax.vmap(lambda row, own: row.at[own].get(mode="clip"))(leaf, column), new
        )
        return select((column >= 0) & (column < count[:, None]), shifted, old)
