"""One step of a beam search, on the device."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxsample._core.branching import take
from jaxsample._core.pytrees import jit_by_class
from jaxsample._core.status import Status, fail
from jaxsample._generation.calling import call_model
from jaxsample._generation.model import Cache, Model
from jaxsample._kernels import queries
from jaxsample._kernels.cuts import Filters
from jaxsample._kernels.edits import EditedLogits
from jaxsample._kernels.interface import Ranking, RankingQuery, logprobs_of
from jaxsample._kernels.xla.selection import top_k
from jaxsample._params.config import Implementation
from jaxsample._sampler.mesh import AxisNames, Operands, run_sharded
from jaxsample._sampler.prompt_scores import check_width


class Extensions(NamedTuple):
    """Beams with one more token each. An entry whose cumulative logprob, `total`, is -inf is empty."""

    parent: Any
    token: Any
    total: Any


def repeat_row(cache: Cache, width: int) -> Cache:
    """A cache of one row as `width` equal rows."""
    return jax.tree.map(lambda leaf: jnp.repeat(leaf, width, axis=0), cache)


@jit_by_class(donate_argnums=[1], static_argnames=["count", "vocab_size", "vocab_axis", "implementation"])
def beam_step(
    model: Model,
    cache: Cache,
    beams: Extensions,
    position: ArrayLike,
    masks: ArrayLike | None,
    end_ids: jax.Array | np.ndarray,
    temperature: ArrayLike,
    *,
    count: int,
    vocab_size: int,
    vocab_axis: AxisNames,
    implementation: Implementation | None,
) -> tuple[Cache, Extensions, Extensions, jax.Array]:
    """Extends `W` beams by a token, keeps the best `W`, and reorders the cache to match.

    Args:
        model: The model.
        cache: One row for each beam, without its latest token.
        beams: Each `[W]`.
        position: Where the beams' latest tokens stand.
        masks: Packed int32 `[W, words]`: the tokens that may follow each beam.
        end_ids: int32 `[E]`: the ids that finish a beam.
        temperature: What the logits are divided by.
        count: How many of its likeliest allowed tokens each beam offers.
        vocab_size: The config's.
        vocab_axis: The config's.
        implementation: The config's.

    Returns:
        The cache; the best `W` that go on and the best `W` that finish, best first; each beam's status.
    """
    is_live = beams.total > -jnp.inf
    logits, cache = call_model(model, cache, beams.token[:, None], jnp.where(is_live, position, -1)[:, None])
    logits = logits[:, 0]
    check_width(logits, vocab_size, vocab_axis)

    def offer(part: Operands) -> tuple[jax.Array, jax.Array, jax.Array]:
        rows = jnp.zeros(len(part.logits), jnp.int32)
        temperature = Filters.of(jnp.full(len(rows), part.shared, jnp.float32)).temperature

        def rank(mask: jax.Array | None, count: int, normalize: bool) -> tuple[Ranking, jax.Array]:
            query = RankingQuery(rows + count, None, count, processed=True, normalize=normalize)
            logits = EditedLogits(part.logits, mask)
            return queries.ranking(logits, rows, query, vocab_size, implementation, temperature=temperature)

        # The allowed tokens are scored without renormalising.
        (whole, status), (allowed, _) = (
            rank(None, 0, normalize=True),
            rank(part.per_row, count, normalize=False),
        )
        values = logprobs_of(
            dataclasses.replace(whole, logits=allowed.logits[:, 1:]), True, temperature
        ).values
        return allowed.ids[:, 1:], values, status == Status.INVALID_LOGITS.value

    operands = Operands(logits, per_row=masks, shared=temperature)
    ids, values, is_invalid = run_sharded(offer, operands, vocab_axis=vocab_axis)
    totals = jnp.where((is_live & ~is_invalid)[:, None], beams.total[:, None] + values, -jnp.inf)
    ends = (ids[..., None] == end_ids[None, None]).any(-1)

    def best(wanted: jax.Array) -> Extensions:
        total, places = top_k(jnp.where(wanted, totals, -jnp.inf).reshape(-1), len(ids))
        return Extensions(places // count, jnp.where(total > -jnp.inf, ids.reshape(-1)[places], 0), total)

    live = best(~ends)
    status = fail(jnp.zeros(len(ids), jnp.int32), is_live & is_invalid, Status.INVALID_LOGITS)
    return take(cache, live.parent), live, best(ends), status
