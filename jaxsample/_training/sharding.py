"""Scores on a mesh. They only sum over the vocabulary, so it stays sharded, and so do the rows."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxsample._core.errors import ParameterError
from jaxsample._core.tokens import PAD
from jaxsample._sampler.mesh import Axes, axes_to_split, axis_size, mesh_of, typed_axes

T = TypeVar("T")
U = TypeVar("U")


@dataclasses.dataclass(frozen=True)
class Shard:
    """The columns of the vocabulary that one device has. An unsharded vocabulary is one shard with no axes.

    Attributes:
        vocab_size: Ids from here on are padding.
        width: How many columns the device has.
        axes: The manual mesh axes that the vocabulary is spread over.
        may_branch: False if XLA may split the columns further, by collectives of its own. Some chips
            deadlock on a collective inside a branch.
    """

    vocab_size: int
    width: int
    axes: Axes
    may_branch: bool = True

    @property
    def start(self) -> jax.Array | int:
        """The id of the device's first column."""
        return lax.axis_index(self.axes) * self.width if self.axes else 0

    @property
    def num_ids(self) -> jax.Array:
        """How many of the device's columns are not padding."""
        return jnp.clip(jnp.int32(self.vocab_size) - self.start, 0, self.width)

    def own(self, ids: jax.Array) -> jax.Array:
        """Ids as the device's columns, with -1 for those that it does not have."""
        start = self.start
        return jnp.where((ids >= start) & (ids < start + self.num_ids), ids - start, PAD)

    def max(self, x: jax.Array) -> jax.Array:
        return lax.pmax(x, self.axes)

    def min(self, x: jax.Array) -> jax.Array:
        return lax.pmin(x, self.axes)

    def sum(self, tree: T) -> T:
        return lax.psum(tree, self.axes)

    def concatenate(self, x: jax.Array) -> jax.Array:
        """Every shard's `[..., n]`, joined. Unlike `all_gather`, a sum is known to be the same on all."""
        own, count = lax.axis_index(self.axes), lax.axis_size(self.axes)
        return self.sum(jnp.concatenate([jnp.where(own == index, x, 0) for index in range(count)], -1))


def on_logits(
    f: Callable[[jax.Array, T, Shard], U], logits: jax.Array, per_row: T, vocab_size: int, vocab_axes: Axes
) -> U:
    """Calls `f`, which sums over the last axis. XLA splits its sums and look-ups well by itself."""
    mesh = mesh_of(logits)
    may_branch = axis_size(mesh, (*mesh.auto_axes, *typed_axes(logits)[-1])) == 1
    shard = Shard(vocab_size, logits.shape[-1], _manual(mesh, vocab_axes), may_branch)

    def on_device(logits: jax.Array, per_row: T) -> U:
        return f(logits, per_row, shard)

    if not mesh.explicit_axes:
        return on_device(logits, per_row)
    rows = NamedSharding(mesh, _spec(typed_axes(logits)[:-1]))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(on_device, axes=mesh.explicit_axes, out_sharding=rows)(logits, per_row)


def on_head(
    f: Callable[[jax.Array, jax.Array, jax.Array | None, T, Shard], U],
    hidden: jax.Array,
    head: jax.Array,
    bias: jax.Array | None,
    per_row: T,
    vocab_size: int,
    vocab_axes: Axes,
) -> U:
    """Calls `f` on each device's rows of `hidden` and columns of `head`, since XLA cannot split its loops."""
    mesh = mesh_of(hidden) if mesh_of(head).empty else mesh_of(head)
    manual = _manual(mesh, vocab_axes)
    free = tuple(axis for axis in mesh.axis_names if axis not in mesh.manual_axes)
    if axis_size(mesh, free) == 1 and not mesh.explicit_axes:
        return f(hidden, head, bias, per_row, Shard(vocab_size, head.shape[1], manual))

    columns = tuple(dict.fromkeys((*typed_axes(head)[1], *(axis for axis in vocab_axes if axis in free))))
    if extra_columns := -head.shape[1] % axis_size(mesh, columns):
        if manual:
            rule = (
                f"is split over {manual} by a shard_map, but not over {columns}. Split it over all of them."
            )
            raise ParameterError("vocab_axis", vocab_axes, rule)
        head = jnp.pad(reshard(head, mesh, []), [(0, 0), (0, extra_columns)])
        bias = None if bias is None else jnp.pad(reshard(bias, mesh, []), (0, extra_columns))
    rows = _row_axes(hidden, mesh, columns)

    def on_device(hidden: jax.Array, head: jax.Array, bias: jax.Array | None, per_row: T) -> U:
        return f(hidden, head, bias, per_row, Shard(vocab_size, head.shape[1], manual + columns))

    # JAX 0.10 cannot lower the residuals of one `shard_map` inside another, so there none are kept.
    body = jax.checkpoint(on_device) if mesh.manual_axes else on_device
    operands, layouts = (hidden, head, bias, per_row), (rows, [(), columns], [columns], rows)
    specs = tuple(map(_spec, layouts))
    on_each_device: Callable[..., U] = jax.shard_map(
        body, mesh=mesh, in_specs=specs, out_specs=_spec(rows), axis_names=axes_to_split(mesh)
    )
    return on_each_device(*(reshard(x, mesh, layout) for x, layout in zip(operands, layouts, strict=True)))


def reshard(tree: T, mesh: AbstractMesh, axes: list[Axes]) -> T:
    """Shards the first dimensions of every leaf over those of these axes that are Explicit."""
    if not mesh.explicit_axes:
        return tree
    spec = _spec([tuple(axis for axis in own if axis in mesh.explicit_axes) for own in axes])
    return jax.tree.map(lambda leaf: jax.sharding.reshard(leaf, NamedSharding(mesh, spec)), tree)


def _row_axes(hidden: jax.Array, mesh: AbstractMesh, columns: Axes) -> list[Axes]:
    """The axes of each leading dimension: those in its type, then any Auto ones that divide it."""
    rows = [tuple(axis for axis in own if axis not in columns) for own in typed_axes(hidden)[:-1]]
    for axis in mesh.auto_axes:
        fitting = [i for i, own in enumerate(rows) if hidden.shape[i] % axis_size(mesh, (*own, axis)) == 0]
        if fitting and axis not in columns:
            rows[fitting[0]] += (axis,)
    return rows


def _manual(mesh: AbstractMesh, axes: Axes) -> Axes:
    return tuple(axis for axis in axes if axis in mesh.manual_axes)


def _spec(axes: list[Axes]) -> PartitionSpec:
    return PartitionSpec(*(own or None for own in axes))
