import collections
import copy
import dataclasses
import datetime
import decimal
import enum
import json
import pathlib
import uuid

import numpy as np
import pydantic
import pytest

from jaxsample._core.errors import ParameterError
from jaxsample._tokenizer.tokenizer import Tokenizer
from tests.text.chats import CASES, NAMED, PARTS, PLAIN, RECORDED, SPECIAL_TOKENS, TOOLS, TURNS, USER
from tests.text.helpers import byte_level, sentencepiece

TEXT_PARTS = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
LOOP = []
LOOP.append(LOOP)


def render(template, messages, **options):
    tokenizer = Tokenizer(sentencepiece().backend, {"chat_template": template, **SPECIAL_TOKENS})
    return tokenizer.apply_chat_template(messages, **options)


@pytest.mark.parametrize("name", CASES)
def test_the_text_is_that_which_transformers_gave(name):
    template, messages, options = CASES[name]
    untouched = copy.deepcopy(messages)
    assert render(template, messages, **options) == json.loads(RECORDED.read_text())["texts"][name]
    assert messages == untouched


@pytest.mark.parametrize(
    "content",
    [
        "'' + m.content",
        "m.content",
        "m.content | trim",
        "m.content if m.content is string",
        "m.content.strip()",
    ],
)
def test_text_parts_are_joined_for_a_template_that_would_fail_on_them_print_them_or_drop_them(content):
    template = "{% for m in messages %}{{ " + content + " }}.{% endfor %}"
    messages = [{"role": "user", "content": TEXT_PARTS}]
    assert render(template, messages) == "a\nb."
    assert render(template, messages, continue_final_message=True) == "a\nb"


def test_parts_are_joined_only_for_the_roles_that_need_it():
    template = (
        "{{ messages[0].content + ':' }}{% for part in messages[1].content %}<{{ part.text }}>{% endfor %}"
    )
    messages = [{"role": role, "content": TEXT_PARTS} for role in ("system", "user")]
    assert render(template, messages) == "a\nb:<a><b>"


def test_a_real_template_reads_a_text_part_as_its_text():
    in_parts = [USER | {"content": [{"type": "text", "text": USER["content"]}]}]
    assert byte_level().apply_chat_template(in_parts) == byte_level().apply_chat_template([USER])


def test_a_continued_text_that_the_template_repeats_is_clean_both_times():
    assert render("{{ messages[-1].content * 2 }}!", TURNS, continue_final_message=True) == "Well, Well, "


def test_messages_may_be_objects_and_come_from_any_iterable():
    model = pydantic.create_model("Message", role=str, content=str)
    record = dataclasses.make_dataclass("Message", ["role", "content"])
    assert render(PLAIN, iter([model(**TURNS[0]), record(**TURNS[1]), TURNS[2]])) == render(PLAIN, TURNS)


