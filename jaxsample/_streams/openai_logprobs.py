"""Logprobs in the forms of OpenAI's responses."""

from collections.abc import Iterable, Sequence
from typing import Any

from jaxsample._params.backend import Backend
from jaxsample._params.sampling import SamplingParams
from jaxsample._streams.detokenizer import Detokenizer
from jaxsample._streams.logprobs import Logprob, Position, bytes_of, width_of

JSON_FLOOR = -9999.0  # JSON has no -inf.


def floored(value: float) -> float:
    """A logprob as OpenAI's responses hold it, with -9999 for anything lower."""
    return value if value > JSON_FLOOR else JSON_FLOOR


def chat_form(token_ids: list[int], positions: Sequence[Position], params: SamplingParams) -> dict[str, Any]:
    """The `logprobs` of a choice in a chat response."""
    content = []
    for token, position in zip(token_ids, positions, strict=True):
        top = [_chat_entry(other, position[other]) for other in _alternatives(position, params)]
        content.append(_chat_entry(token, position[token]) | {"top_logprobs": top})
    return {"content": content}


def completion_form(token_ids: list[int], positions: Sequence[Position], start: int) -> dict[str, list]:
    """The `logprobs` of a choice in a completion response, for tokens whose text begins at `start`."""
    positions = list(positions)
    texts = [_text(token, position[token]) for token, position in zip(token_ids, positions, strict=True)]
    return _lists(token_ids, positions, texts, _offsets(texts, map(width_of, texts), start))


def echoed_prompt(
    backend: Backend,
    prompt: str | None,
    token_ids: list[int],
    positions: Sequence[Position | None] | None,
    *,
    skip_special: bool,
) -> tuple[str, dict[str, list]]:
    """A prompt's text, and its part of a completion's `logprobs`, with nulls where it has no scores."""
    texts, pieces = [], []
    namer = Detokenizer(backend, [])
    writer = Detokenizer(backend, [], skip_special=skip_special or prompt is not None)
    for token in token_ids:
        texts.append(namer.peek(token))
        namer.push(token)
        pieces.append(writer.push(token))
    widths = map(len, pieces) if prompt is None else _widths_in(prompt, texts, pieces)
    text = "".join(pieces) if prompt is None else prompt
    offsets = [min(offset, len(text)) for offset in _offsets(texts, widths, 0)]
    return text, _lists(token_ids, list(positions or [None] * len(token_ids)), texts, offsets)


def _widths_in(prompt: str, texts: list[str], pieces: list[str]) -> Iterable[int]:
    """How many characters of `prompt` each token covers.

    A special token covers its text if the prompt spells it, and nothing if the tokenizer added it. A token
    after it may begin with a space that the tokenizer added too.
    """
    place = 0
    for text, piece in zip(texts, pieces, strict=True):
        spellings = [piece, text] if len(piece) > len(text) else [text]
        spellings += [spelling.removeprefix(" ") for spelling in spellings]
        width = len(next((found for found in spellings if prompt.startswith(found, place)), piece))
        place += width
        yield width


def _offsets(texts: list[str], widths: Iterable[int], start: int) -> list[int]:
    """Where each token's text begins. Bytes that form no character come out just before a later token's."""
    offsets = []
    for text, width in zip(texts, widths, strict=True):
        offsets.append(start + max(width - len(text), 0))
        start += width
    return offsets


def _lists(
    token_ids: list[int], positions: Sequence[Position | None], texts: list[str], offsets: list[int]
) -> dict[str, list]:
    return {
        "tokens": list(map(str, texts)),
        "token_logprobs": [
            floored(position[token].logprob) if position else None
            for token, position in zip(token_ids, positions, strict=True)
        ],
        "top_logprobs": [_by_text(position) if position else None for position in positions],
        "text_offset": offsets,
    }


def _text(token: int, entry: Logprob) -> str:
    return f"token_id:{token}" if entry.decoded_token is None else entry.decoded_token


def _chat_entry(token: int, entry: Logprob) -> dict[str, Any]:
    text = _text(token, entry)
    return {"token": str(text), "logprob": floored(entry.logprob), "bytes": list(bytes_of(text))}


def _by_rank(position: Position) -> list[int]:
    return sorted(position, key=lambda token: position[token].rank or 0)


def _alternatives(position: Position, params: SamplingParams) -> list[int]:
    """The ids that were asked for. The chosen token is among them only on its merits."""
    if params.logprob_token_ids:
        return params.logprob_token_ids
    return _by_rank(position)[: None if params.logprobs == -1 else params.logprobs or 0]


def _by_text(position: Position) -> dict[str, float]:
    """Of tokens that share a text, such as parts of characters, the likeliest stands for all."""
    values: dict[str, float] = {}
    for token in _by_rank(position):
        values.setdefault(str(_text(token, position[token])), floored(position[token].logprob))
    return values
