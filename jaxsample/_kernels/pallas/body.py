"""The kernel's body, in plain `jnp`: all that happens to one row.

The limits that `rules/__init__.py` states hold here too. No interpreter shows the one about `jnp.where`, so a
test looks for it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsample._core.arithmetic import LOG2_E
from jaxsample._core.branching import select
from jaxsample._core.status import Status, check_top
from jaxsample._kernels.cuts import Filters, KeepMass
from jaxsample._kernels.interface import Randomness, RankingQuery
from jaxsample._kernels.noise import BlockNoise
from jaxsample._kernels.pallas import choice, reports
from jaxsample._kernels.pallas.cutting import KeptRow, make_cuts
from jaxsample._kernels.pallas.reports import RankingParts, StatsParts
from jaxsample._kernels.pallas.row import Layouts, Ref, Row, Scratch
from jaxsample._kernels.rules.kept import Kept
from jaxsample._kernels.rules.tokens import END, ZERO, Token
from jaxsample._kernels.vllm_noise import VllmNoise
from jaxsample._kernels.watermark_noise import WatermarkNoise


class KernelInputs(NamedTuple):
    """`DrawInputs` with the edits made.

    Attributes:
        logits: The row to draw from.
        unedited: The row to rank, if that is another.
        given: The row to weigh the kept tokens in, if that is another.
    """

    logits: Ref
    unedited: Ref | None
    given: Ref | None
    status: jax.Array
    filters: Filters
    randomness: Randomness
    forced: jax.Array | None
    ranking: RankingQuery | None
    wants_surprise: jax.Array | None


class KernelOutputs(NamedTuple):
    """The last three are not written for a failed row.

    Attributes:
        kept: For `DrawOutputs.kept`, and for lists that are too long for the kernel.
    """

    token: Ref
    status: Ref
    temperature: Ref | None
    surprise: Ref | None
    kept: Kept | None
    ranking: RankingParts | None
    stats: StatsParts | None


def draw_row(
    inputs: KernelInputs,
    out: KernelOutputs,
    scratch: Scratch,
    layouts: Layouts,
    *,
    vocab_size: int,
    max_kept: int | None,
) -> None:
    """Reads one row's part of each input, and writes its part of each output."""
    row = Row.of(inputs.logits, vocab_size, scratch, layouts)
    out.token[...], out.status[...] = ZERO, inputs.status
    _write(out.temperature, inputs.filters.temperature)
    _write(out.surprise, np.float32(0))

    def check_and_draw() -> None:
        first = row.record_maxima()
        out.status[...] = status = check_top(inputs.status, first.logit)
        row.when(status == np.int32(Status.OK), lambda: draw(first), None)

    def draw(first: Token) -> None:
        left, waiting = make_cuts(row, inputs.filters, first, _wants_kept(inputs, out))
        token = row.when(
            inputs.filters.is_random, lambda: _choose(left, waiting, inputs.randomness), first.id
        )
        if inputs.forced is not None:
            token = jnp.where(inputs.forced >= 0, inputs.forced, token)
        out.token[...] = token
        _report(inputs, out, left, first, token, max_kept)

    row.when(inputs.status == np.int32(Status.OK), check_and_draw, None)


def _wants_kept(inputs: KernelInputs, out: KernelOutputs) -> jax.Array | bool:
    """Whether the kept set must be known, and not only the token."""
    if out.kept is not None or out.stats is not None or inputs.randomness.uniform is not None:
        return True
    wants_kept = False if inputs.wants_surprise is None else inputs.wants_surprise
    if inputs.ranking is not None and inputs.ranking.processed:
        return wants_kept | (inputs.ranking.count >= 0)
    return wants_kept


def _choose(left: KeptRow, waiting: KeepMass | None, randomness: Randomness) -> jax.Array:
    """A random row's token. Each winner is checked against the cut that is still `waiting`, if one is."""

    def ordinary(left: KeptRow) -> Token:
        if randomness.uniform is not None:
            return left.row.find(choice.invert(left, randomness.uniform))
        if randomness.vllm_words is not None:
            return choice.dense_winner(left, VllmNoise(*_words(randomness.vllm_words)))
        if randomness.key is not None:
            key: Any = choice.ScalarKey(_words(randomness.key))
            return choice.block_winner(left, BlockNoise(key))
        return left.kept.first

    def winner(left: KeptRow) -> Token:
        if randomness.watermark_words is None or randomness.is_marked is None:
            return ordinary(left)
        words: Any = _words(randomness.watermark_words)
        noise = WatermarkNoise(words[:2], words[2:])
        return lax.cond(
            randomness.is_marked, lambda: choice.dense_winner(left, noise), lambda: ordinary(left)
        )

    return (winner(left) if waiting is None else choice.winner_in_nucleus(left, waiting, winner)).id


def _report(
    inputs: KernelInputs,
    out: KernelOutputs,
    left: KeptRow,
    first: Token,
    token: jax.Array,
    max_kept: int | None,
) -> None:
    row, is_random, query = left.row, inputs.filters.is_random, inputs.ranking
    _write(out.temperature, left.kept.temperature)
    _write(out.kept, left.kept)
    if inputs.wants_surprise is not None:
        is_wanted = inputs.wants_surprise & is_random
        row.when(is_wanted, lambda: _write(out.surprise, left.surprise(row.find(token))), None)
    if (stats := out.stats) is not None:
        drawn_from = left.ending_by(select(is_random, END, first.next()))
        num_kept = reports.write_stats(stats, drawn_from, token)
        if max_kept is not None and (kept_mass := stats.kept_mass) is not None:
            lax.cond(
                num_kept <= np.int32(max_kept),
                lambda: reports.write_kept_ids(stats.kept_ids, drawn_from, num_kept),
                lambda: reports.write_kept_mass(kept_mass, drawn_from, row.whole(inputs.given)),
            )
    if query is not None and (parts := out.ranking) is not None:

        def rank() -> None:
            ranked = left if query.processed else _unfiltered(row.whole(inputs.unedited), inputs, first)
            reports.write_ranking(parts, query, ranked, token)

        row.when(query.count >= 0, rank, None)


def _unfiltered(row: Row, inputs: KernelInputs, first: Token) -> KeptRow:
    """The row before its edits, with no cut and a temperature of 1. It takes over the memory on chip."""
    kept = Kept.everything(first if inputs.unedited is None else row.record_maxima(), ())
    return KeptRow(row, (), kept._replace(scale=jnp.float32(LOG2_E)))


def _words(ref: Ref) -> tuple[jax.Array, ...]:
    return tuple(ref[index] for index in range(ref.shape[0]))


def _write(refs: Any, values: Any) -> None:
    """Writes a pytree of scalars, if it was asked for."""
    if refs is not None:
        for ref, value in zip(jax.tree.leaves(refs), jax.tree.leaves(values), strict=True):
            ref[...] = value
