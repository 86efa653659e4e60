"""Keeping a schema's numbers exact.

llguidance reads each number as a float64, and can miss a long fraction's last bit. It writes a whole number
through an int64, which saturates, and which cannot be negated at its lowest.
"""

import json
import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, TypeGuard

from jaxsample._core.extras import import_extra

ALL_EXACT = 2**53  # Below this, a float64 holds every integer and its neighbours.
_INT64_MAX = 2**63 - 1
_HIGHEST = 2**63 - 1024  # The highest float64 that an int64 holds.
_NEEDS_OTHER_BOUND = 10**18  # llguidance overflows on a range that starts here and has no end.
MAX_DIVISOR = 2**32 // 10 - 1  # It keeps ten times a remainder in 32 bits.
_WAY_OUT = "so give such a number as a string"
SIDES = {1: ("maximum", "exclusiveMaximum"), -1: ("minimum", "exclusiveMinimum")}


def with_exact_numbers(schema: dict[str, Any], *, may_be_integer: bool) -> dict[str, Any]:
    """One level of a schema, with numbers that llguidance keeps to. Raises ValueError if there are none.

    Constants stay exact, and bounds move inward. `may_be_integer` says whether its value can be held to the
    type integer, here or by another schema.
    """
    schema = schema | {key: _exact(schema[key], may_be_integer) for key in ("const", "enum") if key in schema}
    if schema.get("multipleOf", 1) > MAX_DIVISOR:
        raise ValueError(f"the mask cannot follow a multipleOf over {MAX_DIVISOR}")

    limits = {}  # For each side that has a large bound: the highest value of `sign * number`.
    for sign, (inclusive, exclusive) in SIDES.items():
        bounds = {key: sign * schema[key] for key in (inclusive, exclusive) if is_number(schema.get(key))}
        if bounds and abs(min(bounds.values())) >= ALL_EXACT:
            limits[sign] = min(math.floor(bound) - (key == exclusive) for key, bound in bounds.items())
            schema = {key: value for key, value in schema.items() if key not in bounds}
            schema[inclusive] = sign * _large_bound(limits[sign], sign, schema)
        else:
            schema |= {key: sign * small_bound(bound) or 0 for key, bound in bounds.items()}  # Never -0.0.
    for sign, limit in limits.items():
        if limit <= -_NEEDS_OTHER_BOUND and not schema.keys() & SIDES[-sign]:
            schema[SIDES[-sign][0]] = -sign * _large_bound(_INT64_MAX, -sign, schema)
    if len(limits) == 2 and -limits[-1] <= limits[1] and schema["minimum"] > schema["maximum"]:
        raise ValueError(f"the mask can write no number from {-limits[-1]} to {limits[1]}, {_WAY_OUT}")
    return schema


def read_as(number: float) -> float | None:
    """The float whose JSON llguidance reads as this one, if there is one."""
    candidates = (number, math.nextafter(number, math.inf), math.nextafter(number, -math.inf))
    return next((candidate for candidate in candidates if as_read(candidate) == number), None)


def _exact(data: Any, may_be_integer: bool) -> Any:
    """What to give llguidance so that it writes a constant."""
    if isinstance(data, Mapping):
        return {key: _exact(item, may_be_integer) for key, item in data.items()}
    if isinstance(data, list):
        return [_exact(item, may_be_integer) for item in data]
    if not is_number(data) or (isinstance(data, int) and abs(data) < ALL_EXACT):
        return data
    if isinstance(data, int) and abs(data) <= _HIGHEST:
        if float(data) == data:
            return data
    elif abs(data) < ALL_EXACT or (abs(data) < 1e308 and _is_printed_as_it_is(data, may_be_integer)):
        candidate = read_as(float(data))
        if candidate is not None:
            return candidate
    raise ValueError(f"the mask cannot write {data} exactly, {_WAY_OUT}")


def _is_printed_as_it_is(number: float, may_be_integer: bool) -> bool:
    """Whether a large number that llguidance holds as a float comes out the same."""
    return _printed(number) == number and (abs(number) <= _HIGHEST or not may_be_integer)


def small_bound(limit: float) -> float:
    """An upper bound that llguidance reads as `limit`, or else as a float just below it."""
    if not isinstance(limit, float) or abs(limit) >= ALL_EXACT:
        return limit
    if (bound := read_as(limit)) is not None:
        return bound
    bound = limit
    while as_read(bound) > limit:
        bound = math.nextafter(bound, -math.inf)
    return bound


def _large_bound(limit: int, sign: int, schema: Mapping[str, Any]) -> int:
    """The highest bound on `sign * number`, not above `limit`, that llguidance keeps to."""
    types = schema.get("type")
    types = types if isinstance(types, list) else [types]
    is_integer = "integer" in types and "number" not in types
    if is_integer and sign == 1 and limit >= _INT64_MAX:
        return _INT64_MAX  # This one saturates to itself.
    if limit < -_HIGHEST:
        raise ValueError(f"the mask cannot write numbers beyond int64, such as {sign * limit}, {_WAY_OUT}")
    bound = float(min(limit, _HIGHEST))
    while bound > limit or (not is_integer and _printed(bound) > limit):
        bound = math.nextafter(bound, -math.inf)
    return int(bound)


def as_read(number: float) -> float:
    """The float64 that llguidance makes of a float's JSON. Given options, it writes a schema out again."""
    if len(repr(number)) <= 16 and "e" not in repr(number):  # Up to 15 digits are always read exactly.
        return number
    matcher = import_extra("llguidance", "structured").LLMatcher
    grammar = matcher.grammar_from_json_schema(json.dumps({"const": number}), overrides={})
    return json.loads(grammar)["grammars"][0]["json_schema"]["const"]


def _printed(number: float) -> Fraction:
    """The value of the shortest digits that read back as this float64."""
    return Fraction(repr(float(number)))


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)
