"""Sets of token ids or of characters, as ranges."""

Ranges = tuple[tuple[int, int], ...]  # Sorted, disjoint, and inclusive at both ends.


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
