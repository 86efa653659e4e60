"""Finding a row's first tokens without sorting it. The first `n` tokens lie in the `n` best groups of ids."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxsample._core.branching import take
from jaxsample._kernels.depth import BLOCK
from jaxsample._kernels.rules.tokens import Token

_GROUP = 16  # Two selections among few tokens are quicker than one among many.
_MOST_FOR_GPU_TOP_K = 16  # For more, a GPU sorts in any case.


def first_tokens(maxima: jax.Array, read: Callable[[jax.Array, int], Token], count: int) -> Token:
    """The first tokens `[count]`, from the blocks' maxima and a function that reads groups of some size."""
    has_groups = _GROUP < count < min(count, len(maxima)) * BLOCK // _GROUP

    def by_top_k() -> Token:
        def best(maxima: jax.Array) -> jax.Array:
            # `top_k` puts the earlier of two equal values first, so groups stay in the order of their ids.
            return jnp.sort(top_k(maxima, count)[1])

        tokens = read(best(maxima) if count < len(maxima) else _places(maxima), BLOCK)
        if has_groups:
            groups = jax.tree.map(lambda x: x.reshape(-1, _GROUP), tokens)
            tokens = take(groups, best(groups.logit.max(-1)))
        logits, places = top_k(tokens.logit.ravel(), count)
        return Token(logits, take(tokens.id.ravel(), places))

    def by_sorts() -> Token:  # A GPU makes a sort of `top_k` anyway, and a sort can compare the ids as well.
        def best(logits: jax.Array, ids: jax.Array) -> Token:
            negated, ids = lax.sort((-logits.ravel(), ids.ravel()), num_keys=2, is_stable=False)
            return Token(-negated[:count], ids[:count])

        tokens = read(best(maxima, _places(maxima)).id if count < len(maxima) else _places(maxima), BLOCK)
        if has_groups:
            logits, ids = (x.reshape(-1, _GROUP) for x in tokens)
            tokens = read(best(logits.max(-1), lax.div(ids[:, 0], jnp.int32(_GROUP))).id, _GROUP)
        return best(*tokens)

    return lax.platform_dependent(cuda=by_sorts, default=by_top_k)


def _places(x: jax.Array) -> jax.Array:
    return jnp.arange(len(x), dtype=jnp.int32)


def top_k(x: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """`lax.top_k`. The barrier keeps a slice of its result from turning it into a full sort."""
    values, places = lax.top_k(x, count)

    def behind_barriers() -> tuple[jax.Array, jax.Array]:
        # One barrier around both crashes XLA's compiler when the program is sharded.
        return lax.optimization_barrier(values), lax.optimization_barrier(places)

    if count <= _MOST_FOR_GPU_TOP_K:
        return behind_barriers()
    return lax.platform_dependent(cuda=lambda: (values, places), default=behind_barriers)
