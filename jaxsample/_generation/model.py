"""What generation needs from a model."""

from typing import Any, Protocol

import jax

from jaxsample._params.config import SamplerConfig
from jaxsample._tokenizer.tokenizer import Tokenizer

Cache = Any
"""A model's memory of earlier tokens: a pytree whose every leaf has the row as axis 0."""


class Model(Protocol):
    """A language model with a cache. It is passed to `jax.jit` as an argument, so it must be a pytree.

    All that it remembers is in the cache. A call must not change the model itself.
    """

    @property
    def sampler_config(self) -> SamplerConfig:
        """The model's vocabulary size, EOS ids and greatest length."""

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The model's tokenizer. Without one, prompts and outputs are ids only."""

    def init_cache(self, rows: int, length: int) -> Cache:
        """An empty cache for `rows` sequences of up to `length` tokens. Each leaf has the row as axis 0."""

    def __call__(self, cache: Cache, tokens: jax.Array, positions: jax.Array) -> tuple[jax.Array, Cache]:
        """Writes tokens to the cache and scores the token after each.

        This one call serves prefill (a chunk of the prompt) and decode (`T = 1`, or more with drafts).
        A token attends only to positions up to its own, in its own row. A position may be written again,
        after a rejected draft or when a new request takes the row, and the new token replaces the old.

        Args:
            cache: From `init_cache` or an earlier call, with `B` rows.
            tokens: int32 `[B, T]`.
            positions: int32 `[B, T]`, counted from 0. -1 marks padding, which must leave the cache as it
                was; its token may be any integer, and its logits are not read.

        Returns:
            Logits `[B, T, V]`, and the updated cache, in the shapes and dtypes that it had.
        """
