"""The program that `trial.py` runs: it compiles the grammars that it is sent, under limits that end it.

It imports nothing of jaxsample, so that it starts in a moment. It reads a JSON list of grammars a line,
and answers with a list of llguidance's errors if it is still alive.
"""

import contextlib
import faulthandler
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
            with contextlib.suppress(ValueError, OSError):  # It is lower already, or the system has none.
                resource.setrlimit(kind, (limit, limit))


def _serve(cpu_seconds: float, clock_seconds: float) -> None:
    def end_after(seconds: float) -> None:
        """Time on the CPU does not depend on how busy the machine is. 0 cancels."""
        if sys.platform != "win32":
            signal.setitimer(signal.ITIMER_PROF, seconds)

    try:
        threading.stack_size(0)  # The watchdog's thread needs no deep stack.
        import llguidance

        tokenizer, limits = llguidance.LLTokenizer("byte"), llguidance.LLParserLimits(verbose_errors=False)
        print("ready", flush=True)
        for line in sys.stdin.buffer:
            end_after(cpu_seconds)
            faulthandler.dump_traceback_later(clock_seconds, exit=True)  # It needs no signal, and no GIL.
            errors = []
            for source in json.loads(line):
                matcher = llguidance.LLMatcher(tokenizer, source, log_level=0, limits=limits)
                matcher.compute_bitmask()
                errors.append(matcher.get_error())
            faulthandler.cancel_dump_traceback_later()
            end_after(0)
            print(json.dumps(errors), flush=True)
    finally:
        os._exit(0)


if __name__ == "__main__":
    settings = json.loads(sys.argv[1])
    sys.path += settings["path"]
    _set_limits(settings["memory_bytes"])
    threading.stack_size(settings["stack_bytes"])
    thread = threading.Thread(target=_serve, args=(settings["cpu_seconds"], settings["clock_seconds"]))
    thread.start()
    thread.join()
