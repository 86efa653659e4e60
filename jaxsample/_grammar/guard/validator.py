"""Checking one JSON value against a schema with jsonschema-rs, at a bounded cost."""

import decimal
import functools
import json
import math
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from jaxsample._core.extras import import_extra
from jaxsample._grammar.guard.document import VERDICTS, ValidatorDocument
from jaxsample._grammar.guard.work import (
    SHORT_NUMBER,
    OverLimitError,
    SchemaCosts,
    WorkCount,
    number_work,
)
from jaxsample._grammar.schemas import Schema
from jaxsample._grammar.schemas.walk import DEPENDENT, UNEVALUATED

_MAX_PATTERN_BYTES = 4 << 20  # Of all the automata of one constraint, but for the smallest.
_FREE_PATTERN_BYTES = 1 << 14
_PATTERN_SIZES = [1 << bits for bits in range(11, 22, 2)]
_BYTES_PER_STATE = 24
_BYTES_PER_FOLDED_CLASS = 300_000  # To ignore case in a class can take as long as to build this much.
_MAX_EXPONENT_DIGITS = 15
_ODD_ESCAPE = re.compile(r"\\[u/]")

# Where a schema has none of these, the mask is known to enforce all of it.
_EXACT_FORMATS = ("date", "time", "date-time", "duration", "ipv4", "ipv6", "uuid")
_INEXACT = {"multipleOf", "patternProperties", "prefixItems"}
# Inside these, a pattern that is left out can change the answer either way.
_NEEDING_PATTERNS = {"oneOf", "not", "if", "contains", "propertyNames", *DEPENDENT, *UNEVALUATED}
_EXACT_DECIMALS = decimal.Context(decimal.MAX_PREC, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX)


class Json(NamedTuple):
    """A JSON value with exact numbers.

    Attributes:
        end: Where it ends in the text that it was read from.
        longest_number: A bound on the `number_work` of each number in it.
        has_odd_key: Whether a key in it has an escape, behind which the mask would not recognise it.
    """

    value: Any
    end: int
    longest_number: float
    has_odd_key: bool


def read_json(text: str, start: int = 0) -> Json:
    """The JSON value that begins at `start`. Raises ValueError with a fault to show."""
    longest: list[float] = [SHORT_NUMBER]

    def number(literal: str) -> int | Decimal:
        digits, _, exponent = literal.lower().partition("e")
        if len(digits) <= 20 and not exponent:
            return Decimal(literal)
        if len(exponent.lstrip("+-0")) > _MAX_EXPONENT_DIGITS:  # A Decimal cannot hold it.
            literal = f"{digits}e{'-' * ('-' in exponent)}{'9' * _MAX_EXPONENT_DIGITS}"
        longest[0] = max(longest[0], number_work(exact := Decimal(literal)))
        return exact

    decoder = json.JSONDecoder(
        object_pairs_hook=_object,
        parse_float=number,
        parse_int=lambda literal: int(literal) if len(literal) < 16 else number(literal),
        parse_constant=_refuse_constant,
    )
    try:
        value, end = decoder.raw_decode(text, start)
    except json.JSONDecodeError as error:
        raise ValueError(f"is not JSON: {error}") from None
    except RecursionError:
        raise ValueError("is nested too deeply to be checked") from None
    return Json(value, end, longest[0], _has_odd_key(text[start:end]))


def _has_odd_key(text: str) -> bool:
    text = text.replace("\\\\", "").replace('\\"', "")  # Now quotes open and close strings by turns.
    pieces = text.split('"') if _ODD_ESCAPE.search(text) else []
    strings = zip(pieces[1::2], pieces[2::2], strict=True)
    return any(after.lstrip().startswith(":") and _ODD_ESCAPE.search(string) for string, after in strings)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        unseen = set(members)
        for key, _ in pairs:
            if key not in unseen:
                raise ValueError(f"has the key {json.dumps(key, ensure_ascii=False)} twice")
            unseen.remove(key)
    return members


def _refuse_constant(name: str) -> None:
    raise ValueError(f"is not JSON: it holds {name}")


class Validator:
    """The last check of values that a schema's mask has let through.

    Where the full check would cost too much, it leaves to the mask what the mask is known to enforce: first
    the patterns, and then everything. If that is not enough, the value fails.
    """

    def __init__(self, schema: Schema, patterns: "_Patterns") -> None:
        """Raises ValueError for a schema against which no value could be checked."""
        subschemas, unmasked = schema.standard.subschemas, schema.mask.unmasked
        keywords = {keyword for subschema in subschemas for keyword in subschema}
        formats = {subschema["format"] for subschema in subschemas if "format" in subschema}
        is_inexact = (
            keywords & _INEXACT or formats - {*_EXACT_FORMATS} or schema.standard.options.get("lenient")
        )
        self._mask_is_enough = not (unmasked or is_inexact)

        self._full = _compile(ValidatorDocument(schema.standard), patterns)
        self._without_patterns = None
        if "pattern" in keywords and not unmasked & _NEEDING_PATTERNS:
            self._without_patterns = _compile(
                ValidatorDocument(schema.standard, with_patterns=False), patterns
            )
        if not (self._full or self._without_patterns or self._mask_is_enough):
            raise ValueError(
                "its references are too many or endless, or its patterns too large, to check outputs"
            )

    def fault(self, output: Json, count: WorkCount) -> str | None:
        """What is wrong with a value, if anything, as the end of a sentence about it."""
        for check in (self._full, None if output.has_odd_key else self._without_patterns):
            if check:
                try:
                    count.spend_on_validating(check.costs, output.value, output.longest_number)
                    return _first_fault(check.validator, output.value)
                except (OverLimitError, RecursionError):
                    continue
        if self._mask_is_enough and not output.has_odd_key:
            return None
        return str(OverLimitError())


