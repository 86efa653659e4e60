"""A query's kept sets, in the two forms that logits are read in: as a sorted list, and as a mask."""

import jax
import jax.numpy as jnp

from jaxsample._core.tokens import PAD


def as_set(kept_ids: jax.Array) -> jax.Array:
    """Lists of ids `[..., M]` in rising order, with -1 in place of each repeat."""
    return _without_repeats(jnp.sort(kept_ids, axis=-1, stable=False))


def as_set_with_places(kept_ids: jax.Array, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`as_set`, and the place in it of each of `ids` `[..., K]`: `M` for one that it lacks, and -1 for -1."""
    ordered = jnp.sort(kept_ids, axis=-1, stable=False)
    size = ordered.shape[-1]

    def at(places: jax.Array) -> jax.Array:
        return jnp.take_along_axis(ordered, places, axis=-1, mode="clip")

    # A binary search. In JAX 0.10, `jnp.searchsorted` fails in a `shard_map` over only some of the axes.
    # Its first step is a slice, since XLA would spend seconds on folding a gather's constant indices.
    first, *steps = (2**power for power in reversed(range(size.bit_length())))
    places = jnp.where(ordered[..., first - 1 : first] < ids, jnp.int32(first), 0)
    for step in steps:
        places = jnp.where(at(places + (step - 1)) < ids, places + step, places)
    places = jnp.where(at(places) == ids, places, size)
    return _without_repeats(ordered), jnp.where(ids == PAD, PAD, places)


def _without_repeats(ordered: jax.Array) -> jax.Array:
    before = jnp.pad(ordered[..., :-1], [(0, 0)] * (ordered.ndim - 1) + [(1, 0)], constant_values=PAD)
    return jnp.where(ordered == before, PAD, ordered)


def as_mask(kept_ids: jax.Array, width: int) -> jax.Array:
    """Lists of ids `[..., M]` as bool `[..., width]`."""

    def mark(ids: jax.Array) -> jax.Array:
        return jnp.zeros(width, bool).at[ids].set(True, mode="drop", wrap_negative_indices=False)

    return jnp.vectorize(mark, signature="(m)->(v)")(kept_ids)
