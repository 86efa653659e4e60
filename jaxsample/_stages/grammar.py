"""Marking the requests that have a grammar, which are an error without a mask."""

import flax.struct

from jaxsample._core.pytrees import serializable
from jaxsample._core.status import Status
from jaxsample._stages.context import Context
from jaxsample._stages.plan import Plan
from jaxsample._stages.stage import Pin, Stage


@serializable
@flax.struct.dataclass
class Grammar(Stage):
    """It has no arrays: a batch only records which rows use it."""

    field = "structured_outputs"
    pin = Pin.EVERY

    def plan(self, plan: Plan, context: Context) -> Plan:
        return plan if context.has_grammar_mask else plan.failing(context.used, Status.MISSING_MASK)
