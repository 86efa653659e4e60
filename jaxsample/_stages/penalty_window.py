"""The penalties over the last tokens of the prompt and the output, as llama.cpp has them."""

import dataclasses
from typing import ClassVar

import flax.struct
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxsample._core.pytrees import serializable
from jaxsample._params.sampling import SamplingParams
from jaxsample._stages.context import Context
from jaxsample._stages.frequency_penalty import FrequencyPenalty
from jaxsample._stages.plan import Plan
from jaxsample._stages.presence_penalty import PresencePenalty
from jaxsample._stages.repetition_penalty import RepetitionPenalty
from jaxsample._stages.stage import Stage

PENALTIES = (RepetitionPenalty, FrequencyPenalty, PresencePenalty)


@serializable
@flax.struct.dataclass
class PenaltyWindow(Stage):
    """Points the three penalties' edits at the `last_n` tokens, or all for -1. It is planned after them."""

    last_n: ArrayLike

    field = "penalty_last_n"
    request_fields: ClassVar = {"last_n": "penalty_last_n"}

    @classmethod
    def is_on(cls, params: SamplingParams) -> bool:
        return params.penalty_last_n is not None and any(penalty.is_on(params) for penalty in PENALTIES)

    def plan(self, plan: Plan, context: Context) -> Plan:
        history, last_n = context.prompt + context.output, context.scalars(self.last_n, jnp.int32)
        window = jnp.where(last_n < 0, history.length, jnp.minimum(last_n, history.length))
        for penalty in PENALTIES:
            for edit in plan.edits.get(penalty.field, ()):
                # In the other rows, the window is just the part of the history that the edit lists.
                own = jnp.where(context.used, window, edit.ids.length)
                plan = plan.with_edits(penalty.field, (dataclasses.replace(edit, ids=history, window=own),))
        return plan
