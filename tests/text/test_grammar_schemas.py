"""Schemas that llguidance alone would get wrong: numbers, dates, and objects made of several parts."""

import calendar
import json
import math
import operator
import random
from decimal import Decimal

import llguidance
import pytest

from jaxsample._core.errors import ParameterError
from jaxsample._grammar.schemas import SchemaReader
from tests.text.grammar_helpers import model
from tests.text.helpers import satisfies

BYTES = llguidance.LLTokenizer("byte")
INEXACT = 1234567890123456789
LARGE = [
    2**53,
    2**53 + 1,
    10**18,
    INEXACT,
    2**62,
    2**63 - 1,
    2**63,
    2**64 - 1,
    10**20,
    10**30 + 1,
    1e17,
    3.4e38,
]


@pytest.mark.parametrize(
    "constraint",
    [
        {"json": {"type": "integer", "enum": [INEXACT]}},
        {"json": json.dumps({"const": -INEXACT})},
        {"json": {"const": {"ids": [1, 2**53 + 1]}}},
        {"json": {"type": "integer", "minimum": INEXACT, "maximum": INEXACT}},
        {"json": {"allOf": [{"type": "integer"}, {"const": 10**20}]}},
        {"json": {"$ref": "#/components/id", "components": {"id": {"const": INEXACT}}}},
        {"grammar": f'start: "a" %json {{"const": {INEXACT}}}'},
        {"grammar": json.dumps({"grammars": [{"json_schema": {"const": INEXACT}}]})},
        {
            "structural_tag": {
                "triggers": ["<"],
                "structures": [{"begin": "<", "schema": {"const": INEXACT}, "end": ""}],
            }
        },
    ],
)
def test_a_number_that_would_be_rounded_is_refused(constraint):
    with pytest.raises(ParameterError, match="give such a number as a string"):
        model().stream(constraint)


@pytest.mark.parametrize("number", [2**53, -(2**62), 10**18, 10**20, 0.1])
def test_a_large_constant_that_is_exact_is_written(number):
    assert model().accepts({"json": {"const": number, "default": INEXACT}}, str(number))


@pytest.mark.parametrize(
    ("bounds", "good", "bad"),
    [
        (
            {"minimum": -(2**63), "maximum": 2**63 - 1},
            [0, -5, 2**63 - 1, 1024 - 2**63],
            [2**63, -(2**63) - 1],
        ),
        ({"minimum": 0, "maximum": 2**64 - 1}, [0, 2**63 - 1], [-1, 2**64]),
        ({"minimum": 10**18}, [10**18, 2**63 - 1], [10**18 - 1]),
        ({"maximum": -(10**18)}, [-(10**18)], [1 - 10**18]),
        ({"exclusiveMaximum": 2**53 + 2}, [2**53], [2**53 + 2]),
        ({"exclusiveMinimum": 2**60}, [2**61], [2**60]),
    ],
)
def test_wide_integer_bounds_compile_and_hold(bounds, good, bad):
    constraint = {"json": {"type": "integer", **bounds}}
    assert [number for number in good + bad if model().accepts(constraint, str(number))] == good


@pytest.mark.slow
def test_no_number_outside_large_bounds_is_accepted():
    rng, m, compiled = random.Random(0), model(), 0
    keywords = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "const"]
    for _ in range(150):
        bounds = {
            name: rng.choice(LARGE) * rng.choice([1, -1]) for name in rng.sample(keywords, rng.randint(1, 2))
        }
        schema = {"type": rng.choice(["integer", "number", ["integer", "string"]]), **bounds}
        try:
            text = m.walk(m.stream({"json": schema}), rng).text
        except ParameterError:
            continue
        compiled += 1
        near = [str(int(bound) + step) for bound in bounds.values() for step in (-1, 0, 1)]
        for number in [text, *(number for number in near if m.accepts({"json": schema}, number))]:
            assert satisfies(schema)(number), (schema, number)
    assert compiled > 60


@pytest.mark.parametrize(
    ("bounds", "good", "bad"),
    [
        ({"exclusiveMinimum": 0, "maximum": 0.5}, ["0.000001", "0.3", "0.5"], ["0", "0.0", "0.6"]),
        ({"exclusiveMinimum": 1, "exclusiveMaximum": 1.05}, ["1.001", "1.04"], ["1", "1.0", "1.05"]),
        ({"minimum": -1.5, "exclusiveMaximum": -1}, ["-1.5", "-1.001"], ["-1", "-1.0"]),
        ({"minimum": -0.5, "exclusiveMaximum": 0.0}, ["-0.2"], ["-0", "0", "-0.0"]),
        ({"exclusiveMinimum": 0, "maximum": 1e-12}, ["0.0000000000005"], ["0"]),
        ({"exclusiveMinimum": 10**9, "maximum": 10**9 + 0.5}, ["1000000000.25"], ["1000000000"]),
        ({"allOf": [{"exclusiveMinimum": 2}, {"maximum": 2.5}]}, ["2.25"], ["2"]),
        ({"exclusiveMinimum": 0, "maximum": 1}, ["0.000000000001", "1"], ["0"]),
    ],
)
def test_an_exclusive_bound_is_excluded_from_a_range_that_holds_no_other_integer(bounds, good, bad):
    constraint = {"json": {"type": "number", **bounds}}
    assert [number for number in good + bad if model().accepts(constraint, number)] == good


