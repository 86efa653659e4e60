"""DRY ("don't repeat yourself"): a penalty that grows with the length of the repeat that a token extends."""

import functools
from collections.abc import Sequence
from typing import ClassVar, Self

import jax.numpy as jnp
import numpy as np

from jaxsample._core.errors import ParameterError
from jaxsample._core.masks import mask_words, pack_ids
from jaxsample._core.pytrees import pytree_dataclass
from jaxsample._kernels.edits import Edit, Operation, Repeats
from jaxsample._params.admission import Request
from jaxsample._params.breakers import Breakers
from jaxsample._params.config import SamplerConfig
from jaxsample._stages.arrays import count, empty_id_list, end_to_end, number
from jaxsample._stages.built_in import EditingProcessor
from jaxsample._stages.context import Context, Values
from jaxsample._stages.stage import Pin


@pytree_dataclass
class DRY(EditingProcessor):
    """Lowers the logit of each token that would extend a repeat. Make one with `of`.

    If the last `n` tokens of the prompt and the output occur earlier too, the token that followed them there
    loses `multiplier * base ** (n - allowed_length)`, for its longest such `n`. The penalty stops growing at
    2**100, so it never masks a token. A repeat does not reach back over a breaker, and a token that is a
    breaker on its own is never penalised. In a request, neither is a token that would end the output.

    Attributes:
        multiplier: Scalar, from 0, which turns it off.
        base: Scalar, from 1.
        allowed_length: Scalar: the shortest repeat that counts.
        last_n: Scalar: how many of the last tokens are searched, or -1 for all.
        breaker_mask: uint32 `[words]`. Token `t` is a breaker if bit `t % 32` of word `t // 32` is set.
        breaker_ids: int32 `[n]`: the breakers of several tokens, end to end, padded with -1.
        breaker_remaining: int32 `[n]`: how many tokens of its breaker follow each id, padded with -1.

    Examples:
        >>> from jaxsample import Tokens
        >>> prompt = Tokens(ids=jnp.array([0, 1, 2, 3]), length=jnp.array(4))
        >>> output = Tokens(ids=jnp.array([0, 1, 2]), length=jnp.array(3))
        >>> DRY.of(0.5, base=2)(prompt, output, jnp.zeros(4)).tolist()
        [0.0, 0.0, 0.0, -1.0]
        >>> DRY.of(0.5, base=2, breakers=[[0]])(prompt, output, jnp.zeros(4)).tolist()
        [0.0, 0.0, 0.0, -0.5]
    """

    multiplier: Values
    base: Values
    allowed_length: Values
    last_n: Values
    breaker_mask: Values
    breaker_ids: Values
    breaker_remaining: Values

    field = "dry_multiplier"
    pin = Pin.NAMED
    request_fields: ClassVar = {
        "multiplier": "dry_multiplier",
        "base": "dry_base",
        "allowed_length": "dry_allowed_length",
        "last_n": "dry_penalty_last_n",
        "breaker_ids": "dry_sequence_breaker_ids",
    }

    @classmethod
    def of(
        cls,
        multiplier: Values,
        base: Values = 1.75,
        allowed_length: Values = 2,
        last_n: Values = -1,
        breakers: Sequence[Sequence[int]] = (),
    ) -> Self:
        """From the settings, and the breakers as lists of token ids."""
        if not all(len(sequence) and min(sequence) >= 0 for sequence in breakers):
            raise ParameterError(
                "breakers", breakers, "must be non-empty lists of ids, such as [[5], [7, 8]]."
            )
        own = Breakers.of(breakers)
        return cls(multiplier, base, allowed_length, last_n, *_packed(own, max(own.tokens, default=0) + 1))

    @classmethod
    def pack(cls, request: Request) -> Self | None:
        if request.dry_breakers is None:
            return None
        params = request.params
        return cls(
            number(params.dry_multiplier),
            number(params.dry_base),
            count(params.dry_allowed_length),
            count(params.dry_penalty_last_n),
            *_packed(request.dry_breakers, request.config.vocab_size),
        )

    @classmethod
    def pinned(cls, config: SamplerConfig) -> Self:
        mask, ids = np.zeros(mask_words(config.vocab_size), np.uint32), empty_id_list(config.max_list_ids)
        return cls(number(0), number(1), count(0), count(0), mask, ids, ids)

    def describe(self) -> str:
        return f"room for {np.shape(self.breaker_ids)[1]} ids in breakers of several tokens"

    @classmethod
    def past_the_pin(cls, size: int, capacity: int) -> ParameterError:
        rule = (
            f"has {size} ids in breakers of several tokens, with those of dry_sequence_breakers. That is "
            f"over the pin's {capacity}. Send fewer, or raise the config's {cls.limit}."
        )
        return ParameterError("dry_sequence_breaker_ids", ..., rule)

    def edits(self, context: Context) -> tuple[Edit, ...]:
        history, last_n = context.prompt + context.output, context.scalars(self.last_n, jnp.int32)
        repeats = Repeats(
            window=jnp.where(last_n < 0, history.length, last_n),
            shortest=jnp.maximum(context.scalars(self.allowed_length, jnp.int32), 0),
            breaker_mask=context.lists(self.breaker_mask, jnp.uint32),
            breaker_ids=context.lists(self.breaker_ids),
            breaker_remaining=context.lists(self.breaker_remaining),
            spared_ids=context.end_ids,
        )
        multiplier, base = context.scalars(self.multiplier), context.scalars(self.base)
        is_off = multiplier <= 0  # NaN is not off, so it fails the row that it would change.
        amounts = jnp.stack([multiplier, jnp.where(base < 1, np.float32(1), base)], axis=1)
        return (Edit(Operation.LOWER_REPEATS, history, context.used & ~is_off, amounts, repeats),)


@functools.lru_cache(maxsize=64)
def _packed(breakers: Breakers, vocab_size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The last three fields of `DRY`. They are cached, since the default breakers are thousands of ids."""
    arrays = pack_ids(breakers.tokens, vocab_size).view(np.uint32), *end_to_end(breakers.sequences)
    for array in arrays:
        array.setflags(write=False)
    return arrays
