"""A constraint on the form of a request's text."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from jaxsample._core.errors import ParameterError
from jaxsample._params.fields import Bool, List, Text, Word
from jaxsample._params.frozen import freeze
from jaxsample._params.json_text import parse_json
from jaxsample._params.static_types import BoolField, Converted
from jaxsample._params.validated import (
    Validated,
    field,
    flag,
    refusal,
)

if TYPE_CHECKING:
    from jaxsample._params.static_types import clone_like

MAX_CHARACTERS = 1_000_000
MAX_NESTING = {"json": 64, "structural_tag": 80}
# Rules can refer to each other in a chain, which is nesting too. Each link takes one of these characters.
_OPERATORS = "{[(:?*+"
MAX_OPERATORS = 10_000

_KINDS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")
_WRAPPER_KEYS = ("schema", "json_schema", "parameters", "input_schema")
_ANNOTATIONS = ("title", "description", "default", "examples", "definitions")
_KEYWORDS = frozenset(
    """
    $ref additionalProperties allOf anyOf const enum exclusiveMaximum exclusiveMinimum format items maximum
    maxItems maxLength maxProperties minimum minItems minLength minProperties multipleOf oneOf pattern
    patternProperties prefixItems properties required
    """.split()  # noqa: SIM905
)
_JSON_OPTIONS = {
    "disable_any_whitespace": ("json", "json_object", "structural_tag"),
    "whitespace_pattern": ("json", "json_object", "structural_tag"),
    "disable_additional_properties": ("json", "structural_tag"),
}

_Document = Annotated[dict[str, Any] | Text, BeforeValidator(freeze), AfterValidator(freeze)]


class StructuredOutputsParams(Validated):
    """What the output must look like. Set exactly one of the first six attributes.

    Attributes:
        json: A JSON schema, as a dict or as text.
        regex: A regular expression that the whole output matches.
        choice: The possible outputs.
        grammar: A grammar in Lark or GBNF syntax.
        json_object: True for any JSON object.
        structural_tag: Free text in which tagged parts follow a schema, as a dict or as JSON text.
        disable_any_whitespace: Writes JSON on one line, with `", "` and `": "` as separators.
        disable_additional_properties: Allows only listed properties, unless the schema says otherwise.
        whitespace_pattern: A regular expression for the whitespace between JSON tokens.

    Examples:
        >>> StructuredOutputsParams(choice=["yes", "no"])
        StructuredOutputsParams(choice=['yes', 'no'])
    """

    _outer = "structured_outputs"

    json: Converted[_Document | None, Mapping[str, object]] = field(
        "must be a JSON schema, as a dict or as text.", default=None
    )
    regex: Text | None = field("must be a regular expression, as a string.", default=None)
    choice: Converted[List[Text] | None, Iterable[str]] = field("must be a list of strings.", default=None)
    grammar: Text | None = field("must be the text of a Lark or GBNF grammar.", default=None)
    json_object: BoolField[Bool | None] = field("must be True, or left out.", default=None)
    structural_tag: Converted[_Document | None, Mapping[str, object]] = field(
        "must be a dict, or its JSON text.", default=None
    )
    disable_any_whitespace: BoolField[Bool] = flag(default=False)
    disable_additional_properties: BoolField[Bool] = flag(default=False)
    whitespace_pattern: Word | None = field(
        "must be a non-empty regular expression. For no free whitespace, set disable_any_whitespace.",
        default=None,
    )

    if TYPE_CHECKING:

        @clone_like(lambda: StructuredOutputsParams)
        def clone(self) -> None: ...  # type: ignore[override]

    def all_constraints_none(self) -> bool:
        """Whether no constraint is set. As in vLLM, never true of an object that could be built."""
        return not self._kinds()

    def all_non_structural_tag_constraints_none(self) -> bool:
        """Whether no constraint is set, other than `structural_tag`."""
        return self._kinds() in ([], ["structural_tag"])

    def _kinds(self) -> list[str]:
        return [kind for kind in _KINDS if getattr(self, kind) is not None]

    def _check(self) -> None:
        if len(self._kinds()) != 1:
            rule = f"must set exactly one of {', '.join(_KINDS)}. For free text, leave it out."
            raise ParameterError("structured_outputs", self._non_default(), rule)


def read_constraint(params: StructuredOutputsParams) -> tuple[str, Any]:
    """The constraint's kind and value, with JSON text parsed, after every check that needs no compiler."""
    (kind,) = params._kinds()
    value = getattr(params, kind)

    def refuse(rule: str) -> ParameterError:
        return refusal(params, kind, rule)

    _check_options(params, kind)
    text = value if isinstance(value, str) else _strict_json(value, refuse)
    if len(text) > MAX_CHARACTERS:
        raise refuse(f"has {len(text)} characters, over the limit of {MAX_CHARACTERS}. Shorten it.")
    if kind != "choice" and (count := sum(map(text.count, _OPERATORS))) > MAX_OPERATORS:
        raise refuse(
            f"has {count} of the characters {_OPERATORS}, over the limit of {MAX_OPERATORS}. Simplify it."
        )
    if kind == "regex":
        if "\0" in value:
            raise refuse("holds a NUL character. Remove it.")
    elif value in (False, []) or (isinstance(value, str) and not value.strip()):
        raise refuse("describes no output. For free text, leave structured_outputs out.")
    if kind in MAX_NESTING:
        value = parse_json(value, refuse)
        if sum(1 for _ in _levels(value)) > MAX_NESTING[kind]:
            raise refuse(f"is nested over {MAX_NESTING[kind]} deep. Flatten it with $defs and $ref.")
        _strict_json(value, refuse)  # Python reads NaN and Infinity from text.
    if kind == "json":
        _check_is_a_schema(value, refuse)
    return kind, value


def _strict_json(value: Any, refuse: Callable[[str], ParameterError]) -> str:
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise refuse(f"is not JSON: {error}. Use only dicts, lists, strings and finite numbers.") from None


def _check_options(params: StructuredOutputsParams, kind: str) -> None:
    for option, kinds in _JSON_OPTIONS.items():
        if getattr(params, option) and kind not in kinds:
            raise refusal(params, option, f"has no effect on {kind}. Leave it out.")
    if params.disable_any_whitespace and params.whitespace_pattern:
        rule = "contradicts disable_any_whitespace=True. Set only one of the two."
        raise refusal(params, "whitespace_pattern", rule)


def _check_is_a_schema(document: dict[str, Any], refuse: Callable[[str], ParameterError]) -> None:
    """JSON Schema passes over unknown keys, so a wrapper or an example would be read as no constraint."""
    unknown = [key for key in document if key not in _ANNOTATIONS and not key.startswith(("$", "x-"))]
    if not unknown or document.keys() & _KEYWORDS:
        return
    for key in _WRAPPER_KEYS:
        if isinstance(document.get(key), dict):
            raise refuse(f"is a wrapper, which as a schema would allow anything. Pass only its {key!r}.")
    if "type" not in document:
        form = '{"type": "object", "properties": {"age": {"type": "integer"}}}'
        raise refuse(f"has no supported keyword of JSON Schema. Write a schema, like {form}.")


def _levels(document: Any) -> Iterator[list[Any]]:
    """The objects and arrays of a JSON document, one level of nesting at a time."""
    level = [document]
    while level:
        yield level
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list | tuple)]
