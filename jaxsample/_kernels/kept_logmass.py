"""`Stats.kept_logmass` in plain JAX, for a caller that has the kept set as a mask."""

import jax
import jax.numpy as jnp

from jaxsample._core.arithmetic import widen


@jax.named_scope("logprobs")
def kept_logmass(given: jax.Array, kept: jax.Array, temperature: jax.Array) -> jax.Array:
    """The log of the probability `[...]` that logits `[..., V]`, with no padding, put on the kept ids."""
    given = widen(given)

    def top_and_log_total(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
        top = logits.max(-1)
        return top, jnp.log(jnp.exp((logits - top[..., None]) / temperature[..., None]).sum(-1))

    # Each sum starts from its own greatest logit, since a mask can leave only very unlikely tokens.
    top, log_total = top_and_log_total(given)
    kept_top, kept_log_total = top_and_log_total(jnp.where(kept, given, -jnp.inf))
    logmass = (kept_top - top) / temperature + (kept_log_total - log_total)
    return jnp.where(kept_top > -jnp.inf, jnp.minimum(logmass, 0), -jnp.inf)
