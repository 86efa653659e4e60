"""The parts of requests that are about text, as arrays, so that `rollout` can serve them from a batch alone.

`sample` never reads them, and slots do not hold them. So a request that does not fit is only marked here.
"""

import dataclasses
import enum
import functools
import hashlib
import json
import zlib
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import flax.struct
import numpy as np

from jaxsample._core.pytrees import serializable
from jaxsample._core.tokens import round_up_to_power_of_two
from jaxsample._params.admission import Request
from jaxsample._params.backend import Backend, count_tokens
from jaxsample._params.config import SamplerConfig
from jaxsample._params.sampling import SamplingParams
from jaxsample._params.structured import StructuredOutputsParams
from jaxsample._params.validated import field_names
from jaxsample._params.words import holding_any


class Room(NamedTuple):
    """A row's room: for stop strings, for the bytes of each, and for the bytes of a compressed grammar."""

    stops: int
    stop_bytes: int
    grammar_bytes: int


# Without a pin, a batch takes what its rows need, in powers of two from the least to the most.
LEAST_ROOM, MOST_ROOM, PINNED_ROOM = Room(2, 32, 2**10), Room(64, 2**10, 2**16), Room(16, 64, 2**12)

_PADDING = SamplingParams()

# What decides, beside the constraint itself, which tokens a grammar allows and how its output ends.
_GRAMMAR_FIELDS = (
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "min_tokens",
    "include_stop_str_in_output",
    "skip_special_tokens",
    "spaces_between_special_tokens",
)


class Obstacle(enum.IntEnum):
    """Why a row's stop strings or grammar are not in the arrays."""

    NONE = 0
    NO_TOKENIZER = 1
    NO_ROOM = 2
    REPLACEMENT_CHARACTER = 3


@serializable
class PackedStops(NamedTuple):
    """Up to `K` stop strings for each row.

    Attributes:
        text: uint8 `[B, K, W]`: their UTF-8.
        length: int32 `[B, K]`: how many bytes each has, or 0 for none.
        reads_special: bool `[B, K]`: whether it is matched against the text with its special tokens. One that
            names a special token that the request skips is listed both ways.
        min_tokens: int32 `[B]`.
        joins_added: bool `[B]`: whether the request has `spaces_between_special_tokens=False`.
        obstacle: int32 `[B]`.
    """

    text: Any
    length: Any
    reads_special: Any
    min_tokens: Any
    joins_added: Any
    obstacle: Any


@serializable
class Grammars(NamedTuple):
    """Each row's grammar as bytes, uint8 `[B, n]`, for `read_grammar`; and its `obstacle`, int32 `[B]`."""

    packed: Any
    obstacle: Any


@dataclasses.dataclass(frozen=True, eq=False)
class StaticTokenizer:
    """A tokenizer as a part of a program. It equals its copies, such as the one in an exported program."""

    backend: Backend

    def __hash__(self) -> int:
        return self.backend.get_vocab_size(with_added_tokens=False)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, StaticTokenizer):
            return False
        mine, theirs = ((each.backend, count_tokens(each.backend)) for each in (self, other))
        return self.backend is other.backend or _digest(*mine) == _digest(*theirs)


@serializable
@flax.struct.dataclass
class TextRules:
    """A batch's stop strings and grammars. Each is None if no row has any and there is no pin.

    Attributes:
        tokenizer: None under a pin, whose structure must not depend on it. The model's then serves.
    """

    stops: PackedStops | None = None
    grammars: Grammars | None = None
    tokenizer: StaticTokenizer | None = flax.struct.field(pytree_node=False, default=None)

    def describe(self) -> str:
        """What is static about them, for `Batch.why_recompile`."""
        rooms = ["{} stop strings of {} bytes".format(*self.stops.text.shape[1:])] if self.stops else []
        rooms += [f"a grammar of {self.grammars.packed.shape[1]} bytes"] if self.grammars else []
        return f"used for {' and '.join(rooms)}"


def text_rules(
    requests: Sequence[Request | None], config: SamplerConfig, backend: "Backend | None"
) -> TextRules | None:
    """The rules of some rows, or None if an unpinned batch has none that could be served."""
    rows = [request.params if request else _PADDING for request in requests]
    if config.pin is not False:
        rooms = PINNED_ROOM, PINNED_ROOM
        return TextRules(_stop_strings(rows, backend, *rooms), _grammars(rows, backend, *rooms))
    has_stops, has_grammar = any(row.stop for row in rows), any(row.structured_outputs for row in rows)
    if backend is None or not (has_stops or has_grammar):
        return None
    return TextRules(
        _stop_strings(rows, backend, LEAST_ROOM, MOST_ROOM) if has_stops else None,
        _grammars(rows, backend, LEAST_ROOM, MOST_ROOM) if has_grammar else None,
        StaticTokenizer(backend),
    )


