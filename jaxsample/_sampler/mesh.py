"""Running a function of a batch of logits on each device, however the batch is sharded."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from jaxsample._core.errors import ParameterError
from jaxsample._core.manual_axes import retype, vary, varying_axes
from jaxsample._sampler.exchange import Axes, Exchange

AxisNames = str | Axes | None

T = TypeVar("T")


class Operands(NamedTuple):
    """The arrays of a call, by the way that they are spread over a mesh.

    Attributes:
        logits: `[B, ..., V]`. A device gets some whole rows `[R, W]`, with all leading axes made one.
        per_row: A pytree of `[B, ...]` arrays, which are sharded as the rows are.
        shared: A pytree that every device gets whole.
        like_logits: A second array that is treated as the logits are, or None.
    """

    logits: jax.Array
    per_row: Any
    shared: Any = None
    like_logits: jax.Array | None = None


def as_axes(names: Any) -> Axes:
    if isinstance(names, set | frozenset) and len(names) > 1:
        raise ParameterError("vocab_axis", names, "is a set, which has no order. Pass a tuple of names.")
    return () if names is None else (names,) if isinstance(names, str) else tuple(names)


def mesh_of(array: jax.Array) -> AbstractMesh:
    """The mesh in use or, outside `jax.set_mesh`, the one that an array lives on. It may be empty."""
    mesh = jax.sharding.get_abstract_mesh()
    return jax.typeof(array).sharding.mesh if mesh.empty else mesh


def axes_to_split(mesh: AbstractMesh) -> set[str]:
    """The `axis_names` of a `shard_map` over all that is not manual yet.

    The empty set stands for all axes, and only it leaves out one that an enclosing `vmap` has taken.
    """
    return set(mesh.axis_names) - set(mesh.manual_axes) if mesh.manual_axes else set()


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
    f: Callable[[Operands], T],
    operands: Operands,
    *,
    vocab_axis: AxisNames,
    returns_logits: bool = False,
    has_effects: bool = False,
) -> T:
    """Calls `f` on some whole rows on each device, and joins the results.

    Args:
        f: Returns a pytree of `[R, ...]` arrays. They come back with the logits' leading axes. It may also
            get rows in which every operand is 0, and columns of padding.
        operands: The call's arrays.
        vocab_axis: The mesh axes that the columns are sharded over.
        returns_logits: Whether `f` returns `[R, W]`, which is sharded as the logits were. Any other result is
            replicated.
        has_effects: Whether `f` must see each row only once. If not, devices with the same rows all work.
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
    copies = tuple(axis for axis in free if axis not in rows + columns) if has_effects else ()
    checked = varying_axes(operands) & set(manual)
    varying = varying_axes(operands) - (frozenset() if returns_logits else checked)

    def needed(axes: Axes) -> Axes:
        return tuple(axis for axis in axes if mesh.shape[axis] > 1 or axis in checked)

    num_rows = len(logits) // axis_size(mesh, rows)
    exchange = Exchange(num_rows, needed(rows), needed(copies), needed(vocab_axes), checked)

    def on_device(exchange: Exchange, part: Operands) -> T:
        if not logits.size:
            shape = (num_rows if returns_logits else len(logits), *logits.shape[1:-1])
            return _without_rows(f, part, axis_size(mesh, vocab_axes), shape, returns_logits)
        part = _map_logits(exchange.whole_rows, part)._replace(per_row=exchange.own_rows(part.per_row))
        results = _on_flat_rows(f, part)
        return exchange.shards(results) if returns_logits else exchange.gathered(results)  # type: ignore[arg-type,return-value]

    if axis_size(mesh, free) == 1 and not set(free) & set(mesh.explicit_axes):
        return vary(on_device(exchange, operands), varying)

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

    # A caller's shard_map may check types. Ours does not, and would drop them from values and gradients.
    operands = retype(vary(operands, varying_axes(operands)), frozenset())
    specs = (logits_spec, row_spec, PartitionSpec(), logits_spec)
    results: Any = jax.shard_map(
        functools.partial(on_device, dataclasses.replace(exchange, checked_axes=frozenset())),
        mesh=mesh,
        in_specs=(Operands(*specs),),  # type: ignore[arg-type]
        out_specs=logits_spec if returns_logits else PartitionSpec(),
        axis_names=axes_to_split(mesh),
        check_vma=False,
    )(Operands(*(_reshard(operand, mesh, spec) for operand, spec in zip(operands, specs, strict=True))))
    if returns_logits and extra_columns:
        results = _reshard(results, mesh, row_spec)[..., :width]
    return retype(results, varying, 1 if returns_logits else axis_size(mesh, tuple(checked)))


def _on_flat_rows(f: Callable[[Operands], T], part: Operands) -> T:
    *shape, width = part.logits.shape
    results = f(_map_logits(lambda x: x.reshape(-1, width), vary(part, varying_axes(part))))
    return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), results)


def _without_rows(
    f: Callable[[Operands], T], part: Operands, num_shards: int, shape: tuple[int, ...], returns_logits: bool
) -> T:
    """The results for an empty batch of some `shape`. Their types come from a trace of one with a row."""
    empty = [axis for axis, size in enumerate(part.logits.shape) if size == 0]

    def grown(x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, int(axis in empty)) for axis in range(x.ndim)])

    def on_one_row() -> T:
        one = jax.tree.map(grown, part._replace(shared=None))._replace(shared=part.shared)
        return _on_flat_rows(f, _map_logits(lambda x: jnp.repeat(x, num_shards, axis=-1), one))

    def nothing(like: jax.ShapeDtypeStruct) -> jax.Array:
        return jnp.zeros(shape + (part.logits if returns_logits else like).shape[len(shape) :], like.dtype)

    return jax.tree.map(nothing, jax.eval_shape(on_one_row))


def _map_logits(f: Callable[[jax.Array], jax.Array], operands: Operands) -> Operands:
    return operands._replace(logits=f(operands.logits), like_logits=jax.tree.map(f, operands.like_logits))


def replicate(tree: Any, like: jax.Array) -> Any:
    """Gives every device all of some small arrays, on a mesh whose types would otherwise object."""
    return _reshard(tree, mesh_of(like), PartitionSpec())


def keep_replicated(tree: T, like: jax.Array) -> T:
    """For small arrays on Auto axes. XLA would shard them as the rows are, and gather them for each use."""
    mesh = mesh_of(like)
    if axis_size(mesh, mesh.auto_axes) == 1:
        return tree
    return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec()))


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
