"""Running a job in a process of its own, so that a crash or a hang loses only what that job had left to do.

A TPU serves one process at a time. So each job has ended before the next starts, and the caller must not
start a JAX backend itself.
"""

import dataclasses
import multiprocessing
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar

from jaxsample._core.errors import shorten

T = TypeVar("T")

_LAST_LINES = 5
_SECONDS_TO_EXIT = 10


@dataclasses.dataclass(frozen=True)
class Crash:
    """Why a job did not finish, and the last lines that it printed."""

    cause: str
    last_lines: list[str]


def isolated(job: Callable[[], Iterable[T]], seconds: float | None = None) -> Iterator[T | Crash]:
    """Yields each of a job's results as it comes, and then a `Crash` if the job did not finish in time.

    The job and its results must be picklable, and no result may be None.
    """
    deadline = None if seconds is None else time.monotonic() + seconds
    context = multiprocessing.get_context("spawn")
    results, sender = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder, results:
        log = Path(folder, "log")
        log.touch()
        process = context.Process(target=_run, args=(job, sender, log))
        process.start()
        sender.close()
        try:
            while results.poll(None if deadline is None else max(deadline - time.monotonic(), 0)):
                if (result := results.recv()) is None:
                    process.join(_SECONDS_TO_EXIT)
                    return
                yield result
            cause = f"it was stopped after {seconds:.0f} s"
        except EOFError:
            process.join(_SECONDS_TO_EXIT)
            code = process.exitcode or 0
            cause = f"its process ended with {signal.Signals(-code).name if code < 0 else f'status {code}'}"
        finally:
            process.kill()
            process.join()
        lines = [shorten(line) for line in log.read_text(errors="replace").splitlines() if line.strip()]
        yield Crash(cause, lines[-_LAST_LINES:])


def _run(job: Callable[[], Iterable[object]], results: Connection, log: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # So that Ctrl-C ends a compilation too.
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # A peer in PyTorch needs the GPU's memory too.
    for result in job():
        results.send(result)
    results.send(None)
