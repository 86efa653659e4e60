"""The draw that needs one uniform number a row, and no noise."""

import jax

from jaxsample._draw import wide
from jaxsample._draw.arithmetic import fixed_point, flush
from jaxsample._draw.filters import ALL_MASS, mass
from jaxsample._draw.row import Row
from jaxsample._draw.truncation import Truncation


def is_uniform(uniform: jax.Array) -> jax.Array:
    return (flush(uniform) >= 0) & (uniform <= 1)


def invert(row: Row, truncation: Truncation, uniform: jax.Array) -> jax.Array:
    """The id at which the kept tokens' mass, summed in id order, first exceeds `uniform` of its total."""

    def find(row: Row) -> jax.Array:
        masses = mass(truncation.depth(row.read_all(), truncation.end(row)))
        limit = wide.fraction(wide.total(masses, row.shard), fixed_point(uniform).clip(max=ALL_MASS - 1))
        return wide.locate(masses, limit.at[0].add(1), row.shard)

    return row.when(truncation.settings.is_random, find, truncation.first.id)
