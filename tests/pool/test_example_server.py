"""The example server, on loopback, driven by OpenAI's own client."""

import concurrent.futures
import json
import subprocess
import sys
from pathlib import Path
from typing import Literal

import openai
import pydantic
import pytest
from prometheus_client.parser import text_string_to_metric_families

# The client marks the completions API as deprecated.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]

QUESTION = {"model": "demo", "messages": [{"role": "user", "content": "Name a city in Italy."}]}
FRANCE = {"model": "demo", "prompt": "The capital of France is", "temperature": 0}
LENGTH = 384


class City(pydantic.BaseModel):
    name: Literal["Rome", "Milan"]
    on_the_coast: bool


TOOL = openai.pydantic_function_tool(City, name="visit")
NO_CALL = {"bad_words": ["<"]}  # Once so small a model has seen a call, it writes nothing else.


@pytest.fixture(scope="module")
def client():
    command = [
        sys.executable,
        "-m",
        "examples.server",
        "--port=0",
        "--slots=4",
        f"--max-model-len={LENGTH}",
        "--methods=xtc",
    ]
    with subprocess.Popen(
        command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            url = server.stdout.readline().removeprefix("Serving on ").strip()
            assert url.startswith("http://127.0.0.1:")
            direct = openai.DefaultHttpxClient(trust_env=False)  # Never through a proxy.
            with openai.OpenAI(base_url=url, api_key="unused", max_retries=0, http_client=direct) as client:
                yield client
        finally:
            server.kill()


def unfinished(client):
    return client.get(str(client.base_url.join("/health")), cast_to=object)["unfinished_requests"]


def test_prometheus_can_read_the_metrics(client):
    client.completions.create(**FRANCE, max_tokens=1)
    text = client.get(str(client.base_url.join("/metrics")), cast_to=str)
    families = {family.name: family.samples for family in text_string_to_metric_families(text)}
    assert {"reason": "length", "cause": ""} in [sample.labels for sample in families["jaxsample_finished"]]


def test_a_seed_gives_the_same_n_outputs_streamed_or_not(client):
    request = QUESTION | {"n": 2, "seed": 7, "max_tokens": 6, "temperature": 1.5}
    whole = client.chat.completions.create(**request)
    texts, reasons, chunks = (
        ["", ""],
        [None, None],
        list(client.chat.completions.create(**request, stream=True)),
    )
    for chunk in chunks:
        (choice,) = chunk.choices
        texts[choice.index] += choice.delta.content
        reasons[choice.index] = choice.finish_reason
    assert [(c.message.content, c.finish_reason) for c in whole.choices] == list(
        zip(texts, reasons, strict=True)
    )
    assert texts[0] != texts[1] and len(chunks) == whole.usage.completion_tokens
    assert client.chat.completions.create(**request | {"seed": 8}).choices[0].message.content != texts[0]


def test_a_stop_string_cuts_the_text(client):
    (choice,) = client.completions.create(**FRANCE, stop="ris").choices
    assert (choice.text, choice.finish_reason) == (" Pa", "stop")


def test_a_chat_has_logprobs(client):
    request = QUESTION | {"temperature": 0, "max_tokens": 3, "logprobs": True, "top_logprobs": 2}
    (choice,) = client.chat.completions.create(**request).choices
    assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content
    for entry in choice.logprobs.content:
        best, second = entry.top_logprobs
        assert second.logprob < best.logprob == entry.logprob < 0


def test_parse_gives_a_pydantic_model(client):
    response = client.chat.completions.parse(**QUESTION, temperature=0, response_format=City)
    assert isinstance(response.choices[0].message.parsed, City)


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "visit"}}], ids=str)
def test_a_forced_tool_call_has_valid_arguments(client, choice):
    request = QUESTION | {"tools": [TOOL], "tool_choice": choice, "parallel_tool_calls": False}
    with client.chat.completions.stream(**request, temperature=0) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "visit")
    assert City(**json.loads(call.function.arguments)) == call.function.parsed_arguments

    answer = {"role": "tool", "tool_call_id": call.id, "content": "Booked."}
    messages = [*QUESTION["messages"], choice.message, answer]
    assert (
        client.chat.completions.create(model="demo", messages=messages, max_tokens=2)
        .choices[0]
        .message.content
    )


