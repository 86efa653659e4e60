"""The part of the vocabulary that one device holds, and the collectives that join the parts."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

BLOCK = 128
NO_ID = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Shard:
    """Maps a device's columns to token ids. An unsharded vocabulary is one shard with no axes.

    A row is worked on *aligned*: shifted and padded with -inf, so that it consists of whole blocks.

    Attributes:
        vocab_size: Ids from here on are padding.
        width: How many columns of the logits this device has.
        axes: The manual mesh axes that the vocabulary is spread over.
    """

    vocab_size: int
    width: int
    axes: tuple[str, ...] = ()

    @property
    def count(self) -> int:
        """The number of shards."""
        return lax.axis_size(self.axes) if self.axes else 1

    @property
    def is_aligned(self) -> bool:
        return self.width % BLOCK == 0

    @property
    def num_blocks(self) -> int:
        shift = 0 if self.is_aligned or not self.axes else BLOCK - 1
        return -(-(self.width + shift) // BLOCK)

    @property
    def start(self) -> Any:
        """The id of this device's first column."""
        return lax.axis_index(self.axes) * self.width if self.axes else 0

    @property
    def first_block(self) -> Any:
        return self.start // BLOCK

    def ids(self, size: int) -> jax.Array:
        """The ids of the first `size` columns of an aligned row."""
        return self.first_block * BLOCK + jnp.arange(size, dtype=jnp.int32)

    def columns(self, ids: jax.Array) -> jax.Array:
        """Where ids lie in an aligned row. Padding, and ids of other shards, lie past its end."""
        columns = ids - self.first_block * BLOCK
        return jnp.where(columns < 0, NO_ID, columns)

    def mask(self, logits: jax.Array, ids: jax.Array) -> jax.Array:
        """Sets to -inf the logits of ids that are padding or belong to another shard."""
        if self.is_aligned and self.width * self.count == self.vocab_size:
            return logits
        return jnp.where(self.owns(ids), logits, -jnp.inf)

    def owns(self, ids: jax.Array) -> jax.Array:
        """Which ids are neither padding nor another shard's."""
        return (ids >= self.start) & (ids < jnp.minimum(self.start + self.width, self.vocab_size))

    def align(self, logits: jax.Array) -> jax.Array:
        """`[width]` to `[num_blocks * BLOCK]`."""
        if self.is_aligned:
            return logits
        size = self.num_blocks * BLOCK
        if not self.axes:
            return jnp.pad(logits, (0, size - self.width), constant_values=-jnp.inf)
        padded = jnp.pad(logits, (BLOCK, size - self.width), constant_values=-jnp.inf)
        return lax.dynamic_slice_in_dim(padded, BLOCK - self.start % BLOCK, size)

    def unalign(self, aligned: jax.Array) -> jax.Array:
        """The inverse of `align`."""
        return (
            aligned if self.is_aligned else lax.dynamic_slice_in_dim(aligned, self.start % BLOCK, self.width)
        )

    def whole(self, aligned: jax.Array) -> jax.Array:
        """Gathers the row `[vocab_size]` from all shards."""
        return self.gather(self.unalign(aligned)).reshape(-1)[: self.vocab_size]

    def part(self, whole: jax.Array) -> jax.Array:
        """The inverse of `whole`."""
        padded = jnp.pad(whole, (0, self.width * self.count - self.vocab_size), constant_values=-jnp.inf)
        return self.align(lax.dynamic_slice_in_dim(padded, self.start, self.width))

    def gather(self, x: jax.Array) -> jax.Array:
        """`[...]` from each shard to `[count, ...]`, in the order of their ids."""
        return lax.all_gather(x, self.axes) if self.axes else x[None]

    def max(self, x: jax.Array) -> jax.Array:
        return lax.pmax(x, self.axes) if self.axes else x

    def min(self, x: jax.Array) -> jax.Array:
        return lax.pmin(x, self.axes) if self.axes else x

    def sum(self, x: jax.Array) -> jax.Array:
        return lax.psum(x, self.axes) if self.axes else x
