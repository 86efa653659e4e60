"""Locks that a forked process can use."""

import os
import threading


def fork_safe_lock() -> "threading.RLock":
    """A lock for a module's own state. `os.fork` waits for it, so no child finds that state half changed.

    Whoever holds one must not wait for another, or a fork could hold the second and wait for the first.
    """
    lock = threading.RLock()  # A debugger's interrupt can skip the release at the end of a `with`.
    if hasattr(os, "register_at_fork"):  # Windows cannot fork.
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock
