"""Schemas in the forms that pydantic and zod write: admitted, enforced, or refused with their place."""

import enum
import itertools
import json
import random
import re
import uuid
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import jsonschema_rs
import pydantic
import pytest

import jaxsample as js
from jaxsample._grammar.budget import Budget
from jaxsample._grammar.schemas.patterns import plain_patterns
from jaxsample._grammar.schemas.reader import SchemaReader
from tests.text.grammar_helpers import model
from tests.text.test_grammar_schemas import allowed_of
from tests.text.test_json_guard import ending, fault, ref

DIGIT = {"enum": [0, 1]}
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,2}$|(?=[\d.]{1,4}0*$)\d{0,2}\.\d{0,2}0*$)"


def string(**keywords):
    return {"type": "string", **keywords}


def record(names, **keywords):
    return {"type": "object", "propertyNames": names, "additionalProperties": DIGIT, **keywords}


def closed(required=(), **members):
    return {"type": "object", "properties": members, "required": [*required], "additionalProperties": False}


def a_set(items, **keywords):
    return {"type": "array", "items": items, "uniqueItems": True, **keywords}


PETS = {
    "cat": closed(kind={"const": "cat", "default": "cat"}, age=DIGIT),
    "dog": closed(kind={"enum": ["dog", "pup"], "default": "dog"}, age=DIGIT),
}
PET = {"oneOf": [ref("cat"), ref("dog")]}
TERM = {"oneOf": [ref("one"), ref("minus")], "discriminator": {"propertyName": "op"}}
TERMS = {"one": closed(op={"const": 1}), "minus": closed(["of"], op={"const": 2}, of=TERM)}

# A schema, values that its mask allows, and values that its mask blocks.
CONSTRUCTS = {
    "any names": (record(string()), [{"é": 1}], [{"a": 2}]),
    "listed names": (record(string(enum=["a", "b"])), [{}, {"a": 0, "b": 1}], [{"c": 1}, {"a": 2}]),
    "required names": (record({"enum": ["a", "b"]}, required=["a", "b"]), [{"a": 0, "b": 1}], [{"a": 0}]),
    "names by reference": (
        record(ref("k"), minProperties=1) | {"$defs": {"k": {"anyOf": [{"const": "a"}, {"const": "b"}]}}},
        [{"b": 1}],
        [{}, {"c": 1}],
    ),
    "many names": (
        record({"enum": [f"k.{i}" for i in range(600)]}, maxProperties=1),
        [{"k.7": 1}],
        [{"k-7": 1}],
    ),
    "no names": (record({"type": "integer"}), [{}], [{"1": 1}]),
    "names by pattern": (record(string(pattern="^[a-z]{9}$")), [{"a" * 9: 1}], [{"A" * 9: 1}, {"a" * 9: 2}]),
    "names by length": (record({"minLength": 5, "maxLength": 6}, allOf=[True]), [{"apple": 1}], [{"fig": 1}]),
    "names by format": (record({"format": "date"}), [{"2028-02-29": 1}], [{"2027-02-29": 1}]),
    "names by two rules": (
        {"type": "object", "patternProperties": {"^[a-z]{5,}$": DIGIT}, "propertyNames": {"maxLength": 6}},
        [{"apple": 1}],
        [{"apricot": 1}, {"apple": 2}],
    ),
    "unknown format": (string(format="uuid4", maxLength=3), ["any"], ["more"]),
    "uri": (
        string(format="uri", maxLength=30),
        ["a://u@[::1]:80/b%20?c#d", "urn:a:b"],
        ["/a", "a:%2", "a://[1]"],
    ),
    "small set": (a_set({"enum": ["a", "b", 3]}, minItems=1), [[3, "a", "b"]], [[], ["a", "a"], [3, "a", 3]]),
    "decimal": (string(pattern=DECIMAL), ["-1.25", "007", "12.500"], ["", "-", "+.", "1.234", "12.25", "a"]),
    "password": (string(pattern=r"^(?=.*\d)(?=.*[a-z])(?!.*\s).{3,5}$"), ["a-1"], ["abc", "a 1", "a1"]),
    "no double dot": (string(pattern=r"^(?!\.)(?!.*\.\.)[a.]{1,5}$"), ["a.a."], [".a", "a..a"]),
    "inner look-aheads": (
        string(pattern=r"^P(?=\d|T\d)(\dD)?(T(?=\d)(\dH)?(\dM)?)?$"),
        ["P1D", "PT2M", "P1DT2H3M"],
        ["P", "PT", "P1DT"],
    ),
    "other spellings": (string(pattern=r"^{[\w[\]-]}(?P<n>a{,2})\Z"), ["{[}aa", "{-}"], ["[", "{a}aaa"]),
    "tags with defaults": (
        PET | {"$defs": PETS},
        [{"kind": "pup", "age": 1}],
        [{}, {"age": 1}, {"kind": "ox"}],
    ),
    "a tag outside its union": (
        closed(["pet"], pet=PET, cat=ref("cat")) | {"$defs": PETS},
        [{"pet": {"kind": "cat"}, "cat": {}}],
        [{"pet": {}}],
    ),
    "nested unions": (
        {"oneOf": [PET, closed(kind={"const": "ox"}), {"type": "null"}], "$defs": PETS},
        [None, {"kind": "ox"}, {"kind": "dog"}],
        [{}, 1],
    ),
    "recursive union": (TERM | {"$defs": TERMS}, [{"op": 2, "of": {"op": 1}}], [{"op": 2, "of": {}}]),
    "never": (closed(a={"not": {}}, b=DIGIT), [{"b": 1}], [{"a": 1}]),
    "800 optional keys": (
        closed(**{f"k{i}": DIGIT for i in range(800)}),
        [{"k0": 1, "k799": 0}],
        [{"k800": 0}],
    ),
}


