"""What each token of a tokenizer spells, apart from its neighbours."""

import functools
import hashlib
import json
import re
from collections.abc import Callable
from typing import Any

from jaxsample._params.backend import Backend, count_tokens

REPLACEMENT = "\ufffd"

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# A byte-level vocabulary spells printable bytes as themselves, and the others in order from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + i): b for i, b in enumerate(_UNPRINTABLE)}


class Vocabulary:
    """The texts and bytes of a tokenizer's tokens. `vocabulary_of` shares one among all requests.

    Attributes:
        backend: The tokenizer.
        added: Its added tokens, by id.
        special: The texts of those that are special, by id.
        is_context_free: Whether the decoder treats each token on its own, but for bytes and the text's start.
        ordinary_token: Some token that spells whole characters, after which others decode as in mid-text.
        fixed_texts: For an id, the text that it adds after any whole character. None where that takes
            decoding: for part of a character, an added token, or a decoder that looks at neighbours.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.added = backend.get_added_tokens_decoder()
        self.special = {token: added.content for token, added in self.added.items() if added.special}
        steps = _decoder_steps(backend)
        self._step_types = {step["type"] for step in steps}
        self.is_context_free = _is_context_free(steps)
        self.ordinary_token = next(filter(self._is_ordinary, range(count_tokens(backend))), None)
        self._ordinary_text = "" if self.ordinary_token is None else self.decode([self.ordinary_token])
        self.fixed_texts = _Memo(self._fixed_text)

    @functools.cached_property
    def digest(self) -> str:
        """The same, in any process, for tokenizers that give each id the same text."""
        parts = sorted(self.backend.get_vocab().items()), sorted(self.special), _decoder_steps(self.backend)
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def decode(self, ids: list[int]) -> str:
        """The text of `ids`, special tokens included."""
        return self.backend.decode(ids, skip_special_tokens=False)

    def own_bytes(self, token: int) -> bytes | None:
        """The bytes that a token stands for, whole characters or not. None if only its text can tell."""
        if self.backend.id_to_token(token) is None or token in self.added:
            return None
        if (spelled := self.spelled_bytes(token)) is not None:
            return spelled
        text = self._text_in_the_middle(token)
        return None if text is None else text.encode()

    def spelled_bytes(self, token: int) -> bytes | None:
        """The bytes of a byte-level or a byte-fallback token. None for any other."""
        spelling = self.backend.id_to_token(token)
        if spelling is not None and "ByteLevel" in self._step_types and set(spelling) <= _BYTE_OF.keys():
            return bytes(_BYTE_OF[letter] for letter in spelling)
        return self.fallback_byte(token)

    def fallback_byte(self, token: int) -> bytes | None:
        """The byte of a token such as `<0x0A>`, if the decoder reads those. None for any other."""
        if "ByteFallback" not in self._step_types:
            return None
        match = _BYTE_TOKEN.fullmatch(self.backend.id_to_token(token) or "")
        return bytes.fromhex(match[1]) if match else None

    def _is_ordinary(self, token: int) -> bool:
        if token in self.added or _BYTE_TOKEN.fullmatch(self.backend.id_to_token(token) or ""):
            return False
        text = self.decode([token])
        return bool(text) and REPLACEMENT not in text

    def _text_in_the_middle(self, token: int) -> str | None:
        if not self.is_context_free or self.ordinary_token is None:
            return None
        return self.backend.decode([self.ordinary_token, token], False)[len(self._ordinary_text) :]

    def _fixed_text(self, token: int) -> str | None:
        text = None if token in self.added else self._text_in_the_middle(token)
        return text if text and REPLACEMENT not in text else None


def vocabulary_of(backend: Backend) -> Vocabulary:
    """The shared `Vocabulary` of a tokenizer."""
    return _cached_vocabulary(backend, count_tokens(backend))


@functools.lru_cache(maxsize=8)
def _cached_vocabulary(backend: Backend, size: int) -> Vocabulary:
    """`size` is part of the cache's key, since tokens may be added to a tokenizer later."""
    return Vocabulary(backend)


class _Memo(dict[int, str | None]):
    """Computes a value when its key is first looked up. Later lookups run no Python code."""

    def __init__(self, compute: Callable[[int], str | None]) -> None:
        self._compute = compute

    def __missing__(self, token: int) -> str | None:
        value = self[token] = self._compute(token)
        return value


def _decoder_steps(backend: Backend) -> list[dict[str, Any]]:
    """The steps of the decoder, as tokenizer.json lists them. Empty if there is none, or it is custom."""
    try:
        decoder = json.loads(backend.decoder.__getstate__())  # type: ignore[arg-type]
    except Exception:  # The tokenizers library raises a bare Exception for a decoder written in Python.
        return []
    return decoder.get("decoders", [decoder])


def _is_context_free(steps: list[dict[str, Any]]) -> bool:
    """Whether a decoder treats each token on its own, but for bytes that share a character and the start."""
    is_joined = False
    for step in steps:
        if step["type"] == "Strip":
            is_safe = step["start"] <= 1 and step["stop"] == 0
        else:  # Once the tokens are joined, a replacement could span two of them.
            is_per_token = step["type"] in ("ByteLevel", "ByteFallback", "Replace", "Metaspace")
            is_safe = step["type"] == "Fuse" or (is_per_token and not is_joined)
        if not is_safe:
            return False
        is_joined = is_joined or step["type"] in ("ByteLevel", "ByteFallback", "Fuse")
    return bool(steps)
