"""Asking a kernel for a kept set or a ranking, where no token is to be drawn."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxsample._kernels import implementations
from jaxsample._kernels.cuts import Filters
from jaxsample._kernels.edits import EditedLogits
from jaxsample._kernels.interface import DrawInputs, Randomness, Ranking, RankingQuery
from jaxsample._params.config import Implementation


class KeptSet(NamedTuple):
    """Which tokens the filters keep, bool `[R, W]`, and each row's status and temperature, `[R]`."""

    kept: jax.Array
    status: jax.Array
    temperature: jax.Array


def kept_set(
    logits: EditedLogits,
    status: jax.Array,
    filters: Filters,
    vocab_size: int,
    implementation: Implementation | None,
) -> KeptSet:
    inputs = DrawInputs(logits, status, filters, Randomness(), vocab_size, with_kept=True)
    drawn = implementations.draw(inputs, implementation)
    assert drawn.kept is not None
    temperature = filters.temperature if drawn.temperature is None else drawn.temperature
    return KeptSet(drawn.kept, drawn.status, temperature)


def ranking(
    logits: EditedLogits,
    status: jax.Array,
    query: RankingQuery,
    vocab_size: int,
    implementation: Implementation | None,
    *,
    tokens: jax.Array | None = None,
    temperature: jax.Array | float = 0.0,
) -> tuple[Ranking, jax.Array]:
    """The ranking of unfiltered rows, with `tokens` `[R]` as its first column, and each row's status."""
    filters = Filters.of(jnp.full(len(status), temperature, jnp.float32))
    inputs = DrawInputs(logits, status, filters, Randomness(), vocab_size, tokens, query)
    drawn = implementations.draw(inputs, implementation)
    assert drawn.ranking is not None
    return drawn.ranking, drawn.status
