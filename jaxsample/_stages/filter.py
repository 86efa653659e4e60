"""What the filters have in common.

As a request's field, a filter only adds a cut to the plan. As a processor, it cuts a copy of the row.
"""

import abc
import dataclasses

import jax
import jax.numpy as jnp

from jaxsample._core.status import Status, fail
from jaxsample._kernels.cuts import Cut
from jaxsample._kernels.edits import EditedLogits
from jaxsample._kernels.queries import KeptSet, kept_set
from jaxsample._stages.built_in import BuiltInProcessor
from jaxsample._stages.context import Context
from jaxsample._stages.plan import Plan
from jaxsample._stages.stage import Pin


class Filter(BuiltInProcessor):
    """A stage that takes tokens away by one cut. docs/methods-spec.md defines each."""

    pin = Pin.NAMED

    @abc.abstractmethod
    def cut(self, context: Context) -> Cut:
        """The cut at this step, whose `used` is False where the filter is off."""

    def is_valid(self, context: Context) -> jax.Array:
        """Which rows' values have a meaning. Traced ones have passed no check. By default, all from 0."""
        return jnp.stack([context.scalars(getattr(self, name)) >= 0 for name in self.request_fields]).all(0)

    def plan(self, plan: Plan, context: Context) -> Plan:
        return with_checked_cut(plan, self.field, self.cut(context), self.is_valid(context), context)

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        return cut_copy(self.plan(plan_for_copy(logits, context), context), context)


def with_checked_cut(plan: Plan, field: str, cut: Cut, is_valid: jax.Array, context: Context) -> Plan:
    """Adds a cut for the context's rows, and fails those of them whose values are not valid."""
    assert cut.used is not None
    cut = dataclasses.replace(cut, used=cut.used & context.used & is_valid)
    return plan.with_cut(field, cut).failing(context.used & ~is_valid)


def plan_for_copy(logits: jax.Array, context: Context) -> Plan:
    """The plan that a processor starts from: no cut, and a temperature of 1."""
    status = fail(jnp.int32(Status.OK), ~context.used, Status.INACTIVE)
    return Plan(EditedLogits(logits), status, jnp.ones(len(logits), jnp.float32))


def kept_by(plan: Plan, context: Context) -> KeptSet:
    config = context.config
    return kept_set(plan.logits(), plan.status, plan.filters(), config.vocab_size, config.implementation)


def cut_copy(plan: Plan, context: Context) -> jax.Array:
    """The logits that a plan with no edits keeps. A bad row passes unchanged, and a bad setting gives NaN."""
    kept, status, _ = kept_by(plan, context)
    logits = jnp.where(kept | (status != 0)[:, None], plan.start.values, -jnp.inf)
    return jnp.where((status == Status.INVALID_SETTINGS.value)[:, None], jnp.nan, logits)
