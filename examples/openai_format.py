"""From the body of an OpenAI request to a prompt, and from the pool's results to the response's JSON."""

import collections
import json
import secrets
from typing import Any

import jaxsample as js
from examples.chat_prompt import chat_ids
from examples.tool_format import Call, CallReader

# `from_request` leaves these to the server, and this one does not implement them.
NOT_OFFERED = """
    audio chat_template conversation documents function_call functions image images input instructions lora
    prediction previous_response_id prompt_embeds prompt_logprob_token_ids prompt_logprobs raw reasoning
    reasoning_effort return_prompt_text return_token_ids return_token_offsets return_tokens_as_token_ids
    suffix system template think truncate_prompt_tokens truncation_side verbosity web_search_options
""".split()  # noqa: SIM905
ANY_FUNCTION = "*"  # No function may have this name.
# OpenAI's word for each way to end that is no failure. A repetition is cut off, as at the limit on tokens.
FINISH_REASONS = {None: None, "stop": "stop", "length": "length", "repetition": "length"}


class OutputError(Exception):
    """An output that has failed, which OpenAI's types have no `finish_reason` for."""

    def as_json(self) -> dict[str, Any]:
        return {"error": {"message": str(self), "type": "server_error", "param": None, "code": None}}


def read_prompt(body: dict[str, Any]) -> str | list[int]:
    """The one prompt of a completion request, as text or as token ids."""
    match body.get("prompt"):
        case [str() | list() as prompt] | (str() | [int(), *_] as prompt):
            return prompt
    raise js.ParameterError("prompt", body.get("prompt"), "must be one text, or one list of token ids.")


