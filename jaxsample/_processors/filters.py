"""The temperature and the filters as processors, for an order of your own. The draw applies a request's."""

import jax
import jax.numpy as jnp

from jaxsample._draw import implementations
from jaxsample._draw.arithmetic import reciprocal
from jaxsample._draw.edits import EditedLogits
from jaxsample._draw.filters import HUGE, METHODS_OFF, TINY, Filters
from jaxsample._draw.seam import DrawInputs, Randomness
from jaxsample._draw.status import Status, fail
from jaxsample._draw.xla.edits import scale
from jaxsample._features.context import Context, Values
from jaxsample._processors.built_in import BuiltInProcessor, with_gradient_of
from jaxsample._pytrees import pytree_dataclass


def keep(logits: jax.Array, context: Context, **settings: jax.Array) -> jax.Array:
    """The logits that a filter keeps. A bad row passes unchanged, and a bad setting makes the row NaN."""
    vocab_size = context.shard.vocab_size
    methods = {name: settings.pop(name) for name in METHODS_OFF if name in settings}
    filters = Filters.of(vocab_size, jnp.ones(len(logits), jnp.float32), **settings, max_kept=None)
    filters = filters.with_methods(methods)
    status = fail(jnp.int32(Status.OK), ~(context.used & filters.is_valid), Status.INACTIVE)
    inputs = DrawInputs(EditedLogits(logits), status, filters, Randomness(), vocab_size, with_kept=True)
    drawn = implementations.draw(inputs, context.shard, context.implementation)
    assert drawn.kept is not None
    kept = jnp.where(drawn.kept | (drawn.status != 0)[:, None], logits, -jnp.inf)
    return jnp.where(filters.is_valid[:, None], kept, jnp.nan)


@pytree_dataclass
class Temperature(BuiltInProcessor):
    """Divides the logits by a scalar `temperature`. 0 keeps the first token alone, unscaled.

    Examples:
        >>> [round(x, 3) for x in Temperature(0.5)(None, None, jnp.array([1.0, 3.0])).tolist()]
        [2.0, 6.0]
    """

    temperature: Values

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        temperature = context.scalars(self.temperature)
        is_greedy = temperature < TINY
        first = keep(logits, context.only_if(is_greedy), top_k=jnp.ones(len(logits), jnp.int32))
        factor = reciprocal(jnp.where(is_greedy, 1, temperature))[:, None]
        # A guarded product changes some logits even if its factor is 1, but its gradient is right there too.
        scaled = scale(logits, factor)
        scaled = jnp.where(temperature[:, None] == 1, with_gradient_of(scaled, logits), scaled)
        return jnp.where(is_greedy[:, None], first, jnp.where(temperature[:, None] <= HUGE, scaled, jnp.nan))


@pytree_dataclass
class MinP(BuiltInProcessor):
    """Masks the tokens that are less than a scalar `min_p` times as likely as the first. 0 turns it off.

    Examples:
        >>> MinP(0.5)(None, None, jnp.array([2.0, 1.5, 1.0])).tolist()
        [2.0, 1.5, -inf]
    """

    min_p: Values

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        return keep(logits, context, min_p=context.scalars(self.min_p).clip(max=1))


@pytree_dataclass
class TopK(BuiltInProcessor):
    """Keeps exactly a scalar `top_k` of tokens, the lower id first among ties. 0 turns it off.

    Examples:
        >>> TopK(2)(None, None, jnp.array([1.0, 2.0, 1.0])).tolist()
        [1.0, 2.0, -inf]
    """

    top_k: Values

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        return keep(logits, context, top_k=context.scalars(self.top_k, jnp.int32))


@pytree_dataclass
class TopP(BuiltInProcessor):
    """Keeps the fewest first tokens that have a scalar share `top_p` of the mass. 1 turns it off.

    Examples:
        >>> TopP(0.5)(None, None, jnp.zeros(4)).tolist()
        [0.0, 0.0, -inf, -inf]
    """

    top_p: Values

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        return keep(logits, context, top_p=context.scalars(self.top_p))
