"""The decoding methods of docs/methods-spec.md. They run before the draw, and leave it a plainer row."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._draw.arithmetic import guard, log2, multiply
from jaxsample._draw.filters import ALL_MASS, Filters
from jaxsample._draw.shard import BLOCK, Shard
from jaxsample._draw.xla.distribution import Distribution
from jaxsample._draw.xla.dynamic_temperature import dynamic_temperature
from jaxsample._draw.xla.lockstep import when
from jaxsample._draw.xla.row import Row, Token
from jaxsample._draw.xla.top_n_sigma import within_sigmas
from jaxsample._draw.xla.truncation import HEAD, Truncation, nucleus_limit, search

# Says which tokens of a distribution a filter keeps.
_Rule = Callable[[Distribution], jax.Array]


def apply_methods(row: Row, filters: Filters) -> tuple[Row, Filters]:
    """A row and filters without methods that have the same kept tokens, at the same temperature."""
    if (methods := filters.methods) is None:
        return row, filters
    if (n := methods.top_n_sigma) is not None:
        logits = row.read_all().logit
        row = row.with_logits(when(row, n > 0, lambda row: within_sigmas(row, n), logits))
    if methods.dynatemp_range is not None:
        dynamic = functools.partial(dynamic_temperature, filters=filters)
        filters = filters.at_temperature(when(row, methods.dynatemp_range > 0, dynamic, filters.temperature))
    if rules := _rules_after_top_p(filters):
        is_used = jnp.stack([is_on for is_on, _ in rules]).any()
        row = row.with_logits(_cut(row.only_if(is_used), filters, rules))
        filters = filters.unfiltered_where(is_used)
    return row, dataclasses.replace(filters, methods=None)


def surprise(row: Row, truncation: Truncation, token: jax.Array) -> jax.Array:
    """`-log2` of a token's probability among the kept ones; inf if it is not one of them."""
    kept = Distribution(truncation.kept(row), row.first, truncation.filters.scale, row.shard)
    depth = row.shard.min(jnp.where(kept.tokens.id == token, kept.depths, jnp.inf).min())
    return guard(depth + log2(kept.total))


def _rules_after_top_p(filters: Filters) -> list[tuple[jax.Array, _Rule]]:
    """In order, each filter that some row can use, and whether this row does."""
    methods, rules = filters.methods, list[tuple[jax.Array, _Rule]]()
    assert methods is not None
    if (numerator := methods.typical_p) is not None:
        rules.append((numerator < ALL_MASS, functools.partial(_typical, numerator)))
    if (cutoff := methods.epsilon_cutoff) is not None:
        rules.append((cutoff > 0, functools.partial(_epsilon, cutoff)))
    if (cutoff := methods.eta_cutoff) is not None:
        rules.append((cutoff > 0, functools.partial(_eta, cutoff)))
    if (threshold := methods.xtc_threshold) is not None:
        rules.append((threshold <= 0.5, functools.partial(_xtc, threshold)))
    if (mu := methods.mirostat_mu) is not None:
        rules.append((mu < jnp.inf, functools.partial(_mirostat, mu)))
    return rules


def _cut(row: Row, filters: Filters, rules: list[tuple[jax.Array, _Rule]]) -> jax.Array:
    """The aligned logits after min-p, top-k, top-p and the rules. An inactive row keeps all of its own."""
    truncation, tokens = Truncation(filters, row.first), row.read_all()

    def apply_rules(row: Row, logits: jax.Array, shard: Shard) -> jax.Array:
        def apply(rule: _Rule, logits: jax.Array, _: Row) -> jax.Array:
            return jnp.where(rule(Distribution.of(logits, filters.scale, shard)), logits, -jnp.inf)

        for is_on, rule in rules:
            logits = when(row, is_on, functools.partial(apply, rule, logits), logits)
        return logits

    def in_head(row: Row) -> jax.Array:
        # In the order of their ids, the few tokens that top-k leaves are a vocabulary of one block.
        head = row.head(HEAD)
        is_kept = truncation.kept_in_head(head) & truncation.is_in_min_p(head)
        ids, logits = jax.lax.sort_key_val(head.id, jnp.where(is_kept, head.logit, -jnp.inf))
        block = jnp.pad(logits, (0, BLOCK - HEAD), constant_values=-jnp.inf)
        logits = apply_rules(row, block, Shard(BLOCK, BLOCK))[:HEAD]
        places = ids - row.shard.first_block * BLOCK
        nothing = jnp.full_like(tokens.logit, -jnp.inf)
        logits = jnp.where(row.shard.owns(ids), logits, -jnp.inf)
        return nothing.at[places].max(logits, mode="drop", wrap_negative_indices=False)

    def in_row(row: Row) -> jax.Array:
        return apply_rules(row, truncation.kept(row).logit, row.shard)

    logits = when(row, truncation.uses_head, in_head, tokens.logit)
    return when(row, ~jnp.asarray(truncation.uses_head), in_row, logits)


def _typical(numerator: jax.Array, left: Distribution) -> jax.Array:
    # This is top-p in another order: by rising distance from the mean depth, then rising id.
    nearness = -jnp.abs(left.depths - left.mean_depth)
    nearness = jnp.where(nearness == 0, np.float32(0), nearness)
    end = search(nearness, left.masses, nucleus_limit(left.total_mass, numerator), left.shard)
    return Token(nearness, left.tokens.id).is_before(end)


def _epsilon(cutoff: jax.Array, left: Distribution) -> jax.Array:
    return left.no_deeper_than(left.depth_of(cutoff))


def _eta(cutoff: jax.Array, left: Distribution) -> jax.Array:
    by_entropy = multiply(-log2(cutoff), np.float32(0.5)) + left.mean_depth
    return left.no_deeper_than(jnp.maximum(left.depth_of(cutoff), by_entropy))


def _xtc(threshold: jax.Array, left: Distribution) -> jax.Array:
    (logits, ids), shard = left.tokens, left.shard
    is_choice = left.no_deeper_than(jnp.where(threshold > 0, left.depth_of(threshold), jnp.inf))
    is_choice &= logits > -jnp.inf
    least = shard.min(jnp.where(is_choice, logits, jnp.inf).min())
    last = shard.max(jnp.where(is_choice & (logits == least), ids, -1).max())
    return ~is_choice | (ids == last)


def _mirostat(mu: jax.Array, left: Distribution) -> jax.Array:
    return left.no_deeper_than(mu - log2(left.total))
