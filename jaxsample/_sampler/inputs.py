"""Checking the arrays that a caller passes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxsample._core.errors import ParameterError
from jaxsample._core.tokens import check_fits_32_bits, to_int32
from jaxsample._params.config import MAX_VOCAB_SIZE
from jaxsample._sampler.mesh import AxisNames, full_width


def as_array(name: str, value: Any) -> Any:
    """An argument as an array of real numbers, or its refusal by `name`.

    A host array is copied, since on CPU a running computation would see the caller's later writes to it.
    """
    if isinstance(value, jax.Array):
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            raise ParameterError(name, ..., "is a PRNG key. Pass an array of numbers.")
        return value
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        # A list that the caller's jit has taken apart.
        return jnp.asarray(jax.tree.map(lambda leaf: as_array(name, leaf), value))
    rule = "is not an array of numbers. Pass a JAX or NumPy array, or lists of one length."
    try:
        array = np.array(value)
    except (TypeError, ValueError):
        raise ParameterError(name, value, rule) from None
    if array.dtype.kind in "OSUc":
        raise ParameterError(name, value, rule)
    check_fits_32_bits(name, array, may_be_unsigned=name == "grammar_mask")  # A mask's words are only bits.
    return array


def checked_logits(logits: jax.Array, vocab_axis: AxisNames) -> jax.Array:
    """Refuses an array that cannot be logits `[..., V]`."""
    if logits.ndim == 0 or logits.shape[-1] == 0 or not jnp.issubdtype(logits.dtype, jnp.floating):
        rule = f"has the type {jax.typeof(logits)}. Pass floats [..., V], with at least one column."
        raise ParameterError("logits", ..., rule)
    if full_width(logits, vocab_axis) > MAX_VOCAB_SIZE:
        rule = f"has more than {MAX_VOCAB_SIZE} columns, the limit. Slice off any padding."
        raise ParameterError("logits", ..., rule)
    return logits


def per_row(name: str, value: Any, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    """A scalar, or one value a row, as an array of the rows' shape."""
    array = jnp.asarray(value)
    if dtype == jnp.int32:
        if array.size and not jnp.issubdtype(array.dtype, jnp.integer):
            raise ParameterError(name, ..., f"has the type {jax.typeof(array)}. Pass integers.")
        array = to_int32(array)
    if array.ndim and (
        array.ndim != len(shape) or any(a not in (1, b) for a, b in zip(array.shape, shape, strict=True))
    ):
        rule = f"has the shape {array.shape}. Pass a scalar, or one value for each row: {shape}."
        raise ParameterError(name, ..., rule)
    return jnp.broadcast_to(array.astype(dtype), shape)
