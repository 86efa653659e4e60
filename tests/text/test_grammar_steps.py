"""What would make a step slow is bounded by counts, and large but plain grammars still run."""

import functools
import json
from collections import defaultdict

import pytest

from jaxsample._core.errors import ParameterError
from jaxsample._grammar.limits.outline import Symbol, read_outline
from jaxsample._grammar.limits.shape import shape_of
from jaxsample._streams.masks import grammar_mask
from tests.text.grammar_helpers import Model, model
from tests.text.helpers import byte_level

LONG = "going" * 1000
TREE = {
    "properties": {"a": {"$ref": "#"}, "b": {"const": "going" * 100}},
    "required": ["b"],
    "type": "object",
}


def lark(*lines):
    return {"grammar": "\n".join(lines)}


def alternatives(form, count):
    return " | ".join(form.format(i) for i in range(count))


def one_line(schema):
    return {"json": schema, "disable_any_whitespace": True}


def is_forced(constraint, before, n=1):
    """Whether the "going" that must come next has to be written in its usual token."""
    m = model()
    stream = m.stream(constraint, n=n)
    stream.push(m.encode(before))
    allowed = m.allowed((stream, 0))
    assert m.encode("going")[0] in allowed
    return m.id("g") not in allowed


@pytest.mark.parametrize(
    ("constraint", "before"),
    [
        ({"regex": "[xy](going){100001}"}, "x"),
        ({"regex": "[xy]((going){1000}){1000,}?"}, "x"),
        ({"regex": f"[xy]{LONG}"}, "x"),
        ({"choice": ["x" + LONG, "y"]}, "x"),
        (lark("start: /[xy]/ T~500", "T: /(going){100}/"), "x"),
        (lark("start: /[xy]/ r", 'r: "going" r'), "x"),
        (lark("start: /[xy]/ T0", *(f"T{i}: T{i + 1} T{i + 1}" for i in range(12)), 'T12: "going"'), "x"),
        (lark('start: "(" start /(going){20}/ | "x"'), "(x"),
        (lark('root ::= [xy] "going"{100001}'), "x"),
        (
            lark(
                json.dumps(
                    {
                        "grammars": [
                            {"lark_grammar": "start: /[xy]/ @a{9999}"},
                            {"name": "a", "lark_grammar": 'start: "going"'},
                        ]
                    }
                )
            ),
            "x",
        ),
        ({"json": {"const": LONG}}, '"'),
        ({"json": {"type": "object", "properties": {LONG: {}}, "required": [LONG]}}, '{"'),
        ({"json": {"type": "string", "pattern": "^(going){2000}$"}}, '"'),
        (one_line({"type": "array", "items": {"const": "going"}, "minItems": 9999}), '["'),
        (one_line(TREE), '{"b": "'),
        (
            {
                "structural_tag": {
                    "triggers": ["<"],
                    "structures": [{"begin": "<" + LONG, "schema": {}, "end": ""}],
                }
            },
            "<",
        ),
    ],
)
def test_very_long_fixed_text_is_not_worked_out_ahead(constraint, before):
    assert not is_forced(constraint, before)


@pytest.mark.parametrize(
    ("constraint", "before"),
    [
        ({"regex": "[xy](going){50}[a-z]{0,100000}"}, "x"),
        (lark('start: "(" start "going on" | "x"'), "(x"),
        (
            lark(
                "start: /[xy]/ r0",
                *(f'r{i}: r{i + 1} | r{i + 1} "+" r{i + 1}' for i in range(20)),
                'r20: "going on"',
            ),
            "x",
        ),
        ({"json": {"const": "going on", "description": LONG}}, '"'),
        (one_line({"type": "array", "items": {"enum": ["going on", "going by"]}, "minItems": 9999}), '["'),
    ],
)
def test_ordinary_fixed_text_keeps_its_usual_tokens(constraint, before):
    assert is_forced(constraint, before)


def test_many_outputs_share_the_length_of_fixed_text():
    assert is_forced({"regex": "[xy](going){600}"}, "x", n=4)
    assert not is_forced({"regex": "[xy](going){600}"}, "x", n=8)
    assert is_forced({"regex": "[xy](going){40}"}, "x", n=500)


def test_a_huge_count_is_still_enforced():
    config = model().config.clone(max_model_len=20000)
    assert model().accepts({"regex": "[xy]a{5001}"}, "x" + "a" * 5001, config=config)
    assert not model().accepts({"regex": "[xy]a{5001}"}, "x" + "a" * 5000, config=config)


