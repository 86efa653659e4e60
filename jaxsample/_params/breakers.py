"""DRY's sequence breakers: from a request's strings and lists to token ids."""

import bisect
import functools
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from jaxsample._core.errors import ParameterError
from jaxsample._params.backend import Backend, count_tokens
from jaxsample._params.sampling import SamplingParams
from jaxsample._params.words import TextEncoder, find_backend, tokenizations

_DEFAULT_STRINGS = ("\n", ":", '"', "*")
_SEPARATOR = "\ud800"  # Half of a surrogate pair, which no token and no breaker holds.


class Breakers(NamedTuple):
    """The breakers that are one token, and those that are several."""

    tokens: frozenset[int]
    sequences: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, sequences: Iterable[Sequence[int]]) -> Self:
        """From sequences of any length."""
        distinct = dict.fromkeys(tuple(map(int, sequence)) for sequence in sequences)
        longer = tuple(ids for ids in distinct if len(ids) > 1)
        return cls(frozenset(ids[0] for ids in distinct if len(ids) == 1), longer)


def dry_breakers(params: SamplingParams, tokenizer: TextEncoder | None, vocab_size: int) -> Breakers | None:
    """The breakers of both of a request's fields together, or None if it does not use DRY."""
    if not (params.dry_multiplier and params.dry_penalty_last_n):
        return None
    given, ids = params.dry_sequence_breakers, params.dry_sequence_breaker_ids
    strings = _DEFAULT_STRINGS if given is None and ids is None else tuple(given or ())
    listed = Breakers.of(ids or ())
    if not strings:
        return listed
    if (backend := find_backend(tokenizer)) is None:
        what = f"stands for {list(strings)}, which need" if given is None else "needs"
        rule = (
            f"{what} a tokenizer, such as one from load_tokenizer. Pass tokenizer=, or give only "
            "dry_sequence_breaker_ids, where [] means no breakers."
        )
        raise ParameterError("dry_sequence_breakers", given, rule)
    found = _from_strings(backend, count_tokens(backend), strings, vocab_size)
    return Breakers(found.tokens | listed.tokens, found.sequences + listed.sequences) if ids else found


@functools.lru_cache(maxsize=64)
def _from_strings(backend: Backend, size: int, strings: tuple[str, ...], vocab_size: int) -> Breakers:
    """Each token whose text holds a string, and the runs of tokens that a string is encoded as."""
    text, ends = _texts(backend, size)
    sequences: list[Sequence[int]] = []
    for string in dict.fromkeys(strings):
        holders = {bisect.bisect(ends, match.start()) for match in re.finditer(re.escape(string), text)}
        sequences += ([token] for token in holders)
        for ids in tokenizations(backend, string):
            # A character that the tokenizer lacks is encoded as something else, which is no breaker.
            if holders.isdisjoint(ids) and string in backend.decode(ids, skip_special_tokens=False):
                sequences.append(ids)
    return Breakers.of(ids for ids in sequences if max(ids) < vocab_size)


@functools.lru_cache(maxsize=4)
def _texts(backend: Backend, size: int) -> tuple[str, list[int]]:
    """The texts of all `size` tokens in one string, and where each ends."""
    # Some decoders drop a space at the start of a text, so each token is decoded after another.
    first = backend.encode("a", add_special_tokens=False).ids[-1:]
    lead_in = backend.decode(first, skip_special_tokens=False)
    pairs = backend.decode_batch([[*first, token] for token in range(size)], skip_special_tokens=False)
    texts = [pair.removeprefix(lead_in) + _SEPARATOR for pair in pairs]
    return "".join(texts), list(itertools.accumulate(map(len, texts)))
