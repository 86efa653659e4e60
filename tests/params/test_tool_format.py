"""Tools that the model may call or not."""

import json

import pytest

from jaxsample import ParameterError, SamplingParams
from tests.params.test_tool_calls import CUSTOM, TOOLS, function, only, record
from tests.text.grammar_helpers import model

pytestmark = pytest.mark.filterwarnings("error")

HERMES = '<tool_call>\n{"name": "{name}", "arguments": {arguments}}\n</tool_call>'
FORMATS = [HERMES, "<function={name}>{arguments}</function>", "[TOOL_CALLS]{name}{arguments}"]
FORMATS += ['{"name": "{name}", "parameters": {arguments}}', "\n<|call|><{name}>{arguments}</{name}>"]
ADD = function("add", record(n={"type": "integer"}), strict=True)
BOTH = {"tools": [ADD, function("add_any", record(n={"type": "integer"}))]}
ANSWER = {"response_format": {"type": "json_schema", "json_schema": {"schema": record(a={"type": "null"})}}}


def constraint(body, tool_format=HERMES):
    return SamplingParams.from_request({"messages": [], **body}, tool_format=tool_format).structured_outputs


def call(name, arguments, tool_format=HERMES):
    return tool_format.replace("{name}", name).replace("{arguments}", arguments)


@pytest.mark.parametrize("tool_format", FORMATS)
def test_a_strict_tool_is_enforced_and_text_stays_free(tool_format):
    def accepts(*calls, **more):
        text = "Well. " + " And ".join(call(*one, tool_format) for one in calls)
        return model().accepts(constraint(BOTH | more, tool_format), text)

    good, loose = ("add", '{"n": 1}'), ("add_any", '{"m": "x"}')
    assert accepts() and accepts(good, loose, good)
    assert not any(map(accepts, [("add", '{"n": "x"}'), ("add", "{}"), ("sub", "{}"), ("add_any", "1")]))
    assert accepts(good, parallel_tool_calls=False) and not accepts(good, good, parallel_tool_calls=False)
    assert accepts(loose, tool_choice=only("auto", "add_any"))
    assert not accepts(good, tool_choice=only("auto", "add_any"))


def test_the_marker_alone_commits_the_model_to_a_call():
    assert not model().accepts(
        constraint(BOTH), '<tool_call>{"name":"add","arguments":{"n":"x"}}</tool_call>'
    )


def test_an_empty_list_of_allowed_tools_allows_no_call():
    none = constraint(BOTH | {"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": []}})
    assert model().accepts(none, "Hi") and not model().accepts(none, call("add", '{"n": 1}'))


@pytest.mark.parametrize("tools", [BOTH["tools"], [function("add")]], ids=["strict", "not strict"])
def test_an_output_is_the_formatted_answer_or_calls(tools):
    either, one = constraint({"tools": tools} | ANSWER), call("add", '{"n": 1}')
    texts = ['{"a": null}', f"{one}\n{one}", "Hi", '{"a": 1}', f"Hi{one}", ""]
    assert [model().accepts(either, text) for text in texts] == [True, True, False, False, False, False]


def test_an_answers_constraint_is_read_as_it_is_without_tools():
    as_text = constraint(
        BOTH | {"structured_outputs": {"json_object": "true", "disable_any_whitespace": "true"}}
    )
    assert model().accepts(as_text, '{"a": 1}') and not model().accepts(as_text, '{ "a": 1}')
    with pytest.raises(ParameterError, match="mood"):
        constraint(BOTH | {"structured_outputs": {"json_object": True, "mood": 1}})


def test_a_built_in_tool_is_called_by_its_type():
    servers = [{"type": "mcp", "server_label": label} for label in "ab"]
    body, search = {"tools": [ADD, {"type": "web_search"}, *servers]}, call("web_search", '{"q": "x"}')
    assert model().accepts(constraint(body), search + call("add", '{"n": 1}'))
    assert not model().accepts(constraint(body), call("add", "{}"))
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "web_search"}]}
    limited = constraint(body | {"tool_choice": choice})
    assert model().accepts(limited, search) and not model().accepts(limited, call("mcp", "{}"))


