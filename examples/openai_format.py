"""From the body of an OpenAI request to a prompt, and from the pool's results to the response's JSON."""

import json
import secrets
from typing import Any

import jaxsample as js

# `from_request` leaves these to the server, and this one does not implement them.
NOT_OFFERED = """
    chat_template documents function_call functions prompt_embeds prompt_logprob_token_ids prompt_logprobs
    reasoning_effort return_token_ids return_tokens_as_token_ids suffix truncate_prompt_tokens
""".split()  # noqa: SIM905
ANY_FUNCTION = "*"  # No function may have this name.


def read_prompt(body: dict[str, Any], is_chat: bool, tokenizer: js.Tokenizer) -> str | list[int]:
    """The request's one prompt, as text or as token ids."""
    if is_chat:
        if not body.get("messages"):
            raise js.ParameterError("messages", body.get("messages"), "must hold at least one message.")
        names = ("tools", "add_generation_prompt", "continue_final_message")
        variables = object_at(body, "chat_template_kwargs")
        if variables.keys() & {"chat_template", "messages", "self"}:
            raise js.ParameterError("chat_template_kwargs", ..., "may hold only the template's variables.")
        options = {name: body[name] for name in names if body.get(name) is not None}
        return tokenizer.apply_chat_template(body["messages"], **variables | options)
    match body.get("prompt"):
        case [str() | list() as prompt] | (str() | [int(), *_] as prompt):
            return prompt
    raise js.ParameterError("prompt", body.get("prompt"), "must be one text, or one list of token ids.")


def object_at(body: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(value := body.get(key) or {}, dict):
        raise js.ParameterError(key, value, "must be a JSON object.")
    return value


def forced_call(choice: Any) -> str | None:
    """The name of the function that must be called, `ANY_FUNCTION`, or None."""
    match choice:
        case {"type": "custom"}:
            raise js.ParameterError(
                "tool_choice", choice, "names a custom tool. This server calls functions."
            )
        case "required" | {"mode": "required"} | {"allowed_tools": {"mode": "required"}}:
            return ANY_FUNCTION
        case {"function": {"name": name}} | {"name": name}:
            return name
    return None


class Reply:
    """One request, and how much of each of its outputs has been sent."""

    def __init__(self, raw: bytes, is_chat: bool, tokenizer: js.Tokenizer) -> None:
        params = js.SamplingParams.from_request(raw)
        body = json.loads(raw)
        for key in [*NOT_OFFERED, "echo"] if is_chat else NOT_OFFERED:
            if body.get(key) not in (None, []) and body[key] is not False:
                raise js.ParameterError(key, ..., "is not offered by this server. Leave it out.")
        if not isinstance(body.get("stream") or False, bool):
            raise js.ParameterError("stream", body["stream"], "must be true or false.")
        self.body, self.is_chat, self.tokenizer = body, is_chat, tokenizer
        prompt = read_prompt(body, is_chat, tokenizer)
        self.prompt = prompt if isinstance(prompt, str) else None
        special = False if is_chat else body.get("add_special_tokens")  # A chat's template has added them.
        self.prompt_ids = (
            tokenizer.encode(prompt, add_special_tokens=special) if isinstance(prompt, str) else prompt
        )
        self.is_streamed, self.is_finished = bool(body.get("stream")), False
        self.streams_usage = bool(object_at(body, "stream_options").get("include_usage"))
        self.call = forced_call(body.get("tool_choice")) if is_chat else None
        # A tool call is parsed when it is whole, so it is sent in one piece.
        self.params = params.clone(
            output_kind="DELTA" if self.is_streamed and not self.call else "FINAL_ONLY"
        )
        self.first: js.RequestOutput | None = None  # It alone has the prompt's logprobs.
        self.text_lengths: dict[int, int] = {}
        self.num_tokens = 0

    def format(self, result: js.RequestOutput) -> dict[str, Any]:
        """The response, or its next chunk."""
        self.first, self.is_finished = self.first or result, result.finished
        self.num_tokens += sum(len(output.token_ids) for output in result.outputs)
        counts = {"prompt_tokens": len(self.prompt_ids), "completion_tokens": self.num_tokens}
        kind = "chat.completion.chunk" if self.is_streamed else "chat.completion"
        choose = self.chat_choice if self.is_chat else self.text_choice
        return {
            "object": kind if self.is_chat else "text_completion",
            "choices": [
                {"index": o.index, "finish_reason": o.finish_reason, "stop_reason": o.stop_reason} | choose(o)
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
        message: dict[str, Any] = {"content": output.text}
        if output.index not in self.text_lengths:  # Clients join the strings of all deltas.
            message["role"] = "assistant"
        self.text_lengths[output.index] = self.text_lengths.get(output.index, 0) + len(output.text)
        choice = {"delta" if self.is_streamed else "message": message}
        if self.call and output.finish_reason == "stop" and not isinstance(output.stop_reason, str):
            message |= {"content": None, "tool_calls": self.tool_calls(output.text)}
            choice["finish_reason"] = "tool_calls"
        return choice | {"logprobs": output.openai_chat_logprobs(self.params)}

    def tool_calls(self, text: str) -> list[dict[str, Any]]:
        calls = [{"name": self.call, "arguments": text}]
        if self.call == ANY_FUNCTION:
            calls = [{"name": c["name"], "arguments": json.dumps(c["parameters"])} for c in json.loads(text)]
        return [
            {"index": index, "id": f"call_{secrets.token_hex(8)}", "type": "function", "function": call}
            for index, call in enumerate(calls)
        ]
