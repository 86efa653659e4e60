"""A standard schema, written so that the validator's time on it has a bound."""

from jaxsample._core.extras import import_extra
from jaxsample._grammar.schemas.patterns import with_standard_spaces
from jaxsample._grammar.schemas.standard import StandardSchema
from jaxsample._grammar.schemas.walk import (
    DEPENDENT,
    UNEVALUATED,
    Object,
    Subschema,
    map_subschemas,
    with_parts,
)

# The validator's own errors for these keywords explain every alternative, at a cost without bound. So they
# are asked as an `if`, and fail through a definition that has their name and allows nothing.
VERDICTS = {
    "anyOf": "fits none of the alternatives of anyOf",
    "oneOf": "does not fit exactly one alternative of oneOf",
    "not": "fits a schema under not",
}


class ValidatorDocument:
    """What the validator gets. Without `with_patterns`, it has no keyword `pattern`.

    Attributes:
        root: The schema.
        patterns: Each pattern in it, once.
    """

    def __init__(self, standard: StandardSchema, *, with_patterns: bool = True) -> None:
        self.patterns: dict[str, None] = {}
        self._with_patterns = with_patterns
        self._definitions: Object = dict.fromkeys(VERDICTS, False)
        top = dict(standard.document)
        for name, schema in {**top.pop("$defs"), "#": top}.items():
            self._definitions[name.replace("#", "root")] = self._copy(schema)
        self.root = _use("root") | {"$defs": self._definitions}

    def _copy(self, given: Subschema) -> Subschema:
        if isinstance(given, bool):
            return given
        schema = map_subschemas(given, lambda _keyword, _key, inner: self._copy(inner))
        if (pattern := schema.pop("pattern", None)) is not None and self._with_patterns:
            schema["pattern"] = self._as_the_mask_reads(pattern)
        if by_pattern := schema.get("patternProperties"):
            schema["patternProperties"] = {
                self._as_the_mask_reads(key): one for key, one in by_pattern.items()
            }

        parts = [{"dependentSchemas": schema.pop(keyword)} for keyword in DEPENDENT if keyword in given]
        if reference := schema.pop("$ref", None):
            parts.append(_use("root" if reference == "#" else reference.removeprefix("#/$defs/")))
        for keyword in filter(given.__contains__, VERDICTS):
            parts.append({"if": {keyword: schema.pop(keyword)}, "else": {"$ref": f"#/$defs/{keyword}"}})
        schema = with_parts(schema, parts)
        if schema.keys() & UNEVALUATED:  # These ask again about what is inside them, at each level of a nest.
            name = f"unevaluated{len(self._definitions)}"
            self._definitions[name] = schema
            return _use(name)
        return schema

    def _as_the_mask_reads(self, pattern: str) -> str:
        """With the `\\d` and `\\w` of ASCII."""
        pattern = import_extra("llguidance", "structured").regex_to_lark(with_standard_spaces(pattern), "dw")
        self.patterns[pattern] = None
        return pattern


def _use(name: str) -> Object:
    """A reference. The validator remembers the answers of an `if`, and so asks once for each value."""
    return {"if": {"$ref": f"#/$defs/{name}"}, "else": {"$ref": f"#/$defs/{name}"}}
