"""The program that `trial.py` runs: it compiles the grammars that it is sent, under limits that end it.

It imports nothing of jaxsample, so that it starts in a moment. It reads one JSON string a line, and answers
each with a line if it is still alive.
"""

import contextlib
import json
import os
import signal
import sys
import threading


def _set_limits(memory_bytes: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, whose exit closes our input.
    if sys.platform != "win32":
        import resource

        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        for kind, limit in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, memory_bytes)):
            with contextlib.suppress(
                ValueError, OSError
            ):  # The limit is lower already, or the system has none.
                resource.setrlimit(kind, (limit, limit))


def _end_after(cpu_seconds: float) -> None:
    """Time on the CPU, unlike time on the clock, does not depend on how busy the machine is. 0 cancels."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)


def _serve(cpu_seconds: float) -> None:
    try:
        import llguidance

        tokenizer, limits = llguidance.LLTokenizer("byte"), llguidance.LLParserLimits(verbose_errors=False)
        print("ready", flush=True)
        for line in sys.stdin.buffer:
            _end_after(cpu_seconds)
            llguidance.LLMatcher(tokenizer, json.loads(line), log_level=0, limits=limits).compute_bitmask()
            _end_after(0)
            print("compiled", flush=True)
    finally:
        os._exit(0)


if __name__ == "__main__":
    settings = json.loads(sys.argv[1])
    sys.path += settings["path"]
    _set_limits(settings["memory_bytes"])
    threading.stack_size(settings["stack_bytes"])
    thread = threading.Thread(target=_serve, args=(settings["cpu_seconds"],))
    thread.start()
    thread.join()
