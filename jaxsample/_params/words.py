"""The parts of a request that are text, and need the model's tokenizer: bad words and stop strings."""

import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any, Protocol

from jaxsample._params.backend import without_padding
from jaxsample._params.config import check_ids
from jaxsample._params.errors import ParameterError, warn
from jaxsample._params.frozen import FrozenList
from jaxsample._params.sampling import SamplingParams

# Texts that a word may follow with no space between. The first that suits the tokenizer is used.
_LEAD_INS = ("\n", '"', "0")


class TextEncoder(Protocol):
    """Any tokenizer: ours, one of transformers or a `tokenizers.Tokenizer`."""

    def encode(self, text: str, /, *, add_special_tokens: bool) -> Any:
        """The ids, or an object that has them as `ids`."""


def bad_words_token_ids(params: SamplingParams, tokenizer: TextEncoder | None, vocab_size: int) -> FrozenList:
    """The caller's own sequences, then each bad word with and without a space before it."""
    if tokenizer is None:
        rule = "needs a tokenizer. Pass tokenizer=, or give the words as bad_words_token_ids."
        raise ParameterError("bad_words", params.bad_words, rule)
    tokenizer = find_backend(tokenizer) or tokenizer
    sequences = list(params.bad_words_token_ids or ())
    for word in map(str.lstrip, params.bad_words):
        for ids in tokenizations(tokenizer, word):
            if not ids:
                rule = "holds a word that is blank or has no tokens. To ban spaces, use bad_words_token_ids."
                raise ParameterError("bad_words", params.bad_words, rule)
            check_ids("bad_words", ids, vocab_size)
            sequences.append(FrozenList(ids))
    return FrozenList(dict.fromkeys(sequences))


def warn_of_skipped_stops(
    params: SamplingParams, tokenizer: TextEncoder | None, ending_ids: Collection[int | None]
) -> None:
    """Warns of a stop string that holds a special token, if those are left out of the text.

    A stop string that ends with one of the `ending_ids` is harmless, since the output ends there anyway.
    """
    if not (params.stop and params.skip_special_tokens) or (backend := find_backend(tokenizer)) is None:
        return
    for stop in params.stop:
        ids = _encode(backend, stop)
        # A character that the tokenizer lacks becomes a special token too, but one that the text never named.
        skipped = [
            token
            for token in dict.fromkeys(ids)
            if backend.id_to_token(token) in stop
            and backend.decode([token], skip_special_tokens=False)
            and not backend.decode([token], skip_special_tokens=True)
        ]
        if skipped and not (ids[-1] in skipped and ids[-1] in ending_ids):
            warn(
                f"stop holds the special token {backend.id_to_token(skipped[0])!r}, which is left out of the "
                f"text, so it can never match. Use stop_token_ids=[{skipped[0]}], "
                "or set skip_special_tokens=False."
            )


def tokenizations(tokenizer: TextEncoder, word: str) -> list[list[int]]:
    """A word's ids with and without a space before it, at the start of a text and inside one."""
    encode = functools.partial(_encode, tokenizer)
    return [encode(word), encode(" " + word), *_forms_inside_a_text(encode, word)]


def _forms_inside_a_text(encode: Callable[[str], list[int]], word: str) -> Iterator[list[int]]:
    """The word's ids after other text. Llama 2's tokenizer, for one, puts a space before a text's start."""
    for lead_in in _LEAD_INS:
        start, joined, spaced = encode(lead_in), encode(lead_in + word), encode(f"{lead_in} {word}")
        size = len(start)
        if joined != spaced and joined[:size] == start == spaced[:size]:
            yield from filter(None, (joined[size:], spaced[size:]))
            return


def find_backend(tokenizer: Any) -> Any:
    """The `tokenizers.Tokenizer` that is given or wrapped, with no padding or truncation. Else None."""
    for inner in (
        getattr(tokenizer, "backend_tokenizer", None),
        getattr(tokenizer, "backend", None),
        tokenizer,
    ):
        if inner is not None and hasattr(inner, "no_padding"):
            return without_padding(inner)
    return None


def _encode(tokenizer: TextEncoder, text: str) -> list[int]:
    encoded = tokenizer.encode(text, add_special_tokens=False)
    return list(getattr(encoded, "ids", encoded))  # A `tokenizers.Tokenizer` wraps them.
