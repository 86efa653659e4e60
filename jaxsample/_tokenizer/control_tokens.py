"""Tokenizing a chat prompt so that only the template's own control tokens become control tokens."""

import re
import secrets
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from jaxsample._core.errors import ParameterError
from jaxsample._core.extras import import_extra
from jaxsample._params.backend import Backend
from jaxsample._tokenizer.chat_template import KNOWN_ROLES, Chat
from jaxsample._tokenizer.traced_text import marks_of

if TYPE_CHECKING:
    import tokenizers

# The forms of the tokens that templates build from pieces, such as <|tool|> or [SYSTEM].
_BUILT = re.compile(rf"<[|\uff5c].+[|\uff5c]>|\W+({'|'.join(KNOWN_ROLES)})\W+", re.IGNORECASE)


class _Span(NamedTuple):
    """Where the text has an added token."""

    token: int
    start: int
    end: int


def sanitized_ids(
    backend: Backend,
    prompt: str,
    encoding: "tokenizers.Encoding",
    named: Collection[str | None],
    chat: Chat,
) -> list[int]:
    """The ids of a prompt. They are those of its encoding, unless that has a forged control token.

    Args:
        backend: The tokenizer.
        prompt: The text, with a mark on each character that the template wrote.
        encoding: What the tokenizer makes of that text.
        named: Added tokens that are control tokens, even if they are not special.
        chat: What made the prompt. An added token in one of its template's strings is a control token too.
    """
    added, marks, written = backend.get_added_tokens_decoder(), marks_of(prompt), "\0".join(chat.literals)
    prompt = str.__str__(prompt)
    spans = list(_spans(added, prompt, encoding))
    own = {span for span in spans if all(marks[span.start : span.end])}
    used = {span.token for span in own}

    def is_control(index: int, text: str) -> bool:
        is_ordinary = len(text.strip()) < 2 or text.strip().isalnum()  # Tokenizers also add words and spaces.
        is_markup = not is_ordinary and (index in used or text in written or bool(_BUILT.fullmatch(text)))
        return is_markup or text in named

    control = {index for index, token in added.items() if token.special or is_control(index, token.content)}
    forged = {added[span.token].content for span in spans if span.token in control and span not in own}
    if not forged:
        return encoding.ids
    chat.check_traced(sorted(forged))
    # A forged token may overlap one of the template's, so look for those with the other text blanked.
    blanked = "".join(c if mark or c.isspace() else "?" for c, mark in zip(prompt, marks, strict=True))
    spans = list(_spans(added, blanked, backend.encode(blanked, add_special_tokens=False)))
    kept = [span for span in spans if span.token in control and all(marks[span.start : span.end])]
    return _encode_with_only(backend, prompt, kept, control)


def _spans(
    added: Mapping[int, "tokenizers.AddedToken"], text: str, encoding: "tokenizers.Encoding"
) -> Iterator[_Span]:
    """The added tokens of an encoding, without the whitespace that some take in."""
    for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
        if token in added:
            content = added[token].content
            if (found := text.find(content, start, end)) >= 0:
                yield _Span(token, found, found + len(content))
            else:  # It matched once the text was normalized.
                piece = text[start:end]
                core = piece.strip() or piece
                yield _Span(token, start + piece.index(core), start + piece.index(core) + len(core))


def _encode_with_only(backend: Backend, text: str, kept: list[_Span], control: set[int]) -> list[int]:
    """The ids of `text`, with control tokens at the `kept` spans and nowhere else.

    A twin of the tokenizer knows the control tokens only by random aliases, which take the place of the
    kept ones. The text is tokenized whole, so merges and prefix spaces come out as they do in any text.
    """
    tokenizers = import_extra("tokenizers", "text")
    added = backend.get_added_tokens_decoder()
    secret = f"{secrets.randbits(128):040}"  # Normalizers leave digits alone.
    aliases = {span.token: f"\u2e22{secret}{span.token}\u2e23" for span in kept}
    twin = tokenizers.Tokenizer(backend.model)  # The model is shared, not copied.
    twin.normalizer, twin.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
    known = {index: token for index, token in added.items() if index not in control}
    for index, alias in aliases.items():
        token = added[index]
        known[index] = tokenizers.AddedToken(
            alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
        )
    twin.add_tokens(list(known.values()))
    real_ids = {twin.token_to_id(token.content): index for index, token in known.items()}

    pieces, position = [], 0
    for span in kept:
        pieces += [text[position : span.start], aliases[span.token]]
        position = span.end
    text = "".join([*pieces, text[position:]])
    encoding = twin.encode(text, add_special_tokens=False)
    ids = []
    for index, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
        if index in real_ids:
            ids.append(real_ids[index])
        else:
            ids += _spelled(backend, index, text[start:end]) if index in control else [index]
    if sum(real_ids.get(index) in control for index in encoding.ids) != len(kept):
        rule = "has a control token that this tokenizer cannot write as text. Remove it."
        raise ParameterError("messages", ..., rule)
    return ids


def _spelled(backend: Backend, token: int, text: str) -> list[int]:
    """The ids for a `text` that the model itself reads as a control token, as a Unigram model can."""
    content, normalizer = str(backend.id_to_token(token)), backend.normalizer
    if content not in (normalizer.normalize_str(text) if normalizer else text):
        return [token]  # It is the unknown token, for a character that the vocabulary lacks.
    if len(content) == 1:
        rule = "is a control token that this tokenizer cannot write as text. Remove it."
        raise ParameterError("messages", content, rule, part="content")
    return [piece.id for letter in content for piece in backend.model.tokenize(letter)]
