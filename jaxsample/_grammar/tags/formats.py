"""Reading the formats that a structural tag is made of."""

import dataclasses
import functools
import inspect
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal

import pydantic

from jaxsample._core.errors import quote
from jaxsample._core.extras import import_extra
from jaxsample._grammar.ranges import complement, merged
from jaxsample._grammar.schemas import Schema, SchemaError, SchemaReader
from jaxsample._grammar.schemas.paths import Path
from jaxsample._grammar.syntax.gbnf import parse_gbnf
from jaxsample._grammar.syntax.gbnf_to_lark import to_lark
from jaxsample._grammar.syntax.lark import prepare_lark
from jaxsample._grammar.syntax.token_sets import write_token_set
from jaxsample._grammar.tags.steps import Graph, Step
from jaxsample._grammar.tags.styles import StyleWriter
from jaxsample._grammar.token_table import TokenTable

_Format = dict[str, Any]
_Token = int | str
_Count = Annotated[int, pydantic.Field(ge=0)]
_TAG_FORM = (
    'it must look like {"format": {"type": ...}}, or like '
    '{"triggers": ["<f"], "structures": [{"begin": "<f>", "schema": {}, "end": "</f>"}]}'
)


def read_tag(document: Mapping[str, Any], reader: SchemaReader, table: TokenTable) -> tuple[Graph, Step]:
    """The graph and its first step. Raises ValueError for a part that cannot be enforced, with its place."""
    match document:
        case {"triggers": triggers, "structures": [*structures]}:
            tags = [*map(_as_tag, structures)]
            top, path = {"type": "triggered_tags", "triggers": triggers, "tags": tags}, Path()
        case {"format": {**fields}}:
            top, path = {str(name): value for name, value in fields.items()}, ("format",)
        case _:
            raise ValueError(_TAG_FORM)
    formats = _Formats(reader, table)
    return formats.graph, formats.read(top, _Place(path), formats.graph.end)


def _as_tag(structure: object) -> _Format:
    """The older form, which vLLM's clients still send."""
    match structure:
        case {"begin": begin, "end": end, "schema": schema} | {
            "begin": begin,
            "end": end,
            "content": {"json_schema": schema},
        }:
            return {"begin": begin, "content": {"json_schema": schema}, "end": end}
    raise ValueError(_TAG_FORM)


@dataclasses.dataclass(frozen=True)
class _Place:
    """Where a format is.

    Attributes:
        owner: What a refusal calls the tag that it is in.
        ends, end_tokens: What closes that tag, which its free text therefore cannot hold.
    """

    path: Path
    owner: str | None = None
    ends: Sequence[str] = ()
    end_tokens: Sequence[_Token] = ()

    def at(self, *steps: str | int) -> "_Place":
        return dataclasses.replace(self, path=(*self.path, *steps))


