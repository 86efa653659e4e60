"""Following an output through its grammar, and the masks that keep it there."""

import copy
import enum
import functools
import textwrap
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import numpy as np

from jaxsample._draw.masks import mask_words, pack_ids
from jaxsample._extras import import_extra
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._params.errors import ParameterError
from jaxsample._params.thinking import ThinkingMarkers
from jaxsample._text.grammar_source import grammar_source

_CACHED_GRAMMARS = 64
_CACHED_TOKENIZERS = 4
_COMPILER_STACK_BYTES = 128 << 20
_STACK_SIZE_LOCK = threading.Lock()

_packed = functools.lru_cache(maxsize=_CACHED_GRAMMARS)(pack_ids)


class _Phase(enum.Enum):
    OPENING = enum.auto()  # The output so far could begin the start marker, or perhaps the answer.
    THINKING = enum.auto()
    ANSWERING = enum.auto()


class Grammar:
    """One output's place in its grammar.

    Stop ids never reach llguidance. They are allowed exactly where the grammar may end, so one
    compiled grammar serves requests with any stop ids.
    """

    def __init__(self, request: Request, prompt_ids: Sequence[int], backend: Any) -> None:
        """Compiles the request's `structured_outputs` for a `tokenizers.Tokenizer`, or refuses it."""
        self.stop_ids = request.all_stop_token_ids
        self._stop_bits = _packed(self.stop_ids, request.config.vocab_size)
        self._initial, self._words = _compile(request, backend)
        self._matcher = self._initial.deep_copy()
        self._fault: str | None = None
        self._markers = request.config.thinking
        self._phase = _phase_after(prompt_ids, self._markers)
        self._recent: tuple[int, ...] = ()  # The part of the start marker seen, or the thought's last tokens.
        self._can_answer = self._phase is not _Phase.THINKING
        if self._markers and self._phase is _Phase.THINKING:
            self._recent = tuple(prompt_ids[-len(self._markers.natural_end) :])

    @property
    def error(self) -> str | None:
        """Why this output cannot go on, if it cannot."""
        return self._fault or (_reason(self._matcher.get_error()) if self._matcher.is_error() else None)

    def fork(self) -> Self:
        """An independent copy."""
        fork = copy.copy(self)
        fork._matcher = self._matcher.deep_copy()
        return fork

    def advance(self, token: int) -> bool:
        """Takes the next token. False means that the grammar has failed, for good."""
        if self.error:
            return False
        if token in self.stop_ids:
            allowed = self._may_end()
        elif self._markers and self._phase is _Phase.THINKING:
            allowed = True
            self._recent = (*self._recent, token)[-len(self._markers.natural_end) :]
            if self._recent == self._markers.natural_end:
                self._phase, self._can_answer = _Phase.ANSWERING, True
        else:
            allowed = self._can_answer = self._can_answer and self._matcher.try_consume_tokens([token]) == 1
            if self._markers and token == self._opener():
                allowed = True
                self._recent += (token,)
                if self._recent == self._markers.start:
                    self._phase, self._can_answer = _Phase.THINKING, False
                    self._matcher = self._initial.deep_copy()
            else:
                self._phase = _Phase.ANSWERING
        if not allowed:
            self._fault = self.error or f"token {token} breaks the grammar"
        return not self.error

    def _may_end(self) -> bool:
        return self._can_answer and self._matcher.is_accepting()

    def _opener(self) -> int | None:
        """The next token of the start marker, while the output may still open with one."""
        return (
            self._markers.start[len(self._recent)]
            if self._markers and self._phase is _Phase.OPENING
            else None
        )

    def _finish_mask(self, row: np.ndarray) -> None:
        """Turns llguidance's row, or one of all ones where it was not asked, into this output's."""
        if self.error:  # llguidance would allow EOS, as if all were well.
            row[:] = 0
            return
        if not self._can_answer and self._phase is not _Phase.THINKING:
            row[:] = 0
        if (opener := self._opener()) is not None:
            row |= _packed(frozenset([opener]), 32 * len(row))
        row[:] = row | self._stop_bits if self._may_end() else row & ~self._stop_bits


