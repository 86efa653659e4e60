"""Running a function of a batch of logits on each device, however the batch is sharded."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jaxsample._draw.manual_axes import vary, varying_axes
from jaxsample._draw.shard import Shard
from jaxsample._params.errors import ParameterError

Axes = tuple[str, ...]
AxisNames = str | Axes | None

T = TypeVar("T")


class Operands(NamedTuple):
    """The arrays of a call, by the way that they are spread over a mesh.

    Attributes:
        logits: `[B, ..., V]`. A device gets its part as `[R, width]`, with all leading axes made one.
        per_row: A pytree of `[B, ...]` arrays, which are sharded as the rows are.
        shared: A pytree that every device gets whole.
        like_logits: A second array that is treated as the logits are, or None.
    """

    logits: jax.Array
    per_row: Any
    shared: Any = None
    like_logits: jax.Array | None = None


def as_axes(names: Any) -> Axes:
    return () if names is None else (names,) if isinstance(names, str) else tuple(names)


def mesh_of(array: jax.Array) -> AbstractMesh:
    """The mesh in use or, outside `jax.set_mesh`, the one that an array lives on. It may be empty."""
    mesh = jax.sharding.get_abstract_mesh()
    return jax.typeof(array).sharding.mesh if mesh.empty else mesh


def full_width(logits: jax.Array, vocab_axis: AxisNames) -> int:
    """The number of columns, counting those that a caller's `shard_map` has given to other devices."""
    mesh = mesh_of(logits)
    for axis in as_axes(vocab_axis):
        if axis not in mesh.axis_names:
            rule = (
                f"is not among the mesh's axes, {mesh.axis_names}. Call within jax.set_mesh, or leave it out."
            )
            raise ParameterError("vocab_axis", vocab_axis, rule)
    return logits.shape[-1] * axis_size(mesh, tuple(a for a in as_axes(vocab_axis) if a in mesh.manual_axes))


def run_sharded(
    f: Callable[[Operands, Shard], T],
    operands: Operands,
    *,
    vocab_size: int,
    vocab_axis: AxisNames,
    returns_logits: bool = False,
) -> T:
    """Calls `f` on each device's part of the operands, and joins the results.

    Args:
        f: Returns a pytree of `[R, ...]` arrays. They come back with the logits' leading axes.
        operands: The call's arrays.
        vocab_size: Columns from here on are padding.
        vocab_axis: The mesh axes that the columns are sharded over.
        returns_logits: Whether `f` returns `[R, width]`, which stays sharded. Any other result is replicated.
    """
    operands = jax.tree.map(jnp.asarray, operands)  # Under jax.disable_jit, NumPy arrays arrive as they are.
    logits = operands.logits
    mesh, width = mesh_of(logits), logits.shape[-1]
    free = tuple(axis for axis in mesh.axis_names if axis not in mesh.manual_axes)
    # Explicit axes are in the logits' type, and need no declaring. A caller's shard_map has split first.
    manual = tuple(axis for axis in as_axes(vocab_axis) if axis not in free)
    vocab_axes = tuple(dict.fromkeys((*manual, *typed_axes(logits)[-1], *as_axes(vocab_axis))))
    columns = vocab_axes[len(manual) :]
    rows = _row_axes(logits, mesh, tuple(axis for axis in free if axis not in columns))
    split_over = tuple(axis for axis in vocab_axes if mesh.shape[axis] > 1)
    repeated_over = tuple(axis for axis in free if axis not in rows + columns and mesh.shape[axis] > 1)

    def on_device(part: Operands) -> T:
        shape, shard = (
            part.logits.shape[:-1],
            Shard(vocab_size, part.logits.shape[-1], split_over, repeated_over),
        )
        part = _map_logits(lambda x: x.reshape(-1, shard.width), vary(part, varying_axes(part)))
        results = jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), f(part, shard))
        return results if returns_logits else jax.tree.map(lambda x: _agreed(x, vocab_axes), results)

    if axis_size(mesh, free) == 1 and not set(free) & set(mesh.explicit_axes):
        return on_device(operands)

    row_spec = PartitionSpec(rows or None)
    logits_spec = PartitionSpec(rows or None, *[None] * (logits.ndim - 2), columns or None)
    if extra_columns := -width % axis_size(mesh, columns):
        if manual:
            rule = (
                f"is split over {manual} by a shard_map, but not over {columns}. Split it over all of them."
            )
            raise ParameterError("vocab_axis", vocab_axis, rule)
        padding = [(0, 0)] * (logits.ndim - 1) + [(0, extra_columns)]
        operands = _map_logits(lambda x: jnp.pad(_reshard(x, mesh, row_spec), padding), operands)

    def on_each_device(part: Operands) -> T:
        results = on_device(part)
        if returns_logits or not rows:
            return results
        return jax.tree.map(lambda x: lax.all_gather(x, rows, tiled=True), results)

    specs = (logits_spec, row_spec, PartitionSpec(), logits_spec)
    results: Any = jax.shard_map(
        on_each_device,
        mesh=mesh,
        in_specs=(Operands(*specs),),  # type: ignore[arg-type]
        out_specs=logits_spec if returns_logits else PartitionSpec(),
        axis_names=set(free),
        check_vma=False,
    )(Operands(*(_reshard(operand, mesh, spec) for operand, spec in zip(operands, specs, strict=True))))
    if returns_logits and extra_columns:
        results = _reshard(results, mesh, row_spec)[..., :width]
    return vary(results, varying_axes(operands) - set(() if returns_logits else manual))


