"""Token sequences that the output must not hold."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._processors import feature
from jaxsample._processors.transform import Context, Transform
from jaxsample._pytrees import pytree_dataclass
from jaxsample._tokens import PAD


@pytree_dataclass
class BadWords(Transform):
    """Masks a sequence's last token when the output ends with all its others. Make one with `of`.

    Attributes:
        ids: int32 `[n]`: the sequences end to end, padded with -1.
        remaining: int32 `[n]`: how many tokens of its sequence follow each id, padded with -1.

    Examples:
        >>> from jaxsample import Tokens
        >>> output = Tokens(ids=jnp.array([3]), length=jnp.array(1))
        >>> BadWords.of([[0], [3, 1], [0, 2]])(None, output, jnp.ones(4)).tolist()
        [-inf, -inf, 1.0, 1.0]
    """

    ids: Any
    remaining: Any

    field = pin = "bad_words"
    limit = "max_bad_word_tokens"
    is_sparse = True

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int]]) -> Self:
        """From lists of token ids."""
        remaining = (count for sequence in sequences for count in reversed(range(len(sequence))))
        return cls(feature.ids(token for sequence in sequences for token in sequence), feature.ids(remaining))

    @classmethod
    def pack(cls, request: Request) -> Self | None:
        sequences = request.params.bad_words_token_ids
        return cls.of(sequences) if sequences else None

    @classmethod
    def room(cls, config: SamplerConfig) -> Self:
        return cls(*[feature.room_for_ids(config.max_bad_word_tokens)] * 2)

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        output, ends = context.output, jnp.arange(len(self.ids), dtype=jnp.int32) + self.remaining
        differs = (self.remaining > 0) & (output.at(output.length - self.remaining) != self.ids)
        misses = jnp.zeros_like(ends).at[ends].add(differs.astype(jnp.int32))
        return context.ban(logits, jnp.where((self.remaining == 0) & (misses == 0), self.ids, PAD))
