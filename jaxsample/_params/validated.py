"""The base of every parameter class: a frozen dataclass whose fields pydantic checks."""

import dataclasses
import difflib
import functools
import inspect
from collections.abc import Iterable, KeysView, Mapping
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

import jax
import pydantic

from jaxsample._core.errors import ParameterError, quote, shorten
from jaxsample._params.equality import equal
from jaxsample._params.frozen import freeze, thaw


def field(
    rule: str,
    *,
    default: Any = dataclasses.MISSING,
    secret: bool = False,
    pin: bool | str = False,
    hashed: bool = True,
    help: str = "",
) -> Any:
    """Declares a field.

    Args:
        rule: What a refusal says after the value: what is allowed, and a way out.
        default: The value of a field that is left out. Without one, the field is required.
        secret: Whether a refusal hides the value.
        pin: True if a config's `pin` may name this field, or a second name that stands for it there.
        hashed: False for a field that holds users' own objects, which may have no hash.
        help: Gives a number of `SamplingParams` a flag in the command, with this line of help.
    """
    return dataclasses.field(
        default=default, hash=hashed, metadata={"rule": rule, "secret": secret, "pin": pin, "help": help}
    )


def flag(*, default: bool) -> Any:
    """Declares a bool field."""
    return field("must be True or False.", default=default)


def suggestion(name: str, known: Iterable[str]) -> str:
    """The way out for an unknown name."""
    near = difflib.get_close_matches(name[:64].lower(), known, n=1)
    return f"Did you mean {near[0]}?" if near else "Remove it."


@dataclass_transform(
    kw_only_default=True, frozen_default=True, eq_default=False, field_specifiers=(field, flag)
)
class Validated:
    """Subclasses declare their fields with `field`, and their rules across fields in `_check`."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    _fields: ClassVar[dict[str, dataclasses.Field]]
    __signature__: ClassVar[inspect.Signature]
    _outer: ClassVar[str | None] = None  # The request field that a refusal goes by, for a nested class.
    _request_keys: ClassVar[Mapping[str, str]] = {}  # See `sent_as`.

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True, init=False, repr=False, eq=False)(cls)
        cls._fields = {spec.name: spec for spec in dataclasses.fields(cls)}
        if "__init__" not in vars(cls):  # Shows the fields to help() and to notebooks.
            cls.__signature__ = inspect.Signature([_keyword(spec) for spec in cls._fields.values()])

    def __init__(self, /, **values: Any) -> None:
        self._set(**{name: parse_field(type(self), name, value) for name, value in values.items()})
        for name, spec in self._fields.items():
            if spec.default is dataclasses.MISSING and name not in values:
                raise self._missing(name)
        self._check()

    def clone(self, /, **changes: Any) -> Self:
        """A copy with some fields changed, checked like a new object."""
        copy = self._from_dict({**self._non_default(), **changes})
        return sent_as(copy, {name: key for name, key in self._request_keys.items() if name not in changes})

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value!r}" for name, value in self._non_default().items())
        return f"{type(self).__name__}({shown})"

    def __eq__(self, other: object) -> bool:
        return self is other or (type(other) is type(self) and equal(self._identity, other._identity))

    def __hash__(self) -> int:
        return self._hash

    def __getstate__(self) -> dict[str, Any]:
        """Plain lists and dicts, so that a pickle names no private class."""
        return {name: thaw(value) for name, value in self._given().items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            self._set(**{name: freeze(value) if isinstance(value, list | dict) else value})

    def _given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name in self._fields}

    @functools.cached_property
    def _identity(self) -> tuple[Any, ...]:
        return tuple(self._comparable(name) for name in self._fields)

    @functools.cached_property
    def _hash(self) -> int:
        return hash(tuple(self._comparable(name) for name, spec in self._fields.items() if spec.hash))

    def _comparable(self, name: str) -> Any:
        return getattr(self, name)

    def _check(self) -> None:
        """Applies the rules that span several fields."""

    def _set(self, /, **values: Any) -> None:
        """Writes fields during construction. The others are read from the class, as defaults."""
        vars(self).update(values)

    def _non_default(self) -> dict[str, Any]:
        specs = self._fields.items()
        return {name: getattr(self, name) for name, spec in specs if getattr(self, name) != spec.default}

    @classmethod
    def _from_dict(cls, values: Mapping[str, Any]) -> Self:
        """The constructor. A class that has its own `__init__` checks the names here first."""
        return cls(**values)

    @classmethod
    def _unknown(cls, name: str) -> ParameterError:
        names = [known for known in cls._fields if not known.startswith("_")]
        way_out = f"Its fields are {', '.join(names)}." if len(names) <= 3 else suggestion(name, names)
        return cls._field_refusal(name, ..., f"is not a field of {cls.__name__}. {way_out}")

    @classmethod
    def _missing(cls, name: str) -> ParameterError:
        return cls._field_refusal(name, ..., f"is required, and {cls._fields[name].metadata['rule']}")

    @classmethod
    def _field_refusal(cls, name: str, value: object, rule: str) -> ParameterError:
        if cls._outer:
            return ParameterError(cls._outer, value, rule, part=name)
        return ParameterError(name, value, rule)


_Params = TypeVar("_Params", bound=Validated)

# The rest of the package works on parameters through these functions, so the public classes gain no members.


def field_names(params: Validated | type[Validated]) -> KeysView[str]:
    """The names of the fields, in the order of their declaration."""
    return params._fields.keys()


def field_values(params: Validated) -> dict[str, Any]:
    """All the fields, by name."""
    return {name: getattr(params, name) for name in params._fields}


def non_default_fields(params: Validated) -> dict[str, Any]:
    """The fields that differ from their defaults, by name."""
    return params._non_default()


def field_default(cls: type[Validated], name: str) -> Any:
    return cls._fields[name].default


def parse_field(cls: type[Validated], name: str, value: object, *, strict: bool = True) -> Any:
    """One field's checked value. Unless `strict`, "50" and 50.0 pass for 50, as JSON needs."""
    if name not in cls._fields:
        raise cls._unknown(str(name))
    spec = cls._fields[name]
    try:
        return _adapter(spec).validate_python(value, strict=strict, context=strict)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
    except jax.errors.ConcretizationTypeError:
        rule = "is traced, and parameters need plain values. Make the Batch outside jit, and pass that in."
        raise cls._field_refusal(name, ..., rule) from None
    cause, rule = fault.get("ctx", {}).get("error"), spec.metadata["rule"]
    if isinstance(cause, ParameterError):
        raise cause
    if spec.metadata["secret"]:
        raise cls._field_refusal(name, ..., rule)
    if cause is not None:
        rule += f" The fault: {shorten(str(cause))}."
    elif fault["input"] is not value and fault["loc"]:
        rule += f" The fault: {quote(fault['input'])}."
    raise cls._field_refusal(name, value, rule)


