"""Finding stop strings in text that arrives in pieces."""

import bisect
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxsample._params.words import holding_any


class Match(NamedTuple):
    """A stop string in a text. It has `length` of the text's characters, and `after` more follow it."""

    stop: str
    after: int
    length: int


class StopIndex:
    """A request's stop strings, arranged so that a test costs about the same however many there are.

    A text ends in a stop string if, read backwards, it starts with that string reversed. Of a sorted list
    in which no string starts with another, only the last one before the text can be its start.

    Attributes:
        places: The place of each stop string in the request's list.
        naming_skipped: An index of those stop strings that hold one of the `skipped` tokens, if any do.
    """

    def __init__(self, stops: Sequence[str], skipped: Iterable[str] = ()) -> None:
        self.places = {stop: place for place, stop in enumerate(dict.fromkeys(stops))}
        self._lengths = sorted({*map(len, stops)})
        holders = holding_any(stops, skipped)
        self.naming_skipped = StopIndex(holders) if holders else None
        self.longest = self._lengths[-1]
        self._last_letters = {stop[-1] for stop in stops}
        self._reversed: list[str] = []
        for backwards in sorted(stop[::-1] for stop in stops):
            if not (self._reversed and backwards.startswith(self._reversed[-1])):
                self._reversed.append(backwards)

    def first_to_end(self, backwards: str, new: int) -> Match | None:
        """The stop string that ends first within the last `new` characters of a text, given `backwards`.

        If several end there, it is the first that is listed.
        """
        for after in range(new - 1, -1, -1):
            if backwards[after] in self._last_letters:
                ending = backwards[after : after + self.longest]
                place = bisect.bisect_right(self._reversed, ending)
                if place and ending.startswith(self._reversed[place - 1]):
                    endings = (ending[:length][::-1] for length in self._lengths if length <= len(ending))
                    stop = min(filter(self.places.__contains__, endings), key=self.places.__getitem__)
                    return Match(stop, after, len(stop))
        return None


class StopStrings:
    """Passes one output's text through until a stop string ends, holding back what one could still cut.

    Attributes:
        held_length: How many characters are held back.
    """

    def __init__(self, index: StopIndex, *, include: bool) -> None:
        self._index = index
        self._include = include
        self._overlap = index.longest - 1
        self._tail = ""  # The last characters, in which a match could begin, newest first.
        self._unskipped = index.naming_skipped and _UnskippedText(index.naming_skipped)
        self.held_length = 0

    def push(self, text: str, may_stop: bool, unskipped: str = "") -> tuple[str, str | None]:
        """The text that can go out now, and the stop string that has ended, if one has.

        Args:
            text: What a token adds to the output.
            may_stop: Whether the output may end here.
            unskipped: What it adds to the text with its special tokens, if a stop string names one of those.
        """
        backwards, unreleased = text[::-1] + self._tail, len(text) + self.held_length
        match = self._index.first_to_end(backwards, len(text)) if may_stop else None
        if self._unskipped and (other := self._unskipped.push(text, unskipped)):
            match = other if match is None else min(match, other, key=self._precedence)
        if match and may_stop:
            self.held_length = 0
            cut = match.after if self._include else match.after + match.length
            return backwards[cut:unreleased][::-1], match.stop
        self._tail = backwards[: self._overlap]
        if self._include:
            return text, None
        self.held_length = min(unreleased, self._overlap)
        return backwards[self._overlap : unreleased][::-1], None

    def release(self) -> str:
        """Gives up the text that is held back. A stop string can still begin in it."""
        held, self.held_length = self._tail[: self.held_length][::-1], 0
        return held

    def _precedence(self, match: Match) -> tuple[int, int]:
        return -match.after, self._index.places[match.stop]


class _UnskippedText:
    """Looks for stop strings in the text as it would be with its special tokens."""

    def __init__(self, index: StopIndex) -> None:
        self._index = index
        self._tail = ""
        self._is_shown = b""  # For each character of the tail, 1 if the output has it too.

    def push(self, text: str, unskipped: str) -> Match | None:
        """The first match, measured in the characters that the output has."""
        backwards, num_shown = unskipped[::-1] + self._tail, min(len(text), len(unskipped))
        is_shown = b"\1" * num_shown + b"\0" * (len(unskipped) - num_shown) + self._is_shown
        self._tail, self._is_shown = backwards[: self._index.longest], is_shown[: self._index.longest]
        if (match := self._index.first_to_end(backwards, len(unskipped))) is None:
            return None
        stop, after, length = match
        return Match(stop, sum(is_shown[:after]), sum(is_shown[after : after + length]))
