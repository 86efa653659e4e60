"""The XLA operations around the kernel: the edits before it, and the reports' last steps after it."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxsample._draw.arithmetic import flush, widen
from jaxsample._draw.edits import EditedLogits
from jaxsample._draw.pallas.body import KernelInputs, KernelOutputs, draw_row
from jaxsample._draw.pallas.launch import launch
from jaxsample._draw.pallas.reports import RankingParts, StatsParts
from jaxsample._draw.pallas.row import MAX_GATHERED, MIN_WIDTH, Scratch, Token, select
from jaxsample._draw.pallas.truncation import is_kept
from jaxsample._draw.seam import DrawInputs, DrawOutputs, Ranking, RankingQuery, Stats
from jaxsample._draw.shard import Shard
from jaxsample._draw.status import Status, fail
from jaxsample._draw.xla.edits import apply_edits
from jaxsample._tokens import PAD

_LN_2 = np.float32(math.log(2))


def draw(inputs: DrawInputs) -> DrawOutputs:
    """Serves the whole seam. Lists of over `MAX_GATHERED` first tokens are sorted by XLA."""
    vocab_size, query = inputs.vocab_size, inputs.ranking
    logits, unedited, status = _edited(inputs)
    sorts_ranking = query is not None and query.max_count > MAX_GATHERED
    sorts_kept = inputs.with_stats and (inputs.max_kept or 0) > MAX_GATHERED
    needs_kept = inputs.with_kept or (sorts_ranking and query is not None and query.processed)

    kernel_inputs = KernelInputs(
        _wide_enough(logits),
        None if unedited is None else _wide_enough(unedited),
        status,
        inputs.filters,
        inputs.randomness,
        inputs.forced,
        dataclasses.replace(query, count=query.count.clip(max=0)) if query and sorts_ranking else query,
    )
    out = launch(
        functools.partial(draw_row, vocab_size=vocab_size),
        jax.tree.map(lambda x: x.astype(jnp.int32) if x.dtype == jnp.bool_ else x, kernel_inputs),
        _output_types(inputs, with_end=needs_kept, with_kept_ids=not sorts_kept),
        Scratch.types(vocab_size),
    )

    is_healthy = out.status == np.int32(Status.OK)
    kept = _kept(inputs, out, logits) & is_healthy[:, None] if needs_kept else None
    ranking = stats = None
    if query is not None and out.ranking is not None:
        ranking = _ranking(out.ranking, query, is_healthy)
        if sorts_ranking:
            ranked = _tokens(logits if unedited is None else unedited, vocab_size).logit
            ranked = jnp.where(kept, ranked, -jnp.inf) if kept is not None and query.processed else ranked
            ranking = _with_sorted_columns(ranking, query, ranked, is_healthy)
    if out.stats is not None:
        parts = out.stats
        if sorts_kept and inputs.max_kept is not None:
            parts = parts._replace(
                kept_ids=_first_tokens(_tokens(logits, vocab_size).logit, inputs.max_kept).id
            )
        stats = _stats(parts, is_healthy)
    return DrawOutputs(out.token, out.status, ranking, stats, kept if inputs.with_kept else None)


def _edited(inputs: DrawInputs) -> tuple[jax.Array, jax.Array | None, jax.Array]:
    """The rows to draw from, the rows to rank if they differ, and the statuses."""
    values, mask, edits = inputs.logits.values, inputs.logits.mask, inputs.logits.edits
    if mask is None and not edits:
        return values, None, inputs.status
    shard = Shard(inputs.vocab_size, values.shape[1])
    is_invalid = ~(values[:, : inputs.vocab_size] < jnp.inf).all(1)  # A mask must not hide NaN.
    unedited = None
    if edits and inputs.ranking is not None and not inputs.ranking.processed:
        unedited = values if mask is None else apply_edits(EditedLogits(values, mask), shard)
    return apply_edits(inputs.logits, shard), unedited, fail(inputs.status, is_invalid, Status.INVALID_LOGITS)


def _wide_enough(logits: jax.Array) -> jax.Array:
    return jnp.pad(logits, [(0, 0), (0, max(MIN_WIDTH - logits.shape[1], 0))])


def _output_types(inputs: DrawInputs, *, with_end: bool, with_kept_ids: bool) -> KernelOutputs:
    def array(dtype: DTypeLike, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((len(inputs.status), *shape), dtype)

    ints, floats = functools.partial(array, jnp.int32), functools.partial(array, jnp.float32)
    ranking = stats = None
    if inputs.ranking is not None:
        width = inputs.ranking.num_columns
        ranking = RankingParts(ints(width), floats(width), ints(width), ints(), floats(), floats())
    if inputs.with_stats:
        kept_ids = ints(inputs.max_kept) if inputs.max_kept and with_kept_ids else None
        stats = StatsParts(floats(), floats(), floats(), ints(), kept_ids)
    top, end = (floats(), Token(floats(), ints())) if with_end else (None, None)
    return KernelOutputs(ints(), ints(), top, end, ranking, stats)


def _tokens(logits: jax.Array, vocab_size: int) -> Token:
    ids = jnp.arange(logits.shape[1], dtype=jnp.int32)[None]
    return Token(jnp.where(ids < vocab_size, flush(widen(logits)), -jnp.inf), ids)


def _kept(inputs: DrawInputs, out: KernelOutputs, logits: jax.Array) -> jax.Array:
    filters, top, end = jax.tree.map(lambda x: x[:, None], (inputs.filters, out.top, out.end))
    return is_kept(_tokens(logits, inputs.vocab_size), filters, top, end)


def _first_tokens(logits: jax.Array, count: int) -> Token:
    padded = jnp.pad(logits, [(0, 0), (0, max(count - logits.shape[1], 0))], constant_values=-jnp.inf)
    return Token(*lax.top_k(padded, count))


def _columns(width: int) -> jax.Array:
    return jnp.arange(width, dtype=jnp.int32)[None]


@jax.named_scope("logprobs")
def _ranking(parts: RankingParts, query: RankingQuery, is_healthy: jax.Array) -> Ranking:
    is_ranked, nothing = is_healthy & (query.count >= 0), query.nothing()
    is_filled = is_ranked[:, None] & (_columns(query.num_columns) < parts.num_filled[:, None])
    columns = select(is_filled, parts[:3], (nothing.ids, nothing.logits, nothing.ranks))
    log_total = jnp.log(parts.total) if query.normalize else nothing.log_total
    return Ranking(*columns, *select(is_ranked, (parts.top, log_total), (nothing.top, nothing.log_total)))


def _with_sorted_columns(
    ranking: Ranking, query: RankingQuery, logits: jax.Array, is_healthy: jax.Array
) -> Ranking:
    first = _first_tokens(logits, query.num_columns - 1)
    first, ranks = jax.tree.map(lambda x: jnp.pad(x, [(0, 0), (1, 0)]), first), _columns(query.num_columns)
    is_filled = is_healthy[:, None] & (ranks > 0) & (ranks <= query.count[:, None]) & (first.logit > -jnp.inf)
    columns = select(is_filled, (first.id, first.logit, ranks), (ranking.ids, ranking.logits, ranking.ranks))
    return Ranking(*columns, ranking.top, ranking.log_total)


@jax.named_scope("logprobs")
def _stats(parts: StatsParts, is_healthy: jax.Array) -> Stats:
    log_total = jnp.log(parts.total)
    logprob = -(parts.depth * _LN_2 + log_total)
    entropy = parts.total_depth / parts.total * _LN_2 + log_total
    logprob, entropy, num_kept = (jnp.where(is_healthy, x, 0) for x in (logprob, entropy, parts.num_kept))
    if parts.kept_ids is None:
        return Stats(logprob, entropy, num_kept)
    is_filled = _columns(parts.kept_ids.shape[1]) < num_kept[:, None]
    return Stats(logprob, entropy, num_kept, jnp.where(is_filled, parts.kept_ids, PAD))