def next_token_masks(grammars: Sequence[Grammar | None], vocab_size: int) -> np.ndarray:
    """int32 `[B, ceil(V / 32)]`, filled in parallel: all ones for None, all zeros for a failed grammar."""
    masks = np.full((len(grammars), mask_words(vocab_size)), -1, np.int32)
    answering = list(dict.fromkeys(grammar for grammar in grammars if grammar and grammar._can_answer))
    rows: dict[Grammar, np.ndarray] = {}
    for words in {grammar._words for grammar in answering}:
        group = [grammar for grammar in answering if grammar._words == words]
        filled = np.zeros((len(group), words), np.int32)
        matchers = [(grammar._matcher, row) for row, grammar in enumerate(group)]
        import_extra("llguidance.numpy", "structured").fill_next_token_bitmask_par(
            _executor(), matchers, filled
        )
        rows.update(zip(group, filled, strict=True))
    for grammar, mask in zip(grammars, masks, strict=True):
        if grammar:
            if grammar in rows:
                mask[:] = rows[grammar][: len(mask)]
            grammar._finish_mask(mask)
    return masks


def _phase_after(prompt_ids: Sequence[int], markers: ThinkingMarkers | None) -> _Phase:
    """The last marker in the prompt decides. Without one, the model may think first or answer at once."""
    if markers is None:
        return _Phase.ANSWERING
    for offset in reversed(range(len(prompt_ids))):
        for marker, phase in ((markers.natural_end, _Phase.ANSWERING), (markers.start, _Phase.THINKING)):
            if prompt_ids[offset] == marker[0] and tuple(prompt_ids[offset : offset + len(marker)]) == marker:
                return phase
    return _Phase.OPENING


def prepare_vocabulary(backend: Any, config: SamplerConfig) -> Any:
    """llguidance's tables for a tokenizer, which are built once."""
    if not config.eos_token_ids:
        rule = "leaves a grammar no way to end. Set it in the config, from tokenizer.eos_token_ids."
        raise ParameterError("eos_token_ids", (), rule)
    return _vocabulary(backend, config.vocab_size, config.eos_token_ids)


def _compile(request: Request, backend: Any) -> tuple[Any, int]:
    """A shared matcher at the grammar's start, and the width of its masks in words."""
    constraint, config = request.params.structured_outputs, request.config
    assert constraint is not None
    vocabulary = prepare_vocabulary(backend, config)
    try:
        return _matcher(vocabulary, grammar_source(constraint, vocabulary)), mask_words(vocabulary.vocab_size)
    except (TypeError, ValueError) as error:
        (kind,) = constraint._kinds()
        rule = f"cannot be compiled: {_reason(str(error))}. Correct or simplify it."
        raise constraint._refusal(kind, getattr(constraint, kind), rule) from None


@functools.lru_cache(maxsize=_CACHED_TOKENIZERS)
def _vocabulary(backend: Any, vocab_size: int, eos_token_ids: tuple[int, ...]) -> Any:
    llguidance = import_extra("llguidance", "structured")
    size = max(vocab_size, max(backend.get_vocab().values()) + 1)
    try:
        return llguidance.LLTokenizer(backend.to_str(), n_vocab=size, eos_token=list(eos_token_ids))
    except ValueError as error:
        rule = f"cannot drive a grammar: {_reason(str(error))}. Use a byte-level or byte-fallback tokenizer."
        raise ParameterError("tokenizer", ..., rule) from None


@functools.lru_cache(maxsize=_CACHED_GRAMMARS)
def _matcher(vocabulary: Any, source: str) -> Any:
    """Compiles on a thread with a deep stack.

    llguidance recurses along a chain of rules, at up to 4 KiB a link, so 2,000 chained `$ref`s would
    overflow an ordinary stack and end the process. This one holds all that the size limits let through.
    """
    with ThreadPoolExecutor(max_workers=1) as pool:
        with _STACK_SIZE_LOCK:
            usual = threading.stack_size(_COMPILER_STACK_BYTES)
            try:
                compiled = pool.submit(_new_matcher, vocabulary, source)
            finally:
                threading.stack_size(usual)
        return compiled.result()


def _new_matcher(vocabulary: Any, source: str) -> Any:
    llguidance = import_extra("llguidance", "structured")
    limits = llguidance.LLParserLimits(verbose_errors=False)
    matcher = llguidance.LLMatcher(vocabulary, source, log_level=0, limits=limits)
    matcher.compute_bitmask()  # Some limits are met only here.
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return matcher


@functools.cache
def _executor() -> Any:
    return import_extra("llguidance", "structured").LLExecutor()


def _reason(message: str) -> str:
    """llguidance's message, which quotes the user's grammar, as one short printable line."""
    message = message.replace("<non-verbose/>", "").replace("NoExtensionBias", "no token can come next")
    words = "".join(character if character.isprintable() else " " for character in message).split()
    return textwrap.shorten(" ".join(word[:80] for word in words), 400, placeholder=" ...").rstrip(".")
