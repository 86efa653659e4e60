import pytest

from jaxsample._draw import schedule
from tests.serving import traffic


@pytest.fixture
def quick_compiles():
    """For tests of plumbing: only the CPU's schedule is traced, and its machine code is not optimized."""
    with schedule.forced(schedule.CPU), traffic.unoptimized():
        yield
