"""Logprobs as callers get them, in vLLM's shapes. They are built only when someone reads them."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeAlias, overload

from jaxsample._core.locks import fork_safe_lock
from jaxsample._core.tokens import PAD
from jaxsample._streams.detokenizer import Detokenizer

# Outputs may be read on other threads than the one that decodes, and reading builds their logprobs.
_BUILD_LOCK = fork_safe_lock()


@dataclasses.dataclass(frozen=True, slots=True)
class Logprob:
    """One token's score at one position.

    Attributes:
        logprob: Its logprob, or its logit in the config's logits modes. It may be -inf.
        rank: Its place among all tokens, from 1.
        decoded_token: Its text. Part of a character gives "", and the token that completes it gives
            the whole character. None without `detokenize`.
    """

    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


Position = dict[int, Logprob]


class TokenText(str):
    """The `decoded_token` of a token whose text does not tell all that OpenAI's forms need.

    Attributes:
        own_bytes: The token's bytes, which may be part of a character.
        width: How many characters the output's text grew by. A skipped special token adds none.
    """

    own_bytes: bytes
    width: int


def _token_text(text: str, own_bytes: bytes | None, width: int) -> str:
    """`text` itself if it has these bytes and this width, and otherwise a `TokenText` that holds them."""
    own_bytes = text.encode() if own_bytes is None else own_bytes
    if width == len(text) and own_bytes == text.encode():
        return text
    detailed = TokenText(text)
    detailed.own_bytes, detailed.width = own_bytes, width
    return detailed


def bytes_of(text: str) -> bytes:
    """The own bytes of the token whose `decoded_token` is `text`."""
    return text.own_bytes if isinstance(text, TokenText) else text.encode()


def width_of(text: str) -> int:
    """How many characters an output's text grew by at the token whose `decoded_token` is `text`."""
    return text.width if isinstance(text, TokenText) else len(text)


@dataclasses.dataclass
class FlatLogprobs(Sequence[Position]):
    """The logprobs of many positions in parallel lists, which spares one object for each entry.

    Position `i` is the entries from `start_indices[i]` up to `end_indices[i]`. Indexing gives its mapping.
    """

    start_indices: list[int] = dataclasses.field(default_factory=list)
    end_indices: list[int] = dataclasses.field(default_factory=list)
    token_ids: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    ranks: list[int] = dataclasses.field(default_factory=list)
    decoded_tokens: list[str | None] = dataclasses.field(default_factory=list)

    def __len__(self) -> int:
        return self._source()[1]

    @overload
    def __getitem__(self, index: int) -> Position: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Position | Self:
        source, length = self._source()
        if not isinstance(index, slice):
            return _position(*source._entries(range(length)[index]))
        part = type(self)()
        for position in range(length)[index]:
            part._append(*source._entries(position))
        return part

    def __getattr__(self, name: str) -> Any:
        """Gives a view its own lists, when one of them is first read."""
        if name not in self.__dataclass_fields__:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        source, length = self._source()
        entries = source.end_indices[length - 1] if length else 0
        for field in self.__dataclass_fields__:
            vars(self).setdefault(field, vars(source)[field][: length if "indices" in field else entries])
        vars(self).pop("_view", None)
        return vars(self)[name]

    def __getstate__(self) -> dict[str, list]:
        return {field: getattr(self, field) for field in self.__dataclass_fields__}

    def _source(self) -> tuple[Self, int]:
        """The object whose lists hold these positions, and how many of its positions they are."""
        return vars(self).get("_view") or (self, len(self.start_indices))

    def _first(self, length: int) -> Self:
        """A view of the first positions, which copies nothing until one of its lists is read."""
        view = type(self).__new__(type(self))
        vars(view)["_view"] = (self, length)
        return view

    def _entries(self, position: int) -> tuple[list[int], list[float], list[int], list[str | None]]:
        span = slice(self.start_indices[position], self.end_indices[position])
        return self.token_ids[span], self.logprobs[span], self.ranks[span], self.decoded_tokens[span]

    def _append(
        self, token_ids: list[int], logprobs: list[float], ranks: list[int], texts: Sequence[str | None]
    ) -> None:
        self.start_indices.append(len(self.token_ids))
        self.token_ids += token_ids
        self.logprobs += logprobs
        self.ranks += ranks
        self.decoded_tokens += texts
        self.end_indices.append(len(self.token_ids))


