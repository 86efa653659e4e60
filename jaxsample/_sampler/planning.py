"""The second step of a call: each stage adds its edits or its cut to a plan."""

import dataclasses

import jax.numpy as jnp

from jaxsample._core.masks import pack_ids
from jaxsample._kernels.edits import EditedLogits
from jaxsample._sampler.batch import stages_of
from jaxsample._sampler.randomness import step_keys
from jaxsample._sampler.rows import Rows
from jaxsample._sampler.states import is_out_of_step, states_before
from jaxsample._stages.plan import Plan


def plan_of(rows: Rows) -> Plan:
    plan = Plan.of(_masked(rows), rows.status, rows.context.scalars(rows.batch.temperature))
    if (state := states_before(rows)) is not None:
        plan = plan.replace(states=state.values)
    for used, stage in stages_of(rows.batch):
        if state is not None and stage.has_state:
            plan = plan.failing(stage.rows_with_state(used) & is_out_of_step(rows, state))
        key = step_keys(rows) if stage.takes_key else None
        plan = stage.plan(
            plan, dataclasses.replace(rows.context, used=used & (plan.status == 0), given_key=key)
        )
    return plan


def _masked(rows: Rows) -> EditedLogits:
    """The logits under the grammar's mask and the config's, which is what "raw" logprobs describe."""
    config, mask = rows.batch.config, rows.grammar_mask
    if config.masked_token_ids:
        allowed = ~pack_ids(config.masked_token_ids, config.vocab_size)[None]
        mask = jnp.tile(allowed, (len(rows.logits), 1)) if mask is None else mask[:, : allowed.size] & allowed
    return EditedLogits(rows.logits, mask)
