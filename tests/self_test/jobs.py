"""Jobs that go wrong. They are in a module of their own, so that another process can import them."""

import os
import resource
import time

from jaxsample._self_test.checks import Check
from jaxsample._self_test.speed import Time


def aborts():
    yield Check("before the abort", None)
    yield Time("greedy", 8, 3e-5, 1e-5)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.write(2, b"Check failed: no such layout\n")
    os.abort()


def raises():
    raise TypeError("an unexpected keyword")


def hangs():
    time.sleep(3600)


def works():
    yield Check("after the others", None)
    yield Time("greedy", 1, 1.234e-3, 2e-3)
