"""Following an output through its grammar, and the masks that keep it there."""

import copy
import enum
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from jaxsample._core.extras import import_extra
from jaxsample._grammar.compiler import compile_grammar
from jaxsample._grammar.guard.guards import answer_fault
from jaxsample._grammar.limits.shape import MAX_FORCED_BYTES
from jaxsample._grammar.messages import is_over_work_limit
from jaxsample._grammar.token_table import TokenTable
from jaxsample._params.admission import Request
from jaxsample._params.backend import Backend
from jaxsample._params.config import SamplerConfig

_MAX_FORCED_AHEAD = 2 * MAX_FORCED_BYTES  # Each mask encodes all of it.
_CACHED_STOP_MASKS = 16


class _Phase(enum.Enum):
    OPENING = enum.auto()  # The output so far could begin the start marker, or perhaps the answer.
    THINKING = enum.auto()
    ANSWERING = enum.auto()


class Grammar:
    """One output's place in its grammar.

    Stop ids are not compiled in, so one compiled grammar serves requests with any stop ids. A stop id is
    allowed where the grammar may end, and where the grammar itself ends with that token.

    The forks of one grammar share a lexer, which no other request uses. If one of them drives it past its
    limit, they all fail.

    Attributes:
        stop_ids: The request's stop ids and the model's EOS ids.
        masks_in_step: How many masks all the request's outputs and drafts should have in one step.
        error: Why this output cannot go on, if it cannot.
    """

    def __init__(self, request: Request, prompt_ids: Sequence[int], backend: Backend) -> None:
        """Compiles the request's `structured_outputs` for a `tokenizers.Tokenizer`, or refuses it."""
        params, config = request.params, request.config
        assert params.structured_outputs is not None
        self.stop_ids = request.all_stop_token_ids
        self.error: str | None = None
        self._ignored_stop_ids = self.stop_ids - {request.eos_token_id, *params.stop_token_ids}
        self._compiled = compile_grammar(params.structured_outputs, config, backend, params.n)
        self._stop_mask = _mask_of(self.stop_ids, config.vocab_size)
        self.masks_in_step = self._compiled.limits.masks_in_step
        self._shares = min(params.n, self.masks_in_step)
        self._table = self._compiled.table
        self._size = self._table.size
        # The grammar can ask for these stop ids as tokens. As text, one would not count, since it adds none.
        self._stop_ids_as_tokens = {
            token
            for token in self.stop_ids
            if token < self._size
            and (token in self._compiled.named_tokens or self._table.tokenizer.is_special_token(token))
        }
        self._matcher = self._compiled.new_matcher()
        self._answer: list[int] = []  # The tokens that the matcher has taken.
        self._path = 0  # A hash of them.
        self._masked_paths = {self._path}  # Where this grammar, or any fork of it, has had a mask.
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
            allowed = self._consume(token)
        elif self.error:
            return False
        elif token in self.stop_ids:
            allowed = self._may_end() or (self._takes_stop_id(token) and self._consume(token))
            if allowed and self.ends_at(token) and (fault := self.json_fault()):
                self._fail(fault)
                return False
        else:
            allowed = self._advance_around_thought(token)
        if not allowed and not self.error:
            message = self._matcher.get_error()
            self._fail(message if is_over_work_limit(message) else f"token {token} breaks the grammar")
        return allowed

    def ends_at(self, token: int) -> bool:
        """Whether a token ends the output."""
        return token in self.stop_ids and token not in self._ignored_stop_ids

    def json_fault(self, stop: str | None = None, *, keeps_stop: bool = False) -> str | None:
        """What is wrong with the answer's JSON if it ends here, or at the `stop` string in its last token."""
        if (guard := self._compiled.guard) is None:
            return None
        answer = self._answer if self._can_answer else []
        return answer_fault(guard, answer, self._table, self._matcher, stop, keeps_stop, self._shares)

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
                    self._matcher, self._answer, self._path = self._compiled.new_matcher(), [], 0
            else:
                self._phase, allowed = _Phase.ANSWERING, self._can_answer
        self._is_plain = self._phase is _Phase.ANSWERING
        return allowed

    def _consume(self, token: int) -> bool:
        if self._path not in self._masked_paths:
            if not self._can_afford_mask():
                return False
            # The lexer gets new fuel only with a mask. So tokens that were drawn elsewhere take the same
            # steps as in plain decoding. On a path that it has been along before, it needs no fuel.
            self._matcher.compute_bitmask()
            self._masked_paths.add(self._path)
        self._path = hash((self._path, token))
        self._answer.append(token)
        return token < self._size and self._matcher.consume_token(token)

    def _can_afford_mask(self) -> bool:
        """Fails an output that has too much forced text ahead, as when very many brackets close at once."""
        if self._compiled.may_force_more and len(self._matcher.compute_ff_bytes()) > _MAX_FORCED_AHEAD:
            self._fail(f"the grammar leaves no choice for over {_MAX_FORCED_AHEAD} bytes")
        return not self.error

    def _fail(self, message: str) -> None:
        self.error, self._is_plain, self._can_answer = self._compiled.explain(message), False, False
        if is_over_work_limit(message):
            self.error += ". Simplify it, or raise that"

    def _may_end(self) -> bool:
        return self._can_answer and self._matcher.is_accepting()

    def _takes_stop_id(self, token: int) -> bool:
        """Whether the grammar asks for a stop id as a token, at a place where the output can afford it."""
        if not self._can_answer or token not in self._stop_ids_as_tokens:
            return False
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
            self._fail(self._matcher.get_error())
        if self.error or row is None:
            mask[:] = -1 if self._phase is _Phase.THINKING and not self.error else 0
            mask &= ~self._stop_mask
        else:
            self._write_answer_mask(mask, row)
        if not self.error and (opener := self._opener()) is not None and opener not in self.stop_ids:
            _allow(mask, [opener])

    def _write_answer_mask(self, mask: np.ndarray, row: np.ndarray) -> None:
        words = self._table.words
        mask[:words], mask[words:] = row[: min(words, len(mask))], 0
        if self._may_end():
            mask |= self._stop_mask
            return
        if not mask.any():  # The grammar forces one token, and llguidance has named its alias.
            aliases = [alias - 1 for alias in _ids_in(row[words:]) if 0 < alias <= len(self._table.aliased)]
            _allow(mask, [self._table.aliased[alias] for alias in aliases])
        wanted = _ids_in(mask & self._stop_mask)
        mask &= ~self._stop_mask
        _allow(mask, filter(self._takes_stop_id, self._stop_ids_as_tokens.intersection(wanted)))
        if len(wanted) == 1 and not mask.any():  # The grammar forces a text whose usual token is a stop id.
            _allow(mask, self._shorter_tokens(wanted[0]))
        if not mask.any():
            self._fail(
                f"the grammar needs stop id {wanted[0]} before its end" if wanted else "NoExtensionBias"
            )

    def _shorter_tokens(self, token: int) -> Iterator[int]:
        """The tokens that begin the text of `token`, with which the output can spell that text out."""
        tokenizer = self._table.tokenizer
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
    groups: dict[TokenTable, list[Grammar]] = {}
    repeats = []
    for place, grammar in enumerate(grammars):
        if grammar is None:
            continue
        if places.setdefault(grammar, place) != place:
            repeats.append((place, places[grammar]))
        elif grammar._can_answer and grammar._can_afford_mask():
            groups.setdefault(grammar._table, []).append(grammar)
        else:
            grammar._finish_mask(masks[place], None)
    for table, group in groups.items():
        _fill(masks, [places[grammar] for grammar in group], group, table)
    for place, first in repeats:
        masks[place] = masks[first]
    return masks