def validators_for(schemas: Sequence[Schema]) -> list[Validator]:
    """The validators for all the schemas of one constraint."""
    patterns = _Patterns()
    return [Validator(schema, patterns) for schema in schemas]


class _Check(NamedTuple):
    validator: Any
    costs: SchemaCosts


def _compile(document: ValidatorDocument, patterns: "_Patterns") -> _Check | None:
    """None for a schema that is too large."""
    library = import_extra("jsonschema_rs", "structured")
    if (states := patterns.states(document)) is None:
        return None
    try:
        costs = SchemaCosts(document.root, states)
    except OverLimitError:
        return None
    validator = library.Draft202012Validator(
        document.root,
        offline=True,
        validate_formats=True,
        pattern_options=library.RegexOptions(syntax="engine"),  # This engine never backtracks.
        formats=_formats(),
        keywords={"uniqueItems": _UniqueItems},
        mask="the value",  # The value can be long, and the user has it.
    )
    return _Check(validator, costs)


@functools.cache
def _formats() -> dict[str, Callable[[str], bool]]:
    """The formats that the library would get wrong with our options, or for some real hosts."""
    library = import_extra("jsonschema_rs", "structured")
    hostname, email, regex = (
        library.Draft202012Validator({"format": name}, validate_formats=True, offline=True).is_valid
        for name in ("hostname", "email", "regex")
    )
    # It takes any label with hyphens in its third and fourth places, such as r3--a, for a bad xn-- one.
    hyphens = re.compile(r"(?:^|(?<=[.@]))(?![xX][nN])(\w[\w-])--(?=[\w-])", re.ASCII)
    return {
        "hostname": lambda text: hostname(text) or hostname(hyphens.sub(r"\1a-", text)),
        "email": lambda text: email(text) or email(hyphens.sub(r"\1a-", text)),
        "regex": regex,
    }


def _first_fault(validator: Any, value: Any) -> str | None:
    try:
        validator.validate(value)
    except import_extra("jsonschema_rs", "structured").ValidationError as error:
        if error.__cause__ and not isinstance(error.__cause__, ValueError):  # Such as Ctrl-C in our keyword.
            raise error.__cause__ from None
        match error.schema_path:
            case ["$defs", str(keyword)] if keyword in VERDICTS:
                rule = f"the value {VERDICTS[keyword]}"
            case _:
                rule = error.message
        return f"breaks its schema at ${''.join(f'[{step!r}]' for step in error.instance_path)}: {rule}"
    except ValueError as error:  # Such as for half of a surrogate pair.
        return f"cannot be checked: {error}"
    return None


class _Patterns:
    """The room for the patterns of one constraint."""

    def __init__(self) -> None:
        self._left = _MAX_PATTERN_BYTES

    def states(self, document: ValidatorDocument) -> dict[str, int] | None:
        """For each pattern, a bound on the states that a match is in at once. None if there is no room."""
        states = {}
        for pattern in document.patterns:
            if (size := self._take(pattern)) is None:
                return None
            # A class of Unicode is large, but a match is in only one of its states at a time.
            repeats = [int(count[:9]) + 1 for count in re.findall(r"(?<![0-9])([0-9]++)[\s,]*+\}", pattern)]
            states[pattern] = min(size // _BYTES_PER_STATE, len(pattern) * math.prod(repeats))
        return states

    def _take(self, pattern: str) -> int | None:
        """A bound on the bytes of a pattern's automaton, if there is room for it."""
        classes = pattern.lower().count("\\p")
        to_parse = 100 * len(pattern) + 2000 * classes
        if re.search(r"\(\?[a-zA-Z-]{0,8}i", pattern):
            to_parse += _BYTES_PER_FOLDED_CLASS * (pattern.count("[") + classes)
        for size in _PATTERN_SIZES:
            if size + to_parse > max(self._left, _FREE_PATTERN_BYTES):
                break
            self._left -= size + to_parse
            if _fits(pattern, size):
                return size
        return None


def _fits(pattern: str, size: int) -> bool:
    library = import_extra("jsonschema_rs", "structured")
    options = library.RegexOptions(syntax="engine", size_limit=size)
    try:
        library.Draft202012Validator({"pattern": pattern}, offline=True, pattern_options=options)
    except ValueError:
        return False
    return True


class _UniqueItems:
    """`uniqueItems` in linear time. The library's is quadratic on items that hash alike, as long ids do."""

    def __init__(self, *_schema_value_and_path: Any) -> None:
        pass

    def validate(self, value: Any) -> None:
        if isinstance(value, list) and len({*map(_canonical, value)}) < len(value):
            raise ValueError("the array holds an item twice")


def _canonical(value: Any) -> str:
    """A text that is the same for equal JSON values, and only for those."""
    if isinstance(value, dict):
        return "{" + ",".join([f"{key!r}:{_canonical(value[key])}" for key in sorted(value)]) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_canonical, value)) + "]"
    if isinstance(value, str | bool | None):
        return repr(value)
    return str(_EXACT_DECIMALS.normalize(value or 0))
