"""The pydantic types that fields are declared with. All of them take NumPy scalars and arrays too."""

import decimal
import math
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field

from jaxsample._params.frozen import FrozenList

T = TypeVar("T")


def plain(value: object) -> Any:
    """Python's own number or list for an array or array scalar; anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def _number(value: object) -> Any:
    value = plain(value)
    if isinstance(value, bool):
        raise ValueError("a bool is not a number here")
    return value


def _exact(value: object) -> Any:
    """Refuses a float that may be another integer, rounded. A round number such as 1e18 is taken as meant."""
    if (
        isinstance(value, float)
        and 2**53 <= abs(value) < math.inf
        and decimal.Decimal(f"{value:.15g}") != value
    ):
        raise ValueError("a float this large may have been rounded, so write it as an integer or a string")
    return value


def _items(value: object) -> Any:
    value = plain(value)
    is_collection = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    return list(value) if is_collection else value


def _not_a_set(value: object) -> Any:
    if isinstance(value, set | frozenset) and len(value) > 1:
        raise ValueError("the order matters, and a set has none")
    return value


def one_or_many(value: object) -> Any:
    """Reads None as no items, and a lone item as a list of one."""
    value = _items(value)
    return [] if value is None else value if isinstance(value, list) else [value]


def _first_occurrences(items: list) -> FrozenList:
    return FrozenList(dict.fromkeys(items))


Bool = Annotated[bool, BeforeValidator(plain)]
Int = Annotated[int, BeforeValidator(lambda value: _exact(_number(value)))]
Float = Annotated[float, BeforeValidator(_number)]
Count = Annotated[Int, Field(ge=0)]
Positive = Annotated[Int, Field(ge=1)]
Fraction = Annotated[Float, Field(ge=0, le=1)]
# A length rule makes pydantic read the string, so half of a surrogate pair is refused too.
Text = Annotated[str, Field(min_length=0)]
Word = Annotated[str, Field(min_length=1)]

List = Annotated[list[T], Field(fail_fast=True), BeforeValidator(_items), AfterValidator(FrozenList)]
Distinct = Annotated[List[T], BeforeValidator(one_or_many), AfterValidator(_first_occurrences)]
Tuple = Annotated[tuple[T, ...], BeforeValidator(lambda value: tuple(one_or_many(value)))]
# For a list or a tuple whose order matters. That of a set of strings differs from process to process.
Ordered = Annotated[T, BeforeValidator(_not_a_set)]
