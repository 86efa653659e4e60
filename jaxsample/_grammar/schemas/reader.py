"""Reading all the JSON schemas of one constraint, and placing the faults that llguidance finds in them."""

import dataclasses
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from jaxsample._grammar.budget import Budget
from jaxsample._grammar.schemas.closed_objects import close_objects
from jaxsample._grammar.schemas.mask import MaskSchema
from jaxsample._grammar.schemas.paths import SchemaError
from jaxsample._grammar.schemas.standard import StandardSchema
from jaxsample._grammar.schemas.walk import Object, Subschema, map_subschemas
from jaxsample._grammar.terminal_size import check_regex
from jaxsample._params.structured import StructuredOutputsParams

_REWRITING_STEPS = 1_000_000
_ONE_LINE = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ",
    "key_separator": ": ",
}


@dataclasses.dataclass(frozen=True)
class Schema:
    """One of the user's schemas.

    Attributes:
        standard: What the guard checks.
        mask: What the mask enforces of that.
        text: The JSON for llguidance, with the request's options.
        owner: What a refusal calls the part of the constraint that it belongs to.
    """

    standard: StandardSchema
    mask: MaskSchema
    text: str
    owner: str | None


class SchemaReader:
    """The schemas of one constraint, which share a request's options and one limit on our work.

    Attributes:
        schemas: Those that have been read, in order.
    """

    def __init__(self, params: StructuredOutputsParams | None = None) -> None:
        self.schemas: list[Schema] = []
        self._budget = Budget(_REWRITING_STEPS, "its look-aheads, unions or sets are too large to write out")
        self._closes_objects = bool(params and params.disable_additional_properties)
        self._options: Object = {}
        if params and params.disable_any_whitespace:
            self._options = _ONE_LINE
        elif params and params.whitespace_pattern:
            check_regex(params.whitespace_pattern)
            self._options = {"whitespace_pattern": params.whitespace_pattern}

    def read(self, schema: Any, owner: str | None = None) -> Schema:
        """Raises ValueError for a schema that cannot be enforced. `owner` is such as `the tool "search"`."""
        try:
            if not isinstance(schema := json.loads(json.dumps(schema)), dict | bool):
                raise SchemaError("a schema must be an object", ())
            standard = StandardSchema(schema, self._budget)
            mask = MaskSchema(standard, self._budget)
        except SchemaError as error:
            raise SchemaError(str(error), error.path, owner) from None
        document = close_objects(mask.document) if self._closes_objects else mask.document
        text = json.dumps(document | {"x-guidance": standard.options | self._options})
        self.schemas.append(Schema(standard, mask, text, owner))
        return self.schemas[-1]

    def located(self, message: str, errors_of: Callable[[Sequence[str]], Sequence[str]]) -> ValueError:
        """llguidance's refusal, with a place if we can find one. `errors_of` gives its messages for grammars.

        llguidance names at most a definition. So we try each subschema alone, without the others in it.
        """
        levels = [(schema, path, one) for schema in self.schemas for path, one in schema.mask.subschemas]
        sources = [json.dumps({"grammars": [{"json_schema": _own_level(one)}]}) for _, _, one in levels]
        for (schema, path, one), error in zip(levels, errors_of(sources) if levels else (), strict=False):
            # A subschema that nothing fits does no harm where it is optional.
            if error and (
                "nsatisfiable" not in error or ("nsatisfiable" in message and one.get("enum") != [])
            ):
                return SchemaError(error, path, schema.owner)
        match self.schemas, re.search(r"\S*#/\$defs/([0-9]+)", message):
            case [schema], re.Match() as found if found[1] in schema.mask.definition_paths:
                cause = re.sub(r"(?::|\s+while processing) \S*#/\$defs/[0-9]+", "", message)
                return SchemaError(cause, schema.mask.definition_paths[found[1]], schema.owner)
        return ValueError(message)


def _own_level(schema: Object) -> Object:
    def stand_in(keyword: str, _key: object, inner: Subschema) -> Subschema:
        return inner if isinstance(inner, bool) or (keyword == "allOf" and [*inner] == ["pattern"]) else True

    return map_subschemas({key: one for key, one in schema.items() if key not in ("$ref", "$defs")}, stand_in)
