"""The draw that needs one uniform number a row, and no noise."""

import jax

from jaxsample._draw.arithmetic import fixed_point
from jaxsample._draw.filters import ALL_MASS, mass
from jaxsample._draw.xla import exact_sum
from jaxsample._draw.xla.lockstep import when
from jaxsample._draw.xla.row import Row
from jaxsample._draw.xla.truncation import Truncation


def invert(row: Row, truncation: Truncation, uniform: jax.Array) -> jax.Array:
    """The id at which the kept tokens' mass, summed in id order, first exceeds `uniform` of its total."""

    def find(row: Row) -> jax.Array:
        masses = mass(truncation.depth(row.read_all(), truncation.end(row)))
        limit = exact_sum.fraction(
            exact_sum.total(masses, row.shard), fixed_point(uniform).clip(max=ALL_MASS - 1)
        )
        return exact_sum.locate(masses, limit.at[0].add(1), row.shard)

    return when(row, truncation.filters.is_random, find, truncation.first.id)