class _Formats:
    """Each method `read_x` takes the fields of the format `x`, and returns its first step."""

    def __init__(self, reader: SchemaReader, table: TokenTable) -> None:
        self.graph = Graph()
        self._reader, self._table = reader, table
        self._names = {token: name for name, token in table.special.items()}
        self._schemas: dict[str, Schema] = {}  # A format that repeats is read for each of its copies.

    def read(self, format_: _Format, place: _Place, then: Step) -> Step:
        fields = {name: value for name, value in format_.items() if value is not None}
        kind = fields.pop("type", "json_schema" if "json_schema" in fields else "tag")
        try:
            self.graph.budget.spend(len(place.path) // 4 + 1)
            if not hasattr(self, f"read_{kind}"):
                raise ValueError(f"{quote(kind)} is not a type of format")
            _fields_of(kind).model_validate(fields)
            return getattr(self, f"read_{kind}")(place, then, **fields)
        except pydantic.ValidationError as error:
            fault = error.errors()[0]
            cause = f"{quote(fault['loc'][0])} of {kind} cannot be read ({fault['msg'].lower()})"
            raise SchemaError(cause, place.path) from None
        except SchemaError:
            raise
        except ValueError as error:
            raise SchemaError(str(error), place.path) from None

    # Text

    def read_const_string(self, place: _Place, then: Step, /, *, value: str) -> Step:
        return self.graph.text(value, then)

    def read_regex(self, place: _Place, then: Step, /, *, pattern: str) -> Step:
        pattern = import_extra("llguidance", "structured").regex_to_lark(pattern, "dw")
        return self.graph.add("regex", [then], f"/{pattern}/") if pattern else then

    def read_any_text(
        self,
        place: _Place,
        then: Step,
        /,
        *,
        excludes: Sequence[str] = (),
        max_chars: _Count | None = None,
        max_tokens: _Count | None = None,
    ) -> Step:
        if max_tokens is not None:
            raise ValueError("'max_tokens' of any_text cannot be enforced, so use max_chars or any_tokens")
        length = [] if max_chars is None else [f"/(?s:.{{0,{max_chars}}})/"]
        return self.graph.free([*excludes, *place.ends], then, length)

    def read_grammar(
        self, place: _Place, then: Step, /, *, grammar: str, syntax: Literal["ebnf", "lark"] = "ebnf"
    ) -> Step:
        def refuse_json(_schema: object) -> str:
            raise ValueError("%json cannot be checked here, so give the schema as a json_schema format")

        if syntax == "lark":
            lark = prepare_lark(grammar.replace("\r\n", "\n"), self._table, refuse_json)
        else:
            lark = to_lark(parse_gbnf(grammar, self._table))
        self.graph.budget.spend(len(grammar) // 20)
        return self.graph.add("grammar", [then], f"%lark {{\n{lark}\n}}")

    def read_json_schema(
        self,
        place: _Place,
        then: Step,
        /,
        *,
        json_schema: _Format | bool,
        style: str = "json",
        any_order: bool = False,
        max_whitespace_cnt: _Count | None = None,
        excludes: Sequence[str] = (),
    ) -> Step:
        if any_order:
            raise ValueError("'any_order' cannot be enforced, since keys come in the schema's order")

        def read(schema: _Format | bool) -> Schema:
            if max_whitespace_cnt is not None:
                schema = _with_little_space(schema, max_whitespace_cnt)
            self.graph.spend_on(text := json.dumps(schema))
            if text not in self._schemas:
                self._schemas[text] = self._reader.read(schema, place.owner)
            return self._schemas[text]

        return StyleWriter(self.graph, read, style, excludes, max_whitespace_cnt).write(json_schema, then)

    def read_qwen_xml_parameter(self, place: _Place, then: Step, /, *, json_schema: _Format | bool) -> Step:
        return self.read_json_schema(place, then, json_schema=json_schema, style="qwen_xml")

    # Tokens

    def read_token(self, place: _Place, then: Step, /, *, token: _Token) -> Step:
        token = self._id_of(token)
        text = self._names.get(token) or self._table.tokenizer.decode_bytes([token]).decode(errors="replace")
        step = self.graph.add("tokens" if "\ufffd" in text else "token", [then], f"<[{token}]>")
        step.text = text if step.kind == "token" else ""  # A part of a character has no text to look for.
        return step

    def read_exclude_token(
        self, place: _Place, then: Step, /, *, exclude_tokens: Sequence[_Token] = ()
    ) -> Step:
        ids = map(self._id_of, [*exclude_tokens, *place.end_tokens])
        others = complement(merged([(token, token) for token in ids]), self._table.last_id)
        return self.graph.add("tokens", [then], write_token_set(others))

    def read_any_tokens(
        self,
        place: _Place,
        then: Step,
        /,
        *,
        exclude_tokens: Sequence[_Token] = (),
        max_tokens: _Count | None = None,
    ) -> Step:
        one = functools.partial(self.read_exclude_token, place, exclude_tokens=exclude_tokens)
        return self.graph.repeat(one, 0, max_tokens, then)

    def _id_of(self, token: _Token) -> int:
        self.graph.budget.spend(1)
        if isinstance(token, int) and not 0 <= token <= self._table.last_id:
            raise ValueError(f"{token} is not an id of this tokenizer")
        return token if isinstance(token, int) else self._table.token_named(token)

    # Formats made of others

    def read_sequence(self, place: _Place, then: Step, /, *, elements: list[_Format]) -> Step:
        for index, element in reversed([*enumerate(elements)]):
            then = self.read(element, place.at("elements", index), then)
        return then

    def read_or(self, place: _Place, then: Step, /, *, elements: list[_Format]) -> Step:
        return self.graph.either(self._read_each(elements, place.at("elements"), then))

    def read_repeat(self, place: _Place, then: Step, /, *, content: _Format, min: int, max: int) -> Step:
        part = functools.partial(self.read, content, place.at("content"))
        return self.graph.repeat(part, min, None if max == -1 else max, then)

    def read_optional(self, place: _Place, then: Step, /, *, content: _Format) -> Step:
        return self.read_repeat(place, then, content=content, min=0, max=1)

    def read_star(self, place: _Place, then: Step, /, *, content: _Format) -> Step:
        return self.read_repeat(place, then, content=content, min=0, max=-1)

    def read_plus(self, place: _Place, then: Step, /, *, content: _Format) -> Step:
        return self.read_repeat(place, then, content=content, min=1, max=-1)

    def read_tag(
        self,
        place: _Place,
        then: Step,
        /,
        *,
        begin: str | _Format,
        content: _Format,
        end: str | list[str] | _Format,
        tool: str | None = None,
    ) -> Step:
        """`tool` is our own field, by which a refusal names the tool that the tag was made for."""
        owner = place.owner if not begin else f"the tag {quote(begin)}"
        inner = _Place((*place.path, "content"), f"the tool {quote(tool)}" if tool else owner)
        if isinstance(end, dict):
            then = self.read({"type": "token"} | end, place.at("end"), then)
            inner = dataclasses.replace(inner, end_tokens=[end["token"]] if "token" in end else [])
        else:
            inner = dataclasses.replace(inner, ends=[end] if isinstance(end, str) else end)
            then = self.graph.either(self.graph.text(text, then) for text in inner.ends)
        then = self.read(content, inner, then)
        if isinstance(begin, dict):
            return self.read({"type": "token"} | begin, place.at("begin"), then)
        return self.graph.text(begin, then)

    def read_tags_with_separator(
        self,
        place: _Place,
        then: Step,
        /,
        *,
        tags: list[_Format],
        separator: str,
        at_least_one: bool = False,
        stop_after_first: bool = False,
    ) -> Step:
        def any_tag(after: Step) -> Step:
            return self.graph.either(self._read_each(tags, place.at("tags"), after))

        between = functools.partial(self.graph.text, separator)
        return self.graph.repeat(any_tag, int(at_least_one), 1 if stop_after_first else None, then, between)

    def _read_each(self, formats: list[_Format], place: _Place, then: Step) -> Iterator[Step]:
        return (self.read(one, place.at(index), then) for index, one in enumerate(formats))

    # Free text, in which a trigger starts something

    def read_triggered_tags(
        self,
        place: _Place,
        then: Step,
        /,
        *,
        triggers: list[str],
        tags: list[_Format],
        at_least_one: bool = False,
        stop_after_first: bool = False,
        excludes: Sequence[str] = (),
    ) -> Step:
        known = {*filter(None, triggers)}
        lengths = sorted({*map(len, known)})

        def starts(after: Step) -> Iterator[Step]:
            rests: dict[str, list[Step]] = {}  # The tags of one trigger share its step.
            for tag, first in zip(tags, self._read_each(tags, place.at("tags"), after), strict=True):
                self.graph.budget.spend(len(lengths) // 16)
                trigger = next((first.text[:n] for n in lengths if first.text[:n] in known), None)
                if trigger is None or first.text != tag.get("begin"):
                    raise ValueError(f"{quote(tag.get('begin'))} starts with none of the triggers")
                rest = self.graph.text(first.text.removeprefix(trigger), first.then[0])
                rests.setdefault(trigger, []).append(rest)
                if len(self._table.split_at_special(first.text)[0]) < len(trigger):
                    yield first  # With its special token. A trigger that the model spells out counts too.
            for trigger, steps in rests.items():
                yield self.graph.text(trigger, self.graph.either(steps), is_spelled=True)

        free = functools.partial(self.graph.free, [*triggers, *excludes, *place.ends])
        return self._dispatch(free, starts, then, loops=not stop_after_first, at_least_one=at_least_one)

    def read_dispatch(
        self,
        place: _Place,
        then: Step,
        /,
        *,
        rules: list[Annotated[tuple[str, _Format], pydantic.Strict(False)]],
        loop: bool = True,
        excludes: Sequence[str] = (),
    ) -> Step:
        return self.read_triggered_tags(
            place,
            then,
            triggers=[pattern for pattern, _ in rules],
            tags=[{"begin": pattern, "content": content, "end": ""} for pattern, content in rules],
            stop_after_first=not loop,
            excludes=excludes,
        )

    def read_token_triggered_tags(
        self,
        place: _Place,
        then: Step,
        /,
        *,
        trigger_tokens: list[_Token],
        tags: list[_Format],
        exclude_tokens: Sequence[_Token] = (),
        at_least_one: bool = False,
        stop_after_first: bool = False,
    ) -> Step:
        known = {self.read_token(place, then, token=token).lark for token in trigger_tokens}

        def starts(after: Step) -> Iterator[Step]:
            for tag, first in zip(tags, self._read_each(tags, place.at("tags"), after), strict=True):
                if first.lark not in known:
                    raise ValueError(f"{quote(tag.get('begin'))} is none of the trigger tokens")
                yield first

        free = functools.partial(
            self.read_any_tokens, place, exclude_tokens=[*trigger_tokens, *exclude_tokens]
        )
        return self._dispatch(free, starts, then, loops=not stop_after_first, at_least_one=at_least_one)

    def read_token_dispatch(
        self,
        place: _Place,
        then: Step,
        /,
        *,
        rules: list[Annotated[tuple[_Token, _Format], pydantic.Strict(False)]],
        loop: bool = True,
        exclude_tokens: Sequence[_Token] = (),
    ) -> Step:
        return self.read_token_triggered_tags(
            place,
            then,
            trigger_tokens=[token for token, _ in rules],
            tags=[{"begin": {"token": token}, "content": content, "end": ""} for token, content in rules],
            stop_after_first=not loop,
            exclude_tokens=exclude_tokens,
        )

    def _dispatch(
        self,
        free: Callable[[Step], Step],
        starts: Callable[[Step], Iterator[Step]],
        then: Step,
        *,
        loops: bool,
        at_least_one: bool,
    ) -> Step:
        """Free text and tags by turns. With `at_least_one`, a tag comes first, as in xgrammar."""
        loop = self.graph.add("fork", [])
        tags = [*starts(loop if loops else then)]
        loop.then.append(free(self.graph.either([*tags, then])))
        return self.graph.either(tags) if at_least_one else loop


@functools.cache
def _fields_of(kind: str) -> type[pydantic.BaseModel]:
    """The fields that a type of format may have, which are the keywords of its method."""
    fields: dict[str, Any] = {
        name: (one.annotation, ... if one.default is one.empty else one.default)
        for name, one in inspect.signature(getattr(_Formats, f"read_{kind}")).parameters.items()
        if one.kind is one.KEYWORD_ONLY
    }
    return pydantic.create_model(kind, __config__=pydantic.ConfigDict(strict=True, extra="forbid"), **fields)


def _with_little_space(schema: _Format | bool, most: int) -> _Format:
    """llguidance can count white space only as a part of its separators, so there is none elsewhere."""
    space = rf"[ \t\n\r]{{0,{most}}}"
    options = {"whitespace_flexible": False, "item_separator": f",{space}", "key_separator": f":{space}"}
    return ({"allOf": [schema]} if isinstance(schema, bool) else schema) | {"x-guidance": options}
