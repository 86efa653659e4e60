"""Finding stop strings in text that arrives in pieces."""

import bisect
from collections.abc import Sequence


class StopIndex:
    """A request's stop strings, arranged so that a test costs about the same however many there are.

    A text ends in a stop string if, read backwards, it starts with that string reversed. Of a sorted list
    in which no string starts with another, only the last one before the text can be its start.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self.stops = stops
        self.longest = max(map(len, stops))
        self._last_letters = {stop[-1] for stop in stops}
        self._reversed: list[str] = []
        for backwards in sorted(stop[::-1] for stop in stops):
            if not (self._reversed and backwards.startswith(self._reversed[-1])):
                self._reversed.append(backwards)

    def first_to_end(self, backwards: str, new: int) -> tuple[int, str] | None:
        """The stop string that ends first within the last `new` characters of a text, given `backwards`.

        Returns:
            How many characters follow it, and the string: the first listed, if several end there.
        """
        for after in range(new - 1, -1, -1):
            if backwards[after] in self._last_letters:
                ending = backwards[after : after + self.longest]
                place = bisect.bisect_right(self._reversed, ending)
                if place and ending.startswith(self._reversed[place - 1]):
                    return after, next(filter(ending[::-1].endswith, self.stops))
        return None


class StopStrings:
    """Passes one output's text through until a stop string ends, holding back what one could still cut."""

    def __init__(self, index: StopIndex, *, include: bool) -> None:
        self._index = index
        self._include = include
        self._overlap = index.longest - 1
        self._tail = ""  # The last characters, in which a match could begin, newest first.

    def push(self, text: str, may_stop: bool) -> tuple[str, str | None]:
        """The text that can go out now, and the stop string that ended in `text`, if one did."""
        backwards = text[::-1] + self._tail
        if may_stop and (match := self._index.first_to_end(backwards, len(text))):
            after, stop = match
            self._tail = ""
            return (
                text[: len(text) - after] if self._include else backwards[after + len(stop) :][::-1]
            ), stop
        self._tail = backwards[: self._overlap]
        return (text if self._include else backwards[self._overlap :][::-1]), None

    @property
    def held_length(self) -> int:
        """How many characters are held back."""
        return 0 if self._include else len(self._tail)

    def held_text(self) -> str:
        """What is still held back."""
        return "" if self._include else self._tail[::-1]
