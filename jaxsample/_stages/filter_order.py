"""The order in which a request's filters run."""

from collections.abc import Sequence
from typing import Self

import flax.struct
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxsample._core.pytrees import serializable
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._params.filter_order import FILTER_FIELDS, filters_in_use, full_filter_order
from jaxsample._stages.arrays import empty_id_list, id_list
from jaxsample._stages.context import Context
from jaxsample._stages.plan import Plan
from jaxsample._stages.stage import Stage


@serializable
@flax.struct.dataclass
class FilterOrder(Stage):
    """`places[i]` is the place in a row's own order of the filter that is number `i` in the default order."""

    places: ArrayLike

    field = "filter_order"
    limit = None

    @classmethod
    def pack(cls, request: Request) -> Self | None:
        params, config = request.params, request.config
        if params.filter_order is None:
            return None
        order = full_filter_order(params.filter_order)
        # Bodies in llama.cpp's style all have an order. One that makes no difference needs no room in a pin.
        has_room = config.pin is False or cls.is_in_pin(config)
        that_matter = order if has_room else filters_in_use(params)
        if list(that_matter) == [name for name in FILTER_FIELDS if name in that_matter]:
            return None
        return cls(id_list(map(order.index, FILTER_FIELDS)))

    @classmethod
    def pinned(cls, config: SamplerConfig) -> Self:
        return cls(empty_id_list(len(FILTER_FIELDS)))

    @classmethod
    def fit(cls, rows: Sequence[Self]) -> Self:
        return rows[0]

    def describe(self) -> str:
        return "used"

    def plan(self, plan: Plan, context: Context) -> Plan:
        own = jnp.asarray(self.places)
        places = {
            field: jnp.where(context.used, own[:, default], default)
            for default, field in enumerate(FILTER_FIELDS.values())
        }
        return plan.replace(places=places)