def test_objects_that_close_at_once_end_their_output_only_if_whitespace_is_fixed():
    m, tail = model(), {"const": "going" * 30}
    node = {"type": "object", "properties": {"a": {"$ref": "#"}, "b": tail}, "required": ["b"]}
    schema, text = node | {"additionalProperties": False}, '{"a": ' * 70 + '{"b": "going'
    assert m.stream({"json": schema}).push(m.encode(text)).outputs[0].finish_reason is None
    assert "no choice for over" in m.stream(one_line(schema)).push(m.encode(text)).outputs[0].stop_reason


@pytest.mark.parametrize("with_mask", [True, False])
@pytest.mark.parametrize("comment", ["", '// "no_forcing": true'])
def test_too_many_rules_that_close_at_once_end_their_output(with_mask, comment):
    m = model()
    stream = m.stream(lark('start: "(" start /(going){12}/ | "x"', comment))
    stream.push(m.encode("(" * 200 + "x"))
    assert not with_mask or m.allowed(stream) == []
    assert "no choice for over 8192 bytes" in stream.push(m.encode("going")).outputs[0].stop_reason


@pytest.mark.parametrize(
    ("rules", "is_ambiguous"),
    [
        ('s: s s | "="', True),
        ('s: s "+" s | "1"', True),
        ('s: a a | "="\na: s | "-"', True),
        ('s: ("="+)+', True),
        ('s: ("="{1,7} "x"?){1,7}', True),
        ('s: a | s a\na: "=" | a "="', True),
        ('s: "=" "a"? | "=" "b"? | "=" "c"? | "=" "d"?', True),
        ('s: s "+" t | t\nt: "-" t | "(" s ")" | "1"', False),
        ('s: t ("," t)*\nt: "[" s? "]"', False),
        ('s: "=" s | "="', False),
        ('s: (WORD " ")+\nWORD: ("a"+)+', False),
    ],
)
def test_evident_ambiguity_is_found(rules, is_ambiguous):
    assert (shape_of(f"start: s\n{rules}").ambiguity > 1) == is_ambiguous


@functools.cache
def smollm2():
    return Model(byte_level().backend, ["<|im_end|>"])


@pytest.mark.parametrize(("n", "most"), [(1, 128), (4, 64), (64, 32)])
def test_an_ambiguous_rule_ends_early_and_the_more_outputs_share_it_the_earlier(n, most):
    m = smollm2()
    stream = m.stream(lark("start: s", 's: s s | "7"'), n=n)
    output = stream.push(m.encode("7" * 300)).outputs[0]
    assert "max_grammar_work=12500" in output.stop_reason
    assert most // 2 < len(output.text) <= most


def test_runs_of_sixteen_characters_reach_the_limit_of_an_ambiguous_rule_within_a_few_tokens():
    m = smollm2()
    output = m.stream(lark("start: s", 's: s s | "="')).push(m.encode("=" * 16) * 30).outputs[0]
    assert "max_grammar_work" in output.stop_reason and len(output.token_ids) < 8


def union(form, count):
    return {"anyOf": [form(i) for i in range(count)]}


@pytest.mark.parametrize(
    ("constraint", "reason"),
    [
        (lark("start: /[ab]/ w", "w: " + alternatives('"k{}" "v"', 600)), "at one place"),
        (lark("start: /[ab]/ " + "e " * 600, 'e: "c"?'), "at one place"),
        (lark("start: " + alternatives('b "{}"', 120), "b: " + alternatives('"=" "{}"?', 120)), "pairs"),
        (lark("start: /[ab]/ r::0", 'r::_: r::incr(_) "b" | "a"'), "parameter can change twice"),
        (
            {"json": union(lambda i: {"type": "array", "prefixItems": [{"$ref": "#"}, {"const": i}]}, 120)},
            "pairs",
        ),
        (
            {"json": {"allOf": [union(lambda i, k=k: {"properties": {k: {"const": i}}}, 22) for k in "ab"]}},
            "one value",
        ),
    ],
)
def test_a_row_that_would_be_huge_is_refused_before_it_is_reached(constraint, reason):
    with pytest.raises(ParameterError, match=reason):
        model().stream(constraint)


