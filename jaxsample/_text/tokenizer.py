"""A model's tokenizer, with its EOS ids, chat template and generation config."""

import functools
import itertools
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, Union

from jaxsample._extras import import_extra
from jaxsample._params.backend import Backend, without_padding
from jaxsample._params.errors import ParameterError
from jaxsample._params.generation_config import eos_token_ids
from jaxsample._params.json_text import parse_json
from jaxsample._params.words import TextEncoder
from jaxsample._text.chat_template import named_templates, render_chat
from jaxsample._text.hub import model_folder, read_file
from jaxsample._text.one_line import one_line

if TYPE_CHECKING:
    import tokenizers

_MORE_TEMPLATES = "additional_chat_templates/*.jinja"
_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "config.json",
    "chat_template.jinja",
    _MORE_TEMPLATES,
)


class Tokenizer:
    """Text to ids and back. `load_tokenizer` makes one.

    Attributes:
        backend: The `tokenizers.Tokenizer` underneath.
        vocab_size: One more than the highest id.
        eos_token_ids: The tokenizer's EOS id, then the model's others: what `SamplerConfig` takes.
        generation_config: The model's generation_config.json. For its sampling defaults, pass it to
            `SamplingParams.from_request` or `from_optional`.
    """

    def __init__(
        self,
        backend: Backend,
        tokenizer_config: Mapping[str, Any] | None = None,
        generation_config: Mapping[str, Any] | None = None,
    ) -> None:
        self.backend = backend
        self.generation_config = dict(generation_config or {})
        self._config = dict(tokenizer_config or {})
        self._special_tokens = _special_tokens(self._config)
        own = backend.token_to_id(self._special_tokens.get("eos_token", ""))
        eos_ids = (own, *eos_token_ids(self.generation_config))
        self.eos_token_ids: tuple[int, ...] = tuple(dict.fromkeys(i for i in eos_ids if i is not None))

    @functools.cached_property
    def vocab_size(self) -> int:
        return max(self.backend.get_vocab().values()) + 1

    def encode(self, text: str, add_special_tokens: bool | None = None) -> list[int]:
        """The ids of `text`.

        Args:
            text: Any text, such as a prompt from `apply_chat_template`.
            add_special_tokens: Whether to add the tokens that this tokenizer puts around a text, such as BOS.
                Left out, they are added unless the text has them already, as many chat prompts do.
        """
        return encode(backend_of(self), text, add_special_tokens)

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        """The text of `token_ids`."""
        return self.backend.decode(
            [int(token) for token in token_ids], skip_special_tokens=skip_special_tokens
        )

    def apply_chat_template(self, messages: Iterable[object], **variables: Any) -> str:
        """The prompt for a conversation, ready for the assistant's turn. It is the text transformers gives.

        Args:
            messages: Dicts with a `role` and a `content`, or objects like those of the `openai` client. A
                content may be a list of parts. Where the template needs a string, newlines join their texts.
            **variables: More for the template to read, such as `tools`, `documents` or `enable_thinking`.
                `add_generation_prompt=False` leaves out the start of the assistant's turn.
                `continue_final_message=True` leaves the last message open, for the model to go on with.
                `chat_template` is the name of one of the model's templates, or a template to use instead.
        """
        return render_chat(self._config.get("chat_template"), messages, self._special_tokens, variables)


class _FastTokenizer(TextEncoder, Protocol):
    """A fast tokenizer of transformers."""

    @property
    def backend_tokenizer(self) -> Backend: ...


AnyTokenizer: TypeAlias = Union[Tokenizer, _FastTokenizer, "tokenizers.Tokenizer"]


def load_tokenizer(name_or_folder: str | os.PathLike) -> Tokenizer:
    """Loads a model's tokenizer, from a folder or from the Hugging Face hub. Needs the `text` extra."""
    tokenizers = import_extra("tokenizers", "text")
    folder = model_folder(name_or_folder, _FILES)
    try:
        backend = tokenizers.Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8-sig"))
    except Exception as error:  # The tokenizers library raises a bare Exception.
        rule = f"has no readable tokenizer.json: {one_line(error)}. Use a model that has one."
        raise ParameterError("model", os.fspath(name_or_folder), rule) from error
    backend.no_padding()
    backend.no_truncation()

    config = _read(folder / "special_tokens_map.json") | _read(folder / "tokenizer_config.json")
    files = {path.stem: path for path in folder.glob(_MORE_TEMPLATES)}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    config["chat_template"] = named_templates(config.get("chat_template")) | {
        name: _read_template(path) for name, path in files.items()
    }
    generation_config = _read(folder / "generation_config.json")
    if "eos_token_id" not in generation_config:
        generation_config["eos_token_id"] = _read(folder / "config.json").get("eos_token_id")
    return Tokenizer(backend, config, generation_config)


def backend_of(tokenizer: AnyTokenizer) -> Backend:
    """The `tokenizers.Tokenizer` inside ours, inside a fast one of transformers, or given bare.

    It neither pads nor truncates. If the caller's does, this is a copy.
    """
    backend: Any = tokenizer.backend if isinstance(tokenizer, Tokenizer) else tokenizer
    backend = getattr(backend, "backend_tokenizer", backend)
    if not hasattr(backend, "id_to_token"):
        rule = "is not a tokenizer. Make one with load_tokenizer(name)."
        raise ParameterError("tokenizer", tokenizer, rule)
    return without_padding(backend)


def encode(backend: Backend, text: str, add_special_tokens: bool | None = None) -> list[int]:
    """`Tokenizer.encode`, for the backend of any tokenizer."""
    try:
        encoding = backend.encode(
            text, add_special_tokens=add_special_tokens is None or bool(add_special_tokens)
        )
    except TypeError:
        raise ParameterError("text", text, "is not a valid Unicode string. Decode it as UTF-8.") from None
    ids, is_added = encoding.ids, encoding.special_tokens_mask
    if add_special_tokens is not None or all(is_added):
        return ids
    start, end = is_added.index(0), len(ids) - is_added[::-1].index(0)
    before, own, after = ids[:start], ids[start:end], ids[end:]
    # A template may put whitespace before its BOS. A text that has its own BOS is a whole prompt.
    opening = itertools.dropwhile(lambda token: not backend.decode([token], False).strip(), own)
    if before and list(itertools.islice(opening, len(before))) == before:
        return own
    return before + own if after and own[-len(after) :] == after else ids


def _special_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """The texts of the tokens that a tokenizer's config names, such as `bos_token`."""
    named = {name: token for name, token in config.items() if name.endswith("_token")}
    for group in ("extra_special_tokens", "model_specific_special_tokens"):
        if isinstance(config.get(group), Mapping):
            named |= config[group]
    texts = {
        name: token.get("content") if isinstance(token, Mapping) else token for name, token in named.items()
    }
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _read(path: Path) -> dict[str, Any]:
    """The entries of an optional JSON file, without its nulls."""
    if not path.exists():
        return {}
    refusal = functools.partial(ParameterError, path.stem, path.name)
    entries = parse_json(read_file(path, refusal), refusal)
    return {key: value for key, value in entries.items() if value is not None}


def _read_template(path: Path) -> str:
    refusal = functools.partial(ParameterError, "chat_template", path.name)
    try:
        return read_file(path, refusal).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise refusal("is not UTF-8 text. Save it as UTF-8.") from None
