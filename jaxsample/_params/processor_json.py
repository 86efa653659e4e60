"""Processors as JSON, `{"name": ..., "args": {...}}`, in a request's body and in stored parameters.

A name is only ever looked up in a table, and the arguments are data that are checked before any call.
"""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
import pydantic

from jaxsample._core.errors import ParameterError, quote, shorten
from jaxsample._core.one_line import one_line
from jaxsample._params.fields import Float, Int, plain
from jaxsample._params.validated import Validated, field_default, nested, non_default_fields

Makers = Mapping[str, Callable[..., Any]]

# The classes that stored parameters may name. `jaxsample.processors` enters its own.
BUILT_IN: dict[str, Callable[..., Any]] = {}

_FORM = 'must be a list like [{"name": "boost", "args": {"amount": 2.0}}].'
_DTYPES = (
    "bool",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "float16",
    "float32",
    "float64",
)
_STRICTER_TYPES = {int: Int, float: Float}
_ANYTHING = (inspect.Parameter.empty, Any, object)
_FINITE = pydantic.ConfigDict(allow_inf_nan=False)


def read(cls: type[Validated], entries: object, makers: Makers) -> list[Any]:
    """The processors that some entries name, for a request of the class `cls`."""
    if not isinstance(entries, list | tuple):
        raise ParameterError("logits_processors", entries, _FORM)
    return [_processor(cls, entry, makers) for entry in entries]


def write(processors: Sequence[Any]) -> list[dict[str, Any]]:
    """The entries for some built-in processors."""
    entries: list[dict[str, Any]] = []
    for processor in processors:
        name = type(processor).__name__
        if BUILT_IN.get(name) is not type(processor):
            rule = "is code, which JSON cannot hold. Use pickle, or list only those of jaxsample.processors."
            raise ParameterError("logits_processors", processor, rule)
        values = {spec.name: getattr(processor, spec.name) for spec in dataclasses.fields(processor)}
        entries.append({"name": name, "args": {key: _written(value) for key, value in values.items()}})
    return entries


def _processor(cls: type[Validated], entry: object, makers: Makers) -> Any:
    def refuse(rule: str) -> ParameterError:
        return ParameterError("logits_processors", entry, rule)

    match entry:
        case {"name": str(name), **rest} if rest.keys() <= {"args"}:
            given = {} if rest.get("args") is None else rest["args"]
        case _:
            raise refuse(_FORM)
    if name not in makers:
        raise refuse(f"names no processor that is offered. Choose from {', '.join(makers)}.")
    if not isinstance(given, Mapping):
        raise refuse(_FORM)

    maker = makers[name]
    parameters = inspect.signature(maker, eval_str=True).parameters
    if "logits" in parameters:  # It is a processor already.
        if given:
            raise refuse(f"has arguments, but {name} takes none. Remove them.")
        return maker
    known = {key: p for key, p in parameters.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    takes = f"{name} takes {', '.join(known) or 'none'}."
    for key in (key for key in given if key not in known):
        raise refuse(f"has the unknown argument {quote(key)}. {takes}")
    for key in (key for key, p in known.items() if key not in given and p.default is p.empty):
        raise refuse(f"lacks the argument {key}. {takes}")

    arguments = {}
    for key, value in given.items():
        try:
            arguments[key] = _argument(known[key].annotation, value, _takes_floats(cls, maker, known[key]))
        except (ValueError, TypeError, OverflowError) as error:
            cause = error.errors()[0]["msg"] if isinstance(error, pydantic.ValidationError) else str(error)
            raise refuse(f"has a wrong {key}: {shorten(cause)}.") from None
    try:
        return maker(**arguments)
    except Exception as error:  # The server's own code, on a client's values.
        raise refuse(f"was refused by {name}: {one_line(error)}.") from error


def _takes_floats(cls: type[Validated], maker: object, parameter: inspect.Parameter) -> bool:
    """Whether 2 stands for 2.0. JSON does not tell them apart, but a pin does."""
    owner = getattr(maker, "__self__", maker)  # The class of a constructor such as `DRY.of`.
    if field := getattr(owner, "request_fields", {}).get(parameter.name):
        return field == "logit_bias" or isinstance(field_default(cls, field), float)
    return isinstance(parameter.default, float)


def _argument(annotation: Any, value: object, takes_floats: bool) -> Any:
    """A value of the annotated type. For an array, or with no annotation, that is a scalar or an array."""
    if adapter := _adapter(annotation):
        return adapter.validate_python([value])[0]
    if annotation in _ANYTHING and (value is None or isinstance(value, str)):
        return value
    match value:
        case {"dtype": dtype, "values": values} if dtype in _DTYPES:
            array = np.array(_numbers(values), dtype)
        case _:
            numbers = _numbers(value)
            array = numbers.astype(float) if takes_floats else numbers
    array.setflags(write=False)
    return array if array.ndim else array.item()


@functools.cache
def _adapter(annotation: Any) -> pydantic.TypeAdapter | None:
    """None for a type that pydantic does not know, such as an array, and for one that allows anything."""
    if annotation in _ANYTHING:
        return None
    if inspect.isclass(annotation) and issubclass(annotation, Validated):
        annotation = Annotated[annotation, nested(annotation)]
    try:  # As an item of a tuple, even a class with a config of its own takes this one.
        item = _STRICTER_TYPES.get(annotation, annotation)
        return pydantic.TypeAdapter(tuple[item], config=_FINITE)  # type: ignore[valid-type]
    except pydantic.PydanticSchemaGenerationError:
        return None


def _numbers(value: object) -> np.ndarray:
    """A number, or a rectangular list of them. As in stored biases, "-inf" stands for a ban."""
    items = np.array(value, dtype=object)
    flat = [-math.inf if item == "-inf" else item for item in items.flat]
    if not all(isinstance(item, int | float) and -math.inf <= item < math.inf for item in flat):
        raise ValueError("it must be a number, or a rectangular list of numbers")
    if not all(-(2**63) <= item < 2**63 for item in flat if isinstance(item, int)):
        raise ValueError("it holds an integer beyond 64 bits")
    return np.array(flat, None if flat else int).reshape(items.shape)


def _written(value: Any) -> Any:
    if isinstance(value, Validated):
        return _written(non_default_fields(value))
    if isinstance(value, dict):
        return {key: _written(item) for key, item in value.items()}
    if getattr(value, "ndim", 0):  # With its dtype, so that it fits the same pin again.
        return {"dtype": value.dtype.name, "values": _written(value.tolist())}
    if isinstance(value, list | tuple):
        return list(map(_written, value))
    return "-inf" if value == -math.inf else plain(value)
