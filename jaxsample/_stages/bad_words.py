"""Token sequences that the output must not hold."""

from collections.abc import Sequence
from typing import ClassVar, Self

import jax
import jax.numpy as jnp

from jaxsample._core.branching import if_any_or_on_gpu
from jaxsample._core.id_lists import IdLists
from jaxsample._core.pytrees import pytree_dataclass
from jaxsample._core.tokens import PAD
from jaxsample._kernels.edits import Edit, Operation
from jaxsample._params.admission import Request
from jaxsample._params.config import MAX_VOCAB_SIZE, SamplerConfig, check_ids
from jaxsample._params.sampling import SamplingParams
from jaxsample._params.validated import parse_field
from jaxsample._stages.arrays import empty_id_list, end_to_end
from jaxsample._stages.built_in import EditingProcessor
from jaxsample._stages.context import Context, Values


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

    field = "bad_words"
    limit = "max_bad_word_tokens"
    request_fields: ClassVar = {"ids": "bad_words_token_ids"}

    @classmethod
    def of(cls, sequences: Sequence[Sequence[int]]) -> Self:
        """From lists of token ids."""
        checked = parse_field(SamplingParams, "bad_words_token_ids", sequences) or []
        for sequence in checked:
            check_ids("bad_words_token_ids", sequence, MAX_VOCAB_SIZE)
        return cls(*end_to_end(checked))

    @classmethod
    def pack(cls, request: Request) -> Self | None:
        sequences = request.params.bad_words_token_ids
        return cls.of(sequences) if sequences else None

    @classmethod
    def pinned(cls, config: SamplerConfig) -> Self:
        return cls(*[empty_id_list(config.max_bad_word_tokens)] * 2)

    def _check(self, vocab_size: int) -> None:
        super()._check(vocab_size)
        ids, remaining = self._known("ids"), self._known("remaining")
        if ids is not None and remaining is not None and ids.shape != remaining.shape:
            raise self._refusal("remaining", "does not have the shape of ids. Make both with BadWords.of.")

    def edits(self, context: Context) -> tuple[Edit, ...]:
        ids, remaining, output = context.lists(self.ids), context.lists(self.remaining), context.output

        def last_tokens_of_matches() -> jax.Array:
            differs = (remaining > 0) & (output.at(output.length[:, None] - remaining) != ids)
            rows, ends = jnp.arange(len(ids))[:, None], jnp.arange(ids.shape[1])[None] + remaining
            misses = jnp.zeros_like(ids).at[rows, ends].add(differs.astype(jnp.int32))
            return jnp.where((remaining == 0) & (misses == 0), ids, PAD)

        banned = if_any_or_on_gpu(context.used, last_tokens_of_matches, ids)
        return (Edit(Operation.BAN, IdLists.of(banned), context.used),)