@pytest.mark.parametrize(
    ("template", "messages", "options", "start"),
    [
        ("a\n{% nonsense %}", TURNS, {}, r"chat_template=\.\.\. is not valid Jinja at line 2: .*nonsense"),
        ("{% break %}", TURNS, {}, r"chat_template=\.\.\. is not valid Jinja"),
        (5, TURNS, {}, "chat_template=5 is not a Jinja template"),
        (NAMED[1:], TURNS, {}, "chat_template=None has no default.*tool_use"),
        ("{{ 1 / 0 }}", TURNS, {}, "messages=.*division by zero"),
        ("{{ raise_exception('long\n' * 9999) }}", TURNS, {}, "messages=.*long long"),
        ("{{ messages.__class__.__mro__ }}", TURNS, {}, "messages=.*unsafe"),
        ("{{ dict.mro() }}", TURNS, {}, "messages=.*no attribute 'mro'"),
        ("{{ dict.update(messages[0], a=1) }}", TURNS, {}, "messages=.*no attribute 'update'"),
        ("{{ namespace.mro() }}", TURNS, {}, "messages=.*no attribute 'mro'"),
        ("{{ namespace(__html__=1) }}", TURNS, {}, "messages=.*unsafe in a namespace"),
        ("{{ namespace({'_a': 1}) }}", TURNS, {}, "messages=.*unsafe in a namespace"),
        ("{% set n = namespace() %}{% set n._a = 1 %}", TURNS, {}, "messages=.*unsafe in a namespace"),
        (PLAIN, [USER | {"content": b"Hi"}], {}, "messages.content=b'Hi' is neither text"),
        (PLAIN, TURNS, {"loop": LOOP}, "loop=... holds itself"),
        (PLAIN, [USER | {"content": "Hi \ud83d there"}], {}, r"messages='Hi \\ud83d' ends in a lone"),
        (PLAIN, TURNS, {"documents": ["\udc00"]}, "documents=.*lone surrogate"),
        (PLAIN, TURNS, {"tokenize": "false"}, "tokenize='false' is text"),
        (PLAIN, TURNS, {"tokenize": True, "sanitize_control_tokens": ""}, "sanitize_control_tokens='' is"),
        (PLAIN, TURNS, {"add_generation_prompt": "false"}, "add_generation_prompt='false' is text"),
        (PLAIN, USER, {}, "messages=.* must be a list"),
        (PLAIN, None, {}, "messages=None must be a list"),
        (PLAIN, [{"role": "user", "content": PARTS}], {}, "messages.content={'type': 'image'} is not text"),
        (PLAIN, TURNS, {"tools": [len]}, "tools=.*JSON schema"),
        (PLAIN, TURNS, {"continue_final_message": True, "add_generation_prompt": True}, "continue.*combined"),
        (PLAIN, [], {"continue_final_message": True}, "continue.*needs a last message"),
        ("nothing", TURNS, {"continue_final_message": True}, "continue.*drops that text"),
    ],
)
def test_a_refusal_is_one_short_line_that_names_what_is_at_fault(template, messages, options, start):
    with pytest.raises(ParameterError, match=f"^{start}") as refusal:
        render(template, messages, **options)
    assert len(str(refusal.value)) < 500 and "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    "option",
    [
        {"padding": "longest"},
        {"truncation": True},
        {"max_length": 9},
        {"return_tensors": "np"},
        {"return_dict": True},
        {"return_assistant_tokens_mask": True},
        {"tokenizer_kwargs": {"split_special_tokens": True}},
        {"sanitize_control_tokens": True, "tokenize": False},
        {"max_model_len": 9, "tokenize": False},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_about_tokenizing_that_would_have_no_effect_is_refused(option):
    with pytest.raises(ParameterError, match=f"^{next(iter(option))}="):
        render(PLAIN, TURNS, **{"tokenize": True} | option)


def test_such_an_option_may_be_given_as_off():
    off = {"padding": False, "return_dict": False, "max_length": None, "sanitize_control_tokens": False}
    assert render(PLAIN, TURNS, **off) == render(PLAIN, TURNS)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("'<' + m.content + '>'", "<>"),
        ("'<' ~ m.content ~ '>'", "<>"),
        ("m.content.strip()", ""),
        ("'call' if m.content is none else 'text'", "call"),
    ],
)
def test_a_tool_call_has_no_content_in_the_way_that_its_template_expects(content, expected):
    call = {"role": "assistant", "content": None, "refusal": None, "tool_calls": [{"id": "a"}]}
    assert render("{% for m in messages %}{{ " + content + " }}{% endfor %}", [call]) == expected


def with_a_method(base, calls, *args):
    return type("Rich", (base,), {"save": lambda self: calls.append(self)})(*args)


def holder(kind, value):
    if kind == "dataclass":
        return dataclasses.make_dataclass("Holder", ["x"], frozen=True)(value)
    return pydantic.create_model("Holder", x=object)(x=value)


@pytest.mark.parametrize("tokenize", [False, True])
@pytest.mark.parametrize(
    ("path", "give"),
    [
        ("messages[0].x", lambda v: {"messages": [USER | {"x": v}]}),
        ("messages[0].content[0].x", lambda v: {"messages": [USER | {"content": [{"x": v}]}]}),
        ("tools[0].x", lambda v: {"tools": iter([{"x": v}])}),
        ("documents[0].x", lambda v: {"documents": ({"x": v},)}),
        ("x", lambda v: {"x": v}),
        ("x[0][0]", lambda v: {"x": [(v,)]}),
        ("x.x", lambda v: {"x": holder("dataclass", v)}),
        ("x.x", lambda v: {"x": holder("pydantic", v)}),
    ],
)
def test_a_template_cannot_call_the_methods_of_what_it_is_given(path, give, tokenize, tmp_path):
    calls, file = [], tmp_path / "x.bin"
    rich = [with_a_method(base, calls) for base in (object, str, int, float, list, tuple, dict)]
    cases = [(value, ".save()") for value in rich] + [(lambda: calls.append(1), "()"), (file, ".touch()")]
    arrays = np.zeros(2), np.float32(1), np.str_("a"), np.bool_(True), np.array(1)
    for value, call in cases + [(array, f".tofile({str(file)!r})") for array in arrays]:
        with pytest.raises(ParameterError, match="could not be put in the model's chat template"):
            render("{{ " + path + call + " }}", **{"messages": [USER]} | give(value), tokenize=tokenize)
    assert not calls and not file.exists()