def test_a_strict_tool_in_a_namespace_is_enforced():
    sums = {"type": "namespace", "name": "sums", "tools": [{"type": "function", **ADD["function"]}]}
    tag = constraint({"tools": [sums, function("add")]})
    assert model().accepts(tag, call("sums.add", '{"n": 1}') + call("add", "{}"))
    assert not model().accepts(tag, call("sums.add", "{}"))


@pytest.mark.parametrize("key", ["input_schema", "inputSchema"])
def test_a_schema_under_another_name_is_not_taken_for_no_parameters(key):
    tool = {"name": "add", "strict": True, key: ADD["function"]["parameters"]}
    assert constraint({"tools": [tool]}) == constraint({"tools": [ADD]})


def test_a_custom_tools_grammar_is_enforced():
    lark = {"type": "grammar", "syntax": "lark", "definition": 'start: "(" start? ")"'}
    tools = [CUSTOM, {"type": "custom", "name": "nest", "format": lark}, {"type": "custom", "name": "say"}]
    tag = constraint({"tools": tools}, FORMATS[1])
    for name, good, bad in (("digits", "12", "x"), ("nest", "(())", "(()"), ("say", "a b", "<|call|>")):
        assert model().accepts(tag, call(name, good, FORMATS[1]))
        assert not model().accepts(tag, call(name, bad, FORMATS[1]))


@pytest.mark.parametrize(
    "body",
    [{"tools": TOOLS}, BOTH | {"tool_choice": "none"}, {"tools": [], "parallel_tool_calls": False}],
)
def test_a_request_that_asks_for_nothing_needs_no_format_and_gets_no_constraint(body):
    assert constraint(body) is constraint(body, None) is None


def test_a_format_changes_neither_a_forced_call_nor_a_tag_of_the_request():
    own = {"structural_tag": {"format": {"type": "any_text"}}}
    for more in ({"tool_choice": "required"}, {"tool_choice": only("required", "add")}, own):
        assert constraint(BOTH | more) == constraint(BOTH | more, None)


def test_the_constraint_can_be_stored():
    params = SamplingParams.from_request(json.dumps(BOTH), tool_format=HERMES)
    assert SamplingParams.from_json(params.to_json()) == params


@pytest.mark.parametrize(
    ("body", "key"),
    [
        (BOTH, "tools"),
        (BOTH | ANSWER, "tools"),
        ({"functions": [ADD["function"]]}, "functions"),
        ({"tools": [CUSTOM], "tool_choice": "auto"}, "tools"),
        ({"tools": TOOLS, "parallel_tool_calls": False}, "parallel_tool_calls"),
        ({"tools": TOOLS, "tool_choice": only("auto", "ping")}, "tool_choice"),
    ],
)
def test_without_a_format_the_request_is_refused_with_what_the_server_must_pass(body, key):
    with pytest.raises(ParameterError, match=rf"^{key}\b.*from_request\(tool_format="):
        constraint(body, None)


@pytest.mark.parametrize(
    ("body", "tool_format", "message"),
    [
        *(
            (BOTH, bad, "^tool_format")
            for bad in ("", "<{name}>", "{name}{arguments}", "<{arguments}{name}", 1)
        ),
        ({"tools": [ADD, function('a"')]}, HERMES, "could be misread"),
        ({"tools": [function("web_search", strict=True), {"type": "web_search"}]}, HERMES, "two tools"),
        (BOTH | {"guided_regex": "a"}, HERMES, "beside a regex"),
        (BOTH | ANSWER, FORMATS[3], "begin alike"),
    ],
)
def test_what_cannot_be_enforced_with_a_format_is_refused(body, tool_format, message):
    with pytest.raises(ParameterError, match=message):
        constraint(body, tool_format)


@pytest.mark.parametrize("bad", [{"contains": {}}, {"type": "string", "pattern": "("}], ids=str)
def test_a_schemas_refusal_names_the_tool_and_the_path(bad):
    body = {"tools": [ADD, function("find", record(tags=bad), strict=True)]}
    with pytest.raises(ParameterError, match=r"^tools=.* at \$\.properties\.tags of the tool .find.:"):
        model().stream(constraint(body))
