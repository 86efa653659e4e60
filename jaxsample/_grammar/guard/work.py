"""Bounding what the validator will spend on one JSON value, before it starts.

The validator cannot be interrupted. It remembers its answer for each reference and value, so it applies each
subschema to each part of the value at most once. We walk the value along with the set of subschemas that
could apply to each part, and add up what they may cost. A unit of work is some 25 ns.
"""

import dataclasses
import graphlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from typing import Any

from jaxsample._grammar.schemas.walk import UNEVALUATED, Object

MAX_WORK = 1_000_000  # For the validator, on all the JSON of the outputs of a request that end in one step.
MAX_COUNTING = 600_000  # For our own walk.
_WORK_PER_CHARACTER = 10  # Both limits grow with the output, so that length alone never fails it.
_COUNTING_PER_CHARACTER = 40
MAX_DEPTH = 1000  # Subschemas inside each other. The validator recurses through them, on the caller's stack.
_MAX_DEFINITIONS = 1000
_MAX_REREAD = 5000  # Subschemas that are compiled again, for an `unevaluated...` above them.
SHORT_NUMBER = 46  # The highest `number_work` of 20 characters without an exponent.

_TO_GATHER = 40  # Our own work to add a subschema to a set, or to visit a value.
_TO_CALL = 400  # With the error that a call may raise.
_SUBSCHEMA = 2
_PER_CHARACTER = 1 / 32  # To hash, compare or count the characters of a string.
_PER_FORMAT = 40
_PER_FORMAT_CHARACTER = {"regex": 10}  # Other formats take 2.
_PER_PATTERN_STATE = 1 / 4  # For each byte of the string.
_PER_UNIQUE_CHARACTER = 6
_REPEATS_FOR_UNEVALUATED = 5
_COMPARED = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "const", "enum")
_ON_ANY_PROPERTY = ("additionalProperties", "unevaluatedProperties")
_ON_ANY_ITEM = ("items", "contains", "unevaluatedItems")


class OverLimitError(Exception):
    """A check might pass one of the limits."""

    def __str__(self) -> str:
        return "would take too much work to check against its schema. Simplify the schema"


def number_work(number: float | Decimal) -> float:
    """The work of one exact comparison, which grows with the square of the number's length in full."""
    if isinstance(number, int) and abs(number) < 2**53:
        return 0.1
    _, digits, exponent = Decimal(repr(number) if isinstance(number, float) else number).as_tuple()
    return 30 + ((len(digits) + abs(int(exponent))) / 10) ** 2


@dataclasses.dataclass
class _Costs:
    """What some subschemas cost: for any value, and for each unit of its size."""

    fixed: float = 0
    per_character: float = 0
    per_member: float = 0  # Of an array or object.
    per_key_character: float = 0
    per_inner_character: float = 0  # Of an array with all that is in it.
    comparisons: int = 0  # With a number of the schema.
    constants: float = 0  # The `number_work` of those numbers.
    inner_comparisons: int = 0  # The same, for numbers in an array or object that is a constant.
    repeats: int = 0  # How often all this may be done again.


@dataclasses.dataclass
class _Place:
    """The subschemas that can apply to one part of the value."""

    owner: "SchemaCosts"
    schemas: list[Object]
    costs: _Costs
    depth: int
    names: set[str]
    prefix_length: int
    inner: dict[str | int | None, "_Place | None"] = dataclasses.field(default_factory=dict)


