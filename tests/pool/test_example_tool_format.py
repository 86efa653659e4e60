"""How the example server finds calls in an output."""

import pytest

from examples.tool_format import DEFAULT_FORMAT, CallReader, write_call

FORMATS = [DEFAULT_FORMAT, "[TOOL_CALLS]{name}{arguments}", "<{name}> {arguments} </{name}>\n"]
CALLS = [{"name": "get_all", "arguments": '{"a": "}</tool_call>{name}"}'}, {"name": "get", "arguments": "{}"}]


def read(tool_format, text, size):
    reader, content, calls = CallReader(tool_format, ["get", "get_all"]), "", []
    for start in range(0, len(text), size):
        new_content, new_calls = reader.read(text[start : start + size], is_last=start + size >= len(text))
        content, calls = content + new_content, calls + new_calls
    return content, calls


@pytest.mark.parametrize("size", [1, 5, 999])
@pytest.mark.parametrize("tool_format", FORMATS)
def test_calls_are_found_however_the_text_arrives(tool_format, size):
    first, second = (write_call(tool_format, **call).strip() for call in CALLS)
    assert read(tool_format, f"Is 1 < 2? {first} and {second}", size) == ("Is 1 < 2?  and ", CALLS)
    for no_call in (
        first[:-2],
        write_call(tool_format, "other", "{}"),
        write_call(tool_format, "get", "{x}"),
    ):
        assert read(tool_format, second + no_call, size) == (no_call, CALLS[1:])


def test_content_and_calls_are_sent_as_soon_as_they_are_known():
    reader = CallReader(DEFAULT_FORMAT, ["get"])
    assert reader.read("Hi <tool", is_last=False) == ("Hi ", [])
    assert reader.read("s>" + write_call(DEFAULT_FORMAT, **CALLS[1]), is_last=False) == ("<tools>", CALLS[1:])
