"""The thread on which grammars are compiled."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import TypeVar

# llguidance recurses along a chain of rules, at up to 4 KiB a link, so 2,000 chained `$ref`s would overflow
# an ordinary stack. This one holds all that the size limits let through.
STACK_BYTES = 128 << 20

_Result = TypeVar("_Result")


def run_on_deep_stack(work: Callable[[], _Result]) -> _Result:
    """Calls `work` on a new thread with a deep stack, and waits for it.

    Python raises KeyboardInterrupt only on the main thread. So `work` always runs to its end, and leaves its
    locks and child processes in order.
    """
    result: Future[_Result] = Future()
    done: SimpleQueue[None] = SimpleQueue()  # Unlike the future's own wait, this holds no lock meanwhile.

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:  # A panic in Rust is no `Exception`.
            result.set_exception(error)

    def watch() -> None:
        """Python waits for its own threads at exit, and so through this one for the system's."""
        try:
            _run_on_system_thread(run)
        except OSError as error:
            result.set_exception(error)
        finally:
            done.put(None)

    threading.Thread(target=watch).start()
    done.get()
    return result.result(timeout=0)


def _run_on_system_thread(run: Callable[[], None]) -> None:
    """Python has only one stack size, for all the new threads of a process. So we ask the system."""
    entry = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(lambda _argument: run())
    size = ctypes.c_size_t(STACK_BYTES)
    if sys.platform == "win32":
        kernel32, only_reserve, for_ever = ctypes.WinDLL("kernel32"), 0x10000, -1
        kernel32.CreateThread.restype = ctypes.c_void_p
        thread = ctypes.c_void_p(kernel32.CreateThread(None, size, entry, None, only_reserve, None))
        if not thread:
            raise ctypes.WinError()
        kernel32.WaitForSingleObject(thread, for_ever)
        kernel32.CloseHandle(thread)
    else:
        libc, thread = ctypes.CDLL(None), ctypes.c_void_p()
        attributes = (ctypes.c_uint64 * 32)()  # Room for any system's `pthread_attr_t`.
        libc.pthread_attr_init(attributes)
        error = libc.pthread_attr_setstacksize(attributes, size) or libc.pthread_create(
            ctypes.byref(thread), attributes, entry, None
        )
        libc.pthread_attr_destroy(attributes)
        if error:
            raise OSError(error, os.strerror(error))
        libc.pthread_join(thread, None)
