"""Token sequences that the output must not hold."""

from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp

from jaxsample._draw.branching import if_any_or_on_gpu
from jaxsample._draw.edits import Edit, Operation
from jaxsample._draw.id_lists import IdLists
from jaxsample._features.context import Context, Values
from jaxsample._features.feature import Feature, empty_id_list, end_to_end
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._processors.built_in import EditingProcessor
from jaxsample._pytrees import pytree_dataclass
from jaxsample._tokens import PAD


@pytree_dataclass
class BadWords(EditingProcessor):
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

    ids: Values
    remaining: Values

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int]]) -> Self:
        """From lists of token ids."""
        return cls(*end_to_end(sequences))

    def edits(self, context: Context) -> tuple[Edit, ...]:
        ids, remaining, output = context.lists(self.ids), context.lists(self.remaining), context.output

        def last_tokens_of_matches() -> jax.Array:
            differs = (remaining > 0) & (output.at(output.length[:, None] - remaining) != ids)
            rows, ends = jnp.arange(len(ids))[:, None], jnp.arange(ids.shape[1])[None] + remaining
            misses = jnp.zeros_like(ids).at[rows, ends].add(differs.astype(jnp.int32))
            return jnp.where((remaining == 0) & (misses == 0), ids, PAD)

        banned = if_any_or_on_gpu(context.used, last_tokens_of_matches, ids)
        return (Edit(Operation.BAN, IdLists.of(banned), context.used),)


class BadWordsFeature(Feature[BadWords]):
    field = pin = "bad_words"
    limit = "max_bad_word_tokens"

    def pack(self, request: Request) -> BadWords | None:
        sequences = request.params.bad_words_token_ids
        return BadWords.of(sequences) if sequences else None

    def pinned(self, config: SamplerConfig) -> BadWords:
        return BadWords(*[empty_id_list(config.max_bad_word_tokens)] * 2)


BAD_WORDS = BadWordsFeature()
