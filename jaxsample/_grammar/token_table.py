"""A tokenizer as llguidance must see it.

llguidance reads a tokenizer.json, and uses it in two ways. It lists each token's bytes. And where a grammar
leaves only one way to go on, it encodes that text and allows only the first token. We give it an edited copy,
so that both agree with the text that the user will get:

- Special tokens get names that no text spells, so encoding text never gives one. Grammars refer to them by
  id.
- Other added tokens are text. llguidance takes any added `<...>` for a special token, so these become
  ordinary entries. So that forced text still encodes as the model expects, each has an *alias*: a private
  added token that matches the same text, and that a mask reports in its place.
- llguidance's EOS is a private token too, so the model's EOS ids are special tokens like any other.
- Nothing normalises the text or puts a space before it.

Private tokens come after the model's, and start at a new word of the mask.
"""

import dataclasses
import functools
import json
import re
from collections.abc import Iterator
from typing import Any

from jaxsample._core.errors import ParameterError
from jaxsample._core.extras import import_extra
from jaxsample._core.locks import fork_safe_lock
from jaxsample._grammar.messages import reason
from jaxsample._params.backend import Backend
from jaxsample._params.config import SamplerConfig

_CACHED_TOKENIZERS = 4
_BUILD_LOCK = fork_safe_lock()  # Requests that arrive together wait for one build.
_MAX_PADDING_IDS = 1024  # How many ids past the tokenizer's last can still be named in a grammar.
_PRIVATE = "\ufdd0\ufdef\ufdd1\ufdee"  # Unicode sets these code points aside for a program's internal use.


@dataclasses.dataclass(frozen=True, eq=False)
class TokenTable:
    """What all grammars of one tokenizer share.

    Attributes:
        tokenizer: The `llguidance.LLTokenizer`.
        last_id: The model's highest id that a grammar can allow.
        words: How many words of its masks hold the model's tokens. The next bit is the private EOS.
        aliased: The model's ids for the private tokens after that, in order.
        added: The id of each added token, by its text.
        special: The same, for those that are not text.
    """

    tokenizer: Any
    last_id: int
    words: int
    aliased: tuple[int, ...]
    added: dict[str, int]
    special: dict[str, int]

    @property
    def size(self) -> int:
        """The number of ids before the first private one."""
        return 32 * self.words

    def token_named(self, name: str) -> int:
        """The id of the one token that has the text `name`."""
        ids = [self.added[name]] if name in self.added else self.tokenizer.tokenize_str(name)
        if len(ids) != 1:
            raise ValueError(f"{name} is not a token of this tokenizer, so write it in quotes, as text")
        return ids[0]

    def split_at_special(self, text: str) -> list[str]:
        """Plain text and the texts of special tokens, by turns. The first and last are plain, if empty."""
        names = sorted((name for name in self.special if name in text), key=len, reverse=True)
        return re.split(f"({'|'.join(map(re.escape, names))})", text) if names else [text]


def token_table_for(backend: Backend, config: SamplerConfig) -> TokenTable:
    """The table of a `tokenizers.Tokenizer`, which is built once."""
    if not config.eos_token_ids:
        rule = "leaves a grammar no way to end. Set it in the config, from tokenizer.eos_token_ids."
        raise ParameterError("eos_token_ids", (), rule)
    with _BUILD_LOCK:
        return _build(backend, config.vocab_size, config.eos_token_ids)