class SchemaCosts:
    """The costs in the validator's document, given the states of each pattern's automaton.

    Raises OverLimitError for one that would take long to compile, which holds the GIL.
    """

    def __init__(self, document: Object, pattern_states: Mapping[str, int]) -> None:
        self.document = document
        self._pattern_states = pattern_states
        self._costs: dict[int, tuple[float, ...]] = {}
        self._applied: dict[int, list[Object]] = {}  # By `id`: what a subschema applies to its own value.
        pending, rereading = [document], []
        while pending:
            if id(schema := pending.pop()) not in self._applied:
                self._applied[id(schema)] = _objects(self._applied_by(schema))
                self._costs[id(schema)] = tuple(vars(self._costs_of(schema)).values())
                pending += self._applied[id(schema)] + _objects(_inner_schemas(schema))
                rereading += [schema] * len(schema.keys() & UNEVALUATED)
        self.depths = self._depths()
        reread = (1 + len(one.get("properties", ())) / 8 for top in rereading for one in self.gather([top]))
        if len(document["$defs"]) > _MAX_DEFINITIONS or any(
            n > _MAX_REREAD for n in itertools.accumulate(reread)
        ):
            raise OverLimitError

    def costs(self, schemas: list[Object]) -> _Costs:
        columns: list[Any] = [*map(sum, zip(*(self._costs[id(schema)] for schema in schemas), strict=True))]
        return _Costs(*columns)

    def _applied_by(self, schema: Object) -> Iterator[Any]:
        if "$ref" in schema:
            yield self.document["$defs"][schema["$ref"].removeprefix("#/$defs/")]
        for keyword in ("allOf", "anyOf", "oneOf"):
            yield from schema.get(keyword, ())
        yield from map(schema.get, ("not", "if", "then", "else"))
        yield from schema.get("dependentSchemas", {}).values()

    def _depths(self) -> dict[int, int]:
        """The longest chain of `applied` from each subschema."""
        order = graphlib.TopologicalSorter({key: [*map(id, inner)] for key, inner in self._applied.items()})
        depths: dict[int, int] = {}
        try:
            for key in order.static_order():
                depths[key] = 1 + max((depths[id(inner)] for inner in self._applied[key]), default=0)
        except graphlib.CycleError:  # A schema applies itself to its own value, without end.
            raise OverLimitError from None
        return depths

    def gather(self, schemas: list[Object]) -> Iterator[Object]:
        """The subschemas, and all those that they apply to the same value, once each."""
        pending, seen = schemas.copy(), set()
        while pending:
            if id(schema := pending.pop()) not in seen:
                seen.add(id(schema))
                pending += self._applied[id(schema)]
                yield schema

    def _costs_of(self, schema: Object) -> _Costs:
        costs = _Costs(_SUBSCHEMA)
        for keyword, value in schema.items():
            if keyword in ("required", "properties", "dependentSchemas"):
                costs.fixed += len(value) + _PER_CHARACTER * sum(map(len, value))
            if keyword in (
                "properties",
                "patternProperties",
                "propertyNames",
                *_ON_ANY_PROPERTY,
                *_ON_ANY_ITEM,
            ):
                costs.per_member += 1
                costs.per_key_character += _PER_CHARACTER
            if keyword in ("const", "enum", "minLength", "maxLength"):
                costs.per_character += _PER_CHARACTER
            if keyword in _COMPARED:
                _add_constants(costs, value if keyword == "enum" else [value])
        if "format" in schema:
            costs.fixed += _PER_FORMAT
            costs.per_character += _PER_FORMAT_CHARACTER.get(schema["format"], 2)
        if "pattern" in schema:
            costs.per_character += _PER_PATTERN_STATE * self._pattern_states[schema["pattern"]]
        for pattern in schema.get("patternProperties", ()):
            costs.per_member += 1
            costs.per_key_character += _PER_PATTERN_STATE * self._pattern_states[pattern]
        if schema.keys() & UNEVALUATED:
            costs.repeats += _REPEATS_FOR_UNEVALUATED
        if "uniqueItems" in schema:
            costs.per_inner_character += _PER_UNIQUE_CHARACTER
        return costs


