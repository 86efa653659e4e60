"""The repeats that n-gram bans and DRY act on."""

from collections.abc import Collection, Sequence

import numpy as np

from jaxsample.reference._arithmetic import Floats, multiply
from jaxsample.reference._history import last_start

_MAX_PENALTY = np.float32(2**100)


def longest_repeats(
    tokens: list[int], breakers: Collection[int] = (), sequences: Sequence[np.ndarray] = ()
) -> dict[int, int]:
    """For each token but the breakers, the longest run that stands before it somewhere and ends `tokens`.

    No run reaches back into a breaker, which is one of the `breakers` or of the `sequences`.
    """
    ends = [place + 1 for place, token in enumerate(tokens) if token in breakers]
    starts = ((last_start(tokens, sequence.tolist()), len(sequence)) for sequence in sequences)
    ends += [start + length for start, length in starts if start >= 0]
    limit, backward = len(tokens) - max(ends, default=0), np.array(tokens[::-1])

    longest: dict[int, int] = {}
    for place, token in enumerate(tokens):
        if token not in breakers:
            before = backward[len(tokens) - place :][:limit]
            length = np.append(before != backward[: len(before)], True).argmax()
            longest[token] = max(longest.get(token, 0), int(length))
    return longest


def dry_penalty(multiplier: Floats, base: Floats, exponent: int) -> Floats:
    """`multiplier * base**exponent`, by squaring, with every product capped at 2**100."""
    penalty = np.minimum(multiplier, _MAX_PENALTY)
    for bit in range(exponent.bit_length()):
        if exponent >> bit & 1:
            penalty = np.minimum(multiply(penalty, base), _MAX_PENALTY)
        base = np.minimum(multiply(base, base), _MAX_PENALTY)
    return penalty
