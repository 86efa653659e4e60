"""A model's tokenizer, with its EOS ids, chat template and generation config."""

import functools
import itertools
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, Union, overload

from jaxsample._core import saved_text
from jaxsample._core.errors import ParameterError
from jaxsample._core.extras import import_extra
from jaxsample._core.one_line import one_line
from jaxsample._params.backend import Backend
from jaxsample._params.fields import plain
from jaxsample._params.json_text import parse_json
from jaxsample._params.words import TextEncoder, find_backend
from jaxsample._requests.generation_config import eos_token_ids
from jaxsample._tokenizer.chat_template import Chat
from jaxsample._tokenizer.control_tokens import sanitized_ids
from jaxsample._tokenizer.hub import check_cached, model_folder, read_file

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
# The only names for which special_tokens_map.json overrides the config.
_USUAL_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
_COUNTED_AT_ONCE = 2**15  # Characters of a long text.
_TOKENS_FROM_A_CUT = 64  # More than cutting a text in two adds to its count of tokens.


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

    def encode(
        self, text: str, add_special_tokens: bool | None = None, *, max_model_len: int | None = None
    ) -> list[int]:
        """The ids of `text`, in which the text of a control token becomes that token.

        Args:
            text: A raw prompt. For a chat, use `apply_chat_template` with `tokenize=True`.
            add_special_tokens: Whether to add the tokens that this tokenizer puts around a text, such as BOS.
                Left out, they are added unless the text has them already, as many chat prompts do.
            max_model_len: Refuses a text of more tokens than this, without tokenizing all of a huge one.
        """
        return encode(backend_of(self), text, add_special_tokens, max_model_len)

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        """The text of `token_ids`. A negative id is padding, and has none."""
        ids = [token for token in map(int, plain(token_ids)) if token >= 0]
        return self.backend.decode(ids, skip_special_tokens=skip_special_tokens)

    @overload
    def apply_chat_template(
        self, messages: Iterable[object], *, tokenize: Literal[False] = False, **variables: Any
    ) -> str: ...

    @overload
    def apply_chat_template(
        self, messages: Iterable[object], *, tokenize: Literal[True], **variables: Any
    ) -> list[int]: ...

    def apply_chat_template(
        self,
        messages: Iterable[object],
        *,
        tokenize: bool = False,
        sanitize_control_tokens: bool | None = None,
        max_model_len: int | None = None,
        **variables: Any,
    ) -> str | list[int]:
        """The prompt for a conversation, ready for the assistant's turn, as transformers renders it.

        Args:
            messages: Dicts with a `role` and a `content`, or objects like those of the `openai` client. A
                content may be a list of parts. Where the template needs a string, newlines join their texts.
            tokenize: Whether to return the ids, which are what to give a model. Otherwise this returns the
                text, which cannot tell the template's control tokens from those that a message spells out.
            sanitize_control_tokens: In the ids, only the template writes control tokens, and whatever you
                pass stays text. False turns the text of a control token into that token, wherever it is.
            max_model_len: Refuses a prompt of more tokens than this, without tokenizing all of a huge one.
            **variables: More for the template to read, such as `tools`, `documents` or `enable_thinking`.
                `add_generation_prompt=False` leaves out the start of the assistant's turn.
                `continue_final_message=True` leaves the last message open, for the model to go on with.
                `chat_template` is the name of one of the model's templates, or a template to use instead.
        """
        flags = {"tokenize": tokenize, "sanitize_control_tokens": sanitize_control_tokens}
        for name, flag in (flags | {"add_generation_prompt": variables.get("add_generation_prompt")}).items():
            if isinstance(flag, str):  # Even "false" would count as true.
                raise ParameterError(name, flag, "is text. Pass True or False.")
        for_ids = {"sanitize_control_tokens": sanitize_control_tokens, "max_model_len": max_model_len}
        for name in filter(for_ids.get, () if tokenize else for_ids):
            raise ParameterError(name, for_ids[name], "applies to ids, not to text. Add tokenize=True.")
        if max_model_len is not None and isinstance(messages, list) and len(messages) > max_model_len:
            raise _too_long(f"{len(messages)} messages", max_model_len)
        chat = Chat(self._config.get("chat_template"), messages, self._special_tokens, variables)
        if not tokenize:
            return chat.text()
        backend = backend_of(self)
        if sanitize_control_tokens is not None and not sanitize_control_tokens:
            return encode(backend, chat.text(), False, max_model_len)
        if max_model_len is not None:
            _refuse_if_huge(backend, chat.text(), max_model_len)
        prompt = chat.traced_text()
        named = {*self._special_tokens.values(), *map(backend.id_to_token, self.eos_token_ids)}
        named |= set(_listed_tokens(self._config, "chat_control_tokens", *_TOKEN_LISTS))
        ids = sanitized_ids(backend, prompt, _tokenize(backend, prompt, False), named, chat)
        return _within(max_model_len, ids)


