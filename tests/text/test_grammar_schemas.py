"""Schemas that llguidance alone would get wrong: large numbers, and objects made of several parts."""

import json
import random

import pytest

from jaxsample._params.errors import ParameterError
from tests.text.grammar_helpers import model
from tests.text.helpers import satisfies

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