def test_keys_are_plain_too():
    calls = []
    for key in (with_a_method(str, calls), with_a_method(object, calls), holder("dataclass", 1)):
        for template, x in (("k.save()", {key: 1}), ("k[0].save()", {(key,): 1})):
            with pytest.raises(ParameterError, match="no attribute 'save'"):
                render("{% for k in x %}{{ " + template + " }}{% endfor %}", [USER], x=x)
    assert not calls


def test_an_object_keeps_its_plain_value_or_is_named():
    x = [enum.StrEnum("Role", "user").user, np.int8(3), np.bool_(False), np.zeros(2), dict]
    assert render("{{ x | tojson }}", [USER], x=x) == '["user", 3, false, "<ndarray>", "<type>"]'


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (enum.Enum("Unit", {"C": "celsius"}).C, "celsius"),
        (datetime.date(2020, 1, 2), "2020-01-02"),
        (decimal.Decimal("1.50"), "1.50"),
        (uuid.UUID(int=1), "00000000-0000-0000-0000-000000000001"),
        (pathlib.PurePosixPath("a/b"), "a/b"),
        (set("cab"), ["a", "b", "c"]),
        (collections.deque([2, 1]), [2, 1]),
        ({"b": 1, "a": 2}.keys(), ["b", "a"]),
    ],
)
def test_an_everyday_value_reaches_the_prompt(value, expected):
    assert json.loads(render(for_calls("{{ a | tojson }}"), calling({"x": value}))) == {"x": expected}


def test_a_role_may_be_an_enum():
    role = enum.Enum("Role", {"USER": "user"}).USER
    assert render(PLAIN, [USER | {"role": role}]) == render(PLAIN, [USER])


def calling(arguments, content=None):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [{"role": "assistant", "content": content, "tool_calls": [call]}]


def for_calls(body):
    return "{% for c in messages[0].tool_calls %}{% set a = c.function.arguments %}" + body + "{% endfor %}"


@pytest.mark.parametrize(
    ("body", "expected", "expected_for_none"),
    [
        ("{{ a | tojson }}", '{"city": "Orléans", "n": null}', "{}"),
        ("{% for k, v in a | items %}{{ k }};{% endfor %}.", "city;n;.", "."),
        ("{{ a if a is string else a | tojson }}", '{"city": "Orléans", "n": null}', "{}"),
        ("{{ '(' + a + ')' }}", '({"city":"Orléans","n":null})', "({})"),
        ("{{ a }}", '{"city":"Orléans","n":null}', "{}"),
    ],
)
def test_arguments_in_json_text_reach_a_template_in_the_form_that_it_needs(body, expected, expected_for_none):
    messages = calling('{"city":"Orléans","n":null}')
    untouched = copy.deepcopy(messages)
    assert render(for_calls(body), messages) == expected and messages == untouched
    for nothing in ("", " ", "{}", "null", None):
        assert render(for_calls(body), calling(nothing)) == expected_for_none


def test_an_object_becomes_text_for_a_template_that_needs_text():
    assert render(for_calls("{{ '' + a }}"), calling({"é": True})) == '{"é": true}'


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("tool_calls[0]", lambda call: {"tool_calls": (call,)}),
        ("function_call", lambda c: {"function_call": c}),
    ],
)
def test_the_other_forms_of_a_call_get_an_object_too(path, fields):
    message = {"role": "assistant"} | fields({"name": "f", "arguments": '{"x": 1}'})
    assert render("{{ messages[0]." + path + ".arguments.x }}", [message]) == "1"


@pytest.mark.parametrize(("text", "fault"), [('{"x": ', "not valid JSON"), ("[1]", "must be a JSON object")])
def test_arguments_that_are_no_json_object_are_refused(text, fault):
    with pytest.raises(ParameterError, match=f"^messages.arguments=.*{fault}"):
        render(for_calls("{{ a | tojson }}"), calling(text))


