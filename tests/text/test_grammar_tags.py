"""Structural tags in xgrammar's format."""

import json
import random
import re

import pytest

from jaxsample import ParameterError
from tests.text.grammar_helpers import model


def of(kind, **fields):
    return {"type": kind, **fields}


def const(value):
    return of("const_string", value=value)


def seq(*elements):
    return of("sequence", elements=[const(one) if isinstance(one, str) else one for one in elements])


def tag(begin, content, end):
    return of("tag", begin=begin, content=content, end=end)


def schema(value, **fields):
    return of("json_schema", json_schema=value, **fields)


def record(optional=(), **properties):
    required = [key for key in properties if key not in optional]
    return of("object", properties=properties, required=required, additionalProperties=False)


def whole(format_):
    return {"structural_tag": of("structural_tag", format=format_)}


def token(name):
    return of("token", token=name)


TEXT, DIGIT = of("any_text"), schema({"enum": [1, 2]})
TAGS = [tag("<f>", DIGIT, "</f>"), tag("<fg>", const("x"), "!")]
ONE = r"(<f>\s*[12]\s*</f>|<fg>x!)"
FREE = r"((?!<f|no).)*"
TRIGGERED = of("triggered_tags", triggers=["<f"], tags=TAGS, excludes=["no"])
SEPARATED = of("tags_with_separator", tags=TAGS, separator="\n")
BY_TOKEN = [tag(token("<tool_call>"), DIGIT, token("</tool_call>"))]
NO_CALL = r"((?!<tool_call>).)*"