class _FastTokenizer(TextEncoder, Protocol):
    """A fast tokenizer of transformers."""

    @property
    def backend_tokenizer(self) -> Backend: ...


AnyTokenizer: TypeAlias = Union[Tokenizer, _FastTokenizer, "tokenizers.Tokenizer"]


def load_tokenizer(name_or_folder: str | os.PathLike) -> Tokenizer:
    """Loads a model's tokenizer, from a folder or from the Hugging Face hub. Needs the `text` extra."""
    tokenizers = import_extra("tokenizers", "text")
    folder = model_folder(name_or_folder, _FILES)
    config, generation_config = _read(folder / "tokenizer_config.json"), read_generation_config(folder)
    # Configs that list their added tokens are newer than the map, and transformers then leaves it unread.
    has_map = "added_tokens_decoder" not in config
    needed = ["tokenizer.json", "tokenizer_config.json", "generation_config.json", "chat_template.jinja"]
    needed += ["special_tokens_map.json"] * has_map + ["config.json"] * (not eos_token_ids(generation_config))
    check_cached(name_or_folder, folder, needed)
    if has_map:
        own = {name: config[name] for name in config if name.endswith("_token") and name not in _USUAL_TOKENS}
        config |= _read(folder / "special_tokens_map.json", keep_nulls=True) | own
    try:
        backend = tokenizers.Tokenizer.from_str(saved_text.decode((folder / "tokenizer.json").read_bytes()))
    except Exception as error:  # The tokenizers library raises a bare Exception.
        rule = f"has no readable tokenizer.json: {one_line(error)}. Use a model that has one."
        raise ParameterError("model", os.fspath(name_or_folder), rule) from error
    backend.no_padding()
    backend.no_truncation()
    _add_tokens(backend, config)

    files = {path.stem: path for path in folder.glob(_MORE_TEMPLATES)}
    if os.path.lexists(folder / "chat_template.jinja"):
        files["default"] = folder / "chat_template.jinja"
    if files:
        config["chat_template"] = {name: _read_template(path) for name, path in files.items()}
    return Tokenizer(backend, config, generation_config)


def read_generation_config(folder: Path) -> dict[str, Any]:
    """A model's generation_config.json, with the EOS ids of its config.json if it has none."""
    entries = _read(folder / "generation_config.json")
    if "eos_token_id" not in entries:
        config = _read(folder / "config.json")
        inner = config["text_config"] if isinstance(config.get("text_config"), Mapping) else {}
        entries["eos_token_id"] = config.get("eos_token_id", inner.get("eos_token_id"))
    return entries


def backend_of(tokenizer: AnyTokenizer) -> Backend:
    """`find_backend`, for a caller that cannot do without one."""
    if (backend := find_backend(tokenizer)) is None:
        rule = "is not a tokenizer. Make one with load_tokenizer(name)."
        raise ParameterError("tokenizer", tokenizer, rule)
    return backend