@pytest.mark.parametrize(("schema", "good", "bad"), CONSTRUCTS.values(), ids=CONSTRUCTS)
def test_the_mask_enforces_each_construct(schema, good, bad):
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    texts = [json.dumps(value, ensure_ascii=False) for value in good + bad]
    assert allowed_of(schema, texts) == texts[: len(good)] and all(map(is_valid, good))
    assert all(model().accepts({"json": schema}, text) for text in texts[: len(good)])
    rng, constraint = random.Random(0), {"json": schema, "disable_any_whitespace": True}
    for _ in range(3):
        output = model().walk(model().stream(constraint), rng)
        assert output.finish_reason == "stop" and is_valid(json.loads(output.text)), output.text


@pytest.mark.parametrize(
    ("schema", "good", "bad", "reason"),
    [
        (a_set({"type": "integer"}), [1, 2], [1, 1], "an item twice"),
        (a_set({"enum": [*"abcde"]}), [*"edcba"], [*"aba"], "an item twice"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 0.5, 1, "exactly one"),
        ({"oneOf": [closed(a=DIGIT), closed(b=DIGIT)]}, {"a": 1}, {}, "exactly one"),
        (record({"maxLength": 1}, properties={"a": {}}), {"b": 1}, {"bb": 1}, "longer"),
        (record({"pattern": "^a*$", "maxLength": 5000}), {"a": 1}, {"a" * 5001: 1}, "longer"),
        (closed(a={}, b={}, c={}) | {"minProperties": 2}, {"a": 1, "c": 1}, {"a": 1}, "less than 2"),
        (string(format="regex"), "(a)", "(a", '"regex"'),
    ],
)
def test_the_last_check_enforces_what_the_mask_cannot(schema, good, bad, reason):
    config = model().config.clone(max_model_len=6000)
    assert ending({"json": schema}, json.dumps(good)) == "stop"
    assert reason in ending({"json": schema}, json.dumps(bad), config=config)


