"""Turning tokens into text one at a time, at a cost that does not grow with the output."""

import itertools
import os
from collections.abc import Sequence

from jaxsample._params.backend import Backend
from jaxsample._tokenizer.vocabulary import REPLACEMENT, vocabulary_of

_CHARACTER_TOKENS = 4  # A character has at most four bytes, so it spans at most four tokens.
PROMPT_TAIL = 64
MAX_WAITING = 64


class Detokenizer:
    """Decodes each token after a few earlier ones, since its text can depend on them.

    Most tokens spell the same text after any whole character, and those are looked up instead.

    `tokenizers.DecodeStream` works the same way, but cannot look at a token without taking it, slows down
    over a run of skipped tokens, and repeats the text of a prompt that ends inside a character.

    `_training/stop_matcher.py` follows on the device when text is released here. Change the two together.
    """

    def __init__(
        self,
        backend: Backend,
        prompt_ids: Sequence[int],
        *,
        skip_special: bool = False,
        space_added: bool = True,
        keep_first_space: bool = False,
    ) -> None:
        """Starts after a prompt.

        Args:
            backend: The tokenizer.
            prompt_ids: The tokens before the first one to be pushed.
            skip_special: Whether special tokens have no text.
            space_added: Whether a decoder may put a space between two added tokens.
            keep_first_space: Whether to keep the space that some decoders strip from the start of a text,
                which an output is if its prompt has no text.
        """
        self.vocabulary = vocabulary_of(backend)
        self._added = self.vocabulary.added
        self._fixed_texts = self.vocabulary.fixed_texts
        self._skip_special = skip_special
        self._space_added = space_added
        self._ids: list[int] = []  # The window: tokens whose text is out, then those that wait.
        self._waiting_from = 0
        self._num_waits = 0  # How many pushes in a row have released nothing.
        # The part of the window's text that is out, or is the prompt's. None stands for all of it.
        self._known: str | None = ""
        context = [token for token in prompt_ids[-PROMPT_TAIL:] if self._has_text(token)]
        if keep_first_space and not context and self.vocabulary.ordinary_token is not None:
            context = [self.vocabulary.ordinary_token]
        self._prime(context)

    def push(self, token: int) -> str:
        """The text that `token` releases: nothing while a character is unfinished."""
        if self._known is None and (fixed := self._fixed_texts[token]):
            self._ids[:], self._waiting_from = (token,), 1
            return fixed
        if not self._has_text(token):
            return ""
        follows_added = bool(self._ids) and self._ids[-1] in self._added
        self._known = self._known_text()
        self._ids.append(token)
        text = self._decode(self._ids)
        if text.endswith(REPLACEMENT):
            self._num_waits += 1
            return self._shorten(text) if self._num_waits > MAX_WAITING else ""
        released = self._beyond_known(text)
        self._ids = self._ids[self._waiting_from :]
        self._waiting_from, self._known, self._num_waits = len(self._ids), None, 0
        if not self._space_added and follows_added and token in self._added:
            return self._added[token].content
        return released

    def peek(self, token: int) -> str:
        """The whole characters that `token` would end with, were it next."""
        if self._known is None and (fixed := self._fixed_texts[token]):
            return fixed
        if not self._has_text(token):
            return ""
        return self._beyond_known(self._decode([*self._ids, token])).rpartition(REPLACEMENT)[2]

    def waiting_text(self) -> str:
        """What has not been released, since it ends in U+FFFD."""
        return self._beyond_known(self._decode(self._ids))

    def _prime(self, ids: list[int]) -> None:
        """Starts the window at the last whole character: a byte decoder garbles one that starts inside."""
        if ids and self._leave_run_of_bytes(ids):
            return
        for end in range(len(ids), max(len(ids) - _CHARACTER_TOKENS, 0), -1):
            for start in range(end - 1, max(end - 1 - _CHARACTER_TOKENS, -1), -1):
                whole = self._decode(ids[start:end])
                if REPLACEMENT not in whole:
                    self._ids, self._waiting_from = ids[start:], end - start
                    self._known = None if end == len(ids) else whole + self._decode(self._ids)[len(whole) :]
                    return
        self._ids = ids[-_CHARACTER_TOKENS:]
        self._known = self._decode(self._ids)

    def _shorten(self, text: str) -> str:
        """Ends a long wait. Only the last character can still change, so the rest is released."""
        self._num_waits, everything = 0, self._beyond_known(text)
        if self._leave_run_of_bytes(self._ids):
            return everything
        released = self._beyond_known(text[:-1])
        self._ids, self._waiting_from = self._ids[-_CHARACTER_TOKENS:], 0
        self._known = self._decode(self._ids)[:-1]
        return released

    def _leave_run_of_bytes(self, ids: list[int]) -> bool:
        """If `ids` end in byte-fallback tokens, starts the window afresh with only an unfinished character.

        One stray byte garbles its whole run, so a part of a run in the window could garble the bytes to come.
        """
        run = list(itertools.takewhile(bool, map(self.vocabulary.fallback_byte, ids[:-_CHARACTER_TOKENS:-1])))
        if not run or self.vocabulary.ordinary_token is None:
            return False
        last_bytes = b"".join(filter(None, reversed(run)))
        count = next((n for n in range(1, len(run) + 1) if _is_unfinished(last_bytes[-n:])), 0)
        self._ids, self._waiting_from = [self.vocabulary.ordinary_token, *ids[len(ids) - count :]], 1
        self._known = self._decode(self._ids) if count else None
        return True

    def _known_text(self) -> str:
        return self._decode(self._ids) if self._known is None else self._known

    def _beyond_known(self, text: str) -> str:
        known = self._known_text()
        if not text.startswith(known):
            known = os.path.commonprefix([known, text])  # noqa: RUF071
        return text[len(known) :]

    def _has_text(self, token: int) -> bool:
        if token in self._added:
            return not (self._skip_special and token in self.vocabulary.special)
        return self.vocabulary.backend.id_to_token(token) is not None

    def _decode(self, ids: list[int]) -> str:
        return self.vocabulary.decode(ids)


def _is_unfinished(data: bytes) -> bool:
    """Whether some bytes are the beginning of one character, and not all of it."""
    is_one_fault = data.decode(errors="replace") == REPLACEMENT and data != REPLACEMENT.encode()
    return is_one_fault and 0xC2 <= data[0] <= 0xF4