def read_grammar(packed: bytes) -> SamplingParams:
    """A greedy request with no limit, whose grammar allows what the packed one's does and ends as it does."""
    fields = json.loads(zlib.decompressobj().decompress(packed))
    constraint = StructuredOutputsParams(**fields.pop("structured_outputs"))
    return SamplingParams(**fields, structured_outputs=constraint, temperature=0, max_tokens=2**31 - 1)


def _stop_strings(
    rows: Sequence[SamplingParams], backend: "Backend | None", least: Room, most: Room
) -> PackedStops:
    groups = _grouped([row.stop and (tuple(row.stop), row.skip_special_tokens) for row in rows])
    packed = [_packed_stops(rows[group[0]], backend, most) for group in groups]
    lists = [stops for stops in packed if not isinstance(stops, Obstacle)]
    count = _room_for(map(len, lists), least.stops)
    width = _room_for((len(text) for stops in lists for text, _ in stops), least.stop_bytes)
    result = PackedStops(
        np.zeros((len(rows), count, width), np.uint8),
        np.zeros((len(rows), count), np.int32),
        np.zeros((len(rows), count), bool),
        np.array([min(row.min_tokens, 2**31 - 1) for row in rows], np.int32),
        np.array([not row.spaces_between_special_tokens for row in rows], bool),
        np.zeros(len(rows), np.int32),
    )
    for group, stops in zip(groups, packed, strict=True):
        if isinstance(stops, Obstacle):
            result.obstacle[group] = stops
            continue
        for place, (text, reads_special) in enumerate(stops):
            result.text[group, place, : len(text)] = list(text)
            result.length[group, place], result.reads_special[group, place] = len(text), reads_special
    return result


def _packed_stops(
    params: SamplingParams, backend: "Backend | None", room: Room
) -> list[tuple[bytes, bool]] | Obstacle:
    """Each stop string's bytes, and whether it is matched against the text with its special tokens."""
    if backend is None:
        return Obstacle.NO_TOKENIZER
    if any("\ufffd" in stop for stop in params.stop):
        return Obstacle.REPLACEMENT_CHARACTER
    stops = [(stop.encode(), not params.skip_special_tokens) for stop in params.stop]
    if params.skip_special_tokens:
        special = _special_texts(backend, count_tokens(backend))
        stops += [(stop.encode(), True) for stop in holding_any(params.stop, special)]
    fits = len(stops) <= room.stops and all(len(text) <= room.stop_bytes for text, _ in stops)
    return stops if fits else Obstacle.NO_ROOM


def _grammars(rows: Sequence[SamplingParams], backend: "Backend | None", least: Room, most: Room) -> Grammars:
    # Siblings share their fields, so identity tells them quickly.
    names = "structured_outputs", *_GRAMMAR_FIELDS
    groups = _grouped([row.structured_outputs and tuple(id(getattr(row, n)) for n in names) for row in rows])
    texts = [b"" if backend is None else _packed_grammar(rows[group[0]]) for group in groups]
    room = _room_for((len(text) for text in texts if len(text) <= most.grammar_bytes), least.grammar_bytes)
    result = Grammars(np.zeros((len(rows), room), np.uint8), np.zeros(len(rows), np.int32))
    for group, text in zip(groups, texts, strict=True):
        if 0 < len(text) <= room:
            result.packed[group, : len(text)] = np.frombuffer(text, np.uint8)
        else:
            result.obstacle[group] = Obstacle.NO_ROOM if text else Obstacle.NO_TOKENIZER
    return result


def _room_for(sizes: Iterable[int], least: int) -> int:
    return round_up_to_power_of_two(max([least, *sizes]))


def _packed_grammar(params: SamplingParams) -> bytes:
    constraint = params.structured_outputs
    assert constraint is not None
    fields = {name: getattr(params, name) for name in _GRAMMAR_FIELDS}
    fields["structured_outputs"] = {name: getattr(constraint, name) for name in field_names(constraint)}
    return zlib.compress(json.dumps(fields).encode())


def _grouped(keys: Sequence[Any]) -> list[list[int]]:
    """The rows that share each key. Those with an empty one are left out."""
    groups: dict[Hashable, list[int]] = {}
    for row, key in enumerate(keys):
        if key:
            groups.setdefault(key, []).append(row)
    return list(groups.values())


@functools.lru_cache(maxsize=8)
def _special_texts(backend: Backend, size: int) -> list[str]:
    """`size` is part of the cache's key, since tokens may be added to a tokenizer later."""
    return [added.content for added in backend.get_added_tokens_decoder().values() if added.special]


@functools.lru_cache(maxsize=8)
def _digest(backend: Backend, size: int) -> bytes:
    return hashlib.sha256(backend.to_str().encode()).digest()
