"""Running a test on one implementation of the draw, or on each."""

import jax
import pytest

from jaxsample._kernels import implementations

_REASON = implementations.why_unavailable("native", "cpu")
NATIVE = pytest.param("native", marks=pytest.mark.skipif(bool(_REASON), reason=str(_REASON)))
EACH = [NATIVE, "xla"]

# `with preferred(name):` serves the calls that name no implementation, such as a processor's by itself. It is
# a part of jit's cache key.
preferred = jax.make_user_context(None)
_draw = implementations.draw
implementations.draw = lambda inputs, named: _draw(inputs, named or preferred.value)
