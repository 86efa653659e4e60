"""Finding a row's first tokens without sorting it. The first `n` tokens lie in the `n` best groups of ids."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxsample._core.branching import take
from jaxsample._kernels.depth import BLOCK
from jaxsample._kernels.rules.tokens import Token

_GROUP = 16  # Two selections among few tokens are quicker than one among many.


def first_tokens(maxima: jax.Array, read: Callable[[jax.Array], Token], count: int) -> Token:
    """The first tokens `[count]`, from the blocks' maxima and a function that reads some blocks."""

    def narrow(choose: Callable[[Token, int], jax.Array]) -> Token:
        blocks = jnp.arange(len(maxima), dtype=jnp.int32)
        tokens = read(choose(Token(maxima, blocks), count) if count < len(blocks) else blocks)
        if _GROUP < count < min(count, len(blocks)) * BLOCK // _GROUP:
            groups = jax.tree.map(lambda x: x.reshape(-1, _GROUP), tokens)
            tokens = take(groups, choose(Token(groups.logit.max(-1), groups.id[:, 0]), count))
        return jax.tree.map(jnp.ravel, tokens)

    def by_top_k() -> Token:
        # It puts the earlier of two equal values first, so the groups are kept in the order of their ids.
        tokens = narrow(lambda groups, count: jnp.sort(top_k(groups.logit, count)[1]))
        logits, places = top_k(tokens.logit, count)
        return Token(logits, take(tokens.id, places))

    def by_sorts() -> Token:  # A GPU makes a sort of `top_k` anyway, and a sort can compare the ids as well.
        def choose(groups: Token, count: int) -> jax.Array:
            places = jnp.arange(len(groups.id), dtype=jnp.int32)
            return lax.sort((-groups.logit, groups.id, places), num_keys=2, is_stable=False)[2][:count]

        tokens = narrow(choose)
        negated, ids = lax.sort((-tokens.logit, tokens.id), num_keys=2, is_stable=False)
        return Token(-negated[:count], ids[:count])

    return lax.platform_dependent(cuda=by_sorts, default=by_top_k)


def top_k(x: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """`lax.top_k`. The barrier keeps a slice of its result from turning it into a full sort."""
    values, places = lax.top_k(x, count)
    # One barrier around both crashes XLA's compiler when the program is sharded.
    return lax.optimization_barrier(values), lax.optimization_barrier(places)