def _map_logits(f: Callable[[jax.Array], jax.Array], operands: Operands) -> Operands:
    return operands._replace(logits=f(operands.logits), like_logits=jax.tree.map(f, operands.like_logits))


def replicate(tree: Any, like: jax.Array) -> Any:
    """Gives every device all of some small arrays, on a mesh whose types would otherwise object."""
    return _reshard(tree, mesh_of(like), PartitionSpec())


def axis_size(mesh: AbstractMesh, axes: Axes) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def typed_axes(array: jax.Array) -> list[Axes]:
    """The Explicit axes that each dimension is sharded over."""
    spec = tuple(jax.typeof(array).sharding.spec)
    return [as_axes(entry) for entry in spec + (None,) * (array.ndim - len(spec))]


def _row_axes(logits: jax.Array, mesh: AbstractMesh, candidates: Axes) -> Axes:
    """The axes to spread rows over: those in the logits' type, then Auto ones for as long as rows last.

    Auto shardings cannot be seen, but if the rows are replicated over an axis, to slice them costs nothing.
    """
    axes: Axes = ()
    for axis in (*itertools.chain(*typed_axes(logits)), *mesh.auto_axes):
        if axis in candidates and len(logits) % axis_size(mesh, (*axes, axis)) == 0:
            axes += (axis,)
    return axes


def _reshard(tree: Any, mesh: AbstractMesh, spec: PartitionSpec) -> Any:
    """`shard_map` moves data over Auto axes by itself, but over Explicit ones it must be asked."""
    if not mesh.explicit_axes:
        return tree
    kinds = dict(zip(mesh.axis_names, mesh.axis_types, strict=True))
    explicit = (tuple(a for a in as_axes(entry) if kinds[a] == AxisType.Explicit) or None for entry in spec)
    sharding = NamedSharding(mesh, PartitionSpec(*explicit))
    return jax.tree.map(lambda leaf: jax.sharding.reshard(leaf, sharding), tree)


def _agreed(x: jax.Array, vocab_axes: Axes) -> jax.Array:
    """Shows a caller's `shard_map` that all shards of the vocabulary have the same result."""
    axes = tuple(axis for axis in vocab_axes if axis in varying_axes(x))
    if not axes:
        return x
    if jnp.issubdtype(x.dtype, jnp.floating):  # Unlike a maximum, a sum has a gradient.
        return lax.psum(jnp.where(lax.axis_index(axes) == 0, x, 0), axes)
    return lax.pmax(x, axes)