class Scores(NamedTuple):
    """One position of the device's result. The chosen token is first, and an id of -1 is a filler."""

    token_ids: list[int]
    values: list[float]
    ranks: list[int]


ScoreLists: TypeAlias = tuple[list[int], list[float], list[int]]
"""`Scores`, or a plain tuple of the same lists, which is quicker to make."""


class LogprobsRecorder:
    """Collects scores, and on demand turns them into the container that a request asked for."""

    def __init__(self, *, flat: bool, new_namer: Callable[[], Detokenizer] | None, unscored: int = 0) -> None:
        """Starts with `unscored` empty positions. Without a detokenizer to name them, tokens get no text."""
        self._flat, self._new_namer, self._unscored = flat, new_namer, unscored
        # For each position: its count of ids, its width, and then its three lists.
        # Kept as lists, they would have Python's garbage collector take longer than the stream itself.
        self._numbers: list[Any] = []
        self._builder: _Builder | None = None

    def append(self, scores: ScoreLists, width: int | None = None) -> None:
        """Adds a position. `width` is how many characters its token added to the text, if that is known."""
        token_ids, values, ranks = scores
        self._numbers += [len(token_ids), width, *token_ids, *values, *ranks]

    def scores(self) -> Iterator[Scores]:
        """The scores that were appended, in order."""
        start = 0
        while start < len(self._numbers):
            scores, _, start = _entry_at(self._numbers, start)
            yield scores

    def read(self, start: int, end: int) -> Sequence[Position]:
        """The positions from `start` up to `end`. Later ones do not change the result."""
        with _BUILD_LOCK:
            builder, self._builder = self._builder, None  # If this is interrupted, the next read starts anew.
            builder = builder or _Builder(self._flat, self._new_namer and self._new_namer(), self._unscored)
            while len(builder.built) < end:
                builder.build_next(self._numbers)
            self._builder = builder
            if start == 0 and isinstance(builder.built, FlatLogprobs):
                return builder.built._first(end)
            return builder.built[start:end]


class _Builder:
    """The positions that have been built, and the place in a recorder's numbers where the next starts."""

    def __init__(self, flat: bool, namer: Detokenizer | None, unscored: int) -> None:
        self._namer, self._start = namer, 0
        self.built: FlatLogprobs | list[Any] = (
            FlatLogprobs([0] * unscored, [0] * unscored) if flat else [None] * unscored
        )

    def build_next(self, numbers: list[Any]) -> None:
        scores, width, self._start = _entry_at(numbers, self._start)
        token_ids, values, ranks = scores
        if PAD in token_ids:
            kept = [entry for entry in zip(*scores, strict=True) if entry[0] != PAD]
            token_ids, values, ranks = map(list, zip(*kept, strict=True))
        texts = _texts(self._namer, token_ids, width) if self._namer else [None] * len(token_ids)
        if isinstance(self.built, FlatLogprobs):
            self.built._append(token_ids, values, ranks, texts)
        else:
            self.built.append(_position(token_ids, values, ranks, texts))


def _entry_at(numbers: list[Any], start: int) -> tuple[Scores, int | None, int]:
    """The scores and the width of the position that starts at `start`, and where the next one starts."""
    count, width = numbers[start : start + 2]
    ids, values, ranks, end = range(start + 2, start + 3 + 3 * count, count)
    return Scores(numbers[ids:values], numbers[values:ranks], numbers[ranks:end]), width, end


@dataclasses.dataclass(slots=True)
class UnreadLogprobs:
    """Stands in an output for the positions from `start` up to `end`, until they are read."""

    recorder: LogprobsRecorder
    start: int
    end: int


def _texts(detokenizer: Detokenizer, token_ids: list[int], width: int | None) -> Sequence[str | None]:
    """The text of each candidate at one position. The detokenizer then moves past the first of them."""
    vocabulary, chosen = detokenizer.vocabulary, token_ids[0]
    texts = []
    for token in token_ids:
        text = detokenizer.peek(token)
        added = width if token == chosen and width is not None else len(text)
        if text != vocabulary.fixed_texts[token] or added != len(text):
            text = _token_text(text, vocabulary.own_bytes(token), added)
        texts.append(text)
    detokenizer.push(chosen)
    return texts


def _position(
    token_ids: list[int], logprobs: list[float], ranks: list[int], texts: Sequence[str | None]
) -> Position:
    """One position's mapping, from its parallel lists."""
    return dict(zip(token_ids, map(Logprob, logprobs, ranks, texts), strict=True))
