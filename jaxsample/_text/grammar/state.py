"""Following an output through its grammar, and the masks that keep it there."""

import copy
import enum
import functools
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from jaxsample._extras import import_extra
from jaxsample._params.admission import Request
from jaxsample._params.backend import Backend
from jaxsample._params.config import SamplerConfig
from jaxsample._text.grammar.compiler import compile_grammar
from jaxsample._text.grammar.errors import is_lexer_error, is_over_work_limit, reason
from jaxsample._text.grammar.vocabulary import Vocabulary

_MAX_VAIN_RENEWALS = 4  # How often one request may have its grammar compiled again, only to fail again.
_REPLAY_TOKENS = 32  # llguidance gives its lexer new fuel only with a mask, so a replay asks for some.


class _Phase(enum.Enum):
    OPENING = enum.auto()  # The output so far could begin the start marker, or perhaps the answer.
    THINKING = enum.auto()
    ANSWERING = enum.auto()


class Grammar:
    """One output's place in its grammar.

    Stop ids are not compiled in, so one compiled grammar serves requests with any stop ids. A stop id is
    allowed where the grammar may end, and where the grammar itself ends with that token.

    Attributes:
        stop_ids: The request's stop ids and the model's EOS ids.
        error: Why this output cannot go on, if it cannot.
    """

    def __init__(self, request: Request, prompt_ids: Sequence[int], backend: Backend) -> None:
        """Compiles the request's `structured_outputs` for a `tokenizers.Tokenizer`, or refuses it."""
        params, config = request.params, request.config
        assert params.structured_outputs is not None
        self.stop_ids = request.all_stop_token_ids
        self.error: str | None = None
        self._ignored_stop_ids = self.stop_ids - {request.eos_token_id, *params.stop_token_ids}
        self._compiled = compile_grammar(params.structured_outputs, config, backend)
        self._vocabulary = self._compiled.vocabulary
        self._size = self._vocabulary.size
        self._matcher = self._compiled.new_matcher()
        self._answer: list[int] = []  # The tokens that the matcher has taken.
        self._vain_renewals = [0]  # Forks share this count.
        self._markers = config.thinking
        self._phase = _phase_after(prompt_ids, config)
        self._recent: tuple[int, ...] = ()  # The part of the start marker seen, or the thought's last tokens.
        self._can_answer = self._phase is not _Phase.THINKING
        if self._markers and self._phase is _Phase.THINKING:
            self._recent = tuple(prompt_ids[-len(self._markers.natural_end) :])
        self._is_plain = self._phase is _Phase.ANSWERING  # Answering, and not failed: the usual, quick case.

    def fork(self) -> Self:
        """An independent copy."""
        fork = copy.copy(self)
        fork._matcher, fork._answer = self._matcher.deep_copy(), self._answer.copy()
        return fork

    def advance(self, token: int) -> bool:
        """Takes the next token. False means that the grammar has failed, for good."""
        if self._is_plain and token not in self.stop_ids:
            if token < self._size and self._matcher.consume_token(token):
                self._answer.append(token)
                return True
            allowed = self._retry() and self._consume(token)
        elif self.error:
            return False
        elif token in self.stop_ids:
            allowed = self._may_end() or (self._takes_stop_id(token) and self._consume(token))
        else:
            allowed = self._advance_around_thought(token)
        if not allowed:
            message = self._matcher.get_error()
            is_limit = is_lexer_error(message) or is_over_work_limit(message) or "Current row has" in message
            self._fail(message if is_limit else f"token {token} breaks the grammar")
        return allowed

    def _advance_around_thought(self, token: int) -> bool:
        assert self._markers
        allowed = True
        if self._phase is _Phase.THINKING:
            self._recent = (*self._recent, token)[-len(self._markers.natural_end) :]
            if self._recent == self._markers.natural_end:
                self._phase, self._can_answer = _Phase.ANSWERING, True
        else:
            self._can_answer = self._can_answer and self._consume(token)
            if token == self._opener():
                self._recent += (token,)
                if self._recent == self._markers.start:
                    self._phase, self._can_answer = _Phase.THINKING, False
                    self._matcher, self._answer = self._compiled.new_matcher(), []
            else:
                self._phase, allowed = _Phase.ANSWERING, self._can_answer
        self._is_plain = self._phase is _Phase.ANSWERING
        return allowed

    def _consume(self, token: int) -> bool:
        if token >= self._size:
            return False
        if not (self._matcher.consume_token(token) or (self._retry() and self._matcher.consume_token(token))):
            return False
        self._answer.append(token)
        return True

    def _retry(self) -> bool:
        """After a failure of the shared lexer, which may be another output's doing, moves to a sound one."""
        if not is_lexer_error(self._matcher.get_error()):
            return False
        if self._replay():  # Another output has renewed it already.
            return True
        if self._vain_renewals[0] >= _MAX_VAIN_RENEWALS:
            return False
        self._compiled.renew()
        is_sound = self._replay()
        self._vain_renewals[0] += not is_sound
        return is_sound

    def _replay(self) -> bool:
        self._matcher = self._compiled.new_matcher()
        self._matcher.compute_bitmask()
        for start in range(0, len(self._answer), _REPLAY_TOKENS):
            self._matcher.consume_tokens(self._answer[start : start + _REPLAY_TOKENS])
            self._matcher.compute_bitmask()
        return not self._matcher.is_error()

    def _fail(self, message: str) -> None:
        self.error, self._is_plain, self._can_answer = reason(message), False, False
        if is_over_work_limit(message):
            limit = f"max_grammar_work={self._compiled.work}"
            self.error = f"a step of the grammar went over {limit} ({self.error}). Simplify it, or raise that"

    def _may_end(self) -> bool:
        return self._can_answer and (
            self._matcher.is_accepting() or (self._retry() and self._matcher.is_accepting())
        )

    def _takes_stop_id(self, token: int) -> bool:
        """Whether the grammar asks for a stop id as a token, at a place where the output can afford it."""
        if not self._can_answer or token >= self._size:
            return False
        if token not in self._compiled.named_tokens and not self._vocabulary.tokenizer.is_special_token(
            token
        ):
            return False  # As text it would not count, since a stop id adds none.
        after = self._matcher.deep_copy()
        return after.consume_token(token) and (token in self._ignored_stop_ids or after.is_accepting())

    def _opener(self) -> int | None:
        """The next token of the start marker, while the output may still open with one."""
        if self._markers and self._phase is _Phase.OPENING:
            return self._markers.start[len(self._recent)]
        return None

    def _finish_mask(self, mask: np.ndarray, row: np.ndarray | None) -> None:
        """Writes this output's mask, from llguidance's `row` for it. That is None if it was not asked."""
        if row is not None and self._matcher.is_error():
            if self._retry():
                row = np.frombuffer(self._matcher.compute_bitmask(), "<i4")
            if self._matcher.is_error():
                self._fail(self._matcher.get_error())
        if self.error or row is None:
            mask[:] = -1 if self._phase is _Phase.THINKING and not self.error else 0
            _set_bits(mask, self.stop_ids, False)
        else:
            self._write_answer_mask(mask, row)
        if not self.error and (opener := self._opener()) is not None and opener not in self.stop_ids:
            _set_bits(mask, [opener], True)

    def _write_answer_mask(self, mask: np.ndarray, row: np.ndarray) -> None:
        words = self._vocabulary.words
        mask[:words], mask[words:] = row[: min(words, len(mask))], 0
        if self._may_end():
            _set_bits(mask, self.stop_ids, True)
            return
        if not mask.any():  # The grammar forces one token, and llguidance has named its alias.
            aliases = [
                alias - 1 for alias in _ids_in(row[words:]) if 0 < alias <= len(self._vocabulary.aliased)
            ]
            _set_bits(mask, [self._vocabulary.aliased[alias] for alias in aliases], True)
        barred = [t for t in self.stop_ids if mask[t >> 5] >> (t & 31) & 1 and not self._takes_stop_id(t)]
        _set_bits(mask, barred, False)
        if not mask.any():
            _set_bits(mask, [part for token in barred for part in self._shorter_tokens(token)], True)
        if not mask.any():
            cause = f"the grammar needs stop id {barred[0]} before its end" if barred else "NoExtensionBias"
            self._fail(cause)

    def _shorter_tokens(self, token: int) -> Iterator[int]:
        """The tokens that begin the text of `token`, with which the output can spell that text out."""
        tokenizer = self._vocabulary.tokenizer
        text = b"" if tokenizer.is_special_token(token) else tokenizer.decode_bytes([token])
        for length in range(1, len(text)):
            for part in tokenizer.tokenize_bytes(text[:length])[:1]:
                if part not in self.stop_ids and self._matcher.validate_tokens([part]):
                    yield part


