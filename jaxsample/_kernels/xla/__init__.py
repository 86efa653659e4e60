"""The portable implementation of the draw, in XLA's own operations.

One pass finds each block's greatest logit (`table.py`). A row's first tokens then show what its cuts keep
(`estimate.py`), and a few blocks hold its winner (`choice.py`). Only the rows that need more are
read again, a group at a time (`whole_rows.py`).
"""

import dataclasses

import jax
import jax.numpy as jnp

from jaxsample._core.branching import if_any, if_any_or_on_gpu
from jaxsample._core.status import Status, check_top, fail
from jaxsample._kernels.edits import EditedLogits
from jaxsample._kernels.interface import DrawInputs, DrawOutputs, Ranking, RankingQuery
from jaxsample._kernels.rules.cutting import needs_sums
from jaxsample._kernels.rules.distribution import Distribution
from jaxsample._kernels.rules.tokens import Token
from jaxsample._kernels.xla.choice import choose
from jaxsample._kernels.xla.edits import apply_edits
from jaxsample._kernels.xla.estimate import estimate
from jaxsample._kernels.xla.inverse_cdf import invert
from jaxsample._kernels.xla.kept_rows import KeptRows
from jaxsample._kernels.xla.ranking import rank_tokens
from jaxsample._kernels.xla.stats import measure, with_kept_ids
from jaxsample._kernels.xla.table import HEAD, Table
from jaxsample._kernels.xla.whole_rows import for_rows


def draw(inputs: DrawInputs) -> DrawOutputs:
    """Logits with no mask or edit may have fewer rows than the other inputs. They then repeat."""
    logits, status = inputs.logits, inputs.status
    given = table = _table(inputs, EditedLogits(logits.values))
    if logits.mask is not None or logits.edits:
        status = fail(status, given.top == jnp.inf, Status.INVALID_LOGITS)  # A mask must not hide NaN.
        table = _table(inputs, logits)
    status = check_top(status, table.top)
    is_healthy = status == Status.OK.value
    # Without the barrier, XLA would work the settings out again for every token.
    filters = jax.lax.optimization_barrier(inputs.filters)
    filters = dataclasses.replace(filters, is_random=filters.is_random & is_healthy)
    inputs = dataclasses.replace(inputs, status=status, filters=filters)

    first = table.first()
    if (head := _head(inputs, table, first)) is not None:
        first = Token(table.top, head.id[:, 0])  # The same token, which a GPU then need not find twice.
    estimated = estimate(table, head, filters, first)
    tokens, kept = choose(table, head, filters, inputs.randomness, estimated, _wants_kept(inputs))
    if (uniform := inputs.randomness.uniform) is not None:
        own = filters.cuts, kept, uniform
        tokens = for_rows(table, filters.is_random, invert, own, tokens, is_common=True)
    if inputs.forced is not None:
        tokens = jnp.where(inputs.forced >= 0, inputs.forced, tokens)
    rows = KeptRows(table, filters.cuts, kept, head, estimated.is_in_head)
    return _report(inputs, given, rows, jnp.where(is_healthy, tokens, 0))


def _table(inputs: DrawInputs, logits: EditedLogits) -> Table:
    is_changed = logits.mask is not None or logits.edits
    values = apply_edits(logits, inputs.vocab_size) if is_changed else logits.values
    return Table.of(values, inputs.vocab_size, len(inputs.status))


def _wants_kept(inputs: DrawInputs) -> jax.Array | bool:
    """The rows whose kept set must be known, and not only their token."""
    if inputs.with_stats or inputs.with_kept or inputs.randomness.uniform is not None:
        return True
    wants_kept = False if inputs.wants_surprise is None else inputs.wants_surprise
    if inputs.ranking is not None and inputs.ranking.processed:
        return wants_kept | (inputs.ranking.count >= 0)
    return wants_kept


def _head(inputs: DrawInputs, table: Table, first: Token) -> Token | None:
    """The rows' first tokens, if some cut can use them. While no row does, the first one fills the head."""
    uses = [cut.used for cut in inputs.filters.cuts if cut.used is not None and needs_sums(cut)]
    if not uses:
        return None
    if inputs.max_kept is not None:
        return table.head()
    is_wanted = jnp.stack(uses).any(0) & inputs.filters.is_random
    if inputs.ranking is not None and (inputs.ranking.processed or not inputs.logits.edits):
        is_wanted |= inputs.ranking.count >= 0
    unread = jax.tree.map(lambda x: jnp.tile(x[:, None], (1, HEAD)), first)
    return if_any_or_on_gpu(is_wanted, table.head, unread, like=table.logits)


def _report(inputs: DrawInputs, given: Table, rows: KeptRows, tokens: jax.Array) -> DrawOutputs:
    filters, is_healthy = inputs.filters, inputs.status == Status.OK.value
    kept = temperature = surprise = stats = ranking = None
    if inputs.with_kept:
        kept = (rows.whole()[:, : inputs.logits.values.shape[1]] > -jnp.inf) & is_healthy[:, None]
    if filters.is_dynamic:
        temperature = jnp.where(filters.is_random, rows.kept.temperature, filters.temperature)
    if inputs.wants_surprise is not None:
        chosen = jax.tree.map(lambda x: x[:, 0], rows.table.find(tokens[:, None]))
        is_wanted, zeros = inputs.wants_surprise & filters.is_random, jnp.zeros_like(filters.scale)
        surprise = rows.each(is_wanted, Distribution.surprise, chosen, zeros)
    with jax.named_scope("logprobs"):
        if inputs.with_stats:
            stats = measure(rows, tokens, is_healthy, filters.is_random)
            if inputs.max_kept is not None:
                stats = with_kept_ids(stats, rows.as_prefix(), given, inputs.max_kept)
        if inputs.ranking is not None:
            ranking = _ranking(inputs, inputs.ranking, given, rows, tokens)
    return DrawOutputs(tokens, inputs.status, ranking, stats, kept, temperature, surprise)


def _ranking(
    inputs: DrawInputs, query: RankingQuery, given: Table, rows: KeptRows, tokens: jax.Array
) -> Ranking:
    logits, is_wanted = inputs.logits, (inputs.status == Status.OK.value) & (query.count >= 0)

    def ranked_rows() -> KeptRows:
        if query.processed:
            return rows.as_prefix()
        if not logits.edits:
            return KeptRows.uncut(rows.table, rows.head)
        masked = EditedLogits(logits.values, logits.mask)
        return KeptRows.uncut(given if logits.mask is None else _table(inputs, masked))

    def rank() -> Ranking:
        return rank_tokens(ranked_rows(), tokens, query, is_wanted)

    return if_any(is_wanted, rank, query.nothing(), like=given.logits)
