"""Finding stop strings on the device, at the very token at which a stream on the host finds them.

Each stop string of each row has a matcher of its own, which reads the output's bytes by the shift-and
algorithm: bit `i` of its state says whether the text ends with the string's first `i + 1` bytes. The rest
follows `Detokenizer`:

- Text that ends in U+FFFD waits for the next token, since it may be an unfinished character. A match in it
  counts only once it is released.
- A byte-fallback decoder turns a whole run of byte tokens into U+FFFD if one of them is out of place.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxsample._core.branching import select, take
from jaxsample._core.id_lists import IdLists
from jaxsample._core.loops import repeat
from jaxsample._core.tokens import PAD, Tokens
from jaxsample._sampler.text_rules import PackedStops
from jaxsample._streams.detokenizer import MAX_WAITING, PROMPT_TAIL
from jaxsample._tokenizer.token_bytes import TokenBytes

_BYTES_IN_A_TRIP = 8
_WORD = 32
_REPLACEMENT = int.from_bytes("\ufffd".encode())


class Matches(NamedTuple):
    """How far each of the `K` matchers of each row has come. All but `prefixes` are `[B, K]`.

    Attributes:
        prefixes: uint32 `[B, K, words]`: the bits of the beginnings with which the text ends.
        last_bytes: uint32: the text's last four bytes, with the latest lowest.
        is_found: Whether text that still waits holds the stop string.
        is_garbled: Whether the text ends in a run of byte tokens of which one is out of place.
        num_waits: For how many tokens text has waited.
        is_at_start: Whether no token has had text yet.
    """

    prefixes: jax.Array
    last_bytes: jax.Array
    is_found: jax.Array
    is_garbled: jax.Array
    num_waits: jax.Array
    is_at_start: jax.Array


class StopMatcher:
    """Finds the stop strings of a batch. It lives within one trace.

    Args:
        stops: Each row's.
        table: The tokenizer's bytes.
        has_grammar: bool `[B]`. Under a grammar, an EOS id has no text and a first space stays.
        eos_token_ids: The config's.
    """

    def __init__(
        self, stops: PackedStops, table: TokenBytes, has_grammar: jax.Array, eos_token_ids: tuple[int, ...]
    ) -> None:
        self._stops, self._table, self._has_grammar = stops, table, has_grammar
        self._eos_token_ids = np.array(eos_token_ids, np.int32)
        self._sizes = np.arange(1, stops.text.shape[2] + 1, dtype=np.int32)[None, None]
        self._whole_string = _packed(self._sizes == stops.length[..., None])
        has_byte = stops.text[:, :, None] == np.arange(256, dtype=np.uint8)[None, None, :, None]
        # For each byte, the places where a string has it: `[B, K, 256, words]`.
        self._places = _packed(has_byte & (self._sizes <= stops.length[..., None])[:, :, None])

    def start(self, prompts: Tokens) -> Matches:
        """The matchers after the prompts. A match may begin in a character that they leave unfinished."""
        no, zero = (jnp.zeros(self._stops.length.shape, dtype) for dtype in (bool, jnp.int32))
        matches = Matches(jnp.zeros_like(self._whole_string), zero.astype(jnp.uint32), no, no, zero, no)
        tail = IdLists.of(prompts.ids, prompts.length).last(PROMPT_TAIL)[:, None]
        has_text = self._has_text(tail)
        place_from_end = jnp.cumsum(has_text[..., ::-1], axis=2, dtype=jnp.int32)[..., ::-1]

        def read(loop: tuple[jax.Array, Matches]) -> tuple[jax.Array, Matches]:
            place, matches = loop
            return place - 1, self._read(
                matches, jnp.where(has_text & (place_from_end == place), tail, PAD).max(2)
            )

        # An unfinished character has at most three bytes, and so lies in the last three tokens.
        _, matches = repeat(lambda loop: loop[0] > 0, read, (jnp.int32(3), matches))
        return matches._replace(
            prefixes=self._unfinished_only(matches.prefixes, _Ending.of(matches.last_bytes)),
            is_at_start=~has_text.any(2) & ~self._has_grammar[:, None],
        )

    def push(self, matches: Matches, tokens: jax.Array, count: jax.Array) -> tuple[Matches, jax.Array]:
        """Takes each row's `count`-th token, or -1. Also returns the rows `[B]` that stop here."""
        is_eos = (tokens[:, None] == self._eos_token_ids[None]).any(1)
        tokens = jnp.where(is_eos & self._has_grammar, PAD, tokens)[:, None]
        has_text = self._has_text(tokens[..., None])[..., 0]
        now = self._read(matches, jnp.where(has_text, tokens, PAD))

        ending, is_fallback = _Ending.of(now.last_bytes), take(self._table.is_fallback, tokens.clip(0))
        is_garbled = jnp.where(has_text, is_fallback & (now.is_garbled | ending.is_stray), now.is_garbled)
        is_found = now.is_found | ((now.prefixes & self._whole_string).any(2) & ~is_garbled)
        is_released = has_text & ((ending.is_whole & ~is_garbled) | (now.num_waits >= MAX_WAITING))
        after = Matches(
            select(
                is_garbled, self._unfinished_only(now.prefixes, ending), now.prefixes & ~self._whole_string
            ),
            now.last_bytes,
            is_found & ~is_released,
            is_garbled & ~is_released,
            jnp.where(is_released, 0, now.num_waits + has_text.astype(jnp.int32)),
            now.is_at_start & ~has_text,
        )
        return after, (is_found & is_released).any(1) & (count > self._stops.min_tokens)

    def _has_text(self, tokens: jax.Array) -> jax.Array:
        """For tokens `[B, 1, n]`, whether each matcher reads them, `[B, K, n]`."""
        table = self._table
        start, end, is_special = _at(tokens, table.start, table.end, table.is_special)
        is_read = ~is_special | self._stops.reads_special[..., None]
        return (tokens >= 0) & (end > start) & is_read & (self._stops.length > 0)[..., None]

    def _read(self, matches: Matches, tokens: jax.Array) -> Matches:
        """Reads the bytes of a token `[B, K]`, or of none for -1. The bit of a whole string stays set."""
        table = self._table
        start, start_if_first, end, last_bytes = _at(
            tokens, table.start, table.start_if_first, table.end, table.last_bytes
        )
        shift = 8 * (end - start).astype(jnp.uint32)
        last_bytes |= jnp.where(shift < _WORD, matches.last_bytes << shift, 0)
        start = jnp.where(matches.is_at_start, start_if_first, start)
        count = jnp.where(tokens >= 0, end - start, 0)
        longest = count.max(initial=0)

        def read_some(loop: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            done, prefixes = loop
            offsets = done + np.arange(_BYTES_IN_A_TRIP, dtype=np.int32)
            text = jnp.asarray(table.text).at[start[..., None] + offsets[None, None]].get(mode="clip")
            places = jnp.take_along_axis(self._places, text[..., None].astype(jnp.int32), 2, mode="clip")
            for i in range(_BYTES_IN_A_TRIP):
                longer = (_shifted(prefixes) & places[:, :, i]) | (prefixes & self._whole_string)
                prefixes = select(done + i < count, longer, prefixes)
            return done + _BYTES_IN_A_TRIP, prefixes

        _, prefixes = repeat(lambda loop: loop[0] < longest, read_some, (jnp.int32(0), matches.prefixes))
        return matches._replace(
            prefixes=prefixes, last_bytes=select(tokens >= 0, last_bytes, matches.last_bytes)
        )

    def _unfinished_only(self, prefixes: jax.Array, ending: "_Ending") -> jax.Array:
        """In a prompt or a garbled run, only an unfinished character can still become a part of a match."""
        is_first_word = np.arange(prefixes.shape[2])[None, None] == 0
        bit = (np.uint32(1) << ending.num_unfinished.astype(jnp.uint32)) >> 1
        return jnp.where(is_first_word, prefixes & bit[..., None] & ~self._whole_string, 0)


class _Ending(NamedTuple):
    """How a text in UTF-8 ends.

    Attributes:
        is_whole: Whether with a whole character, other than U+FFFD.
        num_unfinished: With how many bytes of a character that can still be finished.
        is_stray: Whether with a byte that is out of place.
    """

    is_whole: jax.Array
    num_unfinished: jax.Array
    is_stray: jax.Array

    @classmethod
    def of(cls, last_bytes: jax.Array) -> "_Ending":
        """From its last four bytes."""
        bytes_ = [((last_bytes >> shift) & 0xFF).astype(jnp.int32) for shift in (24, 16, 8, 0)]
        count, needed = _last_character(bytes_)
        count_before, needed_before = _last_character(bytes_[:-1])
        is_whole = (count == needed) & (last_bytes & 0xFFFFFF != _REPLACEMENT)
        breaks_off = (count == 1) & (count_before > 0) & (count_before < needed_before)
        return cls(is_whole, jnp.where(count < needed, count, 0), (count == 0) | breaks_off)


def _last_character(bytes_: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """How many of the last bytes are a character or its beginning, or 0; and how many it needs in all."""
    count, needed = jnp.zeros_like(bytes_[0]), jnp.ones_like(bytes_[0])
    for place, first in enumerate(bytes_):
        following = bytes_[place + 1 :]
        size = 1 + sum((first >= lowest).astype(jnp.int32) for lowest in (0xC2, 0xE0, 0xF0))
        is_valid = ((first < 0x80) | ((first >= 0xC2) & (first <= 0xF4))) & (size > len(following))
        for byte in following:
            is_valid &= byte & 0xC0 == 0x80
        if following:  # Four first bytes narrow the second, to rule out surrogates and needlessly long forms.
            lowest = jnp.where(first == 0xE0, 0xA0, jnp.where(first == 0xF0, 0x90, 0x80))
            highest = jnp.where(first == 0xED, 0x9F, jnp.where(first == 0xF4, 0x8F, 0xBF))
            is_valid &= (following[0] >= lowest) & (following[0] <= highest)
        count, needed = jnp.where(is_valid, 1 + len(following), count), jnp.where(is_valid, size, needed)
    return count, needed


def _packed(bits: jax.Array) -> jax.Array:
    """From bool `[..., 32 * words]`, uint32 `[..., words]`."""
    grouped = bits.reshape(*bits.shape[:-1], bits.shape[-1] // _WORD, _WORD)
    values = np.expand_dims(np.uint32(1) << np.arange(_WORD, dtype=np.uint32), tuple(range(bits.ndim)))
    return jnp.where(grouped, values, 0).sum(-1, dtype=jnp.uint32)


def _at(tokens: jax.Array, *columns: ArrayLike) -> list[jax.Array]:
    """Some columns of the tokenizer's table. Padding reads token 0."""
    return take([jnp.asarray(column) for column in columns], tokens.clip(0))


def _shifted(words: jax.Array) -> jax.Array:
    """The bits of `[..., words]`, one place higher, with the lowest set."""
    carried = jnp.concatenate([jnp.ones_like(words[..., :1]), words[..., :-1] >> (_WORD - 1)], axis=-1)
    return (words << 1) | carried
