"""Trying a grammar in a child process before compiling it here.

A short grammar can make llguidance run for minutes, overflow its stack or ask for gigabytes. None of that can
be caught or interrupted within a process, and llguidance's own limits do not prevent it.
"""

import atexit
import contextlib
import json
import os
import subprocess
import sys
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path

# llguidance recurses along a chain of rules, at up to 4 KiB a link, so 2,000 chained `$ref`s would overflow
# an ordinary stack. This one holds all that the size limits let through.
COMPILER_STACK_BYTES = 128 << 20
_MEMORY_BYTES = 1 << 30
_CPU_SECONDS = 1.5
_CLOCK_SECONDS = 30  # For a system that enforces neither limit.
_MAX_CHILDREN = 4


class _Child:
    """A process that tries one grammar after another, until one of them ends it."""

    def __init__(self) -> None:
        settings = {
            "path": [os.path.abspath(entry) for entry in sys.path],
            "memory_bytes": _MEMORY_BYTES,
            "stack_bytes": COMPILER_STACK_BYTES * 3 // 4,  # What fits there then surely fits here.
            "cpu_seconds": _CPU_SECONDS,
        }
        program = Path(__file__).with_name("trial_child.py")
        self._process = subprocess.Popen(
            [sys.executable or "", "-I", "-S", program, json.dumps(settings)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        if self._ask(b"") != b"ready":
            self.close()
            raise ChildProcessError("it did not start")

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def survives(self, source: str) -> bool:
        return self._ask(json.dumps(source).encode() + b"\n") == b"compiled"

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(OSError):
            self._process.communicate()

    def _ask(self, line: bytes) -> bytes:
        assert self._process.stdin and self._process.stdout
        timer = threading.Timer(_CLOCK_SECONDS, self._process.kill)
        timer.start()
        try:
            with contextlib.suppress(OSError):
                self._process.stdin.write(line)
                self._process.stdin.flush()
            return self._process.stdout.readline().strip()
        finally:
            timer.cancel()


class _Children:
    """The children of one process. Threads that try grammars at the same time each get their own."""

    def __init__(self) -> None:
        self._idle: list[_Child] = []
        self._places = threading.Semaphore(_MAX_CHILDREN)
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def borrow(self) -> Iterator[_Child]:
        """A live child. It is ended unless the block finishes, since it may still be at work."""
        with self._places:
            child = self._take_idle() or _Child()
            try:
                yield child
            except BaseException:
                child.close()
                raise
            with self._lock:
                self._idle.append(child)

    def close(self) -> None:
        while child := self._take_idle():
            child.close()

    def _take_idle(self) -> _Child | None:
        with self._lock:
            while self._idle:
                child = self._idle.pop()
                if child.is_alive():
                    return child
                child.close()
        return None


_children_by_pid: dict[int, _Children] = {}  # A forked process must not use its parent's pipes.


def _children() -> _Children:
    return _children_by_pid.setdefault(os.getpid(), _Children())


atexit.register(lambda: _children().close())


def check_compiles_within_limits(source: str) -> None:
    """Raises ValueError if compiling `source` takes too much time or memory. Other faults pass."""
    try:
        with _children().borrow() as child:
            if not child.survives(source):
                raise ValueError(f"that would take over {_CPU_SECONDS} s or {_MEMORY_BYTES >> 30} GB")
    except OSError as error:
        message = f"Grammars compile with no limit on time or memory, as no child process can run: {error}."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
