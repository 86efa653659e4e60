"""Trying a grammar in a child process before compiling it here.

A short grammar can make llguidance run for minutes, overflow its stack or ask for gigabytes. None of that can
be caught or interrupted within a process, and llguidance's own limits do not prevent it.
"""

import atexit
import contextlib
import io
import json
import os
import subprocess
import sys
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path

from jaxsample._core.locks import fork_safe_lock
from jaxsample._grammar.limits.deep_stack import STACK_BYTES

_MEMORY_BYTES = 1 << 30
_CPU_SECONDS = 1.5
_CLOCK_SECONDS = 30  # For a system that enforces neither limit.
_MAX_CHILDREN = 4

_pipes_lock = fork_safe_lock()  # A fork must know of every pipe that it inherits.


def _interpreter() -> Path:
    """This installation's Python. In a frozen or embedding program, `sys.executable` is that program."""
    if sys.platform == "win32":
        return Path(sys.base_exec_prefix, "python.exe")
    return Path(sys.base_exec_prefix, "bin", f"python3.{sys.version_info.minor}{sys.abiflags}")


class _Child:
    """A process that tries one grammar after another, until one of them ends it."""

    def __init__(self) -> None:
        settings = {
            "path": [os.path.abspath(entry) for entry in sys.path],
            "memory_bytes": _MEMORY_BYTES,
            "stack_bytes": STACK_BYTES * 3 // 4,  # What fits there then surely fits here.
            "cpu_seconds": _CPU_SECONDS,
            "clock_seconds": _CLOCK_SECONDS,
        }
        program = Path(__file__).with_name("trial_child.py")
        self._process = subprocess.Popen(
            [_interpreter(), "-I", "-S", program, json.dumps(settings)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, line: bytes) -> bytes:
        """The child's answer, which is empty if it has ended."""
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(OSError):
            self._process.stdin.write(line)
            self._process.stdin.flush()
        return self._process.stdout.readline().strip()

    def close(self) -> None:
        self._process.kill()
        with contextlib.suppress(OSError):
            self._process.communicate()

    def disown(self) -> None:
        """In a fork: closes the inherited pipes, without sending what another thread had left in a buffer."""
        for pipe in (self._process.stdin, self._process.stdout):
            assert isinstance(pipe, io.BufferedReader | io.BufferedWriter)
            pipe.raw.close()
        self._process.returncode = 0  # It is not this process's to wait for.


class _Children:
    """The children of one process. Threads that try grammars at the same time each get their own."""

    def __init__(self) -> None:
        self._all: set[_Child] = set()
        self._idle: list[_Child] = []
        self._places = threading.Semaphore(_MAX_CHILDREN)

    def errors_of(self, sources: Sequence[str]) -> list[str]:
        """llguidance's error for each grammar, which is "" for a good one. Empty if the child ends."""
        with self._places:
            child = self._take_idle() or self._start()
            if not (answer := child.ask(json.dumps(sources).encode() + b"\n")).endswith(b"]"):
                self._end(child)
                return []
            self._idle.append(child)
            return json.loads(answer)

    def close(self) -> None:
        while child := self._take_idle():
            self._end(child)

    def leave_to_parent(self) -> None:
        """Starts afresh in a fork."""
        for child in self._all:
            child.disown()
        self._all, self._idle, self._places = set(), [], threading.Semaphore(_MAX_CHILDREN)

    def _take_idle(self) -> _Child | None:
        with contextlib.suppress(IndexError):
            while not (child := self._idle.pop()).is_alive():
                self._end(child)
            return child
        return None

    def _start(self) -> _Child:
        with _pipes_lock:
            child = _Child()
            self._all.add(child)
        if child.ask(b"") != b"ready":
            self._end(child)
            raise ChildProcessError("it did not start")
        return child

    def _end(self, child: _Child) -> None:
        with _pipes_lock:
            child.close()
            self._all.discard(child)


_children = _Children()
atexit.register(_children.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_children.leave_to_parent)


def check_compiles_within_limits(source: str) -> None:
    """Raises ValueError if compiling `source` takes too much time or memory. Other faults pass."""
    try:
        if not _children.errors_of([source]):
            raise ValueError(f"that would take over {_CPU_SECONDS} s or {_MEMORY_BYTES >> 30} GB")
    except OSError as error:
        message = f"Grammars compile with no limit on time or memory, as no child process can run: {error}."
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def errors_of(sources: Sequence[str]) -> list[str]:
    """llguidance's error for each grammar. Empty if they cannot all be tried within the limits."""
    with contextlib.suppress(OSError):
        return _children.errors_of(sources)
    return []