def test_a_check_over_its_limit_is_left_to_the_mask_only_if_a_tag_tells_the_alternatives_apart():
    wide = {"type": "array", "items": {"enum": [i + 0.5 for i in range(1000)]}}
    value = {"kind": 1, "x": [0.5] * 100}
    assert fault({"oneOf": [closed(kind={"const": i}, x=wide) for i in (1, 2)]}, value) is None
    assert "too much work" in fault({"oneOf": [closed(kind={"enum": [1, i]}, x=wide) for i in (2, 3)]}, value)


class Colour(enum.StrEnum):
    RED, BLUE = "red", "blue"


class Leaf(pydantic.BaseModel, extra="forbid"):
    kind: Literal["leaf"] = "leaf"
    colours: set[Colour]


class Branch(pydantic.BaseModel, extra="forbid"):
    kind: Literal["branch"] = "branch"
    counts: dict[Colour, bool]
    owners: Annotated[dict[uuid.UUID, bool], pydantic.Field(max_length=1)]
    file: Annotated[Path, pydantic.Field(json_schema_extra={"maxLength": 4})]
    next: "Annotated[Leaf | Branch, pydantic.Field(discriminator='kind')]"


def test_pydantic_reads_what_its_own_schema_lets_an_output_write():
    rng, constraint = random.Random(1), {"json": Branch.model_json_schema(), "disable_any_whitespace": True}
    trees = [Branch.model_validate_json(model().walk(model().stream(constraint), rng).text) for _ in range(8)]
    assert {type(tree.next) for tree in trees} == {Leaf, Branch}


def random_pattern(rng, depth):
    if not depth:
        return rng.choice(["a", "b", ".", "[^a]", r"\d", "", "[ab]", "a", "b"])
    a, b = random_pattern(rng, depth - 1), random_pattern(rng, rng.randrange(depth))
    repeat = rng.choice(["*", "+", "?", "{2}", "{1,2}?", "{2,}"])
    forms = [
        a + b,
        a + b,
        f"(?:{a}|{b})",
        f"(?:{a}){repeat}{b}",
        f"(?={a}){b}",
        f"(?!{a}){b}",
        f"{b}(?!{a}$)",
    ]
    return rng.choice(forms)


@pytest.mark.slow
def test_a_pattern_without_its_look_aheads_matches_the_same_texts():
    rng = random.Random(0)
    texts = ["".join(letters) for length in range(5) for letters in itertools.product("ab1", repeat=length)]
    rewritten = 0
    for _ in range(300):
        pattern = rng.choice(["^", "^", ""]) + random_pattern(rng, 4) + rng.choice(["$", "", "$|^b"])
        parts = plain_patterns(pattern, Budget(10**6, "too large"))
        schema = {"allOf": [{"pattern": part} for part in parts]}
        engine = jsonschema_rs.RegexOptions(syntax="engine")  # It has no look-aheads.
        found = [*filter(jsonschema_rs.validator_for(schema, pattern_options=engine).is_valid, texts)]
        assert found == [text for text in texts if re.search(pattern, text)], pattern
        rewritten += parts != [pattern]
    assert rewritten > 200


FAULTS = {
    "keyword": ({"not": {"const": 1}}, "", "the keyword 'not'"),
    "malformed": ({"items": {"type": "text"}}, ".items", "type must be"),
    "no schema": ({"anyOf": [{}, "string"]}, ".anyOf[1]", "must be an object"),
    "other document": ({"$ref": "other.json"}, "", "no other document is fetched"),
    "backreference": (string(pattern=r"(a)\1"), "", "backreference"),
    "look-ahead": (string(pattern=r"(?!\p{L})"), "", "cannot be read"),
    "long look-ahead": (string(pattern="^(?!.{255})"), "", "counts too far"),
    "bad pattern": ({"items": string(pattern="(a")}, ".items", "unclosed group"),
    "overlapping keys": ({"patternProperties": {"a": {}, "b": {}}}, "", "not disjoint"),
    "empty range": ({"type": "integer", "minimum": 2, "maximum": 1}, "", "Unsatisfiable"),
    "number": ({"const": 2**53 + 1}, "", "exactly"),
}