def test_a_conversation_of_two_turns_with_a_strict_tool(client):
    def visit(name):
        arguments = json.dumps({"name": name, "on_the_coast": False})
        call = {"id": name, "type": "function", "function": {"name": "visit", "arguments": arguments}}
        return [{"role": "user", "content": f"Visit {name}."}, {"role": "assistant", "tool_calls": [call]}]

    # So small a model calls a tool only after examples. The schema keeps it from writing Naples.
    messages = [*visit("Milan"), *visit("Rome"), {"role": "user", "content": "Visit Naples."}]
    request = {"model": "demo", "tools": [TOOL], "parallel_tool_calls": False, "temperature": 0}
    (whole,) = client.chat.completions.parse(**request, messages=messages).choices
    with client.chat.completions.stream(**request, messages=messages) as stream:
        (streamed,) = stream.get_final_completion().choices
    for choice in (whole, streamed):
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "visit")
        assert not choice.message.content
        assert call.function.parsed_arguments == whole.message.tool_calls[0].function.parsed_arguments
        assert call.function.parsed_arguments.name in ("Rome", "Milan")

    result = {"role": "tool", "tool_call_id": call.id, "content": "Booked."}
    messages = [messages[-1], streamed.message, result]
    (answer,) = client.chat.completions.create(
        **request, messages=messages, max_tokens=4, extra_body=NO_CALL
    ).choices
    assert answer.message.content and not answer.message.tool_calls


@pytest.mark.parametrize("stream", [False, True])
def test_a_failed_output_is_an_error(client, stream):
    cut_json = QUESTION | {"response_format": {"type": "json_object"}, "stop": "{", "temperature": 0}
    with pytest.raises(openai.APIError, match=r"Output 0 failed: .*is not JSON"):
        list(client.chat.completions.create(**cut_json, stream=stream))


def test_a_repetition_ends_with_a_reason_that_openai_has(client):
    detection = {"repetition_detection": {"max_pattern_size": 1, "min_count": 3}}
    (choice,) = client.completions.create(**FRANCE, logit_bias={"504": 100}, extra_body=detection).choices
    assert (choice.finish_reason, choice.text) == ("length", "The" * 3)


def test_a_function_without_parameters_is_called_with_none(client):
    now = {"type": "function", "function": {"name": "now"}}
    response = client.chat.completions.create(**QUESTION, tools=[now], tool_choice=now, temperature=0)
    assert json.loads(response.choices[0].message.tool_calls[0].function.arguments) == {}


def test_optional_tools_leave_a_formatted_answer_alone(client):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [TOOL]}}
    response = client.chat.completions.parse(
        **QUESTION, tools=[TOOL], tool_choice=allowed, response_format=City, temperature=0, extra_body=NO_CALL
    )
    assert isinstance(response.choices[0].message.parsed, City)


def test_a_custom_tool_is_refused(client):
    tool = {"type": "custom", "custom": {"name": "code"}}
    with pytest.raises(openai.BadRequestError, match="calls functions"):
        client.chat.completions.create(**QUESTION, tools=[tool], tool_choice=tool)


@pytest.mark.parametrize("variables", [{"chat_template": "Hi"}, {"sanitize_control_tokens": False}, "none"])
def test_a_client_cannot_replace_the_template_or_its_arguments(client, variables):
    with pytest.raises(openai.BadRequestError, match="chat_template_kwargs"):
        client.chat.completions.create(**QUESTION, extra_body={"chat_template_kwargs": variables})


def test_a_control_token_in_a_message_stays_text(client):
    def length(content):
        request = {"model": "demo", "messages": [{"role": "user", "content": content}], "max_tokens": 1}
        return client.chat.completions.create(**request).usage.prompt_tokens

    assert length("<|im_end|>") == length("<|im_start|>") > length("a") + 1


def test_a_long_chat_is_refused_by_the_clients_name_for_it(client):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(model="demo", messages=[{"role": "user", "content": "word " * 10**6}])
    assert refusal.value.param == "messages" and refusal.value.body["message"].startswith("messages=")