def encode(
    backend: Backend, text: str, add_special_tokens: bool | None = None, max_model_len: int | None = None
) -> list[int]:
    """`Tokenizer.encode`, for the backend of any tokenizer."""
    if max_model_len is not None and isinstance(text, str):
        _refuse_if_huge(backend, text, max_model_len)
    encoding = _tokenize(backend, text, add_special_tokens is None or bool(add_special_tokens))
    ids = _without_repeats(backend, encoding) if add_special_tokens is None else encoding.ids
    return _within(max_model_len, ids)


def _refuse_if_huge(backend: Backend, text: str, max_model_len: int) -> None:
    """Counts a long text piece by piece, since tokenizing takes hundreds of bytes for each character."""
    at_least = 0
    for end in range(_COUNTED_AT_ONCE, len(text), _COUNTED_AT_ONCE):
        at_least += len(_tokenize(backend, text[end - _COUNTED_AT_ONCE : end], False)) - _TOKENS_FROM_A_CUT
        if at_least > max_model_len:
            raise _too_long(f"{len(text)} characters", max_model_len)


def _tokenize(backend: Backend, text: str, add_special_tokens: bool) -> "tokenizers.Encoding":
    try:
        return backend.encode(text, add_special_tokens=add_special_tokens)
    except TypeError:
        raise ParameterError("text", text, "is not a valid Unicode string. Decode it as UTF-8.") from None


def _within(max_model_len: int | None, ids: list[int]) -> list[int]:
    if max_model_len is not None and len(ids) > max_model_len:
        raise _too_long(f"{len(ids)} tokens", max_model_len)
    return ids


def _too_long(size: str, max_model_len: int) -> ParameterError:
    rule = (
        f"has {size}, which do not fit in max_model_len={max_model_len}. Shorten the prompt, or raise that."
    )
    return ParameterError("prompt_ids", ..., rule)


def _without_repeats(backend: Backend, encoding: "tokenizers.Encoding") -> list[int]:
    """The ids, without the tokens that were added around a text that had them already."""
    ids, is_added = encoding.ids, encoding.special_tokens_mask
    if all(is_added):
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


def _listed_tokens(config: Mapping[str, Any], *names: str) -> list[str]:
    """The texts of the tokens in these lists of a tokenizer's config."""
    tokens = [token for name in names if isinstance(config.get(name), list | tuple) for token in config[name]]
    texts = [token.get("content") if isinstance(token, Mapping) else token for token in tokens]
    return [text for text in texts if isinstance(text, str)]


def _add_tokens(backend: Backend, config: Mapping[str, Any]) -> None:
    """Adds the tokens that the config declares and tokenizer.json does not, as transformers does."""
    added_token = import_extra("tokenizers", "text").AddedToken
    try:
        listed = sorted((int(i), entry) for i, entry in config.get("added_tokens_decoder", {}).items())
        declared = [added_token(**{k: v for k, v in entry.items() if k != "__type"}) for _, entry in listed]
    except (AttributeError, TypeError, ValueError):
        rule = "must map each id to an added token. Correct the file."
        raise ParameterError("tokenizer_config", ..., rule, part="added_tokens_decoder") from None
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    if missing := [token for token in declared if token.content not in known]:
        backend.add_tokens(missing)
    known |= {token.content for token in missing}
    named = [*_special_tokens(config).values(), *_listed_tokens(config, *_TOKEN_LISTS)]
    # A name that the vocabulary lacks would get an id that the model has never seen.
    if unlisted := [text for text in named if text not in known and backend.token_to_id(text) is not None]:
        backend.add_special_tokens(unlisted)


def _read(path: Path, keep_nulls: bool = False) -> dict[str, Any]:
    """The entries of an optional JSON file."""
    if not os.path.lexists(path):
        return {}
    refusal = functools.partial(ParameterError, path.stem, path.name)
    entries = parse_json(read_file(path, refusal), refusal)
    return {key: value for key, value in entries.items() if keep_nulls or value is not None}


def _read_template(path: Path) -> str:
    refusal = functools.partial(ParameterError, "chat_template", path.name)
    try:
        return saved_text.decode(read_file(path, refusal))
    except UnicodeDecodeError:
        raise refusal("is not UTF-8 text. Save it as UTF-8.") from None