def test_a_higher_limit_admits_a_wider_rule():
    constraint = lark("start: " + alternatives('"k{}." "v"', 600))
    assert model().accepts(constraint, "k599.v", config=model().config.clone(max_grammar_work=50_000))


def tagged(i):
    members = {"kind": {"const": i}, "inner": {"$ref": "#"}}
    return {"type": "object", "properties": members, "required": ["kind"]}


WIDE_OBJECT = {"type": "object", "properties": {f"k{i}": {"type": "null"} for i in range(300)}}


@pytest.mark.parametrize(
    ("constraint", "good", "bad"),
    [
        (lark('start: (w ",")+', "w: " + alternatives('"k{}"', 900) + ' | "(" w ")"'), "k899,(k1),", "k900,"),
        (
            lark(
                'start: ("x" "y" # One.',
                "  | " + alternatives('"k{}"i // A key.\n', 600) + ' | N) "."',
                "N: /[0-9]/",
            ),
            "K599.",
            "x.",
        ),
        (lark("start: %lark {", "start: " + alternatives("/k{}/", 600), "}"), "k77", "k"),
        (
            lark(
                "start: p::0",
                'p::_: "" %if is_ones([0:2])',
                *(f'| "{i}" p::set_bit({i}) %if bit_clear({i})' for i in (0, 1)),
            ),
            "10",
            "11",
        ),
        (lark('start: "a" start | "b"'), "a" * 400 + "b", "a"),
        (lark('start: "x" %json ' + json.dumps(WIDE_OBJECT)), 'x{"k7": null}', 'x{"k7": 1}'),
        ({"json": WIDE_OBJECT}, '{"k299": null}', '{"k299": 1}'),
        ({"json": union(tagged, 200)}, '{"kind": 199, "inner": {"kind": 3}}', '{"kind": 200}'),
    ],
    ids=[
        "words",
        "commented",
        "nested",
        "permutation",
        "right recursion",
        "json in lark",
        "optional",
        "tagged",
    ],
)
def test_a_large_but_plain_grammar_runs_at_the_default_limits(constraint, good, bad):
    assert model().accepts(constraint, good)
    assert not model().accepts(constraint, bad)


def test_a_rule_keeps_no_copies_of_its_text():
    rules = 'start[capture]: a start | b\na[capture="x", lazy]: /a+/\nb[lazy, capture]: "b"'
    assert "capture" not in read_outline(rules, defaultdict(Symbol))[1]
    assert model().accepts(lark(rules), "aab")


def optional_keys(count, **first):
    members = {f"k{i}": {"type": ["string", "null"]} for i in range(count)}
    return {"json": {"type": "object", "properties": first | members, "required": [*first]}}


@pytest.mark.parametrize(("first", "text"), [({}, "{"), ({"id": {}}, '{"id": 1, ')])
def test_a_thousand_optional_keys_run_wherever_they_stand_and_more_are_refused(first, text):
    assert model().accepts(optional_keys(990, **first), text + '"k0": null, "k1": "a", "k989": null}')
    with pytest.raises(ParameterError, match="optional keys"):
        model().stream(optional_keys(1010, **first))


@pytest.mark.parametrize(
    ("constraint", "masks"),
    [
        ({"choice": ["a", "b"]}, 64),
        (one_line(TREE), 64),
        ({"json": {"type": "string", "maxLength": 9}}, 8),
        ({"json_object": True, "whitespace_pattern": "[a-z ]*"}, 8),
        ({"regex": "a"}, 8),
        (lark(json.dumps({"grammars": [{"lark_grammar": "start: /./*"}]})), 8),
        (optional_keys(800), 4),
        (lark('start: "x" %json ' + json.dumps(WIDE_OBJECT)), 1),
        (None, None),
    ],
)
def test_the_costlier_a_requests_masks_can_be_the_fewer_it_gets_in_a_step(constraint, masks):
    assert model().stream(constraint).max_masks_per_step == masks
    stream = model().stream(constraint, model().config.clone(max_grammar_work=200_000))
    assert not masks or stream.max_masks_per_step >= 4 * masks


def test_no_mask_is_made_after_a_draft_that_ends_the_output():
    m = model()
    masks = grammar_mask([m.stream({"json_object": True})], m.config, [[*m.encode("{}"), m.eos, m.eos]])[0]
    assert (masks[-2:] == -1).all() and (masks[-3] != -1).any()
