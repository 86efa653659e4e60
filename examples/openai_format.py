"""From the body of an OpenAI request to a prompt, and from the pool's results to the response's JSON."""

import json
import secrets
from typing import Any

import jaxsample as js

# `from_request` leaves these to the server, and this one does not implement them.
NOT_OFFERED = (
    "suffix",
    "truncate_prompt_tokens",
    "prompt_embeds",
    "prompt_logprob_token_ids",
    "chat_template",
)


class Reply:
    """One request, and how much of each of its outputs has been sent."""

    def __init__(self, raw: bytes, is_chat: bool, tokenizer: js.Tokenizer) -> None:
        params = js.SamplingParams.from_request(raw)
        body = json.loads(raw)
        for key in NOT_OFFERED:
            if body.get(key):
                raise js.ParameterError(key, ..., "is not offered by this server. Leave it out.")
        self.body, self.is_chat, self.tokenizer = body, is_chat, tokenizer
        prompt = body.get("prompt")
        if is_chat:
            prompt = tokenizer.apply_chat_template(body.get("messages"), tools=body.get("tools"))
        if not isinstance(prompt, str | list):
            raise js.ParameterError("prompt", prompt, "must be one text, or one list of token ids.")
        self.prompt = prompt if isinstance(prompt, str) else None
        self.prompt_ids = tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
        self.is_streamed, self.is_finished = bool(body.get("stream")), False
        self.is_call = is_chat and bool(
            params.structured_outputs and body.get("tool_choice") not in (None, "none", "auto")
        )
        # A tool call is parsed when it is whole, so it is sent in one piece.
        self.params = params.clone(
            output_kind="DELTA" if self.is_streamed and not self.is_call else "FINAL_ONLY"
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
                {"index": o.index, "finish_reason": o.finish_reason} | choose(o) for o in result.outputs
            ],
            "usage": counts | {"total_tokens": sum(counts.values())} if result.finished else None,
        }

    def text_choice(self, output: js.CompletionOutput) -> dict[str, Any]:
        sent = self.text_lengths.get(output.index)
        if sent is None and self.body.get("echo"):
            choice = self.first.openai_echo(output, self.tokenizer)
        else:
            choice = {"text": output.text, "logprobs": output.openai_completion_logprobs(sent or 0)}
        self.text_lengths[output.index] = (sent or 0) + len(choice["text"])
        return choice

    def chat_choice(self, output: js.CompletionOutput) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": output.text}
        choice = {"delta" if self.is_streamed else "message": message}
        if self.is_call and output.finish_reason == "stop" and not isinstance(output.stop_reason, str):
            message |= {"content": None, "tool_calls": self.tool_calls(output.text)}
            choice["finish_reason"] = "tool_calls"
        return choice | {"logprobs": output.openai_chat_logprobs(self.params)}

    def tool_calls(self, text: str) -> list[dict[str, Any]]:
        match self.body["tool_choice"]:
            case {"function": {"name": name}} | {"name": name}:
                calls = [{"name": name, "arguments": text}]
            case _:
                calls = [
                    {"name": c["name"], "arguments": json.dumps(c["parameters"])} for c in json.loads(text)
                ]
        return [
            {"index": index, "id": f"call_{secrets.token_hex(8)}", "type": "function", "function": call}
            for index, call in enumerate(calls)
        ]
