"""Scores on a mesh. Unlike a draw's tokens, they stay sharded as their rows are."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxsample._draw.mesh import Axes, axis_size, full_width, mesh_of, typed_axes
from jaxsample._draw.shard import Shard
from jaxsample._params.errors import ParameterError

T = TypeVar("T")


def on_logits(
    f: Callable[[jax.Array, T, Shard], jax.Array], logits: jax.Array, per_row: T, vocab_axes: Axes
) -> jax.Array:
    """Calls `f`, which maps `[..., V]` to `[...]`. XLA splits its sums and look-ups well by itself."""
    mesh = mesh_of(logits)
    shard = Shard(full_width(logits, vocab_axes), logits.shape[-1], _manual(mesh, vocab_axes))

    def on_device(logits: jax.Array, per_row: T) -> jax.Array:
        return f(logits, per_row, shard)

    if not mesh.explicit_axes:
        return on_device(logits, per_row)
    rows = NamedSharding(mesh, _spec(typed_axes(logits)[:-1]))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(on_device, axes=mesh.explicit_axes, out_sharding=rows)(logits, per_row)


def on_head(
    f: Callable[[jax.Array, jax.Array, T, Shard], jax.Array],
    hidden: jax.Array,
    head: jax.Array,
    per_row: T,
    vocab_axes: Axes,
) -> jax.Array:
    """Calls `f` on each device's rows of `hidden` and columns of `head`, since XLA cannot split its loops."""
    mesh = mesh_of(hidden) if mesh_of(head).empty else mesh_of(head)
    vocab_size, manual = full_width(head, vocab_axes), _manual(mesh, vocab_axes)
    free = tuple(axis for axis in mesh.axis_names if axis not in mesh.manual_axes)
    if axis_size(mesh, free) == 1 and not mesh.explicit_axes:
        return f(hidden, head, per_row, Shard(vocab_size, head.shape[1], manual))

    columns = tuple(dict.fromkeys((*typed_axes(head)[1], *(axis for axis in vocab_axes if axis in free))))
    if extra_columns := -head.shape[1] % axis_size(mesh, columns):
        if manual:
            rule = (
                f"is split over {manual} by a shard_map, but not over {columns}. Split it over all of them."
            )
            raise ParameterError("vocab_axis", vocab_axes, rule)
        head = jnp.pad(reshard(head, mesh, []), [(0, 0), (0, extra_columns)])
    rows = _row_axes(hidden, mesh, columns)

    def on_device(hidden: jax.Array, head: jax.Array, per_row: T) -> jax.Array:
        return f(hidden, head, per_row, Shard(vocab_size, head.shape[1], manual + columns))

    # JAX 0.10 cannot lower the residuals of one `shard_map` inside another, so there none are kept.
    body = jax.checkpoint(on_device) if mesh.manual_axes else on_device
    specs = _spec(rows), _spec([(), columns]), _spec(rows)
    return jax.shard_map(body, mesh=mesh, in_specs=specs, out_specs=_spec(rows), axis_names=set(free))(
        reshard(hidden, mesh, rows), reshard(head, mesh, [(), columns]), reshard(per_row, mesh, rows)
    )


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
