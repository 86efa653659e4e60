"""The `tokenizers.Tokenizer` that does the work of every tokenizer here."""

import copy
import functools
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    import tokenizers

Backend: TypeAlias = "tokenizers.Tokenizer"


def without_padding(backend: Backend) -> Backend:
    """A backend that neither pads nor truncates: this one, or else a copy, so the caller's stays as it is.

    A tokenizer of transformers keeps the padding and truncation of its last call, so this is common.
    """
    if backend.padding is None and backend.truncation is None:
        return backend
    return _copy_without_padding(backend, backend.get_vocab_size())


@functools.lru_cache(maxsize=4)
def _copy_without_padding(backend: Backend, size: int) -> Backend:
    """`size` is part of the cache's key, since tokens may be added to a tokenizer later."""
    plain = copy.deepcopy(backend)
    plain.no_padding()
    plain.no_truncation()
    plain.encode_special_tokens = backend.encode_special_tokens  # A copy forgets this setting.
    return plain