def _fill(masks: np.ndarray, places: list[int], grammars: list[Grammar], table: TokenTable) -> None:
    """Fills some rows of `masks`. Most are llguidance's as they stand, and cost no Python of their own."""
    rows = np.empty((len(grammars), -(-table.tokenizer.vocab_size // 32)), np.int32)
    matchers = [(grammar._matcher, index) for index, grammar in enumerate(grammars)]
    executor = _executor(os.getpid())
    import_extra("llguidance.numpy", "structured").fill_next_token_bitmask_par(executor, matchers, rows)
    words = min(table.words, masks.shape[1])
    where = slice(None) if len(places) == len(masks) else places
    masks[where, :words], masks[where, words:] = rows[:, :words], 0

    # A row needs more if it has a private token (its grammar may end, or has failed) or anyone's stop id.
    stop_masks = {id(grammar._stop_mask): grammar._stop_mask[:words] for grammar in grammars}
    stop_mask = np.bitwise_or.reduce([*stop_masks.values()])
    columns = np.flatnonzero(stop_mask)
    has_stop_id = (rows[:, columns] & stop_mask[columns]).any(axis=1)
    needs_more = (rows[:, words:].any(axis=1) | has_stop_id).tolist()
    for index, grammar in enumerate(grammars):
        grammar._masked_paths.add(grammar._path)
        if needs_more[index] or not grammar._is_plain:
            grammar._finish_mask(masks[places[index]], rows[index])


@functools.lru_cache(maxsize=_CACHED_STOP_MASKS)
def _mask_of(ids: frozenset[int], vocab_size: int) -> np.ndarray:
    """Most requests have the same stop ids, and so share one mask."""
    mask = np.zeros(-(-vocab_size // 32), np.int32)
    _allow(mask, ids)
    return mask


def _allow(mask: np.ndarray, ids: Iterable[int]) -> None:
    octets = mask.view(np.uint8).data
    for token in ids:
        if token >> 3 < len(octets):
            octets[token >> 3] |= 1 << (token & 7)


def _ids_in(mask: np.ndarray) -> list[int]:
    words = np.flatnonzero(mask)
    places = np.flatnonzero(np.unpackbits(mask[words].view(np.uint8), bitorder="little"))
    return (32 * words[places // 32] + places % 32).tolist()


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
def _executor(process_id: int) -> Any:
    """llguidance's threads. A fork has none of its parent's, so each process starts its own."""
    return import_extra("llguidance", "structured").LLExecutor()
