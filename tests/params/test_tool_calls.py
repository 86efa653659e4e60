import copy
import json

import jsonschema
import pytest

from jaxsample._core.errors import ParameterError
from jaxsample._params.sampling import SamplingParams
from jaxsample._streams.stream import RequestStream
from tests.text.helpers import CONFIG, EOS, PROMPT, allowed, byte_level, encode

pytestmark = pytest.mark.filterwarnings("error")


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def function(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


ITEM = {"$ref": "#/$defs/Item"}
TOOLS = [
    function("count", record(item=ITEM) | {"$defs": {"Item": {"type": "integer"}}}),
    function("greet", record(const=ITEM) | {"$defs": {"Item": {"type": "string"}}, "$id": "urn:greet"}),
    function("nest", record(next={"anyOf": [{"type": "null"}, {"$ref": "#"}]})),
    function("old", record(a={"$ref": "#/definitions/A"}) | {"definitions": {"A": {"const": ITEM}}}),
    function("ping"),
]
REQUIRED = {"tools": TOOLS, "tool_choice": "required"}
GRAMMAR = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "[0-9]+"}}
CUSTOM = {"type": "custom", "custom": {"name": "digits", "format": GRAMMAR}}


def call(name, **parameters):
    return {"name": name, "parameters": parameters}


def only(mode, name):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [function(name)]}}


def stream_of(body):
    return RequestStream(SamplingParams.from_request({"messages": [], **body}), CONFIG, PROMPT, byte_level())


def can_generate(body, value):
    stream = stream_of(body)
    for token in [*encode(json.dumps(value)), EOS]:
        if token not in allowed(stream):
            return False
        stream.push(token)
    return True


@pytest.mark.parametrize(
    ("body", "right", "wrong"),
    [
        (REQUIRED, [call("count", item=1), call("greet", const="a")], [call("count", item="a")]),
        (REQUIRED, [call("ping")], [call("greet", const=1)]),
        (REQUIRED, [call("nest", next={"next": None})], [call("nest", next=[call("ping")])]),
        (REQUIRED, [call("old", a=ITEM)], [call("other")]),
        (REQUIRED | {"parallel_tool_calls": False}, [call("ping")], [call("ping")] * 2),
        ({"tools": [function("ping")], "tool_choice": "required"}, [call("ping")] * 2, []),
        ({"tools": TOOLS, "tool_choice": only("required", "ping")}, [call("ping")], [call("count", item=1)]),
        ({"tools": TOOLS, "tool_choice": function("count")}, {"item": 1}, {"item": "a"}),
        ({"tools": TOOLS, "tool_choice": function("ping")}, {}, 1),
        ({"functions": [TOOLS[0]["function"]], "function_call": {"name": "count"}}, {"item": 1}, {}),
        (
            {
                "tools": [{"type": "function", **TOOLS[0]["function"]}],
                "tool_choice": {"type": "function", "name": "count"},
            },
            {"item": 1},
            {},
        ),
    ],
)
def test_a_forced_call_compiles_and_allows_only_the_right_text(body, right, wrong):
    before = copy.deepcopy(body)
    assert can_generate(body, right) and not can_generate(body, wrong)
    validator = jsonschema.Draft202012Validator(SamplingParams.from_request(body).structured_outputs.json)
    assert validator.is_valid(right) and not validator.is_valid(wrong)
    assert body == before


def test_a_named_custom_tool_follows_its_grammar():
    body = {"tools": [CUSTOM], "tool_choice": {"type": "custom", "custom": {"name": "digits"}}}
    assert can_generate(body, 12) and not can_generate(body, "a")


@pytest.mark.parametrize(
    ("body", "key"),
    [
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": function("absent")}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function"}}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "allowed_tools"}}, "tool_choice"),
        ({"function_call": {"name": "absent"}}, "function_call"),
        (REQUIRED | {"function_call": {"name": "ping"}}, "function_call"),
        (REQUIRED | {"guided_regex": "a"}, "tools"),
        (REQUIRED | {"tools": [function("a"), function("a", record())]}, "tools"),
        (REQUIRED | {"tools": [3]}, "tools"),
        (REQUIRED | {"tools": [function("a", {"city": "string"})]}, "tools"),
        (REQUIRED | {"tools": [function("a", record(a={"$ref": "#/$defs/Absent"}))]}, "tools"),
        (
            {"functions": [{"name": "a", "parameters": {"type": "x"}}], "function_call": {"name": "a"}},
            "functions",
        ),
    ],
)
def test_a_refusal_names_the_key_that_the_client_sent(body, key):
    with pytest.raises(ParameterError, match=f"^{key}=") as refusal:
        stream_of(body)
    assert refusal.value.parameter == key


def test_a_forced_call_replaces_the_format_of_the_answer_with_a_warning():
    with pytest.warns(UserWarning, match="^response_format"):
        SamplingParams.from_request(REQUIRED | {"response_format": {"type": "json_object"}})


@pytest.mark.parametrize(
    ("body", "key"),
    [
        (REQUIRED | {"tools": [*TOOLS, CUSTOM]}, "tool_choice"),
        (REQUIRED | {"function_call": "none"}, "function_call"),
        ({"tools": TOOLS, "tool_choice": "none", "function_call": {"name": "ping"}}, "function_call"),
    ],
)
def test_a_choice_that_could_be_followed_only_in_part_is_refused(body, key):
    with pytest.raises(ParameterError, match=f"^{key}="):
        SamplingParams.from_request(body)


@pytest.mark.parametrize(
    "body", [{"tools": TOOLS}, {"tools": [function("a", strict=True)], "tool_choice": "none"}, {"tools": [1]}]
)
def test_optional_tools_leave_the_text_free(body):
    assert SamplingParams.from_request(body) == SamplingParams()
