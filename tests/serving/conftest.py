import pytest

from tests.serving import traffic


@pytest.fixture
def quick_compiles():
    """For tests of plumbing: the machine code is not optimized."""
    with traffic.unoptimized():
        yield
