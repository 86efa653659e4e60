import pytest

from tests.serving import traffic


@pytest.fixture(autouse=True)
def _quick_compiles():
    with traffic.unoptimized():
        yield
