"""One device's way from logits to tokens: plan, draw and report."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._core.result import Result
from jaxsample._core.status import Status
from jaxsample._kernels import implementations
from jaxsample._kernels.interface import DrawInputs
from jaxsample._kernels.xla.edits import apply_edits
from jaxsample._sampler.batch import stages_of
from jaxsample._sampler.planning import plan_of
from jaxsample._sampler.randomness import randomness_of
from jaxsample._sampler.report import for_a_copy, report
from jaxsample._sampler.rows import Rows
from jaxsample._stages.filter import kept_by
from jaxsample._stages.temperature_gradient import temperature_with_gradient

# A last change to the draw, such as the classic rule for drafts.
Rule = Callable[[Rows, DrawInputs], DrawInputs]


def sample_rows(rows: Rows, rule: Rule | None = None) -> Result:
    config, plan = rows.batch.config, plan_of(rows)
    inputs = DrawInputs(
        plan.logits(),
        plan.status,
        plan.filters(),
        randomness_of(rows),
        config.vocab_size,
        with_stats=config.stats,
        max_kept=config.max_kept,
    )
    for used, stage in stages_of(rows.batch):
        inputs = stage.amend_draw(inputs, rows.context.only_if(used))
    if rule is not None:
        inputs = rule(rows, inputs)
    asked = inputs if plan.raw is None else for_a_copy(inputs)
    return report(rows, plan, inputs, implementations.draw(asked, config.implementation))


def process_rows(rows: Rows) -> jax.Array:
    plan = plan_of(rows)
    logits, found = apply_edits(plan.logits(), rows.context.vocab_size), kept_by(plan, rows.context)
    fixed = jnp.where(plan.filters().is_random, plan.temperature, np.float32(1))
    temperature = temperature_with_gradient(plan, logits, fixed, found, rows.context)[:, None]
    kept, status = found.kept, found.status[:, None]
    # The inner `where` keeps -inf from making the temperature's gradient NaN.
    scaled = jnp.where(kept, jnp.where(kept, logits, np.float32(0)) / temperature, -jnp.inf)
    unread = jnp.where((status == Status.INACTIVE.value) & ~jnp.isnan(logits), logits, -jnp.inf)
    has_no_token = (status == Status.INACTIVE.value) | (status == Status.ALL_MASKED.value)
    return jnp.where(status == 0, scaled, jnp.where(has_no_token, unread, jnp.nan))
