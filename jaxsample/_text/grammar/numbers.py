"""Keeping a schema's numbers exact.

llguidance reads each number as a float64, and can miss a long fraction's last bit. It writes a whole number
through an int64, which saturates, and which cannot be negated at its lowest.
"""

import json
import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, TypeGuard

from jaxsample._extras import import_extra

_ALL_EXACT = 2**53  # Below this, a float64 holds every integer and its neighbours.
_INT64_MAX = 2**63 - 1
_HIGHEST = 2**63 - 1024  # The highest float64 that an int64 holds.
_NEEDS_OTHER_BOUND = 10**18  # llguidance overflows on a range that starts here and has no end.
_MAX_DIVISOR = 2**32 // 10 - 1  # It keeps ten times a remainder in 32 bits.
_SPARE_DIGITS = 9  # A bound that moves inward gives up at most a billionth of its range.
_WAY_OUT = "so give such a number as a string"
_SIDES = {1: ("maximum", "exclusiveMaximum"), -1: ("minimum", "exclusiveMinimum")}


def with_exact_numbers(schema: dict[str, Any], *, may_be_integer: bool) -> dict[str, Any]:
    """One level of a schema, with numbers that llguidance keeps to. Raises ValueError if there are none.

    Constants stay exact, and bounds move inward. `may_be_integer` says whether its value can be held to the
    type integer, here or by another schema.
    """
    schema = schema | {key: _exact(schema[key], may_be_integer) for key in ("const", "enum") if key in schema}
    if _is_number(divisor := schema.get("multipleOf", 1)) and abs(divisor) > _MAX_DIVISOR:
        raise ValueError(f"llguidance cannot follow a multipleOf over {_MAX_DIVISOR}")

    limits = {}  # For each side that has a large bound: the highest value of `sign * number`.
    for sign, (inclusive, exclusive) in _SIDES.items():
        bounds = {key: sign * schema[key] for key in (inclusive, exclusive) if _is_number(schema.get(key))}
        if bounds and abs(min(bounds.values())) >= _ALL_EXACT:
            limits[sign] = min(math.floor(bound) - (key == exclusive) for key, bound in bounds.items())
            schema = {key: value for key, value in schema.items() if key not in bounds}
            schema[inclusive] = sign * _large_bound(limits[sign], sign, schema)
        else:
            schema |= {key: sign * _small_bound(bound) for key, bound in bounds.items()}
    for sign, limit in limits.items():
        if limit <= -_NEEDS_OTHER_BOUND and not schema.keys() & _SIDES[-sign]:
            schema[_SIDES[-sign][0]] = -sign * _large_bound(_INT64_MAX, -sign, schema)
    if len(limits) == 2 and -limits[-1] <= limits[1] and schema["minimum"] > schema["maximum"]:
        raise ValueError(f"llguidance can write no number from {-limits[-1]} to {limits[1]}, {_WAY_OUT}")
    return schema


def fractional_bounds(document: Any) -> set[tuple[int, float]]:
    """The bounds anywhere in a schema that are not whole numbers, each with the sign of its side."""
    if isinstance(document, list | tuple):
        return set().union(*map(fractional_bounds, document))
    if not isinstance(document, Mapping):
        return set()
    own = {
        (sign, document[key])
        for sign, keys in _SIDES.items()
        for key in keys
        if _is_number(document.get(key))
    }
    return {(sign, bound) for sign, bound in own if bound % 1} | fractional_bounds(list(document.values()))


def with_excluded_integers(schema: dict[str, Any], others: set[tuple[int, float]]) -> dict[str, Any]:
    """Moves an exclusive whole bound a little inward, if one of the `others` faces it from under 1 away.

    In a range such as (0, 0.5], llguidance would allow the 0. The other bound may come from an `allOf`.
    """
    for sign, (_, key) in _SIDES.items():
        if _is_number(bound := schema.get(key)) and abs(bound) < _ALL_EXACT and not bound % 1:
            gaps = [sign * (bound - other) for side, other in others if side != sign]
            if (gap := min((gap for gap in gaps if gap > 0), default=1)) < 1:
                step = max(10.0 ** (math.floor(math.log10(gap)) - _SPARE_DIGITS), math.ulp(bound))
                schema = schema | {key: bound - sign * step}
    return schema


def _exact(data: Any, may_be_integer: bool) -> Any:
    """What to give llguidance so that it writes a constant."""
    if isinstance(data, Mapping):
        return {key: _exact(item, may_be_integer) for key, item in data.items()}
    if isinstance(data, list | tuple):
        return [_exact(item, may_be_integer) for item in data]
    if not _is_number(data) or (isinstance(data, int) and abs(data) < _ALL_EXACT):
        return data
    if isinstance(data, int) and abs(data) <= _HIGHEST:
        if float(data) == data:
            return data
    elif abs(data) < _ALL_EXACT or (abs(data) < 1e308 and _is_printed_as_it_is(data, may_be_integer)):
        for candidate in (float(data), math.nextafter(data, math.inf), math.nextafter(data, -math.inf)):
            if _as_read(candidate) == float(data):
                return candidate
    raise ValueError(f"llguidance cannot write {data} exactly, {_WAY_OUT}")


def _is_printed_as_it_is(number: float, may_be_integer: bool) -> bool:
    """Whether a large number that llguidance holds as a float comes out the same."""
    return _printed(number) == number and (abs(number) <= _HIGHEST or not may_be_integer)


def _small_bound(limit: float) -> float:
    bound = limit
    while isinstance(bound, float) and abs(bound) < _ALL_EXACT and _as_read(bound) > limit:
        bound = math.nextafter(bound, -math.inf)
    return bound


def _large_bound(limit: int, sign: int, schema: Mapping[str, Any]) -> int:
    """The highest bound on `sign * number`, not above `limit`, that llguidance keeps to."""
    types = schema.get("type")
    types = types if isinstance(types, list | tuple) else [types]
    is_integer = "integer" in types and "number" not in types
    if is_integer and sign == 1 and limit >= _INT64_MAX:
        return _INT64_MAX  # This one saturates to itself.
    if limit < -_HIGHEST:
        raise ValueError(f"llguidance cannot write numbers beyond int64, such as {sign * limit}, {_WAY_OUT}")
    bound = float(min(limit, _HIGHEST))
    while bound > limit or (not is_integer and _printed(bound) > limit):
        bound = math.nextafter(bound, -math.inf)
    return int(bound)


def _as_read(number: float) -> float:
    """The float64 that llguidance makes of a float's JSON. Given options, it writes a schema out again."""
    if len(repr(number)) <= 16 and "e" not in repr(number):  # Up to 15 digits are always read exactly.
        return number
    matcher = import_extra("llguidance", "structured").LLMatcher
    grammar = matcher.grammar_from_json_schema(json.dumps({"const": number}), overrides={})
    return json.loads(grammar)["grammars"][0]["json_schema"]["const"]


def _printed(number: float) -> Fraction:
    """The value of the shortest digits that read back as this float64."""
    return Fraction(repr(float(number)))


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)
