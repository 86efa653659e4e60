"""A value that follows a schema, in JSON or in the notation that a model has for a call's arguments."""

import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from jaxsample._core.errors import quote
from jaxsample._core.extras import import_extra
from jaxsample._grammar.schemas import Schema
from jaxsample._grammar.schemas.standard import types_of
from jaxsample._grammar.schemas.walk import Object, Subschema, parts_of, target_of
from jaxsample._grammar.tags.steps import MAX_REPEATS, Graph, Step, one_of

_MAX_DEPTH = 16
_MAX_DEPTH_OF_ANY = 3  # Below this, a value that may be anything is no object or array.
_SPACE = "\t"  # In a style's texts, this stands for any white space.
_TYPES = ("string", "number", "boolean", "null", "object", "array")
_FROM_ONE_OF = "x-one-of"  # Marks an alternative that must be the only one to fit.
# What is not enforced for an object or an array that is not JSON.
_REFUSED = {
    "object": {"patternProperties", "propertyNames", "minProperties", "maxProperties", "const", "enum"},
    "array": {"prefixItems", "uniqueItems", "const", "enum"},
}


@dataclasses.dataclass(frozen=True)
class _Style:
    """How a model writes an object. A string has no escapes, and other values are JSON.

    Attributes:
        member: The texts before and after a value. They may hold its `{key}`, and a `{label}` for its type.
        labels: That label, by type.
        item: The same texts for an item of an array, if inner objects and arrays are not JSON.
        quote: What stands on both sides of a string.
        has_brackets: Whether objects and arrays have the brackets and commas of JSON.
        reserved: What no string may hold, besides the text that closes it.
    """

    member: tuple[str, str]
    labels: Mapping[str, str] = dataclasses.field(default_factory=dict)
    item: tuple[str, str] | None = None
    quote: str = ""
    has_brackets: bool = False
    reserved: str = ""


def _deepseek(tag: str) -> _Style:
    labels = dict.fromkeys(_TYPES, "false") | {"string": "true"}
    return _Style((f'<{tag} name="{{key}}" string="{{label}}">', f"</{tag}>"), labels)


_M3 = "]<]minimax[>["
_STYLES = {
    "qwen_xml": _Style(("<parameter={key}>", "</parameter>")),
    "minimax_xml": _Style(('<parameter name="{key}">', "</parameter>")),
    "glm_xml": _Style(("<arg_key>{key}</arg_key>\t<arg_value>", "</arg_value>")),
    "deepseek_xml": _deepseek("｜DSML｜parameter"),
    "deepseek_v4_1_xml": _deepseek("｜DSML｜ parameter"),
    "kimi_k3_xml": _Style(
        ('<|open|>argument key="{key}" type="{label}"<|sep|>', "<|close|>argument<|sep|>"),
        {name: name for name in _TYPES},
    ),
    "cohere_xml": _Style(
        ('<cofl:value name="{key}" type="{label}">', "</cofl:value>"),
        dict.fromkeys(_TYPES, "json") | {"string": "raw", "object": "dict", "array": "list"},
        item=('<cofl:value type="{label}">', "</cofl:value>"),
    ),
    "minimax_m3_xml": _Style(
        (_M3 + "<{key}>", _M3 + "</{key}>"), item=(_M3 + "<item>", _M3 + "</item>"), reserved=_M3
    ),
    "gemma": _Style(("{key}\t:\t", ""), item=("", ""), quote='<|"|>', has_brackets=True),
}


