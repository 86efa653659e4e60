"""What the rows' heads, and their masses in ordinary floats, show of the tokens that the cuts keep.

That settles the kept set of most rows. For most others it still shows that a likely winner is kept.
"""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsample._core.branching import if_any, select
from jaxsample._kernels.cuts import Cut, Filters, KeepCount, KeepDepth, KeepMass, Rescale
from jaxsample._kernels.depth import ALL_MASS
from jaxsample._kernels.rules.cutting import make_cut_without_sums, needs_sums
from jaxsample._kernels.rules.kept import Kept
from jaxsample._kernels.rules.row import FLOAT_SUM
from jaxsample._kernels.rules.tokens import END, START, Token, constant
from jaxsample._kernels.xla.cutting import cut_row
from jaxsample._kernels.xla.row import ArrayRow
from jaxsample._kernels.xla.table import HEAD, Table
from jaxsample._kernels.xla.whole_rows import for_rows

# What `Estimate.doubt` is, if it is not a place in the list of cuts.
NO_DOUBT, ANY_DOUBT = -1, -2

_PAST_HEAD = HEAD + 1  # Stands for any count over `HEAD`.
_NEVER = constant(2**30)


class Estimate(NamedTuple):
    """Each field is `[R]`.

    Attributes:
        kept: What the cuts keep, less those that are in doubt.
        doubt: The place of the one cut that is not made, if no other follows it. Or else `NO_DOUBT` if all
            are made, and `ANY_DOUBT` otherwise.
        sure_end: The tokens before it are kept.
        end: Only tokens before it can be kept. It is the start if even the temperature or the first token is
            not known.
        is_in_head: Whether all tokens that can be kept are in the head.
    """

    kept: Kept
    doubt: jax.Array
    sure_end: Token
    end: Token
    is_in_head: jax.Array


class _Counts(NamedTuple):
    """Some cuts leave each row from `least` to `most` first tokens. `is_exact` if they are all made."""

    least: jax.Array
    most: jax.Array
    is_exact: jax.Array

    def both(self, other: "_Counts") -> "_Counts":
        least, most = jnp.minimum(self.least, other.least), jnp.minimum(self.most, other.most)
        return _Counts(least, most, (self.is_exact & other.is_exact) | (least == most))


@dataclasses.dataclass
class _Walk:
    """Follows the cuts that keep a prefix. Each gives counts of its own, so it needs no loop over the order.

    Attributes:
        turns: int32 `[R]` for each cut: when it comes. A cut that a row does not use has `_NEVER`.
        counts: What each cut that has been followed keeps, by its place.
    """

    filters: Filters
    uncut: Kept
    turns: list[jax.Array]
    counts: dict[int, _Counts] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, filters: Filters, first: Token) -> Self:
        def turn(place: int, cut: Cut) -> jax.Array:
            own = place if filters.order is None else lax.argmax(filters.order == place, 1, jnp.int32)
            is_used = filters.is_random if isinstance(cut, Rescale) else filters.is_random & cut.used
            return jnp.where(is_used, own, _NEVER)

        uncut = jax.vmap(lambda first: Kept.everything(first, filters.cuts))(first)
        return cls(filters, uncut, [turn(place, cut) for place, cut in enumerate(filters.cuts)])

    def places(self, *forms: type) -> list[int]:
        return [place for place, cut in enumerate(self.filters.cuts) if isinstance(cut, forms)]

    def kept_before(self, turn: jax.Array) -> Kept:
        """After the earlier cuts, as far as they need no sums."""
        (rescale,) = self.places(Rescale)

        def scaled(kept: Kept, turn: jax.Array) -> Kept:
            unscaled = kept._replace(temperature=self.uncut.temperature, scale=self.uncut.scale)
            return make_cut_without_sums(unscaled, self.filters, rescale, self.turns[rescale] < turn)

        kept = self.uncut
        for place in self.places(KeepDepth):
            own = self.turns[place]
            kept = make_cut_without_sums(scaled(kept, own), self.filters, place, own < turn)
        return scaled(kept, turn)

    def counts_before(self, turn: jax.Array, head: Token) -> _Counts:
        in_head = jax.vmap(Kept.in_prefix)(self.kept_before(turn), head).sum(1, dtype=jnp.int32)
        counts = _Counts(
            in_head, jnp.where(in_head < HEAD, in_head, _PAST_HEAD), jnp.ones_like(in_head, bool)
        )
        for place, own in self.counts.items():
            counts = select(self.turns[place] < turn, counts.both(own), counts)
        return counts


