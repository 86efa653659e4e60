"""The rules of docs/draw.md and docs/methods-spec.md for one row, which the XLA and the Pallas kernel share.

They read the row only through `row.Row`, which each kernel implements in its own way. Start at `cutting.py`.

Mosaic GPU sets two limits on this code. Constants are NumPy scalars, since a kernel cannot close over a JAX
array. And in `jnp.where(array, a, b)` over integers, `a` must be an array too, or it is taken for unsigned.
"""
