"""Running on a CPU the branches that `lax.platform_dependent` has for an accelerator."""

import contextlib
from unittest import mock

import jax
from jax import lax

_pretended = jax.make_user_context(None)  # It is a part of the key of JAX's caches.


@contextlib.contextmanager
def branches_of(platform):
    def choose(*args, **ways):
        return ways.get(platform, ways["default"])(*args)

    with _pretended(platform), mock.patch.object(lax, "platform_dependent", choose):
        yield
