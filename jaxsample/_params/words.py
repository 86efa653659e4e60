"""The parts of a request that are text, and need the model's tokenizer: bad words, biases and stops."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

from jaxsample._core.errors import ParameterError
from jaxsample._params.backend import without_padding
from jaxsample._params.config import check_ids
from jaxsample._params.frozen import FrozenList
from jaxsample._params.sampling import SamplingParams

# Texts that a word may follow with no space between. The first that suits the tokenizer is used.
_LEAD_INS = ("\n", '"', "0")

# Admission tokenizes or indexes these strings, and a server's other requests must not wait long for that.
_MAX_LENGTH = 4096
_MAX_COUNT_AND_TOTAL_LENGTH = {
    "stop": (16_384, 262_144),
    "bad_words": (4096, 65_536),
    "logit_bias_text": (4096, 65_536),
    "dry_sequence_breakers": (256, 4096),
}


class TextEncoder(Protocol):
    """Any tokenizer: ours, one of transformers or a `tokenizers.Tokenizer`."""

    def encode(self, text: str, /, *, add_special_tokens: bool) -> Any:
        """The ids, or an object that has them as `ids`."""


def check_sizes(params: SamplingParams) -> None:
    """Refuses lists of strings that would be slow to admit."""
    for name, (max_count, max_total) in _MAX_COUNT_AND_TOTAL_LENGTH.items():
        lengths = [len(string) for string in getattr(params, name) or ()]
        for size, limit, what in [
            (max(lengths, default=0), _MAX_LENGTH, "characters in one string"),
            (len(lengths), max_count, "strings"),
            (sum(lengths), max_total, "characters in all"),
        ]:
            if size > limit:
                rule = f"has {size:,} {what}, over the limit of {limit:,}. Use fewer."
                raise ParameterError(name, getattr(params, name), rule)


def holding_any(stops: Sequence[str], tokens: Iterable[str]) -> list[str]:
    """The stop strings that hold the text of one of these tokens."""
    joined = "".join(stops)
    pattern = "|".join(re.escape(token) for token in tokens if token in joined)
    return list(filter(re.compile(pattern).search, stops)) if pattern else []


def bad_words_token_ids(params: SamplingParams, tokenizer: TextEncoder | None, vocab_size: int) -> FrozenList:
    """The caller's own sequences, then each bad word with and without a space before it."""
    if tokenizer is None:
        rule = "needs a tokenizer. Pass tokenizer=, or give the words as bad_words_token_ids."
        raise ParameterError("bad_words", params.bad_words, rule)
    tokenizer = find_backend(tokenizer) or tokenizer
    sequences = list(params.bad_words_token_ids or ())
    for word in dict.fromkeys(map(str.lstrip, params.bad_words)):
        for ids in tokenizations(tokenizer, word):
            if not ids:
                rule = "holds a word that is blank or has no tokens. To ban spaces, use bad_words_token_ids."
                raise ParameterError("bad_words", params.bad_words, rule)
            check_ids("bad_words", ids, vocab_size)
            sequences.append(FrozenList(ids))
    return FrozenList(dict.fromkeys(sequences))


def text_biases(
    params: SamplingParams, tokenizer: TextEncoder | None, vocab_size: int
) -> list[tuple[int, float]]:
    """Each token of each text in `logit_bias_text`, with that text's bias."""
    if not params.logit_bias_text:
        return []
    if tokenizer is None:
        rule = "biases text, which needs a tokenizer. Pass tokenizer=, or give token ids as numbers."
        raise ParameterError("logit_bias_text", params.logit_bias_text, rule)
    tokenizer = find_backend(tokenizer) or tokenizer
    pairs = [
        (token, bias) for text, bias in params.logit_bias_text.items() for token in _encode(tokenizer, text)
    ]
    check_ids("logit_bias_text", [token for token, _ in pairs], vocab_size)
    return pairs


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
