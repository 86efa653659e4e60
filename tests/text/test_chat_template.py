import copy
import dataclasses
import json

import pydantic
import pytest

from jaxsample._params.errors import ParameterError
from jaxsample._text.tokenizer import Tokenizer
from tests.text.chats import CASES, NAMED, PARTS, PLAIN, RECORDED, SPECIAL_TOKENS, TURNS, USER
from tests.text.helpers import byte_level, sentencepiece

TEXT_PARTS = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]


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


def test_an_option_about_tokenizing_gives_a_warning():
    with pytest.warns(UserWarning, match="tokenize=True has no effect"):
        assert render(PLAIN, TURNS, tokenize=True) == render(PLAIN, TURNS, tokenize=False)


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