def parse_fields(cls: type[Validated], values: Mapping[str, object]) -> dict[str, Any]:
    """The checked values of some fields that came as JSON, where None means unset."""
    given = {name: value for name, value in values.items() if value is not None}
    return {name: parse_field(cls, name, value, strict=False) for name, value in given.items()}


def unchecked_clone(params: _Params, /, **changes: object) -> _Params:
    """`clone` for values that are known to be valid and frozen, at a fraction of the cost."""
    copy = object.__new__(type(params))
    copy._set(**{**params._given(), **changes})
    return sent_as(copy, params._request_keys)


def sent_as(params: _Params, keys: Mapping[str, str]) -> _Params:
    """Notes the keys that a request used for some fields of a new object, for later refusals to name."""
    if keys:
        params._set(_request_keys={**params._request_keys, **keys})
    return params


def refusal(params: Validated, name: str, rule: str) -> ParameterError:
    """The error that refuses one of the fields, with its value and under the name that the user wrote."""
    if name in params._request_keys:
        return ParameterError(params._request_keys[name], getattr(params, name), rule)
    return params._field_refusal(name, getattr(params, name), rule)


def nested(cls: type[Validated]) -> pydantic.PlainValidator:
    """The validator of a field that holds None, a `cls`, or a dict of that class's arguments."""

    def validate(value: object, info: pydantic.ValidationInfo) -> Any:
        if value is None or isinstance(value, cls):
            return value
        if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
            raise ValueError(f"it is a {type(value).__name__}")
        return cls._from_dict(value if info.context else parse_fields(cls, value))

    return pydantic.PlainValidator(validate)


@functools.cache
def _adapter(spec: Any) -> pydantic.TypeAdapter:
    return pydantic.TypeAdapter(spec.type)


def _keyword(spec: dataclasses.Field) -> inspect.Parameter:
    default = inspect.Parameter.empty if spec.default is dataclasses.MISSING else spec.default
    return inspect.Parameter(spec.name, inspect.Parameter.KEYWORD_ONLY, default=default)
