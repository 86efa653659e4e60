"""Starting a kernel with one program for each row: through Mosaic GPU, or in an interpreter."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsample._core.arithmetic import from_bits, in_kernel, to_bits
from jaxsample._kernels.depth import BLOCK
from jaxsample._kernels.pallas.row import WARPS, Layouts, Ref

Inputs = TypeVar("Inputs")
Outputs = TypeVar("Outputs")
Scratch = TypeVar("Scratch")

# Inside `with interpreter(name):` the kernel runs on CPU, for tests. It is a part of jit's cache key.
# - "plain" turns the body into XLA operations, and is quick.
# - "mosaic_gpu" simulates a GPU's memory, and fails on a read out of bounds. It needs jax 0.11, and its
#   callbacks work only when `draw` of this package is called directly.
interpreter = jax.make_user_context(None)

_WARP_SIZE = 32


def launch(
    body: Callable[[Inputs, Outputs, Scratch, Layouts], None],
    inputs: Inputs,
    outputs: Outputs,
    scratch: Scratch,
) -> Outputs:
    """Runs `body` on each row. `outputs` and `scratch` hold shapes and dtypes.

    The body gets a scalar for each input of one axis, and a reference to its own row of all else. Those
    scalars travel in one int32 table, since XLA would start a kernel of its own to convert each bool.
    """
    leaves, tree = jax.tree.flatten(inputs)
    table = jnp.stack([_as_int32(leaf) for leaf in leaves if leaf.ndim == 1], 1)

    def unpack(refs: list[Ref], outputs: Outputs, scratch: Scratch, layouts: Layouts) -> None:
        columns, others = itertools.count(), iter(refs[1:])
        own = [_from_int32(refs[0][next(columns)], x.dtype) if x.ndim == 1 else next(others) for x in leaves]
        body(jax.tree.unflatten(tree, own), outputs, scratch, layouts)

    return launch_on_references(unpack, [table, *(x for x in leaves if x.ndim > 1)], outputs, scratch)


def _as_int32(x: jax.Array) -> jax.Array:
    return to_bits(x) if x.dtype == np.float32 else x.astype(np.int32)


def _from_int32(x: jax.Array, dtype: np.dtype) -> jax.Array:
    if dtype == np.float32:
        return from_bits(x)
    return x != 0 if dtype == np.bool_ else x


def launch_on_references(
    body: Callable[[Inputs, Outputs, Scratch, Layouts], None],
    inputs: Inputs,
    outputs: Outputs,
    scratch: Scratch,
) -> Outputs:
    """The same, with a reference for every input."""
    # Pallas takes a while to import, and only a call that uses the kernel should pay for that.
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    arrays, input_tree = jax.tree.flatten(inputs)
    output_types, output_tree = jax.tree.flatten(outputs)
    scratch_types, scratch_tree = jax.tree.flatten(scratch)
    grid, num_arrays = (len(arrays[0]),), len(arrays) + len(output_types)

    def run(row: jax.Array, refs: Sequence[Ref], layouts: Layouts) -> None:
        own = [ref.at[row] for ref in refs[:num_arrays]]
        own_inputs, own_outputs = (
            jax.tree.unflatten(input_tree, own[: len(arrays)]),
            jax.tree.unflatten(output_tree, own[len(arrays) :]),
        )
        with in_kernel(True):
            body(own_inputs, own_outputs, jax.tree.unflatten(scratch_tree, refs[num_arrays:]), layouts)

    if interpreter.value == "plain":
        kernel = pl.pallas_call(
            lambda *refs: run(pl.program_id(0), refs, _NoLayouts()),
            out_shape=output_types,
            grid=grid,
            scratch_shapes=[pl.ANY(each.shape, each.dtype) for each in scratch_types],
            interpret=True,
        )
    else:
        is_simulated = interpreter.value == "mosaic_gpu"
        layouts = _NoLayouts() if is_simulated else _WarpLayouts(plgpu)

        def draw(*refs: Ref) -> None:
            run(lax.axis_index("row"), refs, layouts)

        kernel = plgpu.kernel(
            draw,
            out_type=output_types,
            scratch_types=[plgpu.SMEM(each.shape, each.dtype) for each in scratch_types],
            grid=grid,
            grid_names=("row",),
            # Only `exp2` is approximated, and no token depends on its last bits.
            compiler_params=plgpu.CompilerParams(
                approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane
            ),
            interpret=plgpu.InterpretGPUParams() if is_simulated else None,  # type: ignore[attr-defined]
        )
    return jax.tree.unflatten(output_tree, kernel(*arrays))


class _NoLayouts:
    def assign(self, x: jax.Array) -> jax.Array:
        return x

    def load(self, ref: Ref, shape: tuple[int, ...]) -> jax.Array:
        return ref[...].reshape(shape)

    def load_column(self, ref: Ref) -> jax.Array:
        return lax.broadcast_in_dim(ref[...], (*ref.shape, BLOCK), (0,))


class _WarpLayouts:
    """Each block of a tile lies in one warp, and a flat array is spread over all threads.

    Neighbouring threads load neighbouring elements, one each, so a row may start at any address.
    """

    def __init__(self, plgpu: Any) -> None:
        self._plgpu = plgpu
        tiling = plgpu.Tiling(((WARPS, _WARP_SIZE), (1,)))
        self._tile = plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)

    def assign(self, x: jax.Array) -> jax.Array:
        return self._plgpu.layout_cast(x, self._layout(x.shape))

    def load(self, ref: Ref, shape: tuple[int, ...]) -> jax.Array:
        return self._load(ref.reshape(shape), self._layout(shape))

    def load_column(self, ref: Ref) -> jax.Array:
        column = self._load(ref, self._tile.reduce(1))
        return self.assign(lax.broadcast_in_dim(column, (*ref.shape, BLOCK), (0,)))

    def _layout(self, shape: tuple[int, ...]) -> Any:
        return self._tile if len(shape) == 2 else self._plgpu.Layout.WG_STRIDED(shape, vec_size=1)

    def _load(self, ref: Ref, layout: Any) -> jax.Array:
        index = [()] if jax.__version_info__ < (0, 11) else []
        return self._plgpu.load(ref, *index, layout=layout, optimized=False)