@pytest.mark.slow
def test_a_long_fraction_is_written_exactly_or_refused():
    rng, written = random.Random(0), 0
    for number in (rng.random() * 10 ** rng.randint(-3, 6) for _ in range(100)):
        try:
            stream = model().stream({"json": {"const": number}})
        except ParameterError as refusal:
            assert "exactly" in str(refusal)
            continue
        assert float(model().walk(stream, rng).text) == number
        written += 1
    assert written > 80


def test_a_divisor_that_would_overflow_is_refused():
    with pytest.raises(ParameterError, match="multipleOf over"):
        model().stream({"json": {"type": "integer", "multipleOf": 4 * 10**9 + 7}})


def having(*names, **more):
    return {"type": "object", "properties": {name: {"type": "integer"} for name in names}, **more}


A, B = {"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b"}
DEFS = {"$defs": {"a": having("a"), "b": having("b")}}
AB, ABX = {"a": 1, "b": 2}, {"a": 1, "b": 2, "x": 3}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"allOf": [having("a", required=["a"]), having("b", required=["b"])]}, [AB], [ABX, {"a": 1}]),
        ({"allOf": [A, B]}, [AB, {"b": 2}], [ABX]),
        (A | having("b"), [AB], [ABX]),
        (having("a") | {"allOf": [{"allOf": [B]}]}, [AB], [ABX]),
        ({"allOf": [A, having("b")]} | having("x"), [ABX], [ABX | {"y": 4}]),
        (having("a") | {"anyOf": [B, having("x")]}, [AB, {"a": 1, "x": 3}], [ABX]),
        ({"anyOf": [A, B]}, [{"a": 1}, {"b": 2}], [AB]),
        ({"allOf": [{"properties": {"p": A}}, {"properties": {"p": B}}]}, [{"p": AB}], [{"p": ABX}]),
        ({"allOf": [{"items": A}, {"items": having("b")}]}, [[AB]], [[ABX]]),
        ({"properties": {"p": {"allOf": [A, B]}, "q": A}}, [{"p": AB, "q": {"a": 1}}], [{"q": AB}]),
        ({"properties": {"next": {"allOf": [{"$ref": "#"}]}}}, [{"next": {"next": {}}}], [{"next": AB}]),
        ({"allOf": [A, having("b", additionalProperties=True)]}, [ABX], [{"a": "one"}]),
        (having("a", required=["a", "b"]), [AB], [ABX]),
    ],
)
def test_a_closed_object_has_the_properties_of_all_its_parts_and_no_others(schema, good, bad):
    constraint = {"json": schema | DEFS, "disable_additional_properties": True}
    assert [value for value in good + bad if model().accepts(constraint, json.dumps(value))] == good


def allowed_of(schema, texts):
    """Those of the texts that the mask alone lets an output write and end at."""
    prepared = json.loads(SchemaReader().read(schema).text)
    source = json.dumps({"grammars": [{"json_schema": prepared}]})
    matcher = llguidance.LLMatcher(BYTES, source, limits=llguidance.LLParserLimits(max_items_in_row=5000))
    assert not matcher.is_error(), (schema, matcher.get_error())

    def is_allowed(octets):
        copy = matcher.deep_copy()
        return copy.try_consume_tokens([*octets]) == len(octets) and copy.is_accepting()

    return [text for text in texts if is_allowed(text.encode())]


def plain(number):
    return format(Decimal(number).normalize() or Decimal(0), "f")


@pytest.mark.parametrize(
    ("bounds", "good", "bad"),
    [
        ({"minimum": 0.25, "maximum": 0.75}, ["0.7", "0.3", "0.25", "0.75", "0.70"], ["0.2", "0.8", "0.751"]),
        ({"maximum": 0.99}, ["0.9", "0", "-1"], ["1", "0.991"]),
        ({"minimum": -2.05, "maximum": 3.05}, ["-2", "-2.0", "3", "3.0"], ["3.1"]),
        ({"minimum": 0.2, "maximum": 0.25, "exclusiveMaximum": True}, ["0.2"], ["0.25"]),
        ({"minimum": 0, "exclusiveMinimum": True, "maximum": 0.5}, ["0.1"], ["0", "0.0"]),
        ({"exclusiveMinimum": 0, "maximum": 0.5}, [plain(f"5e-{i}") for i in range(1, 325)], ["0"]),
        ({"exclusiveMinimum": 1, "maximum": 1.5}, [repr(math.nextafter(1, 2))], ["1"]),
        ({"minimum": 1e-120, "maximum": 2.5e-120}, [plain("2e-120")], [plain("3e-120")]),
        ({"multipleOf": 0.25}, ["0.5", "0.25", "3", "1.50"], ["0.3", "0.2"]),
        ({"minimum": 0.25, "maximum": 0.35, "multipleOf": 0.1}, ["0.3"], ["0.35", "0.25"]),
    ],
)
def test_a_number_in_range_can_end_at_its_last_digit(bounds, good, bad):
    assert allowed_of({"type": "number", **bounds}, good + bad) == good


