"""Pressing Ctrl-C at chosen lines of the package, and going on as a notebook's user would."""

import collections
import contextlib
import functools
import random
import sys
from pathlib import Path

import jaxsample as js
from jaxsample import _grammar, _pool, _streams

PACKAGE = str(Path(js.__file__).parent)
POOL, STREAMS, GRAMMAR = (str(Path(part.__file__).parent) for part in (_pool, _streams, _grammar))


@contextlib.contextmanager
def interrupted(is_due):
    """Raises `KeyboardInterrupt` before the first line of the package for which `is_due(frame)` holds."""

    def trace_lines(frame, event, _):
        if event == "line" and is_due(frame):
            raise KeyboardInterrupt
        return trace_lines

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: trace_lines if frame.f_code.co_filename.startswith(PACKAGE) else None)
    try:
        yield
    finally:
        sys.settrace(before)


def needs_recovery(pool):
    try:
        pool.abort("no such request")
    except RuntimeError as error:
        assert "pool.recover()" in str(error)
        return True
    return False


class Recovered(Exception):
    """A call was given up, and the pool has recovered."""


class InterruptedPool:
    """Interrupts each line the first time that each method reaches it, and at random after that.

    Attributes:
        lines: For each method, the code objects and line numbers at which it was interrupted.
    """

    def __init__(self, pool, seed):
        self._pool, self._rng = pool, random.Random(seed)
        self.lines = collections.defaultdict(set)

    def __getattr__(self, name):
        value = getattr(self._pool, name)
        return functools.partial(self._call, name) if callable(value) else value

    def _call(self, name, *arguments):
        while True:
            unfinished = self._pool.num_unfinished
            try:
                with interrupted(functools.partial(self._is_due, name)):
                    return getattr(self._pool, name)(*arguments)
            except KeyboardInterrupt:
                assert self._pool.num_unfinished >= unfinished or name == "recover"
            if name != "recover" and needs_recovery(self._pool):
                self._call("recover")
                if name not in ("add", "attach", "abort"):  # Those are made again.
                    raise Recovered

    def _is_due(self, name, frame):
        line, file = (frame.f_code, frame.f_lineno), frame.f_code.co_filename
        is_pool = file.startswith(POOL)
        # Elsewhere, lines only make new objects.
        changes_state = is_pool or (file.startswith((STREAMS, GRAMMAR)) and name not in ("add", "attach"))
        is_new = changes_state and line not in self.lines[name]
        if not (is_new or self._rng.random() < (0.001 if is_pool else 0.0001)) or _is_aside(frame):
            return False
        self.lines[name].add(line)
        return True


def _is_aside(frame):
    """Whether the device or the garbage collector has called this frame, and not the pool."""
    while frame.f_code.co_filename.startswith(PACKAGE) and frame.f_code.co_name != "__del__":
        frame = frame.f_back
    return frame.f_code.co_filename.endswith("callback.py") or frame.f_code.co_name == "__del__"
