"""The draw that needs one uniform number a row, and no noise."""

import jax
import jax.numpy as jnp

from jaxsample._core.arithmetic import fixed_point
from jaxsample._kernels.cuts import Cut
from jaxsample._kernels.depth import ALL_MASS, BLOCK, Weight
from jaxsample._kernels.rules.distribution import Distribution
from jaxsample._kernels.rules.exact_sum import NOTHING, Digits, digits_of, reaches
from jaxsample._kernels.rules.kept import Kept
from jaxsample._kernels.xla.row import ArrayRow, block_sums


def invert(row: ArrayRow, arguments: tuple[tuple[Cut, ...], Kept, jax.Array]) -> jax.Array:
    """The id at which the kept tokens' mass, summed in id order, first exceeds a share of its total."""
    cuts, kept, uniform = arguments
    masses = jax.lax.optimization_barrier(Distribution(row, cuts, kept).masses(row.tokens))
    blocks, numerator = block_sums(masses), fixed_point(uniform).clip(max=ALL_MASS - 1)
    total = tuple(digit.sum(dtype=jnp.int32) for digit in blocks)

    def locate(parts: Digits, earlier: Digits) -> tuple[jax.Array, Digits]:
        """The part that takes the sum past the share, and the sum before that part."""
        running = jnp.stack(earlier)[:, None] + jnp.cumsum(jnp.stack(parts), axis=1, dtype=jnp.int32)
        place = (~reaches(tuple(running), total, numerator, True)).sum(dtype=jnp.int32)
        return place, tuple((running - jnp.stack(parts))[:, place])

    block, earlier = locate(blocks, NOTHING)
    offset, _ = locate(digits_of(Weight(masses.high[block], masses.low[block])), earlier)
    return block * BLOCK + offset
