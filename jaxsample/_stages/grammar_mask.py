"""A packed mask of the tokens that a grammar allows next."""

import jax

from jaxsample._core.masks import mask_words
from jaxsample._core.pytrees import pytree_dataclass
from jaxsample._kernels.edits import EditedLogits
from jaxsample._kernels.xla.edits import apply_edits
from jaxsample._stages.built_in import BuiltInProcessor
from jaxsample._stages.context import Context, Values


@pytree_dataclass
class GrammarMask(BuiltInProcessor):
    """Masks token `t` unless bit `t % 32` of word `t // 32` is set. Ids past the last word are masked.

    Attributes:
        words: int32 `[ceil(V / 32)]`, as llguidance packs them.

    Examples:
        >>> GrammarMask(jnp.array([0b101]))(None, None, jnp.ones(3)).tolist()
        [1.0, -inf, 1.0]
    """

    words: Values

    def _check_ranges(self, vocab_size: int) -> None:
        words, needed = self._known("words"), mask_words(vocab_size)
        # As for the argument `grammar_mask`, a word for each token means that it was never packed.
        if words is not None and (words.dtype.kind not in "iu" or words.size > max(vocab_size - 1, needed)):
            raise self._refusal("words", f"is not packed. Pass int32 [{needed}], with a bit for each token.")

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        return apply_edits(EditedLogits(logits, context.lists(self.words)), context.vocab_size)