# A format, a Python pattern for all its texts, texts that it allows, and texts that it does not.
CASES = {
    "const": (const("é<|call|>"), r"é<\|call\|>", ["é<|call|>"], ["é", ""]),
    "regex": (seq(of("regex", pattern="[a-z]+"), "ing"), "[a-z]+ing", ["singing"], ["ing", "sin"]),
    "ebnf": (seq(of("grammar", grammar='root ::= "(" root? ")"'), "!"), r"\(+\)+!", ["(())!"], ["(()!"]),
    "lark": (of("grammar", grammar='start: "a"+', syntax="lark"), "a+", ["aa"], ["b"]),
    "or": (of("or", elements=[seq("a", "bc"), const("abd")]), "ab[cd]", ["abc", "abd"], ["ab"]),
    "optional": (seq(of("optional", content=const("a")), "ab"), "a?ab", ["ab", "aab"], ["aaab"]),
    "star": (of("star", content=seq("-", TEXT, "\n")), "(-[^\n]*\n)*", ["", "-a\n-\n"], ["-a", "a\n"]),
    "plus": (of("plus", content=of("regex", pattern="a|bc")), "(a|bc)+", ["a", "bcaabc"], ["", "b"]),
    "repeat": (of("repeat", min=2, max=3, content=const("a")), "a{2,3}", ["aa", "aaa"], ["a", "aaaa"]),
    "at least": (of("repeat", min=2, max=-1, content=TAGS[1]), "(<fg>x!){2,}", ["<fg>x!" * 5], ["<fg>x!"]),
    "excludes": (of("any_text", excludes=["ab", "é"]), "((?!ab|é).)*", ["", "a b"], ["aab", "café"]),
    "max_chars": (tag("[", of("any_text", max_chars=2), "]"), r"\[[^]]{0,2}]", ["[éé]"], ["[abc]"]),
    "two ends": (
        seq(tag("", TEXT, ["</think>", "<|call|>"]), DIGIT),
        r".*(</think>|<\|call\|>)\s*[12]\s*",
        ["a</think>1", "<|call|>2"],
        ["a</think>b</think>1", "1"],
    ),
    "triggered": (TRIGGERED, f"{FREE}({ONE}{FREE})*", ["", "a<f>1</f>b<fg>x!c"], ["<f>3</f>", "<f", "a no"]),
    "at_least_one": (
        TRIGGERED | {"at_least_one": True},
        f"({ONE}{FREE})+",
        ["<fg>x! <fg>x!"],
        ["", " <fg>x!"],
    ),
    "stop_after_first": (
        TRIGGERED | {"stop_after_first": True},
        f"{FREE}{ONE}?",
        ["a", "a<fg>x!"],
        ["<fg>x!a"],
    ),
    "triggered in a tag": (tag("[", TRIGGERED, "]"), rf"\[{FREE}({ONE}{FREE})*]", ["[a<fg>x!b]"], ["[a]]"]),
    "separated": (
        tag("", SEPARATED, "\n</all>"),
        f"({ONE}(\n{ONE})*)?\n</all>",
        ["\n</all>", "<f>1</f>\n<fg>x!\n</all>"],
        ["<fg>x!<fg>x!\n</all>"],
    ),
    "exactly one": (
        SEPARATED | {"at_least_one": True, "stop_after_first": True},
        ONE,
        ["<fg>x!"],
        ["", "<fg>x!\n<fg>x!"],
    ),
    "dispatch": (of("dispatch", rules=[["=", const("1")]]), "([^=]|=1)*", ["a=1b=1"], ["a=1=2"]),
    "tokens": (
        seq(token("<think>"), of("exclude_token", exclude_tokens=["<think>"]), token(model().id("<|call|>"))),
        r"<think>.+<\|call\|>",
        ["<think></think><|call|>"],
        ["<think><think><|call|>", "<think><|call|>"],
    ),
    "any_tokens": (
        tag("", of("any_tokens", max_tokens=2), token("</think>")),
        ".*</think>",
        ["</think>", "<think>[note]</think>"],
        ["<think>" * 3 + "</think>", "</think></think>"],
    ),
    "token triggered": (
        of("token_triggered_tags", trigger_tokens=["<tool_call>"], tags=BY_TOKEN),
        rf"{NO_CALL}(<tool_call>\s*[12]\s*</tool_call>{NO_CALL})*",
        ["a<tool_call>1</tool_call>b<tool_call>2</tool_call>"],
        ["a<tool_call>3</tool_call>"],
    ),
    "token_dispatch": (
        of("token_dispatch", rules=[["<tool_call>", const("x")]], loop=False),
        f"{NO_CALL}(<tool_call>x)?",
        ["a<tool_call>x"],
        ["<tool_call>y", "<tool_call>xa"],
    ),
    "little space": (
        schema(record(a=of("null")), max_whitespace_cnt=1),
        r'{"a":\s?null}',
        ['{"a": null}'],
        ['{"a":  null}'],
    ),
}


def walks(format_, count=6):
    """The texts of the walks through the masks that end by themselves."""
    m, rng = model(), random.Random(0)
    streams = (m.stream(whole(format_), max_tokens=600, skip_special_tokens=False) for _ in range(count))
    outputs = [m.walk(stream, rng) for stream in streams]
    return [output.text for output in outputs if output.finish_reason == "stop"]


@pytest.mark.parametrize(("format_", "pattern", "good", "bad"), CASES.values(), ids=CASES)
def test_a_format_allows_its_texts_and_no_others(format_, pattern, good, bad):
    assert [text for text in good + bad if model().accepts(whole(format_), text)] == good
    assert [text for text in good + bad if re.fullmatch(pattern, text, re.DOTALL)][: len(good)] == good
    for text in walks(format_):
        assert re.fullmatch(pattern, text, re.DOTALL)


