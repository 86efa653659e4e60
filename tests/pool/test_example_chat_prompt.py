"""How the example server makes the prompt of a chat."""

import json

import pytest

import jaxsample as js
from examples.chat_prompt import TOOLS_HEADING, chat_ids
from tests.generation.toy import byte_tokenizer

TOOLS = [{"type": "function", "function": {"name": "f", "description": "</s>"}}]
DESCRIBED = f"{TOOLS_HEADING}\n{json.dumps(TOOLS)}\nWrite a call as:\n[NAME {{...}}]"
USER = {"role": "user", "content": "Hi"}
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 1}'}}]}
HISTORY = [USER, CALL, {"role": "tool", "content": "2"}]
AS_TEXT = 'assistant:[f {"x": 1}];user:2;'
TURN = "{{ m.role }}:{{ m.content }}"
CALLS = TURN + "{% for c in m.tool_calls %}f({{ c.function.arguments.x }}){% endfor %}"
NO_SYSTEM = TURN + "{{ raise_exception('no system') if m.role == 'system' }}"


def prompt(turn, **body):
    template = "{% for m in messages %}" + turn + ";{% endfor %}"
    return bytes(
        chat_ids(
            body,
            js.Tokenizer(byte_tokenizer().backend, {"chat_template": template}),
            999,
            "[{name} {arguments}]",
        )
    ).decode()


@pytest.mark.parametrize(
    ("turn", "messages", "expected"),
    [
        (TURN, [USER], f"system:{DESCRIBED};user:Hi;"),
        (TURN, [{"role": "system", "content": "Obey"}, USER], f"system:Obey\n\n{DESCRIBED};user:Hi;"),
        (TURN, [{"role": "system", "content": [{"type": "text", "text": "a"}]}], f"system:a\n{DESCRIBED};"),
        (TURN, HISTORY, f"system:{DESCRIBED};user:Hi;{AS_TEXT}"),
        (CALLS, HISTORY, f"system:{DESCRIBED};user:Hi;assistant:f(1);tool:2;"),
        (NO_SYSTEM, HISTORY, f"user:Hi\n\n{DESCRIBED};{AS_TEXT}"),
        (CALLS + "{{ tools | length }}", HISTORY, "user:Hi1;assistant:f(1)1;tool:21;"),
    ],
)
def test_what_a_template_has_no_place_for_is_written_into_the_messages(turn, messages, expected):
    assert prompt(turn, messages=messages, tools=TOOLS) == expected


def test_calls_are_kept_when_the_request_offers_no_more_tools():
    assert prompt(TURN, messages=HISTORY) == f"user:Hi;{AS_TEXT}"


@pytest.mark.parametrize(
    "name", ["sanitize_control_tokens", "tokenize", "max_model_len", "eos_token", "chat_template", "messages"]
)
def test_a_client_cannot_change_how_its_chat_is_tokenized(name):
    with pytest.raises(js.ParameterError, match=r"^chat_template_kwargs="):
        prompt(TURN, messages=[USER], chat_template_kwargs={name: False})