def test_a_call_beside_an_empty_content_is_not_lost():
    template = "{% if messages[0].content is none %}" + for_calls("{{ c.function.name }}") + "{% endif %}"
    assert render(template, calling("{}", content="")) == "f"


@pytest.mark.parametrize(
    ("template", "messages", "options", "start"),
    [
        (PLAIN, TURNS, {"tools": TOOLS}, "tools="),
        (PLAIN + "{# tools #} no tools {{ messages[0].tools }}", TURNS, {"tools": TOOLS}, "tools="),
        ("{% if messages[0].role == 'system' %}{{ tools }}{% endif %}", [USER], {"tools": TOOLS}, "tools="),
        (PLAIN, TURNS, {"documents": [{"text": "a"}]}, "documents="),
        (PLAIN, calling("{}"), {}, "messages.tool_calls="),
        ("{{ messages[0].content }}", [USER, {"role": "tool", "content": "a"}], {}, "messages.role='tool'"),
    ],
)
def test_what_a_template_never_reads_is_refused(template, messages, options, start):
    with pytest.raises(ParameterError, match=f"^{start}.*never read"):
        render(template, messages, **options)


@pytest.mark.parametrize(
    "calls",
    [
        "m.tool_calls[:1]",
        "m.tool_calls[-1:]",
        "m.tool_calls if loop.last else []",
        "[] if m.content else m.tool_calls",
    ],
)
def test_one_dropped_call_among_others_is_refused(calls):
    template = "{% for m in messages %}{% for c in CALLS %}{{ c.function.name }}{% endfor %}{% endfor %}"
    f, g, h = ({"function": {"name": name, "arguments": "{}"}} for name in "fgh")
    first = {"role": "assistant", "content": "Wait.", "tool_calls": [f, g]}
    messages = [first, {"role": "assistant", "tool_calls": [h]}]
    assert render(template.replace("CALLS", "m.tool_calls"), messages) == "fgh"
    with pytest.raises(ParameterError, match=r"^messages\.tool_calls=.*never read"):
        render(template.replace("CALLS", f"({calls})"), messages)


@pytest.mark.parametrize("content", ["a", [{"type": "text", "text": "a"}], {"value": "a"}])
def test_one_dropped_result_among_others_is_refused(content):
    messages = [{"role": "tool", "content": content}, USER, {"role": "tool", "content": "b"}]
    assert render("{% for m in messages %}{{ m.content }}{% endfor %}", messages).endswith("b")
    with pytest.raises(ParameterError, match=r"^messages\.role='tool'.*never read"):
        render("{{ messages[-1].content }}", messages)


@pytest.mark.parametrize("name", ["tool_use", "templates/chatml.jinja"])
def test_the_name_of_a_template_that_is_missing_does_not_become_the_prompt(name):
    with pytest.raises(ParameterError, match=r"^chat_template=.*names no template.*default"):
        render(PLAIN, TURNS, chat_template=name)


def test_no_tools_need_no_reading():
    assert render(PLAIN, TURNS, tools=[], documents=[]) == render(PLAIN, TURNS)


BY_ROLE = (
    "{% for m in messages %}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}"
    "{% elif m.role in ('user', 'assistant') or (m.role == 'system' and loop.first) %}{{ m.content }}"
    "{% endif %}{% endfor %}"
)


@pytest.mark.parametrize("content", ["Be brief.", TEXT_PARTS])
@pytest.mark.parametrize(("role", "place"), [("developer", 0), ("system", 2), ("function", 3), ("User", 1)])
def test_a_message_that_is_dropped_for_its_role_is_refused(role, place, content):
    messages = [USER, TURNS[2], USER]
    messages.insert(place, {"role": role, "content": content})
    with pytest.raises(ParameterError, match=rf"^messages\.role='{role}' is never read.*messages\[{place}\]"):
        render(BY_ROLE, messages)


def test_a_template_may_leave_out_an_empty_message_the_text_beside_a_call_or_all_but_the_last_turn():
    assert render(BY_ROLE, [*TURNS, {"role": "developer", "content": ""}]) == render(BY_ROLE, TURNS)
    assert render(BY_ROLE, calling("{}", "Wait.")) == render(BY_ROLE, calling("{}"))
    assert render("{{ messages[-1].content }}", TURNS) == "Well, "