ARGUMENTS = record(
    optional=["n", "at"],
    city=of("string", maxLength=8),
    n={"anyOf": [of("integer", minimum=1, maximum=9), of("null")]},
    at={"$ref": "#/$defs/flags"},
) | {"$defs": {"flags": of("array", items=of("boolean"), maxItems=2)}}
M3 = "]<]minimax[>["
# The texts of the three members, and what stands between and around them.
STYLES = {
    "qwen_xml": [
        "<parameter=city>\nRome\n</parameter>",
        "\n<parameter=n>\n3\n</parameter>",
        "\n<parameter=at>[true]</parameter>",
    ],
    "minimax_xml": [
        '<parameter name="city">Rome</parameter>',
        '<parameter name="n">3</parameter>',
        '<parameter name="at">[true]</parameter>\n',
    ],
    "glm_xml": [
        "<arg_key>city</arg_key>\n<arg_value>Rome</arg_value>",
        "<arg_key>n</arg_key><arg_value>3</arg_value>",
        "<arg_key>at</arg_key><arg_value>[true]</arg_value>",
    ],
    **{
        style: [
            f'<{name} name="{key}" string="{is_string}">{value}</{name}>\n'
            for key, is_string, value in (
                ("city", "true", "Rome"),
                ("n", "false", 3),
                ("at", "false", "[true]"),
            )
        ]
        for style, name in (
            ("deepseek_xml", "｜DSML｜parameter"),
            ("deepseek_v4_1_xml", "｜DSML｜ parameter"),
        )
    },
    "kimi_k3_xml": [
        f'<|open|>argument key="{key}" type="{kind}"<|sep|>{value}<|close|>argument<|sep|>'
        for key, kind, value in (("city", "string", "Rome"), ("n", "number", 3), ("at", "array", "[true]"))
    ],
    "cohere_xml": [
        '<cofl:value name="city" type="raw">Rome</cofl:value>',
        '<cofl:value name="n" type="json">3</cofl:value>',
        '<cofl:value name="at" type="list"><cofl:value type="json">true</cofl:value></cofl:value>',
    ],
    "minimax_m3_xml": [
        f"{M3}<city>Rome{M3}</city>",
        f"{M3}<n>3{M3}</n>",
        f"{M3}<at>{M3}<item>true{M3}</item>{M3}</at>",
    ],
    "gemma": ['city:<|"|>Rome<|"|>', ",n:3", ", at:[true]"],
}


@pytest.mark.parametrize(("style", "members"), STYLES.items(), ids=STYLES)
def test_a_style_writes_arguments_that_fit_the_schema(style, members):
    format_ = tag("<f>\n", schema(ARGUMENTS, style=style), "\n</f>")

    def accepts(text):
        return model().accepts(
            whole(format_), f"<f>\n{{{text}}}\n</f>" if style == "gemma" else f"<f>\n{text}\n</f>"
        )

    city, n, at = members
    assert all(map(accepts, [city, city + at, city + n + at]))
    bad = ["", n, city + at + n, city + n + n, city + n.replace("3", "0"), city + at.replace("true", "1")]
    assert not any(map(accepts, [*bad, city.replace("Rome", "Rome" * 3), city.replace("city", "town")]))
    assert walks(format_, count=3)


@pytest.mark.parametrize(
    ("value", "good", "bad"),
    [
        (of("string"), ["", '"a" <b>'], ["a</parameter>b"]),
        ({"enum": ["a b", 1, None]}, ["a b", "\na b\n", "1", "null"], ['"a b"', "2"]),
        ({"anyOf": [of("string", pattern="^[a-z]{2}$"), of("null")]}, ["nu", "null"], ["nul", "A"]),
        (of("string", pattern="^ab"), ["abc"], ["cab"]),
        (of("string", format="date"), ["\n2024-02-29\n"], ["today"]),
        (of("array", uniqueItems=True), ["[1, 2]"], ["[1, 1]"]),
        ({"anyOf": [{"$ref": "#"}, of("null")]}, ['{"a": {"a": null}}'], ['{"a": {}}']),
        ({}, ["1", "any thing"], []),
    ],
    ids=str,
)
def test_a_value_in_xml_follows_its_schema(value, good, bad):
    constraint = whole(of("qwen_xml_parameter", json_schema=record(a=value)))
    assert [
        one for one in good + bad if model().accepts(constraint, f"<parameter=a>{one}</parameter>")
    ] == good


