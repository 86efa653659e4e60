"""The XLA operations around the kernel: the edits before it, and the reports' last steps after it."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxsample._core.arithmetic import flush, widen
from jaxsample._core.branching import select
from jaxsample._core.result import DOES_NOT_FIT, Stats
from jaxsample._core.status import Status, fail
from jaxsample._core.tokens import PAD
from jaxsample._kernels.cuts import Cut
from jaxsample._kernels.edits import EditedLogits
from jaxsample._kernels.interface import DrawInputs, DrawOutputs, Ranking, RankingQuery
from jaxsample._kernels.pallas.body import KernelInputs, KernelOutputs, draw_row
from jaxsample._kernels.pallas.launch import launch
from jaxsample._kernels.pallas.reports import MassParts, RankingParts, StatsParts
from jaxsample._kernels.pallas.row import MAX_GATHERED, MIN_WIDTH, Scratch
from jaxsample._kernels.rules.distribution import Distribution
from jaxsample._kernels.rules.kept import Kept
from jaxsample._kernels.rules.tokens import START, Token
from jaxsample._kernels.xla.edits import apply_edits
from jaxsample._kernels.xla.row import ArrayRow

_LN_2 = np.float32(math.log(2))


def draw(inputs: DrawInputs) -> DrawOutputs:
    """Serves any draw. Lists of over `MAX_GATHERED` first tokens are sorted by XLA."""
    vocab_size, query = inputs.vocab_size, inputs.ranking
    max_kept = inputs.max_kept if inputs.with_stats else None
    logits, unedited, status = _edited(inputs)
    given = None if max_kept is None or logits is inputs.logits.values else inputs.logits.values
    sorts_ranking = query is not None and query.max_count > MAX_GATHERED
    sorts_kept = (max_kept or 0) > MAX_GATHERED
    needs_kept = inputs.with_kept or sorts_kept or (sorts_ranking and query is not None and query.processed)

    kernel_inputs = KernelInputs(
        _wide_enough(logits),
        None if unedited is None else _wide_enough(unedited),
        None if given is None else _wide_enough(given),
        status,
        inputs.filters,
        inputs.randomness,
        inputs.forced,
        dataclasses.replace(query, count=query.count.clip(max=0)) if query and sorts_ranking else query,
        inputs.wants_surprise,
    )
    out = launch(
        functools.partial(draw_row, vocab_size=vocab_size, max_kept=max_kept),
        kernel_inputs,
        _output_types(inputs, with_kept=needs_kept, with_kept_ids=not sorts_kept),
        Scratch.types(vocab_size),
    )

    is_healthy = out.status == np.int32(Status.OK)
    cut = _real(logits, vocab_size)
    if out.kept is not None:
        cut = jnp.where(_is_kept(cut, inputs.filters.cuts, out.kept) & is_healthy[:, None], cut, -jnp.inf)
    ranking = stats = None
    if query is not None and out.ranking is not None:
        ranking = _ranking(out.ranking, query, is_healthy)
        if sorts_ranking:
            ranked = cut if query.processed else _real(logits if unedited is None else unedited, vocab_size)
            ranking = _with_sorted_columns(ranking, query, ranked, is_healthy)
    if (parts := out.stats) is not None:
        if sorts_kept and max_kept is not None:
            parts = parts._replace(kept_ids=_first_tokens(cut, max_kept).id)
        temperature = inputs.filters.temperature if out.temperature is None else out.temperature
        stats = _stats(parts, is_healthy, temperature)
    kept = cut > -jnp.inf if inputs.with_kept else None
    return DrawOutputs(out.token, out.status, ranking, stats, kept, out.temperature, out.surprise)


def _edited(inputs: DrawInputs) -> tuple[jax.Array, jax.Array | None, jax.Array]:
    """The rows to draw from, the rows to rank if they differ, and the statuses."""
    values, mask, edits = inputs.logits.values, inputs.logits.mask, inputs.logits.edits
    if mask is None and not edits:
        return values, None, inputs.status
    is_invalid = ~(values[:, : inputs.vocab_size] < jnp.inf).all(1)  # A mask must not hide NaN.
    status = fail(inputs.status, is_invalid, Status.INVALID_LOGITS)
    unedited = None
    if edits and inputs.ranking is not None and not inputs.ranking.processed:
        unedited = values if mask is None else apply_edits(EditedLogits(values, mask), inputs.vocab_size)
    return apply_edits(inputs.logits, inputs.vocab_size), unedited, status


def _wide_enough(logits: jax.Array) -> jax.Array:
    return jnp.pad(logits, [(0, 0), (0, max(MIN_WIDTH - logits.shape[1], 0))])


def _output_types(inputs: DrawInputs, *, with_kept: bool, with_kept_ids: bool) -> KernelOutputs:
    def array(dtype: DTypeLike, *shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((len(inputs.status), *shape), dtype)

    ints, floats = functools.partial(array, jnp.int32), functools.partial(array, jnp.float32)
    temperature = floats() if inputs.filters.is_dynamic else None
    surprise = None if inputs.wants_surprise is None else floats()
    kept = ranking = stats = None
    if with_kept:
        kept = jax.tree.map(lambda x: array(x.dtype), Kept.everything(START, inputs.filters.cuts))
    if inputs.ranking is not None:
        width = inputs.ranking.num_columns
        ranking = RankingParts(ints(width), floats(width), ints(width), ints(), floats(), floats())
    if inputs.with_stats:
        kept_ids = ints(inputs.max_kept) if inputs.max_kept and with_kept_ids else None
        kept_mass = MassParts(floats(), floats(), floats()) if inputs.max_kept else None
        stats = StatsParts(floats(), floats(), floats(), ints(), kept_ids, kept_mass)
    return KernelOutputs(ints(), ints(), temperature, surprise, kept, ranking, stats)


def _real(logits: jax.Array, vocab_size: int) -> jax.Array:
    """The logits as the kernel reads them, with -inf in the padding."""
    return jnp.where(_columns(logits.shape[1]) < vocab_size, flush(widen(logits)), -jnp.inf)


@jax.vmap
def _is_kept(logits: jax.Array, cuts: tuple[Cut, ...], kept: Kept) -> jax.Array:
    tokens = Token(logits[None], _columns(len(logits)))
    return Distribution(ArrayRow(tokens, len(logits)), cuts, kept).keeps(tokens)[0]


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
def _stats(parts: StatsParts, is_healthy: jax.Array, temperature: jax.Array) -> Stats:
    log_total = jnp.log(parts.total)
    logprob = -(parts.depth * _LN_2 + log_total)
    entropy = parts.total_depth / parts.total * _LN_2 + log_total
    logprob, entropy, num_kept = (jnp.where(is_healthy, x, 0) for x in (logprob, entropy, parts.num_kept))
    if parts.kept_ids is None or parts.kept_mass is None:
        return Stats(logprob, entropy, num_kept)
    max_kept, (gap, kept_total, total) = parts.kept_ids.shape[1], parts.kept_mass
    kept_ids = jnp.where(_columns(max_kept) < num_kept[:, None], parts.kept_ids, PAD)
    logmass = jnp.where(gap > -jnp.inf, jnp.minimum(gap / temperature + jnp.log(kept_total / total), 0), gap)
    fits = num_kept <= max_kept
    record = jnp.where(fits[:, None], kept_ids, DOES_NOT_FIT), jnp.where(fits, 0, logmass)
    return Stats(logprob, entropy, num_kept, *record)
