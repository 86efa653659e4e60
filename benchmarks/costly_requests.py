"""Requests within the default limits that make the host's steps as slow as we know how, for `host.py`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Costly(NamedTuple):
    """A request.

    Attributes:
        pieces: The text that its outputs write, before their EOS.
        fields: Its other parameters.
        differs: Whether each output starts at another piece.
        drafts: How many draft tokens each step checks.
    """

    constraint: dict[str, Any] | None
    pieces: Sequence[str]
    fields: Mapping[str, Any] = {}
    differs: bool = False
    n: int = 1
    drafts: int = 0


def _lark(rules: str) -> dict[str, Any]:
    """The rule `s` after a digit, since a grammar whose first step is too costly is refused."""
    return {"grammar": f"start: /[0-9]/ s\n{rules}"}


def _optional_keys(count: int) -> Costly:
    members = {f"key{i}": {"type": ["string", "null"]} for i in range(count)}
    return Costly(
        {"json": {"type": "array", "items": {"type": "object", "properties": members}}},
        ["[", *['{"', "key", "0", '":', "null", ',"', "key", "1", '":"', "a", '"},'] * 2, "{}]"],
    )


_WORDS = [" the", " quay", " boats", " came"] * 10
_PROSE = re.findall(
    " [a-z]+", " the boats came in before dawn and by noon the quay smelled of salt and diesel"
)
_FRACTIONS = {"type": "array", "items": {"enum": [i + 0.5 for i in range(200)]}}
_SETS = [{"type": "array", "items": {"enum": [*"abc", i]}, "uniqueItems": True} for i in range(15)]
_LOOKAHEADS = "^(?=.*e)(?=.*t)(?!.*secret)[a-z ]*$"
_ALIKE = [{"type": "array", "prefixItems": [{"$ref": "#"}, {"const": i}]} for i in range(70)]

_ALONE = {
    "ambiguous rule": Costly(_lark('s: s s | "="'), ["1", *["=" * 16] * 40]),
    "ambiguous rule, 20 times over": Costly(_lark("s: " + "s s | " * 20 + '"="'), ["1", *"=" * 40]),
    "ambiguous rule, short tokens": Costly(_lark("s: s s | /[0-9]/"), "1" * 300),
    "deep right recursion": Costly(_lark('s: "=" s | "-" s | "="'), ["1", *["===="] * 150]),
    "one character at a time": Costly(_lark("s: /./*"), ["1", *_WORDS]),
    "huge count": Costly({"regex": "[xy]a{100001}"}, ["x", *["aaaa"] * 20]),
    "longest forced text": Costly({"regex": "[xy](ab ){1360}"}, ["x", "ab", *[" ab"] * 20]),
    "regex with many states": Costly({"regex": "[a-z ]*(e[a-z ]{30}|t[a-z ]{30})"}, _PROSE, differs=True),
    "230 optional keys": _optional_keys(230),
    "660 optional keys": _optional_keys(660),
    "990 optional keys": _optional_keys(990),
    "70 overlapping schemas": Costly({"json": {"anyOf": _ALIKE}}, ["[[", "[[", "[]", "]]"]),
    "15 sets in a union": Costly({"json": {"anyOf": _SETS}}, ['["', "a", '","', "b", '","', "c", '"]']),
    "look-aheads": Costly({"json": {"type": "string", "pattern": _LOOKAHEADS}}, ['"', *_PROSE, '"']),
    "last check, at its limit": Costly({"json": _FRACTIONS}, ["[", *["199.5,"] * 60, "199.5]"]),
    "last check, at an eighth of it": Costly({"json": _FRACTIONS}, ["[", *["199.5,"] * 6, "199.5]"]),
    "1,000 stop ids": Costly(
        {"json": {"type": "string"}}, ['"', *_PROSE], {"stop_token_ids": range(30_000, 31_000)}
    ),
    "16,000 stop strings": Costly(None, _PROSE, {"stop": [*(f"{i}e" for i in range(16_000)), "diesel"]}),
    "logprobs=20": Costly(None, _PROSE, {"logprobs": 20}),
}

_SIZES = {"alone": {}, "4 drafts": {"drafts": 4}, "n=8": {"n": 8}, "n=256, 4 drafts": {"n": 256, "drafts": 4}}
REQUESTS = {
    label: {name: costly._replace(**size) for name, costly in _ALONE.items()}
    for label, size in _SIZES.items()
}
