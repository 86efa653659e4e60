"""Writes docs/api/ from the docstrings. A test fails when those pages are out of date."""

import ast
import dataclasses
import enum
import functools
import inspect
import itertools
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import griffe

import jaxsample
from jaxsample import demo, plot

FOLDER = Path(__file__).parents[1] / "docs" / "api"
MODULES = (jaxsample, jaxsample.processors, jaxsample.reference, plot, demo)
LINE = 100
TABLE_HEADINGS = {"parameters": "Argument", "attributes": "Attribute"}


def pages() -> dict[Path, str]:
    return {FOLDER / f"{module.__name__.rpartition('.')[2]}.md": page(module) for module in MODULES}


def page(module: ModuleType) -> str:
    exports = {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    links = (link(name, value) for name, value in exports.items())
    blocks = [
        f"# `{module.__name__}`",
        "<!-- Written by scripts/write_api_reference.py. Edit the docstrings. -->",
    ]
    blocks += [*prose(module), ", ".join(links)]
    for name, value in exports.items():
        if not inspect.ismodule(value):
            blocks += [f"## {heading(name, value)}", *entry(name, value)]
    return "\n\n".join(blocks) + "\n"


def heading(name: str, value: Any) -> str:
    """It keeps a class apart from a function of the same name, since anchors have no capitals."""
    return f"class `{name}`" if inspect.isclass(value) else f"`{name}`"


def link(name: str, value: Any) -> str:
    anchor = heading(name, value).lower().replace("`", "").replace(" ", "-")
    return f"[`{name}`]({name}.md)" if inspect.ismodule(value) else f"[`{name}`](#{anchor})"


def entry(name: str, value: Any) -> Iterator[str]:
    if inspect.isclass(value) and issubclass(value, enum.Enum):
        yield from prose(value)
        yield table("Member", enum_members(value))
        return
    yield signature(name, value)
    yield from prose(value)
    if inspect.isclass(value):
        for member_name, member in members(value):
            yield f"### `{name}.{member_name}`"
            yield from [signature(member_name, member)] if callable(member) else []
            yield from prose(member)


def members(cls: type) -> Iterator[tuple[str, Any]]:
    """The public methods and properties that jaxsample itself documents."""
    fields = {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    is_processor = cls.__name__ in jaxsample.processors.__all__  # Their promise is their fields and the call.
    for name in sorted(set(dir(cls)) - fields):
        member = getattr(cls, name, None)
        function = (
            member.func if isinstance(member, functools.cached_property) else getattr(member, "fget", member)
        )
        is_public = name == "of" if is_processor else not name.startswith("_") or name == "__call__"
        if is_public and inspect.isroutine(function) and function.__doc__ and is_ours(function):
            yield name, member


def is_ours(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("jaxsample")


def enum_members(cls: type[enum.Enum]) -> list[tuple[str, str]]:
    """Each member, with the string that follows it in the source."""
    body = ast.parse(inspect.getsource(cls)).body[0].body
    notes = {
        line.targets[0].id: following.value.value
        for line, following in itertools.pairwise(body)
        if isinstance(line, ast.Assign) and isinstance(following, ast.Expr)
    }
    return [(f"{member.name} = {member.value}", notes.get(member.name, "")) for member in cls]


def signature(name: str, value: Any) -> str:
    """Types are spelt as in the source, since they print differently between versions of Python."""
    function = getattr(value, "__init__", None) if inspect.isclass(value) else value
    types = (
        annotations(function) if is_ours(function) and function.__code__.co_filename.endswith(".py") else {}
    )
    parts, after_star = [], False
    for p in inspect.signature(value).parameters.values():
        if p.name in ("self", "cls") or p.name.startswith("_"):
            continue
        parts += ["*"] * (p.kind is p.KEYWORD_ONLY and not after_star)
        after_star |= p.kind in (p.KEYWORD_ONLY, p.VAR_POSITIONAL)
        part = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "") + p.name
        part += f": {types[p.name]}" if p.name in types else ""
        parts.append(
            part if p.default is p.empty else f"{part}{' = ' if p.name in types else '='}{literal(p.default)}"
        )
    returns = f" -> {types['return']}" if "return" in types and not inspect.isclass(value) else ""
    text = f"{name}({', '.join(parts)}){returns}"
    if len(text) > LINE:
        text = f"{name}(\n" + "".join(f"    {part},\n" for part in parts) + f"){returns}"
    return f"```py\n{text}\n```"


def annotations(function: Any) -> dict[str, str]:
    node = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    arguments = (child for child in ast.walk(node.args) if isinstance(child, ast.arg))
    nodes = {argument.arg: argument.annotation for argument in arguments} | {"return": node.returns}
    return {name: ast.unparse(annotation).strip("'") for name, annotation in nodes.items() if annotation}


def literal(default: Any) -> str:
    if isinstance(default, enum.Enum):
        return f"{type(default).__name__}.{default.name}"
    return default.__name__ if inspect.isclass(default) else repr(default)


def prose(value: Any) -> Iterator[str]:
    """A docstring in Google's style, as blocks of Markdown."""
    options = {"warnings": False, "returns_multiple_items": False, "returns_named_value": False}
    for section in griffe.Docstring(inspect.getdoc(value) or "").parse("google", **options):
        kind = section.kind.value
        if kind in TABLE_HEADINGS:
            yield table(TABLE_HEADINGS[kind], [(item.name, item.description) for item in section.value])
        elif kind == "returns":
            yield from (f"**Returns:** {item.description}" for item in section.value)
        elif kind == "raises":
            yield from (f"**Raises** `{item.annotation}`: {item.description}" for item in section.value)
        elif kind == "examples":
            yield from (
                f"```pycon\n{text}\n```" if text.startswith(">>>") else text for _, text in section.value
            )
        else:
            yield section.value if kind == "text" else section.value.description


def table(title: str, rows: list[tuple[str, str]]) -> str:
    cells = (f"| `{name}` | {' '.join(text.split())} |" for name, text in rows)
    return "\n".join([f"| {title} | Meaning |", "|---|---|", *cells])


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for path, text in pages().items():
        path.write_text(text, "utf-8")