@functools.lru_cache(maxsize=_CACHED_TOKENIZERS)
def _build(backend: Backend, vocab_size: int, eos_token_ids: tuple[int, ...]) -> TokenTable:
    llguidance = import_extra("llguidance", "structured")
    document = json.loads(backend.to_str())
    decoders = {step["type"]: step for step in _steps(document["decoder"], "decoders")}
    if not decoders.keys() & {"ByteLevel", "ByteFallback"}:
        raise _refusal("its decoder does not give each token's bytes")

    vocab = document["model"]["vocab"]  # A Unigram model has a list of pieces and scores.
    pieces = (
        {token: piece for piece, token in vocab.items()}
        if isinstance(vocab, dict)
        else {token: piece for token, (piece, _) in enumerate(vocab)}
    )
    added = {token["content"]: token["id"] for token in document["added_tokens"]}
    special = {
        token["content"]: token["id"]
        for token in document["added_tokens"]
        if token["special"] or token["id"] in eos_token_ids
    }
    is_byte_level = "ByteFallback" not in decoders
    aliased = {text: token for text, token in added.items() if text not in special and _is_bracketed(text)}
    for text, token in added.items():
        pieces[token] = _byte_level_piece(text) if is_byte_level and text in aliased else text

    own = max(pieces) + 1
    words = -(-max(own, min(vocab_size, own + _MAX_PADDING_IDS)) // 32)
    eos = 32 * words
    textless = [*special.values(), *(token for token in range(eos + 1) if token not in pieces)]
    aliases = {token: _PRIVATE + text for token, text in enumerate(aliased, eos + 1)}
    pieces |= {token: f"<{_PRIVATE}{token}>" for token in textless} | aliases

    plain = [token for text, token in added.items() if text not in special and text not in aliased]
    document["added_tokens"] = [
        _added_token(token, pieces[token], special=special_, normalized=normalized)
        for tokens, special_, normalized in (
            (plain, False, False),
            (textless, True, False),
            (aliases, True, True),
        )
        for token in tokens
    ]
    _replace_pieces(document["model"], pieces, added)
    _keep_text_as_it_is(document, None if is_byte_level else _space_marker(document), set(pieces.values()))
    try:
        size = max(vocab_size, len(pieces))
        tokenizer = llguidance.LLTokenizer(json.dumps(document), n_vocab=size, eos_token=eos)
    except ValueError as error:
        raise _refusal(reason(str(error))) from None
    return TokenTable(tokenizer, min(vocab_size, eos) - 1, words, tuple(aliased.values()), added, special)


def _refusal(cause: str) -> ParameterError:
    rule = f"cannot drive a grammar: {cause}. Use a byte-level or byte-fallback tokenizer."
    return ParameterError("tokenizer", ..., rule)


def _is_bracketed(text: str) -> bool:
    return text.startswith("<") and text.endswith(">")


def _byte_level_piece(text: str) -> str:
    """How a byte-level vocabulary spells an added token: with one character of its alphabet for each byte."""
    byte_level = import_extra("tokenizers", "text").pre_tokenizers.ByteLevel
    if set(text) <= set(byte_level.alphabet()):  # The decoder reads such a token as already spelled so.
        return text
    return byte_level(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)[0][0]


def _added_token(token: int, text: str, *, special: bool, normalized: bool) -> dict[str, Any]:
    flags = {"single_word": False, "lstrip": False, "rstrip": False}
    return {"id": token, "content": text, "special": special, "normalized": normalized, **flags}


def _replace_pieces(model: dict[str, Any], pieces: dict[int, str], added: dict[str, int]) -> None:
    """Gives the model an entry for every id, and drops the merges of the entries that were renamed."""
    if isinstance(model["vocab"], list):
        scores = [score for _, score in model["vocab"]]
        scores += [min(scores)] * (len(pieces) - len(scores))
        model["vocab"] = [(pieces[token], score) for token, score in enumerate(scores)]
        return
    model["vocab"] = {piece: token for token, piece in pieces.items()}
    if model.get("unk_token") in added:
        model["unk_token"] = pieces[added[model["unk_token"]]]
    gone = {text for text in added if text not in model["vocab"]}
    model["merges"] = [
        (left, right)
        for left, right in model.get("merges", ())
        if left not in gone and right not in gone and left + right not in gone
    ]


def _space_marker(document: dict[str, Any]) -> str:
    """The character that a byte-fallback vocabulary has in place of a space."""
    for step in _steps(document["decoder"], "decoders"):
        if step["type"] == "Metaspace":
            return step["replacement"]
        if step["type"] == "Replace" and step["content"] == " " and "String" in step["pattern"]:
            return step["pattern"]["String"]
    return " "


def _keep_text_as_it_is(document: dict[str, Any], space_marker: str | None, pieces: set[str]) -> None:
    """Leaves only the steps that keep the text's bytes, in forms that every llguidance recognises."""
    document.update(padding=None, truncation=None, post_processor=None)
    normalizers = [_replace(_PRIVATE, "")]  # This makes an alias match the text of its token.
    splitters = list(_steps(document["pre_tokenizer"], "pretokenizers"))
    for step in splitters:
        if step["type"] == "ByteLevel":
            step["add_prefix_space"] = False
        elif step["type"] == "Metaspace":
            step["prepend_scheme"] = "never"

    if space_marker is None:
        document["decoder"] = next(
            s for s in _steps(document["decoder"], "decoders") if s["type"] == "ByteLevel"
        )
    else:
        decoders = [_replace(space_marker, " "), {"type": "ByteFallback"}]
        document["decoder"] = {"type": "Sequence", "decoders": decoders}
        if space_marker == "▁":
            # The marker itself, in a grammar, must be written in bytes. A neighbour that has no token
            # encodes to the same first two, and llguidance finds the last one without the encoder.
            neighbours = (chr(code) for code in range(0x2580, 0x25C0))
            normalizers.append(_replace("▁", next((c for c in neighbours if c not in pieces), "▁")))
        if all(step["type"] != "Metaspace" for step in splitters):
            normalizers.append(_replace(" ", space_marker))
    document["normalizer"] = {"type": "Sequence", "normalizers": normalizers}


def _replace(old: str, new: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _steps(component: dict[str, Any] | None, members: str) -> Iterator[dict[str, Any]]:
    """The steps of a decoder or pre-tokenizer, with sequences taken apart."""
    if component and component["type"] == "Sequence":
        for member in component[members]:
            yield from _steps(member, members)
    elif component:
        yield component