class StyleWriter:
    """Makes the steps for one `json_schema` format."""

    def __init__(
        self,
        graph: Graph,
        read: Callable[[Subschema], Schema],
        style: str,
        excludes: Sequence[str],
        most_space: int | None,
    ) -> None:
        if style != "json" and style not in _STYLES:
            raise ValueError(f"the style {quote(style)} is none of json, {', '.join(_STYLES)}")
        self._graph, self._read, self._name, self._excludes = graph, read, style, (*filter(None, excludes),)
        self._space_terminal = rf"/[ \t\n\r]{{0,{'' if most_space is None else most_space}}}/"

    def write(self, given: Subschema, then: Step) -> Step:
        schema = self._read(given)
        if self._name == "json":
            return self._json(schema, schema, then)
        self._style, self._root = _STYLES[self._name], schema.standard.document
        objects = [one for one in self._alternatives(self._root, 0) if "object" in types_of(one)]
        if not objects:
            raise ValueError(f"the style {self._name} needs the schema of an object")
        return self._graph.either(self._container("object", one, then, 0) for one in objects)

    def _alternatives(self, schema: Subschema, depth: int) -> list[Object]:
        """Schemas that have no reference or union at the top, and that together allow the same values."""
        if isinstance(schema, bool):
            return [{}] * schema
        if depth > _MAX_DEPTH:
            raise self._refusal(f"a schema that refers to itself, or is nested over {_MAX_DEPTH} deep")
        inner = functools.partial(self._alternatives, depth=depth + 1)
        own = {k: v for k, v in schema.items() if k not in ("$ref", "$defs", "allOf", "anyOf", "oneOf")}
        choices = [[own], *map(inner, schema.get("allOf", ()))]
        choices += [inner(target_of(self._root, schema["$ref"]))] if "$ref" in schema else []
        for keyword in filter(schema.__contains__, ("anyOf", "oneOf")):
            choices.append([one for option in schema[keyword] for one in inner(option)])
        found = []
        for parts in itertools.product(*choices):
            self._graph.budget.spend(len(parts))
            whole = {keyword: value for part in parts for keyword, value in part.items()}
            for keyword in (k for part in parts for k, value in part.items() if whole[k] != value):
                raise self._refusal(f"two parts of a schema that both set {keyword!r}")
            found.append(whole | ({_FROM_ONE_OF: True} if "oneOf" in schema else {}))
        return found

    def _refusal(self, what: str) -> ValueError:
        return ValueError(f"the style {self._name} cannot enforce {what}")

    def _container(self, kind: str, schema: Object, then: Step, depth: int) -> Step:
        """An object or array that is written in the style."""
        if _FROM_ONE_OF in schema:
            raise self._refusal(f"'oneOf' for an {kind}, so use anyOf")
        for keyword in sorted(_REFUSED[kind] & schema.keys()):
            if schema[keyword] != {"type": "string"}:  # That says nothing of a key.
                raise self._refusal(f"{keyword!r} for an {kind}")
        if depth > _MAX_DEPTH:
            raise self._refusal(f"a schema that refers to itself, or is nested over {_MAX_DEPTH} deep")
        opener, closer = ("{}" if kind == "object" else "[]") if self._style.has_brackets else ("", "")
        then = self._text(_SPACE + closer, then)
        if kind == "object":
            return self._text(opener, self._members(schema, then, depth))
        assert self._style.item
        item = functools.partial(self._entry, self._style.item, "", schema.get("items", True), depth=depth)
        most = min(schema["maxItems"], MAX_REPEATS) if "maxItems" in schema else None
        return self._text(
            opener, self._graph.repeat(item, schema.get("minItems", 0), most, then, self._comma)
        )

    def _members(self, schema: Object, then: Step, depth: int) -> Step:
        """As in xgrammar, an object that lists its properties has no others unless it says so."""
        graph, member, required = self._graph, self._style.member, schema.get("required", ())
        others = schema.get("additionalProperties", "properties" not in schema)
        listed = dict(schema.get("properties", {}))
        listed |= {key: schema.get("additionalProperties", True) for key in required if key not in listed}
        first = later = then  # Where the rest begins if no member has been written yet, and if one has.
        if others is not False and "{key}" not in member[1]:
            name = ["/[A-Za-z_][A-Za-z0-9_]*/", *([f"~{one_of(listed)}"] if listed else [])]
            entry = functools.partial(self._entry, member, name, others, depth=depth)
            some = graph.repeat(entry, 1, None, then, self._comma)
            first, later = graph.either([some, then]), graph.either([self._comma(some), then])
        elif others is not False and not listed:
            raise self._refusal("an object that does not list its properties")
        for key, value in reversed(listed.items()):
            if value is not False or key in required:
                step, is_optional = self._entry(member, key, value, later, depth), key not in required
                first = graph.either([step, *[first] * is_optional])
                later = graph.either([self._comma(step), *[later] * is_optional])
        return first

    def _entry(
        self, texts: tuple[str, str], key: str | list[str], schema: Subschema, then: Step, depth: int
    ) -> Step:
        """A member or an item. Its `key` is a text, or the terminals that it must match."""
        closer = texts[1].replace("{key}", str(key))
        by_label: dict[str, list[Step]] = {}
        for kind, step in self._values(schema, closer, self._graph.text(closer, then), depth):
            by_label.setdefault(self._style.labels.get(kind, ""), []).append(step)
        before, _, after = texts[0].partition("{key}") if "{key}" in texts[0] else ("", "", texts[0])
        rest = self._graph.either(
            self._text(after.replace("{label}", label), self._graph.either(steps))
            for label, steps in by_label.items()
        )
        if isinstance(key, str):
            return self._space(self._graph.text(before + key, rest))
        return self._space(self._graph.text(before, self._graph.free([after.lstrip()[0]], rest, key)))

    def _values(self, schema: Subschema, closer: str, then: Step, depth: int) -> Iterator[tuple[str, Step]]:
        """The first step of each way to write a value, with its type."""
        graph, whole, spaced = self._graph, self._part(schema), self._space(then)
        as_json: dict[str, list[Object]] = {}  # By a type that has their label.
        for one in self._alternatives(schema, 0):
            listed = [one["const"]] if "const" in one else one.get("enum")
            kinds = types_of(one) & ({*_TYPES} if listed is None else {*map(_type_of, listed)})
            for kind in filter(kinds.__contains__, _TYPES):
                if kind == "string":
                    yield kind, self._string(one, listed, whole, closer, then)
                elif kind in ("boolean", "null"):  # As text, so that no string's terminal can run over them.
                    values = [v for v in listed or (True, False, None) if _type_of(v) == kind]
                    yield kind, self._space(graph.either(graph.text(json.dumps(v), spaced) for v in values))
                elif kind == "number" or not self._style.item:
                    is_whole = kind == "number" and "number" not in one.get("type", "number")
                    alike = next(
                        k for k in _TYPES[1:] if self._style.labels.get(k) == self._style.labels.get(kind)
                    )
                    as_json.setdefault(alike, []).append(one | {"type": "integer" if is_whole else kind})
                elif one or depth < _MAX_DEPTH_OF_ANY:
                    yield kind, self._container(kind, one, then, depth + 1)
        for kind, options in as_json.items():
            is_all = len(options) == 1 and options[0] == schema
            keyword = "oneOf" if all(_FROM_ONE_OF in option for option in options) else "anyOf"
            mask = whole if is_all else self._part({keyword: options})
            yield kind, self._space(self._json(mask, whole, spaced))

    def _string(
        self, schema: Object, listed: list[object] | None, whole: Schema, closer: str, then: Step
    ) -> Step:
        quote_ = self._style.quote
        terminals = [] if listed is None else [one_of(value for value in listed if isinstance(value, str))]
        mask = self._part(schema | {"type": "string"}).mask.document
        for part in parts_of(mask, mask, ("allOf",)):
            terminals += [_anywhere(part["pattern"])] if "pattern" in part else []
            if part.keys() & {"minLength", "maxLength"}:
                terminals.append(f"/(?s:.{{{part.get('minLength', 0)},{part.get('maxLength', '')}}})/")
        pad = self._space if terminals and not quote_ else lambda step: step
        step = self._graph.free(
            [quote_ or closer, self._style.reserved, *self._excludes],
            pad(self._graph.text(quote_, then)),
            terminals,
        )
        step.schema = whole if schema.keys() & {"format", _FROM_ONE_OF} else None  # The mask does the rest.
        return self._graph.text(quote_, pad(step))

    def _part(self, schema: Subschema) -> Schema:
        """A schema from inside the root, as one of its own."""
        if isinstance(schema, bool) or '"$ref"' not in json.dumps(schema):
            return self._read(schema)
        top = {keyword: value for keyword, value in self._root.items() if keyword != "$defs"}
        text = json.dumps(schema | {"$defs": self._root["$defs"] | {"root": top}})
        return self._read(json.loads(text.replace('"$ref": "#"', '"$ref": "#/$defs/root"')))

    def _json(self, mask: Schema, checked: Schema, then: Step) -> Step:
        step = self._graph.add("json", [then], f"%json {mask.text}")
        step.schema, step.excludes = checked, self._excludes
        return step

    def _text(self, text: str, then: Step) -> Step:
        for piece in reversed(re.split(f"({_SPACE})", text)):
            then = self._space(then) if piece == _SPACE else self._graph.text(piece, then)
        return then

    def _space(self, then: Step) -> Step:
        return then if then.kind == "space" else self._graph.add("space", [then], self._space_terminal)

    def _comma(self, then: Step) -> Step:
        return self._text(_SPACE + ",", then) if self._style.has_brackets else then


def _type_of(value: object) -> str:
    names = {str: "string", bool: "boolean", type(None): "null", dict: "object", list: "array"}
    return names.get(type(value), "number")


def _anywhere(pattern: str) -> str:
    """The terminal for the strings in which a schema's pattern is found."""
    regex = import_extra("llguidance", "structured").regex_to_lark(pattern, "dw")
    before, after = "^" not in pattern.replace("[^", ""), "$" not in pattern
    return f"({'ANY ' * before}/{regex or '()'}/{' ANY' * after})"
