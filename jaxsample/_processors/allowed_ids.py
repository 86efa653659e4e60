"""Only some tokens may be generated."""

from jaxsample._draw.edits import Edit, Operation
from jaxsample._draw.id_lists import IdLists
from jaxsample._features.context import Context, Values
from jaxsample._features.feature import Feature, empty_id_list, id_list, list_capacity
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._processors.built_in import EditingProcessor
from jaxsample._pytrees import pytree_dataclass


@pytree_dataclass
class AllowedIds(EditingProcessor):
    """Sets every logit to -inf but those of some ids.

    Attributes:
        ids: int32 `[n]`, padded with -1.

    Examples:
        >>> AllowedIds(jnp.array([0, 2]))(None, None, jnp.ones(3)).tolist()
        [1.0, -inf, 1.0]
    """

    ids: Values

    def edits(self, context: Context) -> tuple[Edit, ...]:
        return (Edit(Operation.KEEP_ONLY, IdLists.of(context.lists(self.ids)), context.used),)


class AllowedIdsFeature(Feature[AllowedIds]):
    field = pin = "allowed_token_ids"

    def pack(self, request: Request) -> AllowedIds | None:
        allowed = request.params.allowed_token_ids
        return None if allowed is None else AllowedIds(id_list(set(allowed)))

    def pinned(self, config: SamplerConfig) -> AllowedIds:
        return AllowedIds(empty_id_list(list_capacity(config)))


ALLOWED_IDS = AllowedIdsFeature()