def next_token_masks(grammars: Sequence[Grammar | None], vocab_size: int) -> np.ndarray:
    """int32 `[B, ceil(V / 32)]`, filled in parallel: all ones for None, all zeros for a failed grammar."""
    masks = np.empty((len(grammars), -(-vocab_size // 32)), np.int32)
    if None in grammars:
        masks.fill(-1)
    places: dict[Grammar, int] = {}
    groups: dict[Vocabulary, list[Grammar]] = {}
    repeats = []
    for place, grammar in enumerate(grammars):
        if grammar is None:
            continue
        if places.setdefault(grammar, place) != place:
            repeats.append((place, places[grammar]))
        elif grammar._can_answer:
            groups.setdefault(grammar._vocabulary, []).append(grammar)
        else:
            grammar._finish_mask(masks[place], None)
    for vocabulary, group in groups.items():
        _fill(masks, [places[grammar] for grammar in group], group, vocabulary)
    for place, first in repeats:
        masks[place] = masks[first]
    return masks


def _fill(masks: np.ndarray, places: list[int], grammars: list[Grammar], vocabulary: Vocabulary) -> None:
    """Fills some rows of `masks`. Most are llguidance's as they stand, and cost no Python of their own."""
    rows = np.empty((len(grammars), -(-vocabulary.tokenizer.vocab_size // 32)), np.int32)
    matchers = [(grammar._matcher, index) for index, grammar in enumerate(grammars)]
    import_extra("llguidance.numpy", "structured").fill_next_token_bitmask_par(_executor(), matchers, rows)
    words = min(vocabulary.words, masks.shape[1])
    where = slice(None) if len(places) == len(masks) else places
    masks[where, :words], masks[where, words:] = rows[:, :words], 0

    # A row needs more if it has a private token (its grammar may end, or has failed) or anyone's stop id.
    stop_ids = np.array(
        [t for t in frozenset().union(*{g.stop_ids for g in grammars}) if t < 32 * words], int
    )
    has_stop_id = (rows[:, stop_ids >> 5] >> (stop_ids & 31) & 1).any(axis=1)
    needs_more = (rows[:, words:].any(axis=1) | has_stop_id).tolist()
    for index, grammar in enumerate(grammars):
        if needs_more[index] or not grammar._is_plain:
            grammar._finish_mask(masks[places[index]], rows[index])


def _set_bits(mask: np.ndarray, ids: Sequence[int] | frozenset[int], allowed: bool) -> None:
    octets = mask.view(np.uint8).data
    for token in ids:
        if token >> 3 < len(octets):
            bit = 1 << (token & 7)
            octets[token >> 3] = octets[token >> 3] | bit if allowed else octets[token >> 3] & ~bit


def _ids_in(mask: np.ndarray) -> list[int]:
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


def _phase_after(prompt_ids: Sequence[int], config: SamplerConfig) -> _Phase:
    """The last marker of the current turn decides. Without one, the model may think or answer at once."""
    markers = config.thinking
    if markers is None:
        return _Phase.ANSWERING
    for offset in reversed(range(len(prompt_ids))):
        for marker, phase in ((markers.natural_end, _Phase.ANSWERING), (markers.start, _Phase.THINKING)):
            if prompt_ids[offset] == marker[0] and tuple(prompt_ids[offset : offset + len(marker)]) == marker:
                return phase
        if prompt_ids[offset] in config.eos_token_ids:
            break
    return _Phase.OPENING


@functools.cache
def _executor() -> Any:
    return import_extra("llguidance", "structured").LLExecutor()