def test_an_object_has_other_keys_only_if_it_says_so_or_lists_none():
    def accepts(value, key, text):
        return model().accepts(whole(schema(value, style="qwen_xml")), f"<parameter={key}>{text}</parameter>")

    listed = of("object", properties={"a": of("null")})
    numbers = listed | {"additionalProperties": of("number")}
    assert accepts(True, "b", "x") and accepts(numbers, "ab", "1") and accepts(numbers, "a", "null")
    assert not (accepts(listed, "b", "1") or accepts(numbers, "b", "x") or accepts(numbers, "a", "1"))
    assert model().accepts(whole(schema(True, style="gemma")), '{a:[1,{b:<|"|>c<|"|>}],d:null}')


@pytest.mark.parametrize(
    "before",
    [const("1:"), seq(of("regex", pattern=r"\d+"), ":"), of("regex", pattern=r"\d:"), seq(TEXT, ":")],
)
def test_the_json_of_every_call_is_checked_at_the_end(before):
    unique = schema(of("array", uniqueItems=True), excludes=["no"])
    constraint = whole(of("plus", content=tag("<f>", seq(before, unique), "</f>")))

    def ending(*values):
        text = "".join(f"<f>1:{json.dumps(value)}</f>" for value in values)
        return model().stream(constraint).push([*model().encode(text), model().eos]).outputs[0]

    assert ending([1], [1, 2]).finish_reason == "stop"
    assert "twice" in ending([1, 1], [1]).stop_reason and "twice" in ending([1], [1, 1]).stop_reason
    assert "excluded text 'no'" in ending(["a no"]).stop_reason


@pytest.mark.slow
def test_an_output_can_have_any_number_of_calls():
    config = model().config.clone(max_model_len=30_000)
    stream, text = model().stream(whole(TRIGGERED), config), "<f>1</f> " * 2500
    output = stream.push([*model().encode(text), model().eos]).outputs[0]
    assert (output.finish_reason, output.stop_reason) == ("stop", None)


def nested(depth):
    return of("repeat", min=0, max=9, content=nested(depth - 1)) if depth else const("a")


@pytest.mark.parametrize(
    ("format_", "message"),
    [
        (seq("a", of("magic")), r"at \$\.format\.elements\[1\]: 'magic' is not a type"),
        (of("const_string"), "'value' of const_string"),
        (of("any_text", excludes="ab"), "'excludes' of any_text"),
        (of("any_text", exclude=["a"]), "'exclude' of any_text"),
        (of("any_text", max_tokens=3), "'max_tokens'"),
        (schema({}, any_order=True), "'any_order'"),
        (schema({}, style="yaml"), "style 'yaml'"),
        (schema(record() | {"minProperties": 1}, style="glm_xml"), "'minProperties'"),
        (schema(record(a={"$ref": "#"}), style="gemma"), "refers to itself"),
        (tag("<f>", schema(record(a={"contains": {}})), ""), r"\$\.properties\.a of the tag .<f>."),
        (seq(TEXT, DIGIT), "free text needs a fixed text"),
        (of("or", elements=[]), "nothing to choose"),
        (token("two words"), "not a token"),
        (token(10**6), "not an id"),
        (of("repeat", min=2, max=1, content=TEXT), "below its minimum"),
        (of("repeat", min=0, max=10**9, content=TEXT), "over 200 repeats"),
        (nested(9), "too many parts"),
        (seq(*[of("optional", content=of("regex", pattern="a"))] * 60), "too many parts"),
        (of("regex", pattern="a?" * 1001), "optional parts in a row"),
        (
            of(
                "grammar",
                grammar="start: " + "".join(f'"{i}" start | ' for i in range(600)) + '"a"',
                syntax="lark",
            ),
            "allows 500",
        ),
    ],
)
def test_a_part_that_cannot_be_enforced_or_afforded_is_named(format_, message):
    with pytest.raises(ParameterError, match=message):
        model().stream(whole(format_))
