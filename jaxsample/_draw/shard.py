"""The part of the vocabulary that one device holds, and the collectives that join the parts."""

import dataclasses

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
        replica_axes: The manual mesh axes along which devices repeat each other's work.
    """

    vocab_size: int
    width: int
    axes: tuple[str, ...] = ()
    replica_axes: tuple[str, ...] = ()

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
    def start(self) -> jax.Array | int:
        """The id of this device's first column."""
        return lax.axis_index(self.axes) * self.width if self.axes else 0

    @property
    def first_block(self) -> jax.Array | int:
        return self.start // BLOCK

    def column_ids(self) -> jax.Array:
        """The ids of this device's columns, `[width]`."""
        return self.start + jnp.arange(self.width, dtype=jnp.int32)

    def aligned_ids(self) -> jax.Array:
        """The ids of an aligned row's columns."""
        return self.first_block * BLOCK + jnp.arange(self.num_blocks * BLOCK, dtype=jnp.int32)

    def mask(self, logits: jax.Array, ids: jax.Array) -> jax.Array:
        """Sets to -inf the logits of ids that are padding or belong to another shard."""
        if self.is_aligned and self.width * self.count == self.vocab_size:
            return logits
        return jnp.where(self.owns(ids), logits, -jnp.inf)

    def owns(self, ids: jax.Array) -> jax.Array:
        """Which ids are neither padding nor another shard's."""
        return (ids >= self.start) & (ids < jnp.minimum(self.start + self.width, self.vocab_size))

    def align(self, logits: jax.Array) -> jax.Array:
        """`[..., width]` to `[..., num_blocks * BLOCK]`."""
        if self.is_aligned:
            return logits
        size = self.num_blocks * BLOCK
        if not self.axes:
            return _pad(logits, 0, size - self.width)
        padded = _pad(logits, BLOCK, size - self.width)
        return lax.dynamic_slice_in_dim(padded, BLOCK - self.start % BLOCK, size, axis=-1)

    def unalign(self, aligned: jax.Array) -> jax.Array:
        """The inverse of `align`."""
        if self.is_aligned:
            return aligned
        return lax.dynamic_slice_in_dim(aligned, self.start % BLOCK, self.width, axis=-1)

    def whole(self, logits: jax.Array) -> jax.Array:
        """Gathers `[R, vocab_size]` from each shard's `[R, width]`."""
        gathered = lax.all_gather(logits, self.axes, axis=1, tiled=True) if self.axes else logits
        return gathered[:, : self.vocab_size]

    def part(self, whole: jax.Array) -> jax.Array:
        """The inverse of `whole`."""
        padded = _pad(whole, 0, self.width * self.count - self.vocab_size)
        return lax.dynamic_slice_in_dim(padded, self.start, self.width, axis=-1) if self.axes else padded

    def gather(self, x: jax.Array) -> jax.Array:
        """`[...]` from each shard to `[count, ...]`, in the order of their ids."""
        return lax.all_gather(x, self.axes) if self.axes else x[None]

    def max(self, x: jax.Array) -> jax.Array:
        return lax.pmax(x, self.axes) if self.axes else x

    def min(self, x: jax.Array) -> jax.Array:
        return lax.pmin(x, self.axes) if self.axes else x

    def sum(self, x: jax.Array) -> jax.Array:
        return lax.psum(x, self.axes) if self.axes else x


def _pad(logits: jax.Array, left: int, right: int) -> jax.Array:
    return jnp.pad(logits, [(0, 0)] * (logits.ndim - 1) + [(left, right)], constant_values=-jnp.inf)
