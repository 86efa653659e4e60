"""How a model writes a tool call, and the structural tag that holds it to that."""

import re
from collections.abc import Mapping
from typing import Any

from jaxsample._core.errors import ParameterError

Format = dict[str, Any]  # A part of a structural tag.

EXAMPLE = '<tool_call>\n{"name": "{name}", "arguments": {arguments}}\n</tool_call>'
_MARKER = re.compile(r"<[^<>]+>|\[[^][]+\]")


class ToolFormat:
    """A template with the placeholders `{name}` and `{arguments}`. Raises ParameterError for any other text.

    Attributes:
        trigger: What commits the model to a call: a leading marker such as `<tool_call>`, or else all that
            comes before the name.
    """

    def __init__(self, template: object) -> None:
        parts = template.lstrip().split("{arguments}") if isinstance(template, str) else []
        if len(parts) != 2 or parts[0].find("{name}") < 1:
            rule = f"must be some text, then {{name}}, and later one {{arguments}}, as in {EXAMPLE!r}."
            raise ParameterError("tool_format", template, rule)
        self._before, self._after = parts
        opening = self._before.partition("{name}")[0]
        self.trigger = marker[0] if (marker := _MARKER.match(opening)) else opening

    def tag(self, contents: Mapping[str, Format], answer: Format | None, *, parallel: bool) -> Format:
        """For optional calls, given each tool's arguments. With an `answer`, the output is that or calls."""
        tags = [
            {
                "type": "tag",
                "begin": self._before.replace("{name}", name),
                "content": content,
                "end": self._after.replace("{name}", name),
                "tool": name,
            }
            for name, content in contents.items()
        ]
        calls = {"tags": tags, "stop_after_first": not parallel}
        if answer is None:
            whole = {"type": "triggered_tags", "triggers": [self.trigger], **calls}
        else:
            only_calls = {"type": "tags_with_separator", "separator": "\n", "at_least_one": True, **calls}
            whole = {"type": "or", "elements": [answer, only_calls] if tags else [answer]}
        return {"type": "structural_tag", "format": whole}
