"""Keeping NaN and inf out of the gradients of rows that the loss leaves out.

A backward pass multiplies each row's cotangent by values from the forward pass, and 0 times NaN is NaN. So a
score is computed from finite stand-ins, and `nan_where` marks it afterwards.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxsample._core.manual_axes import vary_like


def finite(x: jax.Array) -> jax.Array:
    """`x` with 0 in place of NaN and of either infinity."""
    return jnp.where(jnp.isfinite(x), x, 0)


@jax.custom_jvp
def one_where(is_invalid: jax.Array, x: jax.Array) -> jax.Array:
    """`x` with a stand-in of 1 for some entries. Their gradients still reach `x`."""
    return _filled(is_invalid, 1, x)


one_where.defjvp(lambda primals, tangents: (one_where(*primals), tangents[1]))


@jax.custom_jvp
def times(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a * b`, whose derivatives are finite even where a factor is not."""
    return a * b


times.defjvp(lambda ab, changes: (times(*ab), changes[0] * finite(ab[1]) + finite(ab[0]) * changes[1]))


@jax.custom_jvp
def nan_where(is_invalid: jax.Array, x: jax.Array) -> jax.Array:
    """`x` with NaN at some entries. Their gradients are NaN too, unless their cotangent is 0."""
    return _filled(is_invalid, np.nan, x)


nan_where.defjvp(lambda primals, tangents: (nan_where(*primals), _spoil(primals[0], tangents[1])))


def _filled(is_invalid: jax.Array, filler: float, x: jax.Array) -> jax.Array:
    # For empty arrays, `jnp.where` forgets the axes of a `shard_map` that they vary over.
    return vary_like(jnp.where(is_invalid, filler, x), (is_invalid, x))


def _spoil(is_invalid: jax.Array, change: jax.Array) -> jax.Array:
    operands = is_invalid, change
    return _spoil_p.bind(*vary_like(operands, operands))


def _nan_unless_zero(is_invalid: jax.Array, change: jax.Array) -> jax.Array:
    return jnp.where(is_invalid & (change != 0), np.nan, change)


def _batch(operands: Sequence[jax.Array], axes: Sequence[int | None]) -> tuple[jax.Array, int]:
    return _spoil(*jax.vmap(lambda *own: own, tuple(axes))(*operands)), 0


def _transpose(cotangent: Any, is_invalid: jax.Array, _: Any) -> list[Any]:
    return [None, _spoil(is_invalid, ad.instantiate_zeros(cotangent))]


# A product with NaN in which 0 stays 0. It is its own transpose, so unlike `custom_vjp` it allows `jax.jvp`.
_spoil_p = Primitive("nan_unless_zero")
_spoil_p.def_impl(_nan_unless_zero)
_spoil_p.def_abstract_eval(lambda is_invalid, change: change)
mlir.register_lowering(_spoil_p, mlir.lower_fun(_nan_unless_zero, multiple_results=False))
batching.primitive_batchers[_spoil_p] = _batch
ad.defjvp(_spoil_p, None, lambda tangent, is_invalid, _: _spoil(is_invalid, tangent))
ad.primitive_transposes[_spoil_p] = _transpose