class WorkCount:
    """The count for one output. It shares nothing that changes, so it comes out the same every time."""

    def __init__(self, characters: int, shares: int = 1) -> None:
        self._work_left: float = MAX_WORK / shares + _WORK_PER_CHARACTER * characters
        self._counting_left: float = MAX_COUNTING / shares + _COUNTING_PER_CHARACTER * characters
        self._places: dict[frozenset[int], _Place] = {}

    def spend_on_reading(self, steps: float) -> None:
        """Counts steps of our own, each about as long as a visit to a value. Raises OverLimitError."""
        self._counting_left -= _TO_GATHER * steps
        if self._counting_left < 0:
            raise OverLimitError

    def spend_on_validating(self, schema: SchemaCosts, value: Any, longest_number: float) -> None:
        """Counts one run of the validator, given the value's highest `number_work`. Raises OverLimitError."""
        self.spend_on_reading(8)
        is_short = longest_number <= SHORT_NUMBER
        left = self._work_left - _TO_CALL
        pending: list[tuple[Any, _Place | None, int]] = [(value, self._place(schema, [schema.document]), 0)]
        while pending:
            value, place, depth = pending.pop()
            if place is None:
                continue
            depth += place.depth
            costs, work = place.costs, place.costs.fixed
            if isinstance(value, str):
                work += costs.per_character * _bytes_in(value)
            elif isinstance(value, dict):
                work += costs.per_key_character * _bytes_in("".join(value))
                for key, item in value.items():
                    pending.append((item, self._inner(place, key if key in place.names else None), depth))
                if keys := self._inner(place, -1):
                    pending += [(key, keys, depth) for key in value]
            elif isinstance(value, list):
                if costs.per_inner_character:
                    work += costs.per_inner_character * (length := len(repr(value)))
                    self.spend_on_reading(length / 40)
                for index, item in enumerate(value):
                    pending.append((item, self._inner(place, min(index, place.prefix_length)), depth))
            elif costs.comparisons and value is not None:
                each = SHORT_NUMBER if is_short and isinstance(value, Decimal) else number_work(value)
                work += costs.constants + costs.comparisons * each
            if isinstance(value, dict | list):
                self.spend_on_reading(len(value))
                work += costs.per_member * len(value) + costs.inner_comparisons * longest_number
            left -= work * (1 + costs.repeats)
            if left < 0 or depth > MAX_DEPTH:
                raise OverLimitError
        self._work_left = left

    def _inner(self, place: _Place, step: str | int | None) -> _Place | None:
        """The place of a listed property, of any other (None), of an item, or of an object's keys (-1)."""
        if step not in place.inner:
            self.spend_on_reading(1 + len(place.schemas))
            given = (inner for schema in place.schemas for inner in _schemas_at(schema, step))
            place.inner[step] = self._place(place.owner, given)
        return place.inner[step]

    def _place(self, owner: SchemaCosts, given: Iterable[Any]) -> _Place | None:
        pending = _objects(given)
        self.spend_on_reading(len(pending) / 4)
        key = frozenset(map(id, pending))
        if pending and key not in self._places:
            depth = max(owner.depths[start] for start in key)
            schemas = []
            for schema in owner.gather(pending):
                self.spend_on_reading(3 + len(schema.get("properties", ())) / 16)
                schemas.append(schema)
            names = {name for schema in schemas for name in schema.get("properties", ())}
            prefix_length = max(len(schema.get("prefixItems", ())) for schema in schemas)
            self._places[key] = _Place(owner, schemas, owner.costs(schemas), depth, names, prefix_length)
        return self._places.get(key)


def _schemas_at(schema: Object, step: str | int | None) -> Iterator[Any]:
    if step == -1:
        yield schema.get("propertyNames")
    elif isinstance(step, int):
        yield from schema.get("prefixItems", ())[step : step + 1]
        yield from map(schema.get, _ON_ANY_ITEM)
    else:
        yield from schema.get("patternProperties", {}).values()
        if step in schema.get("properties", ()):
            yield schema["properties"][step]
        else:
            yield from map(schema.get, _ON_ANY_PROPERTY)


def _inner_schemas(schema: Object) -> Iterator[Any]:
    yield from map(schema.get, ("propertyNames", *_ON_ANY_PROPERTY, *_ON_ANY_ITEM))
    yield from schema.get("prefixItems", ())
    for keyword in ("properties", "patternProperties"):
        yield from schema.get(keyword, {}).values()


def _add_constants(costs: _Costs, constants: Iterable[Any], *, is_inner: bool = False) -> None:
    for constant in constants:
        if isinstance(constant, dict | list):
            costs.fixed += 1 + len(constant)
            _add_constants(
                costs, constant.values() if isinstance(constant, dict) else constant, is_inner=True
            )
        elif isinstance(constant, str):
            costs.fixed += _PER_CHARACTER * (len(constant) if is_inner else 1)
        elif constant is not None and is_inner:
            costs.fixed += number_work(constant)
            costs.inner_comparisons += 1
        elif constant is not None:
            costs.constants += number_work(constant)
            costs.comparisons += 1


def _objects(schemas: Iterable[Any]) -> list[Object]:
    return [schema for schema in schemas if isinstance(schema, dict)]


def _bytes_in(text: str) -> int:
    return len(text) if text.isascii() else 4 * len(text)
