"""Choosing the implementation of the draw.

The choice depends on the platform, which is known only when a program is lowered. So a draw is traced as one
primitive, whose lowering rule traces the chosen implementation and no other.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxsample._core.errors import ParameterError
from jaxsample._core.id_lists import IdLists, Segment
from jaxsample._core.manual_axes import vary_like
from jaxsample._kernels import native, pallas, xla
from jaxsample._kernels.interface import DrawInputs, DrawOutputs, output_types
from jaxsample._kernels.xla import repetition
from jaxsample._params.config import Implementation

# All three are imported with jaxsample. Later would be too late for a serialized executable, which needs the
# native kernel's handler, and Pallas's `interpreter` would change the cache key of every jitted function.
_DRAWS: dict[Implementation, Callable[[DrawInputs], DrawOutputs]] = {
    "xla": xla.draw,
    "native": native.draw,
    "pallas": pallas.draw,
}
NAMES = tuple(_DRAWS)
_KERNEL_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)


def why_unavailable(name: Implementation, platform: str) -> str | None:
    """Why an implementation cannot run on a platform, or None if it can."""
    if name == "xla":
        return None
    if name == "pallas":
        return pallas.why_unavailable(platform)
    return native.why_unavailable() if platform == "cpu" else f"it runs on CPU, not on {platform}"


def default_for(platform: str) -> Implementation:
    """The fastest implementation that has really been run on a platform."""
    return "xla" if why_unavailable("native", platform) else "native"


def draw(inputs: DrawInputs, implementation: Implementation | None) -> DrawOutputs:
    """Draws from whole rows, with the named implementation or the default. Its outputs have no gradient."""
    inputs = lax.stop_gradient(vary_like(inputs, inputs))
    if implementation == "xla":
        return xla.draw(inputs)
    if (values := inputs.logits.values).dtype not in _KERNEL_DTYPES:
        logits = dataclasses.replace(inputs.logits, values=values.astype(jnp.float32))
        inputs = dataclasses.replace(inputs, logits=logits)
    return _bind(inputs, implementation)


def ends_in_copies(
    ids: IdLists,
    min_size: jax.Array,
    max_size: jax.Array,
    copies: jax.Array,
    implementation: Implementation | None,
) -> jax.Array:
    """The search of `repetition_detection`. Where Pallas cannot run, it is the draw that says why."""
    has_kernel = implementation == "pallas" and not why_unavailable("pallas", "cuda")
    module = pallas if has_kernel else repetition
    return module.ends_in_copies(ids, min_size, max_size, copies)


def _refusal(name: Implementation | None, reason: str) -> ParameterError:
    return ParameterError("implementation", name, f"cannot be used: {reason.rstrip('.')}. Leave it out.")


def _bind(inputs: DrawInputs, implementation: Implementation | None) -> DrawOutputs:
    leaves, tree = jax.tree.flatten(inputs)
    outputs = _draw_p.bind(*leaves, tree=tree, implementation=implementation)
    return jax.tree.unflatten(jax.tree.structure(output_types(inputs)), outputs)


def _on_leaves(f: Callable[[DrawInputs], DrawOutputs], tree: Any) -> Callable[..., list[jax.Array]]:
    return lambda *leaves: jax.tree.leaves(f(jax.tree.unflatten(tree, leaves)))


_draw_p = Primitive("draw")
_draw_p.multiple_results = True


@_draw_p.def_abstract_eval
def _abstract_eval(*leaves: Any, tree: Any, implementation: Implementation | None) -> list[Any]:
    inputs = jax.tree.unflatten(tree, leaves)
    like = inputs.status  # It says which mesh the outputs are on, and over which axes they vary.
    return [
        like.update(
            shape=x.shape, dtype=x.dtype, weak_type=False, sharding=like.sharding.update(spec=jax.P())
        )
        for x in jax.tree.leaves(output_types(inputs))
    ]


@_draw_p.def_impl
def _run_eagerly(*leaves: jax.Array, **parameters: Any) -> list[jax.Array]:
    with jax.disable_jit(False):
        return _jitted(*leaves, **parameters)


@functools.partial(jax.jit, static_argnames=("tree", "implementation"))
def _jitted(*leaves: jax.Array, **parameters: Any) -> list[jax.Array]:
    return _draw_p.bind(*leaves, **parameters)


def _lower(platform: str, ctx: Any, *leaves: Any, tree: Any, implementation: Implementation | None) -> Any:
    if implementation is None and ctx.module_context.lowering_parameters.for_export:
        implementation = "xla"  # An exported program must run where our kernels are not installed.
    if implementation is None:
        implementation = default_for(platform)
        if platform == "cpu":
            native.warn_if_set_aside()
    if reason := why_unavailable(implementation, platform):
        raise _refusal(implementation, reason)
    return mlir.lower_fun(_on_leaves(_DRAWS[implementation], tree), multiple_results=True)(ctx, *leaves)


mlir.register_lowering(_draw_p, functools.partial(_lower, "this platform"))
for _platform in ("cpu", "cuda", "tpu"):
    mlir.register_lowering(_draw_p, functools.partial(_lower, _platform), platform=_platform)


def _batch(
    leaves: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    tree: Any,
    implementation: Implementation | None,
) -> tuple[list[jax.Array], list[int]]:
    """Under `vmap`, the mapped axis joins the rows."""
    size = next(leaf.shape[axis] for leaf, axis in zip(leaves, axes, strict=True) if axis is not None)

    def merge(x: jax.Array) -> jax.Array:
        return x.reshape(-1, *x.shape[2:])

    def fold(node: Any) -> Any:
        if not isinstance(node, Segment):
            return merge(node)
        first_rows = jnp.arange(size, dtype=jnp.int32)[:, None] * node.table.shape[1]
        return Segment(merge(node.table), merge(node.index + first_rows), merge(node.length))

    stacked = jax.tree.unflatten(tree, jax.vmap(lambda *own: own, tuple(axes))(*leaves))
    if size == 0:
        one = jax.tree.map(lambda x: jnp.zeros(x.shape[1:], x.dtype), stacked)
        outputs = [jnp.zeros((0, *x.shape), x.dtype) for x in jax.tree.leaves(output_types(one))]
        return vary_like(outputs, leaves), [0] * len(outputs)
    folded = jax.tree.map(fold, stacked, is_leaf=lambda node: isinstance(node, Segment))
    logits, axis = jax.tree.unflatten(tree, leaves).logits, jax.tree.unflatten(tree, axes).logits.values
    if axis is None and logits.mask is None and not logits.edits and implementation is None:
        # Many draws from the same logits. XLA makes them without repeating the logits in memory.
        drawn = xla.draw(dataclasses.replace(folded, logits=logits))
    else:
        drawn = _bind(folded, implementation)
    outputs = [x.reshape(size, -1, *x.shape[1:]) for x in jax.tree.leaves(drawn)]
    return outputs, [0] * len(outputs)


batching.primitive_batchers[_draw_p] = _batch
