"""The bytes of all tokens as arrays, from which a device can follow an output's text."""

import functools
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from jaxsample._core.errors import ParameterError
from jaxsample._params.backend import Backend
from jaxsample._tokenizer.vocabulary import REPLACEMENT, Vocabulary, vocabulary_of


class TokenBytes(NamedTuple):
    """A vocabulary's bytes. All but the first and the last attribute have an entry for each id.

    Attributes:
        text: uint8: the bytes of all tokens, end to end.
        start: Where a token's bytes start.
        start_if_first: The same for the first token of a text, from which a decoder may strip a space.
        end: Where they end. An id that the tokenizer lacks has none.
        last_bytes: uint32: the last four of them as one number, with the last lowest.
        is_special: Whether `skip_special_tokens` leaves it out.
        is_fallback: Whether it is one of the tokens `<0x00>` to `<0xFF>` of a byte-fallback tokenizer.
        rewrites_added_tokens: Whether `spaces_between_special_tokens=False` changes some added token's text.
    """

    text: ArrayLike
    start: ArrayLike
    start_if_first: ArrayLike
    end: ArrayLike
    last_bytes: ArrayLike
    is_special: ArrayLike
    is_fallback: ArrayLike
    rewrites_added_tokens: ArrayLike


def token_bytes(backend: Backend, vocab_size: int) -> TokenBytes:
    """The table of a tokenizer, or its refusal if its text is not simply its tokens' bytes in a row."""
    return _token_bytes(vocabulary_of(backend), vocab_size)


@functools.lru_cache(maxsize=4)
def _token_bytes(vocabulary: Vocabulary, vocab_size: int) -> TokenBytes:
    if not vocabulary.is_context_free or vocabulary.ordinary_token is None:
        raise _refusal("a token's text depends on its neighbours")
    backend, ids = vocabulary.backend, range(vocab_size)
    lead = len(vocabulary.decode([vocabulary.ordinary_token]))
    in_middle = backend.decode_batch([[vocabulary.ordinary_token, token] for token in ids], False)
    at_start = backend.decode_batch([[token] for token in ids], False)
    pieces, stripped = [], []
    for token, middle, first in zip(ids, (text[lead:] for text in in_middle), at_start, strict=True):
        piece = vocabulary.spelled_bytes(token) or middle.encode()
        is_faithful = piece.decode(errors="replace") == middle and middle.endswith(first)
        if not is_faithful or (not piece and backend.id_to_token(token) is not None):
            raise _refusal(f"the text of token {token} depends on where it stands")
        pieces.append(piece)
        stripped.append(len(middle.encode()) - len(first.encode()))
    lengths = np.array([len(piece) for piece in pieces], np.int32)
    end = np.cumsum(lengths, dtype=np.int32)
    return TokenBytes(
        np.frombuffer(b"".join(pieces), np.uint8),
        end - lengths,
        end - lengths + np.array(stripped, np.int32),
        end,
        np.array([int.from_bytes(piece[-4:]) for piece in pieces], np.uint32),
        np.isin(ids, list(vocabulary.special)),
        np.array([vocabulary.fallback_byte(token) is not None for token in ids]),
        np.array(
            any(
                vocabulary.decode([i]) != added.content or REPLACEMENT in added.content
                for i, added in vocabulary.added.items()
            )
        ),
    )


def _refusal(cause: str) -> ParameterError:
    rule = (
        f"is one whose text rollout cannot follow on the device, since {cause}. "
        "Use stop_token_ids in place of stop strings, or call generate."
    )
    return ParameterError("tokenizer", ..., rule)
