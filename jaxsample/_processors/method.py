"""What the decoding methods of docs/methods-spec.md have in common.

As a request's field, a method only hands its settings to the draw. As a processor, it cuts a copy of the row.
"""

import abc
from typing import TypeVar

import jax

from jaxsample._features.context import Context
from jaxsample._features.feature import Feature
from jaxsample._processors.built_in import BuiltInProcessor
from jaxsample._processors.filters import keep

T = TypeVar("T")


class Method(BuiltInProcessor):
    """A processor whose work the draw can do."""

    @abc.abstractmethod
    def settings(self, context: Context) -> dict[str, jax.Array]:
        """What it asks of the draw at this step: float32 `[R]` for some of the names in `METHODS_OFF`."""

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        return keep(logits, context, **self.settings(context))


class MethodFeature(Feature[T]):
    """A feature that a pin has only if it names it."""

    in_full_pin = False