def object_at(body: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(value := body.get(key) or {}, dict):
        raise js.ParameterError(key, value, "must be a JSON object.")
    return value


def function_names(tools: Any) -> list[str]:
    names = []
    for tool in tools if isinstance(tools, list) else [tools]:
        match tool:
            case {"function": {"name": str() as name}}:
                names.append(name)
            case _:
                raise js.ParameterError(
                    "tools", tool, "is no function with a name. This server calls functions."
                )
    return names


def forced_call(choice: Any) -> str | None:
    """The name of the function that must be called, `ANY_FUNCTION`, or None."""
    match choice:
        case "required" | {"mode": "required"} | {"allowed_tools": {"mode": "required"}}:
            return ANY_FUNCTION
        case {"function": {"name": name}} | {"name": name}:
            return name
    return None


class Reply:
    """One request, and how much of each of its outputs has been sent."""

    def __init__(
        self, raw: bytes, is_chat: bool, tokenizer: js.Tokenizer, max_model_len: int, tool_format: str
    ) -> None:
        if len(raw) > (most := 2**22 + 256 * max_model_len):  # Even reading it would hold up the others.
            rule = f"comes in a request of {len(raw)} bytes, and the limit is {most}. Shorten the request."
            raise js.ParameterError("messages" if is_chat else "prompt", ..., rule)
        params = js.SamplingParams.from_request(raw, tool_format=tool_format if is_chat else None)
        body = json.loads(raw)
        for key in [*NOT_OFFERED, "echo"] if is_chat else NOT_OFFERED:
            if body.get(key) not in (None, []) and body[key] is not False:
                raise js.ParameterError(key, ..., "is not offered by this server. Leave it out.")
        if body.get("modalities") not in (None, ["text"]):
            raise js.ParameterError("modalities", body["modalities"], 'must be ["text"] on this server.')
        if params.extra_args:
            key = "vllm_xargs" if "vllm_xargs" in body else "extra_args"
            raise js.ParameterError(key, params.extra_args, "is not read by this server. Leave it out.")
        if not isinstance(body.get("stream") or False, bool):
            raise js.ParameterError("stream", body["stream"], "must be true or false.")
        self.body, self.is_chat, self.tokenizer = body, is_chat, tokenizer
        names = function_names(body.get("tools") or []) if is_chat else []
        prompt = chat_ids(body, tokenizer, max_model_len, tool_format) if is_chat else read_prompt(body)
        self.prompt = prompt if isinstance(prompt, str) else None
        if isinstance(prompt, str):
            prompt = tokenizer.encode(prompt, body.get("add_special_tokens"), max_model_len=max_model_len)
        self.prompt_ids = prompt
        self.is_streamed, self.is_finished = bool(body.get("stream")), False
        self.streams_usage = bool(object_at(body, "stream_options").get("include_usage"))
        self.call = forced_call(body.get("tool_choice")) if is_chat else None
        self.may_call = bool(names) and not self.call and body.get("tool_choice") != "none"
        self.readers = collections.defaultdict[int, CallReader](lambda: CallReader(tool_format, names))
        self.num_calls = collections.Counter[int]()
        self.params = params.clone(
            # A forced call is the whole output, so it is parsed and sent at the end.
            output_kind="DELTA" if self.is_streamed and not self.call else "FINAL_ONLY",
            # The marker of a call may be a special token.
            skip_special_tokens=params.skip_special_tokens and not self.may_call,
        )
        self.first: js.RequestOutput | None = None  # It alone has the prompt's logprobs.
        self.text_lengths: dict[int, int] = {}
        self.num_tokens = 0

    def format(self, result: js.RequestOutput) -> dict[str, Any]:
        """The response, or its next chunk. Raises OutputError if an output has failed."""
        for output in result.outputs:
            if output.finish_reason not in FINISH_REASONS:
                raise OutputError(
                    f"Output {output.index} failed: {output.stop_reason or output.finish_reason}"
                )
        self.first, self.is_finished = self.first or result, result.finished
        self.num_tokens += sum(len(output.token_ids) for output in result.outputs)
        counts = {"prompt_tokens": len(self.prompt_ids), "completion_tokens": self.num_tokens}
        kind = "chat.completion.chunk" if self.is_streamed else "chat.completion"
        choose = self.chat_choice if self.is_chat else self.text_choice
        return {
            "object": kind if self.is_chat else "text_completion",
            "choices": [
                {
                    "index": o.index,
                    "finish_reason": FINISH_REASONS[o.finish_reason],
                    "stop_reason": o.stop_reason,
                }
                | choose(o)
                for o in result.outputs
            ],
            "usage": counts | {"total_tokens": sum(counts.values())} if result.finished else None,
        }

    def chunks(self, result: js.RequestOutput) -> list[dict[str, Any]]:
        """What a stream sends for a result. The usage comes last, in a chunk of its own."""
        chunk = self.format(result)
        usage = [chunk | {"choices": []}] if self.is_finished and self.streams_usage else []
        return [chunk | {"usage": None}, *usage]

    def text_choice(self, output: js.CompletionOutput) -> dict[str, Any]:
        sent = self.text_lengths.get(output.index)
        if sent is None and self.body.get("echo"):
            choice = self.first.openai_echo(output, self.tokenizer)
        else:
            choice = {"text": output.text, "logprobs": output.openai_completion_logprobs(sent or 0)}
        self.text_lengths[output.index] = (sent or 0) + len(choice["text"])
        return choice

    def chat_choice(self, output: js.CompletionOutput) -> dict[str, Any]:
        index, (content, calls) = output.index, self.content_and_calls(output)
        message: dict[str, Any] = {"content": content if content.strip() or not calls else None}
        if index not in self.text_lengths:  # Clients join the strings of all deltas.
            message["role"] = "assistant"
        self.text_lengths[index] = self.text_lengths.get(index, 0) + len(output.text)
        if calls:
            message["tool_calls"] = [
                {"index": number, "id": f"call_{secrets.token_hex(8)}", "type": "function", "function": call}
                for number, call in enumerate(calls, self.num_calls[index])
            ]
            self.num_calls[index] += len(calls)
        choice: dict[str, Any] = {"delta" if self.is_streamed else "message": message}
        if self.num_calls[index] and output.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        return choice | {"logprobs": output.openai_chat_logprobs(self.params)}

    def content_and_calls(self, output: js.CompletionOutput) -> tuple[str, list[Call]]:
        if self.may_call:
            return self.readers[output.index].read(output.text, is_last=output.finish_reason is not None)
        if not self.call or output.finish_reason != "stop" or isinstance(output.stop_reason, str):
            return output.text, []
        if self.call != ANY_FUNCTION:
            return "", [{"name": self.call, "arguments": output.text}]
        return "", [
            {"name": c["name"], "arguments": json.dumps(c["parameters"])} for c in json.loads(output.text)
        ]
