"""The last step of a call: logprobs, statistics, the stages' states and stops."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxsample._core.branching import if_any, select
from jaxsample._core.result import Logprobs, Result, Stats
from jaxsample._kernels import queries
from jaxsample._kernels.interface import DrawInputs, DrawOutputs, Ranking, RankingQuery, logprobs_of
from jaxsample._kernels.kept_logmass import kept_logmass
from jaxsample._sampler.batch import Batch, stages_of
from jaxsample._sampler.rows import Rows
from jaxsample._sampler.states import states_after
from jaxsample._stages.context import Context
from jaxsample._stages.plan import Plan


def for_a_copy(inputs: DrawInputs) -> DrawInputs:
    """What to ask of a draw from a changed copy of the logits.

    Raw logprobs and `kept_logmass` describe the logits as they were given, so the report finds them itself.
    """
    is_raw = inputs.ranking is not None and not inputs.ranking.processed
    ranking = None if is_raw else inputs.ranking
    return dataclasses.replace(inputs, ranking=ranking, with_kept=_may_not_fit(inputs))


def report(rows: Rows, plan: Plan, inputs: DrawInputs, drawn: DrawOutputs) -> Result:
    return Result(
        drawn.tokens,
        drawn.status,
        logprobs=_logprobs(rows, plan, inputs, drawn),
        stats=_stats(plan, inputs, drawn) if rows.batch.config.stats else None,
        processor_state=states_after(rows, plan.states, drawn),
    )


def is_finished(batch: Batch, context: Context) -> jax.Array:
    """Which of the context's outputs are over, as far as the device can tell: it sees no stop string."""
    finished = jnp.zeros_like(context.used)
    for used, stage in stages_of(batch):
        if (is_over := stage.is_finished(context.only_if(used))) is not None:
            finished |= is_over & used
    return finished & context.used


def _may_not_fit(inputs: DrawInputs) -> bool:
    return inputs.max_kept is not None and inputs.max_kept < inputs.vocab_size


def _temperature(inputs: DrawInputs, drawn: DrawOutputs) -> jax.Array:
    return inputs.filters.temperature if drawn.temperature is None else drawn.temperature


def _stats(plan: Plan, inputs: DrawInputs, drawn: DrawOutputs) -> Stats | None:
    stats = drawn.stats
    if plan.raw is None or not _may_not_fit(inputs):
        return stats
    assert stats is not None and drawn.kept is not None and inputs.max_kept is not None
    given, kept = (x[:, : inputs.vocab_size] for x in (plan.raw.values, drawn.kept))
    is_too_large, zeros = stats.num_kept > inputs.max_kept, jnp.zeros_like(stats.logprob)
    logmass = if_any(is_too_large, lambda: kept_logmass(given, kept, _temperature(inputs, drawn)), zeros)
    return dataclasses.replace(stats, kept_logmass=jnp.where(is_too_large, logmass, zeros))


def _logprobs(rows: Rows, plan: Plan, inputs: DrawInputs, drawn: DrawOutputs) -> Logprobs | None:
    config, query, ranking = rows.batch.config, inputs.ranking, drawn.ranking
    if query is None:
        return None
    if ranking is None:
        assert plan.raw is not None
        ranking, status = queries.ranking(
            plan.raw, drawn.status, query, config.vocab_size, config.implementation, tokens=drawn.tokens
        )
        # A row with no finite logit fails here, although a forced token or a processor may have served it.
        is_empty = (status != drawn.status) & (query.count >= 0)
        ranking = select(is_empty, _ranking_of_empty_rows(drawn.tokens, query), ranking)
    logprobs = logprobs_of(ranking, query.normalize, _temperature(inputs, drawn) if query.processed else None)
    # Normalizing a row with no finite logit gives NaN.
    values = jnp.where(ranking.logits == -jnp.inf, -jnp.inf, logprobs.values)
    return dataclasses.replace(logprobs, values=values)


def _ranking_of_empty_rows(tokens: jax.Array, query: RankingQuery) -> Ranking:
    """Where every logit is -inf, there are no first tokens, and ids are ranked in their own order."""
    nothing = query.nothing()
    ids = nothing.ids.at[:, 0].set(tokens)
    if query.listed is not None:
        ids = ids.at[:, 1 : 1 + query.listed.shape[1]].set(query.listed)
    return dataclasses.replace(nothing, ids=ids, ranks=ids + 1)
