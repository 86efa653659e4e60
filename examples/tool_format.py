"""Writing and finding tool calls in the model's own format, which `from_request` enforces."""

import contextlib
import json
import re

DEFAULT_FORMAT = '<tool_call>\n{"name": "{name}", "arguments": {arguments}}\n</tool_call>'

Call = dict[str, str]  # A function's "name", and its "arguments" as JSON text.


def write_call(tool_format: str, name: str, arguments: str) -> str:
    return arguments.join(part.replace("{name}", name) for part in tool_format.split("{arguments}"))


class CallReader:
    """Divides one output's text into content and calls, as it arrives."""

    def __init__(self, tool_format: str, names: list[str]) -> None:
        self.before, self.after = tool_format.strip().split("{arguments}")
        self.opening, self.names = self.before.partition("{name}")[0], names
        self.held = ""  # Text that may yet become a call.

    def read(self, text: str, is_last: bool) -> tuple[str, list[Call]]:
        """The content and the whole calls that are new. What never becomes a call is content in the end."""
        self.held += text
        content, calls = "", []
        while self.held:
            if found := self.first_call():
                call, self.held = found
                calls.append(call)
            elif not is_last and self.opening.startswith(self.held[: len(self.opening)]):
                break
            else:
                content, self.held = content + self.held[0], self.held[1:]
        return content, calls

    def first_call(self) -> tuple[Call, str] | None:
        """The call that the held text begins with, if it is whole, and the text after it."""
        for name in self.names if self.held.startswith(self.opening) else ():
            before, after = (part.replace("{name}", name).strip() for part in (self.before, self.after))
            if begin := re.match(rf"{re.escape(before)}\s*(?=\{{)", self.held):
                with contextlib.suppress(ValueError, RecursionError):
                    _, end = json.JSONDecoder().raw_decode(self.held, begin.end())
                    if (rest := self.held[end:].lstrip() if after else self.held[end:]).startswith(after):
                        return {"name": name, "arguments": self.held[begin.end() : end]}, rest[len(after) :]
        return None