def estimate(table: Table, head: Token | None, filters: Filters, first: Token) -> Estimate:
    """Follows each random row's cuts. Without a head, none of them may need sums."""
    walk, nowhere = _Walk.of(filters, first), jnp.zeros_like(filters.is_random)
    kept, no_doubt = walk.kept_before(_NEVER), jnp.full_like(first.id, NO_DOUBT)
    if head is None:
        return Estimate(kept, no_doubt, kept.end, kept.end, nowhere)

    others = [place for place, cut in enumerate(filters.cuts) if needs_sums(cut)]
    for place in [*walk.places(KeepCount), *walk.places(KeepMass)[:1]]:
        cut, turn = filters.cuts[place], walk.turns[place]
        if isinstance(cut, KeepMass):
            before = walk.kept_before(turn), walk.counts_before(turn, head)
            least, most = _counts_for_mass(table, head, *before, cut.numerator, turn < _NEVER)
        elif isinstance(cut, KeepCount):
            least = most = cut.count
        walk.counts[place] = _Counts(least, most, nowhere)
        others.remove(place)

    last_turn = jnp.stack([jnp.where(turn < _NEVER, turn, -1) for turn in walk.turns]).max(0)
    counts, earlier = walk.counts_before(_NEVER, head), walk.counts_before(last_turn, head)
    doubt = jnp.full_like(no_doubt, ANY_DOUBT)
    for place in walk.counts:
        doubt = jnp.where(earlier.is_exact & (walk.turns[place] == last_turn), np.int32(place), doubt)
    result = Estimate(
        kept._replace(end=_after(head, jnp.where(counts.is_exact, counts.most, earlier.most))),
        jnp.where(counts.is_exact, no_doubt, doubt),
        _after(head, counts.least),
        _after(head, counts.most),
        counts.most <= HEAD,
    )
    return _with_other_cuts(result, table, head, walk, others) if others else result


def _with_other_cuts(result: Estimate, table: Table, head: Token, walk: _Walk, others: list[int]) -> Estimate:
    """A row that has any of these cuts is cut by the shared rules: here if its head is enough, else later."""
    cuts = walk.filters.cuts

    def first_turn(places: list[int]) -> jax.Array:
        # A `Rescale` has a turn in every row, but counts here only where it is dynamic.
        return jnp.stack([jnp.where(jnp.asarray(cuts[i].used), walk.turns[i], _NEVER) for i in places]).min(0)

    has_other = first_turn(others) < _NEVER
    unknown = Estimate(result.kept, jnp.full_like(result.doubt, ANY_DOUBT), START, START, ~has_other)
    result = select(has_other, unknown, result)
    # Every cut that sums the row, but for a count, must find it within the head already.
    is_small = has_other & (walk.counts_before(first_turn(others + walk.places(KeepMass)), head).most <= HEAD)

    def cut_head(head: Token, filters: Filters, uncut: Kept, is_wanted: jax.Array) -> Kept:
        kept = cut_row(ArrayRow.of_head(head, table.vocab_size), filters, uncut, is_wanted)
        return kept.ending_by(Token(head.logit[-1], head.id[-1]).next())

    def cut_heads() -> Estimate:
        kept = jax.vmap(cut_head)(head, walk.filters, walk.uncut, is_small)
        settled = Estimate(kept, jnp.full_like(result.doubt, NO_DOUBT), kept.end, kept.end, is_small)
        return select(is_small, settled, result)

    return if_any(is_small, cut_heads, result, like=table.logits)


def _counts_for_mass(
    table: Table, head: Token, kept: Kept, counts: _Counts, numerator: jax.Array, is_used: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The least and the most tokens that a share of the mass can keep."""

    def total(row: ArrayRow, kept: Kept) -> jax.Array:
        return row.reduce(lambda tokens: (weights(kept, tokens),), FLOAT_SUM)[0]

    def weights(kept: Kept, tokens: Token) -> jax.Array:
        return jnp.where(kept.in_prefix(tokens), jnp.exp2(-kept.depth(tokens.logit)), np.float32(0))

    def at(count: jax.Array) -> jax.Array:
        return jnp.where(jnp.arange(HEAD + 1, dtype=jnp.int32)[None] == count[:, None], before, 0).max(1)

    # A share in floats is within this of the exact one. Each addition errs by at most 2**-24, and a sum has
    # one for each block, each id of a block and each token of the head. The exponentials err by 1e-5, and the
    # exact masses round away 1e-6.
    margin = np.float32((table.maxima.shape[1] + 256) * 2.0**-23 + 2.0**-15)
    with jax.named_scope("filter"):
        before = jnp.pad(jnp.cumsum(jax.vmap(weights)(kept, head), axis=1), [(0, 0), (1, 0)])
        has_tail = is_used & (counts.most > HEAD)
        high = for_rows(table, has_tail, total, kept, at(counts.most), is_common=True)
        low = jnp.where(counts.is_exact, high, at(counts.least))
        share = numerator.astype(jnp.float32) / ALL_MASS
        least = (before < ((share - margin) * low)[:, None]).sum(1, dtype=jnp.int32)
        most = (before < ((share + margin) * high)[:, None]).sum(1, dtype=jnp.int32)
    return least.clip(1), most.clip(1)


def _after(head: Token, count: jax.Array) -> Token:
    """The place after each row's first `count` tokens, of which there is at least one."""
    last = jax.vmap(lambda own, place: Token(own.logit[place], own.id[place]))(head, count.clip(1, HEAD) - 1)
    return select(count <= HEAD, last.next(), END)
