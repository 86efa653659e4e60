"""The `tokenizers.Tokenizer` that does the work of every tokenizer here."""

import bisect
import copy
import functools
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    import tokenizers

Backend: TypeAlias = "tokenizers.Tokenizer"

_MOST_ADDED_TOKENS = 2**20


def count_tokens(backend: Backend) -> int:
    """How many tokens there are, added ones included. For that, tokenizers 0.22 copies them all."""
    own = backend.get_vocab_size(with_added_tokens=False)
    later_ids = range(own, own + _MOST_ADDED_TOKENS)
    return own + bisect.bisect_left(later_ids, True, key=lambda token: backend.id_to_token(token) is None)


def without_padding(backend: Backend) -> Backend:
    """A backend that neither pads nor truncates: this one, or else a copy, so the caller's stays as it is.

    A tokenizer of transformers keeps the padding and truncation of its last call, so this is common.
    """
    if backend.padding is None and backend.truncation is None:
        return backend
    return _copy_without_padding(backend, count_tokens(backend))


@functools.lru_cache(maxsize=4)
def _copy_without_padding(backend: Backend, size: int) -> Backend:
    """`size` is part of the cache's key, since tokens may be added to a tokenizer later."""
    plain = copy.deepcopy(backend)
    plain.no_padding()
    plain.no_truncation()
    plain.encode_special_tokens = backend.encode_special_tokens  # A copy forgets this setting.
    return plain
