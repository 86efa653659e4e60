"""The kernel's body, in plain `jnp`: all that happens to one row.

One rule holds in all that it calls: in `jnp.where(array, a, b)` over integers, `a` must be an array too. If
it is a scalar, Mosaic GPU takes the result for unsigned. No interpreter shows that, so a test looks for it.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsample._draw.arithmetic import LOG2_E
from jaxsample._draw.filters import Filters
from jaxsample._draw.noise import BlockNoise
from jaxsample._draw.pallas import choice
from jaxsample._draw.pallas.reports import RankingParts, StatsParts, write_ranking, write_stats
from jaxsample._draw.pallas.row import END, ONE, ZERO, Layouts, Ref, Row, Scratch, Token, select
from jaxsample._draw.pallas.truncation import Truncation
from jaxsample._draw.seam import Randomness, RankingQuery
from jaxsample._draw.status import Status, check_top
from jaxsample._draw.vllm_noise import VllmNoise
from jaxsample._draw.watermark_noise import WatermarkNoise


class KernelInputs(NamedTuple):
    """`DrawInputs` with the edits made, and with int32 for bool.

    Attributes:
        logits: The row to draw from.
        unedited: The row to rank, if that is another.
    """

    logits: Ref
    unedited: Ref | None
    status: Ref
    filters: Filters
    randomness: Randomness
    forced: Ref | None
    ranking: RankingQuery | None


class KernelOutputs(NamedTuple):
    """Of a failed row only the token and the status are written.

    Attributes:
        top: The greatest logit, for `DrawOutputs.kept` and for lists that are too long for the kernel.
        end: For the same: the end of the tokens that top-k and top-p keep.
    """

    token: Ref
    status: Ref
    top: Ref | None
    end: Token | None
    ranking: RankingParts | None
    stats: StatsParts | None


def draw_row(
    inputs: KernelInputs, out: KernelOutputs, scratch: Scratch, layouts: Layouts, *, vocab_size: int
) -> None:
    """Reads and writes references to one row's part of each array."""
    row = Row(inputs.logits, vocab_size, scratch, layouts)
    out.token[...] = ZERO
    out.status[...] = given = inputs.status[...]

    def survey() -> None:
        first = row.survey()
        out.status[...] = status = check_top(given, first.logit)
        _when(status == np.int32(Status.OK), lambda: _draw_healthy_row(inputs, out, row, first))

    _when(given == np.int32(Status.OK), survey)


def _draw_healthy_row(inputs: KernelInputs, out: KernelOutputs, row: Row, first: Token) -> None:
    filters, query = _scalars(inputs.filters), inputs.ranking
    is_random = filters.is_random != 0
    truncation = Truncation.by_top_k(row, filters, first)
    needs_end = (
        out.end is not None
        or out.stats is not None
        or inputs.randomness.uniform is not None
        or (query is not None and query.processed)
    )
    if needs_end:
        truncation = truncation.by_top_p()
    is_cut = needs_end or filters.top_p is None
    token = lax.cond(is_random, lambda: _choose(truncation, inputs.randomness, is_cut), lambda: first.id)
    if inputs.forced is not None:
        forced = inputs.forced[...]
        token = jnp.where(forced >= 0, forced, token)
    out.token[...] = token

    if out.top is not None and out.end is not None:
        out.top[...], out.end.logit[...], out.end.id[...] = first.logit, *truncation.end
    if out.stats is not None:
        end = select(is_random, truncation.end, Token(first.logit, first.id + ONE))
        write_stats(out.stats, dataclasses.replace(truncation, end=end), token)
        if out.stats.kept_ids is not None:  # Listing them has replaced the gathered blocks.
            truncation = dataclasses.replace(truncation, view=row.whole)
    if query is not None and (parts := out.ranking) is not None:
        query = dataclasses.replace(query, count=query.count[...])

        def rank() -> None:
            write_ranking(
                parts, query, truncation if query.processed else _unfiltered(inputs, truncation), token
            )

        _when(query.count >= 0, rank)


def _choose(truncation: Truncation, randomness: Randomness, is_cut: bool) -> jax.Array:
    """A random row's token. Unless the row `is_cut` already, each winner is checked against top-p."""

    def ordinary(truncation: Truncation) -> Token:
        if randomness.uniform is not None:
            token_id = choice.invert(truncation, randomness.uniform[...])
            return Token(truncation.row.logit_of(token_id), token_id)
        if randomness.vllm_words is not None:
            return choice.dense_winner(truncation, VllmNoise(*_words(randomness.vllm_words)))
        if randomness.key is not None:
            key: Any = choice.ScalarKey(_words(randomness.key))
            return choice.block_winner(truncation, BlockNoise(key))
        return truncation.first

    def winner(truncation: Truncation) -> Token:
        if randomness.watermark_words is None or randomness.is_marked is None:
            return ordinary(truncation)
        words: Any = _words(randomness.watermark_words)
        return lax.cond(
            randomness.is_marked[...] == 0,
            lambda: ordinary(truncation),
            lambda: choice.dense_winner(truncation, WatermarkNoise(words[:2], words[2:])),
        )

    return (winner(truncation) if is_cut else choice.winner_in_nucleus(truncation, winner)).id


def _unfiltered(inputs: KernelInputs, truncation: Truncation) -> Truncation:
    """The row before its edits, with no filter and a temperature of 1."""
    row, first = truncation.row, truncation.first
    if inputs.unedited is not None:
        row = dataclasses.replace(row, logits=inputs.unedited)
        first = row.survey()
    filters = dataclasses.replace(truncation.filters, scale=LOG2_E, max_depth=None)  # type: ignore[arg-type]
    return Truncation(row, filters, first, END, row.whole)


def _scalars(filters: Filters) -> Filters:
    values = {field.name: getattr(filters, field.name) for field in dataclasses.fields(filters)}
    return Filters(**{name: None if ref is None else ref[...] for name, ref in values.items()})  # type: ignore[arg-type]


def _words(ref: Ref) -> tuple[jax.Array, ...]:
    return tuple(ref[index] for index in range(ref.shape[0]))


def _when(condition: jax.Array, action: Callable[[], None]) -> None:
    lax.cond(condition, action, lambda: None)