def refusal_of(**body):
    with pytest.raises(js.ParameterError) as refusal:
        model().stream(js.SamplingParams.from_request(body).structured_outputs)
    assert not re.search("llguidance|x-guidance|lenient|coerce_one_of", refusal.value.rule)
    return refusal.value.rule


def tool(name, schema):
    return {"type": "function", "function": {"name": name, "parameters": schema}}


@pytest.mark.parametrize(("schema", "path", "cause"), FAULTS.values(), ids=FAULTS)
def test_a_refusal_names_the_tool_and_the_path(schema, path, cause):
    tools = [tool("good", closed()), tool("bad", closed(["a b"], **{"a b": schema}))]
    rule = refusal_of(tools=tools, tool_choice={"type": "function", "function": {"name": "bad"}})
    assert f"""at $.properties["a b"]{path} of the tool 'bad': """ in rule and cause in rule


@pytest.mark.parametrize("schema", [{"not": {"const": 1}}, string(pattern="(a")])
def test_the_path_is_in_the_users_own_schema_wherever_that_is_put(schema):
    inline, defined = closed(x=schema), closed(x=ref("X")) | {"$defs": {"X": schema}}
    for own, path in [(inline, "$.properties.x"), (defined, "$.$defs.X")]:
        tools = [tool("good", closed()), tool("bad", own)]
        tag = {"triggers": ["<"], "structures": [{"begin": "<bad>", "schema": own, "end": ""}]}
        assert f"at {path}: " in refusal_of(guided_json=own)
        assert f"at {path} of the tool 'bad': " in refusal_of(tools=tools, tool_choice="required")
        assert f"at {path} of the tag '<bad>': " in refusal_of(structural_tag=tag)


def test_a_fault_between_subschemas_is_placed_at_their_definition():
    loop = closed(next=ref("node") | {"minProperties": 1})
    assert "at $.$defs.node: circular" in refusal_of(guided_json=ref("node") | {"$defs": {"node": loop}})


@pytest.mark.slow
def test_all_the_schemas_of_a_constraint_share_the_limit_on_rewriting():
    part = {"begin": "<", "schema": string(pattern="(?=a).*b.{3}$"), "end": ""}
    model().stream({"structural_tag": {"triggers": ["<"], "structures": [part]}})
    rule = refusal_of(structural_tag={"triggers": ["<"], "structures": [part] * 500})
    assert "written out, it has too many parts" in rule  # The tags' own limit comes first.
    reader = SchemaReader()
    with pytest.raises(ValueError, match="its look-aheads, unions or sets are too large"):
        for _ in range(500):
            reader.read(part["schema"])


@pytest.mark.parametrize("reference", ["#/$defs/u", "#anchor", "union"])
def test_the_limits_see_through_every_kind_of_reference(reference):
    alike = [{"type": "array", "prefixItems": [{"$ref": "#"}, {"const": i}]} for i in range(120)]
    name = {"#anchor": {"$anchor": "anchor"}, "union": {"$id": "union"}}.get(reference, {})
    assert "pairs" in refusal_of(guided_json={"$ref": reference, "$defs": {"u": name | {"anyOf": alike}}})


def test_many_sets_and_a_wide_union_with_optional_keys_are_admitted():
    sets = closed(**{f"k{i}": a_set({"enum": [*"abcd"]}) for i in range(60)})
    assert "breaks the grammar" in ending({"json": sets}, '{"k0": ["a", "a"]}')
    assert "an item twice" in ending({"json": sets}, '{"k59": ["a", "a"]}')
    union = {"oneOf": [closed(kind={"const": i}, **dict.fromkeys("abcdef", True)) for i in range(200)]}
    assert ending({"json": union}, '{"kind": 199, "f": 1}') == "stop"
