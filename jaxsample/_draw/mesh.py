"""Running a function of one row over a batch of logits, however that is sharded."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jaxsample._draw.blocks import block_maxima, read_rows
from jaxsample._draw.manual_axes import vary, varying_axes
from jaxsample._draw.row import Row, first_token
from jaxsample._draw.schedule import Schedule, for_platform
from jaxsample._draw.shard import Shard
from jaxsample._params.errors import ParameterError

Axes = tuple[str, ...]
AxisNames = str | Axes | None

# (row, its index, per_row, shared) to the row's results. `per_row` holds all of the device's rows.
RowFunction = Callable[[Row, jax.Array, Any, Any], Any]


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
    return logits.shape[-1] * _size(mesh, tuple(a for a in as_axes(vocab_axis) if a in mesh.manual_axes))


def map_rows(
    f: RowFunction,
    logits: jax.Array,
    per_row: Any,
    shared: Any = None,
    *,
    vocab_size: int,
    vocab_axis: AxisNames,
    beside: jax.Array | None = None,
    returns_rows: bool = False,
) -> Any:
    """Calls `f` on every row, and stacks its results.

    Args:
        f: The function of one row.
        logits: `[B, ..., V]`. Rows are numbered as if all but the last axis were one.
        per_row: A pytree of `[B, ...]` arrays, which are sharded as the rows are.
        shared: A pytree that every device gets whole.
        vocab_size: Columns from here on are padding.
        vocab_axis: The mesh axes that the columns are sharded over.
        beside: An array like the logits. If it is given, `shared` becomes `(shared, its rows [R, width])`.
        returns_rows: Whether `f` returns an aligned row of logits. Any other result is replicated.
    """
    mesh, width = mesh_of(logits), logits.shape[-1]
    free = tuple(axis for axis in mesh.axis_names if axis not in mesh.manual_axes)
    # Explicit axes are in the logits' type, and need no declaring. A caller's shard_map has split first.
    manual = tuple(axis for axis in as_axes(vocab_axis) if axis not in free)
    vocab_axes = tuple(dict.fromkeys((*manual, *_typed_axes(logits)[-1], *as_axes(vocab_axis))))
    logits, beside = lax.stop_gradient((logits, beside))
    # Under jax.disable_jit, a caller's NumPy arrays arrive as they are.
    logits, beside, per_row, shared = jax.tree.map(jnp.asarray, (logits, beside, per_row, shared))

    def on_device(logits: jax.Array, beside: jax.Array | None, per_row: Any, shared: Any) -> Any:
        shard = Shard(vocab_size, logits.shape[-1], tuple(a for a in vocab_axes if mesh.shape[a] > 1))
        shared = shared if beside is None else (shared, beside.reshape(-1, shard.width))
        table = vary(logits.reshape(-1, shard.width), varying_axes((logits, per_row, shared)))

        indices, surveys = jnp.arange(len(table), dtype=jnp.int32), None
        if shard.is_aligned:  # Every row needs these, so even a CPU finds them for all rows at once.
            maxima = block_maxima(table, shard)
            surveys = maxima, jax.vmap(lambda i, m: first_token(table, i, m, shard))(indices, maxima)

        def run(schedule: Schedule) -> Any:
            def one_row(index: jax.Array, logits: jax.Array | None, survey: Any) -> Any:
                active = jnp.bool_(True)
                if survey is None:
                    logits = read_rows(table, index) if logits is None else logits
                    row = Row.of(shard.align(logits), shard, schedule, active)
                else:
                    maxima, first = survey
                    row = Row(table, index, logits, maxima, first, shard, schedule, active)
                result = f(row, index, per_row, shared)
                return shard.unalign(result) if returns_rows else result

            whole_rows = table if schedule.lockstep else None  # A loop would copy each row.
            return schedule.map(one_row, indices, whole_rows, surveys)

        results = jax.tree.map(lambda x: x.reshape(logits.shape[:-1] + x.shape[1:]), for_platform(run))
        return results if returns_rows else jax.tree.map(lambda x: _agreed(x, vocab_axes), results)

    if _size(mesh, free) == 1 and not set(free) & set(mesh.explicit_axes):
        return on_device(logits, beside, per_row, shared)

    columns = vocab_axes[len(manual) :]
    rows = _row_axes(logits, mesh, tuple(axis for axis in free if axis not in columns))
    row_spec = PartitionSpec(rows or None)
    logits_spec = PartitionSpec(rows or None, *[None] * (logits.ndim - 2), columns or None)
    padding = [(0, 0)] * (logits.ndim - 1) + [(0, -width % _size(mesh, columns))]
    if padding[-1][1]:
        if manual:
            rule = (
                f"is split over {manual} by a shard_map, but not over {columns}. Split it over all of them."
            )
            raise ParameterError("vocab_axis", vocab_axis, rule)
        whole_rows = _reshard((logits, beside), mesh, row_spec)
        logits, beside = jax.tree.map(lambda x: jnp.pad(x, padding), whole_rows)

    def replicated(*args: Any) -> Any:
        results = on_device(*args)
        if returns_rows or not rows:
            return results
        return jax.tree.map(lambda x: lax.all_gather(x, rows, tiled=True), results)

    specs = (logits_spec, logits_spec, row_spec, PartitionSpec())
    args = (logits, beside, per_row, shared)
    results = jax.shard_map(
        replicated,
        mesh=mesh,
        in_specs=specs,
        out_specs=logits_spec if returns_rows else PartitionSpec(),
        axis_names=set(free),
        check_vma=False,
    )(*(_reshard(arg, mesh, spec) for arg, spec in zip(args, specs, strict=True)))
    if returns_rows and padding[-1][1]:
        results = _reshard(results, mesh, row_spec)[..., :width]
    return vary(results, varying_axes(args) - set(() if returns_rows else manual))


def replicate(tree: Any, like: jax.Array) -> Any:
    """Gives every device all of some small arrays, on a mesh whose types would otherwise object."""
    return _reshard(tree, mesh_of(like), PartitionSpec())


def _size(mesh: AbstractMesh, axes: Axes) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def _typed_axes(array: jax.Array) -> list[Axes]:
    """The Explicit axes that each dimension is sharded over."""
    spec = tuple(jax.typeof(array).sharding.spec)
    return [as_axes(entry) for entry in spec + (None,) * (array.ndim - len(spec))]


def _row_axes(logits: jax.Array, mesh: AbstractMesh, candidates: Axes) -> Axes:
    """The axes to spread rows over: those in the logits' type, then Auto ones for as long as rows last.

    Auto shardings cannot be seen, but if the rows are replicated over an axis, to slice them costs nothing.
    """
    axes: Axes = ()
    for axis in (*itertools.chain(*_typed_axes(logits)), *mesh.auto_axes):
        if axis in candidates and len(logits) % _size(mesh, (*axes, axis)) == 0:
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
    return lax.pmax(x, axes) if axes else x
