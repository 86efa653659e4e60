"""`python -m jaxsample`, which is also installed as `jaxsample`."""

import contextlib
import os
import signal
import sys

from jaxsample._cli.run import run
from jaxsample._cli.terminal import say

_FAILED = 1
_CLOSED_PIPE = 141  # What a shell reports for SIGPIPE.


def main() -> int:
    """Runs the command line, and returns its exit status."""
    # Python's own handler would wait for a compilation or a download, and then print a traceback.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if sys.stdout is None:
        say("standard output is closed, so there is nowhere to write the result.")
        return _FAILED
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        try:
            return run(sys.argv[1:])
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        status = _CLOSED_PIPE
    except OSError as error:  # Such as a full disk.
        status = _FAILED
        with contextlib.suppress(OSError):  # Standard error may be on the same disk.
            say(f"{error.filename or 'cannot write the output'}: {error.strerror or error}.")
    for descriptor in (1, 2):  # Python flushes both once more at exit, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    return status


if __name__ == "__main__":
    sys.exit(main())
