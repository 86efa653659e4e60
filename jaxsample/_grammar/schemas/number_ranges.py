"""Letting every number in a schema's range be written, in its shortest decimal form, and no other number.

llguidance turns a range into a regular expression, which is wrong in three ways. Each is mended by adding
alternatives that say the same as the schema. So the mends still hold when `allOf` or `$ref` joins one bound
to another.

- A number that begins the digits of the bound furthest from zero cannot end: 0.7, up to 0.75.
- Nor can a multiple with fewer decimals than `multipleOf`: 0.5, in steps of 0.25.
- An excluded whole number is allowed, if the other bound has the same whole part: 0, in (0, 0.5].
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from decimal import ROUND_DOWN, Decimal
from fractions import Fraction
from typing import Any

from jaxsample._grammar.schemas.exact_numbers import (
    ALL_EXACT,
    MAX_DIVISOR,
    SIDES,
    as_read,
    is_number,
    read_as,
    small_bound,
)
from jaxsample._grammar.schemas.walk import Object, with_parts

# A regular expression may nest only so deep, and a range nests once for each digit in which bounds differ.
_TINY = [1e-55, 1e-110, 1e-165, 1e-220, 1e-275, math.ulp(0)]
_MAX_STEP_DECIMALS = 9


def fractional_bounds(subschemas: list[Object]) -> set[tuple[int, int]]:
    """For each bound that is not a whole number: its side, and its whole part."""
    return {(sign, int(bound)) for schema in subschemas for sign, bound in _bounds(schema) if bound % 1}


def with_all_spellings(schema: Object, fractional: set[tuple[int, int]], *, may_be_integer: bool) -> Object:
    """One level of a schema, with the mends. `fractional` holds the `fractional_bounds` of all levels."""
    if "number" not in schema.get("type", "number"):
        return schema
    if "const" in schema or "enum" in schema:  # These are written as they are.
        return schema
    choices = []
    for sign, bound in _bounds(schema):
        if sign * bound > 0 and (beginnings := _beginnings(bound)):
            choices.append([{SIDES[sign][0]: end} for end in (bound, *beginnings)])
    for sign, (_, exclusive) in SIDES.items():
        if is_number(whole := schema.get(exclusive)) and sign * whole <= 0 and (-sign, whole) in fractional:
            # llguidance 1.3 refuses a range that holds no integer, if another part asks for one.
            is_narrow = any(side == -sign and abs(other) < 1 for side, other in _bounds(schema))
            choices.append([*_ranges_inside(whole, sign, with_tiny=is_narrow or not may_be_integer)])
    if is_number(step := schema.get("multipleOf")) and step % 1:
        choices.append([{"multipleOf": step}, *_short_multiples(schema, _decimal(step))])
        schema = {keyword: value for keyword, value in schema.items() if keyword != "multipleOf"}
    number = {"type": "number"}
    usual = number if schema.get("type") == "number" else {}  # Other types pass through the first one.
    mends = [{"anyOf": [usual | first, *(number | one for one in rest)]} for first, *rest in choices]
    return with_parts(schema, mends)


def _bounds(schema: Mapping[str, Any]) -> list[tuple[int, float]]:
    """Each bound, with 1 for an upper one and -1 for a lower one. Large ones are whole, and need no mend."""
    given = ((sign, schema.get(keyword)) for sign, keywords in SIDES.items() for keyword in keywords)
    return [(sign, bound) for sign, bound in given if is_number(bound) and abs(bound) < ALL_EXACT]


def _beginnings(bound: float) -> list[float]:
    """The shorter numbers that begin a bound's digits, with both as llguidance reads them."""
    exact = _decimal(as_read(bound) if isinstance(bound, float) else bound)
    places = range(max(1, -exact.adjusted()), _decimals(exact))
    numbers = {float(exact.quantize(Decimal(1).scaleb(-place), ROUND_DOWN)) for place in places}
    return [spelled for number in sorted(numbers) if (spelled := read_as(number)) is not None]


def _ranges_inside(bound: float, sign: int, *, with_tiny: bool) -> Iterator[Object]:
    """Ranges that together hold every float on the allowed side of a whole number."""
    near, far = SIDES[sign][0], SIDES[-sign][0]
    if bound:
        yield {near: sign * small_bound(math.nextafter(sign * bound, -math.inf))}
        return
    yield {near: -sign * _TINY[0]}
    for larger, smaller in itertools.pairwise(_TINY if with_tiny else ()):
        yield {near: -sign * smaller, far: -sign * 10 * larger}


def _short_multiples(schema: Object, step: Decimal) -> Iterator[Object]:
    """The multiples that have fewer decimals than the step, and those at the ends of the range."""
    for places in range(1, min(_decimals(step), _MAX_STEP_DECIMALS)):
        longer_step = float(Fraction((Fraction(step) * 10**places).numerator, 10**places))
        if longer_step % 1 and longer_step != 10.0**-places and _is_read_as_a_step(longer_step):
            yield {"multipleOf": longer_step}
    # llguidance divides floats to see if a range holds a multiple, so it can lose the only one.
    for number in sorted({end for _, bound in _bounds(schema) for end in (bound, *_beginnings(bound))}):
        if number % 1 and not Fraction(repr(number)) % Fraction(step) and as_read(number) == number:
            yield {"minimum": number, "maximum": number}


def _is_read_as_a_step(step: float) -> bool:
    """llguidance finds a step's digits by multiplying floats, and refuses it if they do not come out even."""
    while step % 1:
        step *= 10
    return step <= MAX_DIVISOR


def _decimal(number: float) -> Decimal:
    return Decimal(repr(number))


def _decimals(number: Decimal) -> int:
    return -int(number.as_tuple().exponent)