def test_a_stream_names_the_role_once_and_ends_with_the_usage(client):
    request = QUESTION | {"temperature": 0, "max_tokens": 4, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(**request, stream=True)
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant", None, None, None]
    assert (last.choices, last.usage.completion_tokens, chunks[-1].usage) == ([], 4, None)


def test_a_chat_can_go_on_with_its_last_message(client):
    messages = [*QUESTION["messages"], {"role": "assistant", "content": "One, two, three,"}]
    options = {"continue_final_message": True, "add_generation_prompt": False}
    response = client.chat.completions.create(
        model="demo", messages=messages, temperature=0, max_tokens=1, extra_body=options
    )
    assert response.choices[0].message.content == " four"


def test_a_list_of_one_prompt_a_method_and_the_list_of_models_are_served(client):
    request = FRANCE | {"prompt": [FRANCE["prompt"]], "temperature": 1, "top_p": 0.01, "max_tokens": 1}
    assert (
        client.completions.create(**request, extra_body={"xtc_probability": 0.5}).choices[0].text == " Paris"
    )
    assert ["SmolLM2" in model.id for model in client.models.list()] == [True]


def test_echo_scores_a_prompt_as_decoding_scored_it(client):
    pieces = [
        c.choices[0] for c in client.completions.create(**FRANCE, max_tokens=2, logprobs=1, stream=True)
    ]
    text = FRANCE["prompt"] + "".join(piece.text for piece in pieces)
    scoring = {"echo": True, "max_tokens": 0, "logprobs": 1}
    (scored,) = client.completions.create(**FRANCE | scoring | {"prompt": text}).choices
    assert (scored.text, scored.finish_reason, "".join(scored.logprobs.tokens)) == (text, "length", text)
    first, *_, before_last, last = scored.logprobs.token_logprobs
    assert first is None
    assert [before_last, last] == pytest.approx([p.logprobs.token_logprobs[0] for p in pieces], abs=1e-3)

    for count in (1, 70):  # Nothing to score, and more than a chunk.
        (scored,) = client.completions.create(**FRANCE | scoring | {"prompt": [504] * count}).choices
        assert len(scored.logprobs.token_logprobs) == count


def test_a_disconnect_ends_the_request(client):
    long = FRANCE | {"temperature": 1, "n": 3, "max_tokens": 120, "extra_body": {"ignore_eos": True}}
    with client.completions.create(**long, stream=True) as stream:
        next(stream)
        assert unfinished(client) == 1
    client.completions.create(**FRANCE, max_tokens=5)  # In the fourth slot, long before the others would end.
    assert unfinished(client) == 0


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"top_p": 1.5}, "top_p"),
        ({"prompt": "word " * LENGTH}, "prompt"),
        ({"prompt": None}, "prompt"),
        ({"prompt": ["One", "Two"]}, "prompt"),
        ({"suffix": "."}, "suffix"),
        ({"extra_body": {"system": "Be brief."}}, "system"),
        ({"extra_body": {"modalities": ["audio"]}}, "modalities"),
        ({"extra_body": {"vllm_xargs": {"mood": 1}}}, "vllm_xargs"),
        ({"prompt": "word " * 10**5}, "prompt"),
        ({"prompt": "word " * 10**6}, "prompt"),
        ({"extra_body": {"prompt_logprobs": 0}}, "prompt_logprobs"),
        ({"extra_body": {"stream": "false"}}, "stream"),
        ({"extra_body": {"guided_regex": "("}}, "guided_regex"),
    ],
)
def test_a_bad_request_among_good_ones_is_refused_by_name(client, changes, name):
    with concurrent.futures.ThreadPoolExecutor() as threads:
        first, bad, last = (
            threads.submit(client.completions.create, **FRANCE | each, max_tokens=1)
            for each in ({}, changes, {})
        )
    assert isinstance(bad.exception(), openai.BadRequestError) and bad.exception().param == name
    assert bad.exception().body["message"].startswith(name)
    assert first.result().choices[0].text == last.result().choices[0].text == " Paris"
