"""Running a test on one implementation of the draw, or on each."""

import pytest

from jaxsample._draw.implementations import preferred, why_unavailable

__all__ = ["EACH", "NATIVE", "preferred"]

_REASON = why_unavailable("native", "cpu")
NATIVE = pytest.param("native", marks=pytest.mark.skipif(bool(_REASON), reason=str(_REASON)))
EACH = [NATIVE, "xla"]