def test_a_stream_ends_at_a_number_that_begins_its_bound():
    assert model().accepts({"json": {"type": "number", "minimum": 0.25, "maximum": 0.75}}, "0.7")
    assert model().accepts({"json": {"maximum": 0.75, "multipleOf": 0.25}}, '{"not": "a number"}')


HOLDS = {
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
    "multipleOf": lambda number, step: number % step == 0,
}


def random_range(rng):
    """Bounds that are often close together, and numbers of up to 15 digits around each of their digits."""

    def decimal(digits):
        return Decimal("".join(rng.choices("0012599", k=digits))).scaleb(-rng.randint(0, digits))

    low = decimal(rng.randint(1, 4)) * rng.choice([1, -1]) * rng.choice([0, 1, 1, 1])
    high = low + decimal(rng.randint(1, 3)).scaleb(-rng.choice([0, 0, 1, 3, 7]))
    low, high = rng.choice([(low, high), (-high, -low)])
    bounds = {
        rng.choice(["minimum", "exclusiveMinimum"]): low,
        rng.choice(["maximum", "exclusiveMaximum"]): high,
    }
    bounds = dict(rng.sample(sorted(bounds.items()), rng.choice([1, 2, 2, 2])))
    if low >= 0 and "minimum" in bounds and rng.random() < 0.5:  # llguidance 1.3 has no negative multiples.
        bounds["multipleOf"] = Decimal(
            rng.choice(["0.1", "0.01", "0.25", "0.125", "0.05", "0.04", "1.5", "3"])
        )
    units = [Decimal(1).scaleb(-places) for places in range(-1, 11)]
    numbers = {(end // unit + step) * unit for end in (low, high) for unit in units for step in range(-2, 3)}
    return bounds, sorted(numbers)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 5))])
def test_the_mask_allows_exactly_the_numbers_that_exact_arithmetic_does(seed):
    rng, compared = random.Random(seed), 0
    for _ in range(50):
        bounds, numbers = random_range(rng)
        kind = rng.choice(["number", "number", "number", "integer"])
        good = [n for n in numbers if all(HOLDS[keyword](n, bound) for keyword, bound in bounds.items())]
        good = [n for n in good if kind == "number" or n % 1 == 0]
        if not good:
            continue
        parts = [{keyword: float(bound)} for keyword, bound in bounds.items()]
        joined = {keyword: bound for part in parts for keyword, bound in part.items()}
        schema = {
            "type": kind,
            **(joined if "multipleOf" in bounds or rng.random() < 0.7 else {"allOf": parts}),
        }
        assert allowed_of(schema, map(plain, numbers)) == [*map(plain, good)], schema
        padded = [plain(n) + ("0" if n % 1 else ".0") for n in numbers if n not in good]
        assert allowed_of(schema, padded) == [], schema
        compared += 1
    assert compared > 30


def test_the_mask_allows_exactly_the_dates_of_the_calendar():
    years = [1900, 2000, 2024, 2027, 2100, 2400, 4, 96]
    days = [(year, month, day) for year in years for month in range(14) for day in (0, 1, 28, 29, 30, 31, 32)]
    days += [(year, 2, 29) for year in [*range(1970, 2080), *range(100, 10_000, 100)]]
    real = [(y, m, d) for y, m, d in days if 1 <= m <= 12 and 1 <= d <= calendar.monthrange(y, m)[1]]
    for name, form in [("date", '"{:04}-{:02}-{:02}"'), ("date-time", '"{:04}-{:02}-{:02}T10:15:00Z"')]:
        allowed = allowed_of({"format": name}, [form.format(*day) for day in days])
        assert allowed == [form.format(*day) for day in real]


def test_whitespace_in_a_pattern_is_the_standards():
    texts = [
        json.dumps(text, ensure_ascii=False) for text in ("a", "\x85", " ", "\t", "\u3000", "\ufeff", "\\s")
    ]
    assert allowed_of({"pattern": r"^\S$"}, texts) == allowed_of({"pattern": r"^[^\s]$"}, texts) == texts[:2]
    assert allowed_of({"pattern": r"^(\s|\\s)$"}, texts) == texts[2:]


def test_the_mask_allows_a_leap_second_only_at_the_end_of_a_day_in_utc():
    good = ["10:15:59.5+05:30", "23:59:60Z", "23:59:60.5-00:00", "15:59:60-08:00", "00:59:60+01:00"]
    bad = ["10:15:60Z", "23:58:60Z", "23:59:60+01:00", "15:59:60+08:00", "24:00:00Z", "10:15:00"]
    schema = {"type": "string", "format": "time", "pattern": ":"}
    assert allowed_of(schema, map(json.dumps, good + bad)) == [*map(json.dumps, good)]
    assert all(model().accepts({"json": schema}, json.dumps(time)) for time in good)
