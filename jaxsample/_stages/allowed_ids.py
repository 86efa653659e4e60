"""Only some tokens may be generated."""

from typing import ClassVar, Self

from jaxsample._core.id_lists import IdLists
from jaxsample._core.pytrees import pytree_dataclass
from jaxsample._kernels.edits import Edit, Operation
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig
from jaxsample._stages.arrays import empty_id_list, id_list, list_capacity
from jaxsample._stages.built_in import EditingProcessor
from jaxsample._stages.context import Context, Values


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

    field = "allowed_token_ids"
    request_fields: ClassVar = {"ids": "allowed_token_ids"}

    @classmethod
    def pack(cls, request: Request) -> Self | None:
        allowed = request.params.allowed_token_ids
        return None if allowed is None else cls(id_list(set(allowed)))

    @classmethod
    def pinned(cls, config: SamplerConfig) -> Self:
        return cls(empty_id_list(list_capacity(config)))

    def _check(self, vocab_size: int) -> None:
        super()._check(vocab_size)
        if (ids := self._known("ids")) is not None and not (ids >= 0).any():
            raise self._refusal("ids", "leaves no token to generate. List some ids.")

    def edits(self, context: Context) -> tuple[Edit, ...]:
        return (Edit(Operation.KEEP_ONLY, IdLists.of(context.lists(self.ids)), context.used),)
