"""What editors and type checkers see of the parameter classes. None of it has an effect at run time.

Most fields take more forms than they keep: `stop="END"` is read back as `["END"]`. A type checker takes a
dataclass's argument types from a descriptor's `__set__`, and its attribute types from `__get__`, so a field
that is annotated with `Converted` gets both right from its one declaration.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Generic, ParamSpec, Protocol, TypeVar

import jax
import numpy as np

Kept = TypeVar("Kept")
Given = TypeVar("Given")

if TYPE_CHECKING:
    _Arguments = ParamSpec("_Arguments")

    class Converted(Generic[Kept, Given]):
        """A field that holds a `Kept`, and may also be given a `Given`."""

        def __get__(self, instance: object, owner: object = None, /) -> Kept: ...
        def __set__(self, instance: object, value: Kept | Given, /) -> None: ...

    class _Clone(Protocol[_Arguments]):
        def __get__(self, instance: Kept, owner: object = None, /) -> Callable[_Arguments, Kept]: ...

    def clone_like(
        get_class: Callable[[], Callable[_Arguments, object]],
    ) -> Callable[[object], _Clone[_Arguments]]:
        """Gives a `clone` method the same arguments as a class."""
        raise NotImplementedError

else:

    class Converted:
        """Leaves only the kept type, which pydantic checks."""

        def __class_getitem__(cls, types: tuple[Any, Any]) -> Any:
            return Annotated[types[0], None]


Array = np.ndarray | jax.Array
IntLike = int | np.integer | Array
FloatLike = float | np.floating | IntLike
BoolLike = bool | np.bool_ | Array

IntField = Converted[Kept, IntLike]
FloatField = Converted[Kept, FloatLike]
BoolField = Converted[Kept, BoolLike]
IdsField = Converted[Kept, Iterable[IntLike]]
IdListsField = Converted[Kept, Iterable[Iterable[IntLike]]]
OneOrManyIdsField = Converted[Kept, IntLike | Iterable[IntLike] | None]
OneOrManyStringsField = Converted[Kept, Iterable[str] | None]
NestedField = Converted[Kept, Mapping[str, object]]
