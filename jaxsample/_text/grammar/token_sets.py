"""References to tokens by name or id, which Lark and GBNF write alike."""

import re

from jaxsample._text.grammar.vocabulary import Vocabulary

Ranges = tuple[tuple[int, int], ...]  # Sorted, disjoint, and inclusive at both ends.


def read_token_set(reference: str, vocabulary: Vocabulary) -> Ranges:
    """The ids that `<name>`, `<[1,5-9]>`, `<[^1]>` or `<[*]>` stands for."""
    last = vocabulary.last_id
    if reference == "<[*]>":
        return ((0, last),)
    listed = re.fullmatch(r"<\[(\^?)((?:[0-9]+(?:-[0-9]+)?|,)+)\]>", reference)
    if not listed:
        token = vocabulary.token_named(reference)
        return ((token, token),)
    ranges = [(int(part.split("-")[0]), int(part.split("-")[-1])) for part in listed[2].split(",") if part]
    if not ranges or any(
        low > min(high, last) or high >= vocabulary.tokenizer.vocab_size for low, high in ranges
    ):
        raise ValueError(f"{reference} must list ids of this tokenizer, with the lower end of a range first")
    ids = merged([(low, min(high, last)) for low, high in ranges])
    return complement(ids, last) if listed[1] else ids


def write_token_set(ids: Ranges) -> str:
    """In Lark, with a space before it."""
    return f" <[{','.join(str(low) if low == high else f'{low}-{high}' for low, high in ids)}]>"


def merged(ranges: list[tuple[int, int]]) -> Ranges:
    """The same numbers, in order and without overlaps."""
    result: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if result and low <= result[-1][1] + 1:
            result[-1] = (result[-1][0], max(result[-1][1], high))
        elif low <= high:
            result.append((low, high))
    return tuple(result)


def complement(ranges: Ranges, last: int) -> Ranges:
    """The other numbers from 0 to `last`."""
    lows, highs = [0, *(high + 1 for _, high in ranges)], [*(low - 1 for low, _ in ranges), last]
    return tuple((low, high) for low, high in zip(lows, highs, strict=True) if low <= high)
