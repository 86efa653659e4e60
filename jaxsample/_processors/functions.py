"""Users' pure functions as processors, and chains of processors. Released pickles name these classes."""

import copy
import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._draw.arithmetic import flush, widen
from jaxsample._draw.keys import typed_key
from jaxsample._features.context import Context
from jaxsample._params.errors import ParameterError
from jaxsample._params.outputs import for_one_output
from jaxsample._processors.built_in import BuiltInProcessor
from jaxsample._pytrees import classes_in, pytree_dataclass, static_field

Processor = Callable[..., Any]

_SCALARS = (int, float, str, type(None))
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def refusal(processor: object, rule: str) -> ParameterError:
    return ParameterError("logits_processors", processor, rule)


def name_of(processor: object) -> str:
    processor = getattr(processor, "func", processor)
    return getattr(processor, "__qualname__", type(processor).__qualname__)


class Form(NamedTuple):
    """What a function takes beside the output and the logits."""

    reads_prompt: bool
    takes_key: bool


def form_of(processor: Processor) -> Form:
    """Tells the forms apart by their required parameters."""
    if not callable(processor):
        raise refusal(processor, "is not callable. Pass f(output, logits) or f(prompt, output, logits).")
    if inspect.isclass(processor):
        raise refusal(processor, "is a class. Pass an instance of it.")
    try:
        parameters = inspect.signature(processor).parameters.values()
    except (TypeError, ValueError) as error:
        raise refusal(processor, "has no signature to read. Wrap it in a lambda.") from error
    required = [p for p in parameters if p.default is p.empty and p.kind in (*_POSITIONAL, p.KEYWORD_ONLY)]
    takes_key = any(p.name == "key" and p.kind is p.KEYWORD_ONLY for p in required)
    required = [p for p in required if not (takes_key and p.name == "key")]
    if required and required[-1].name == "key" and any(p.name == "logits" for p in required):
        raise refusal(processor, "takes its key by position. Write f(output, logits, *, key), with the star.")
    if len(required) not in (2, 3) or any(p.kind not in _POSITIONAL for p in required):
        names = ", ".join(p.name for p in required)
        raise refusal(
            processor, f"requires ({names}). Make it f(output, logits) or f(prompt, output, logits)."
        )
    return Form(len(required) == 3, takes_key)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    """A callable that is a part of the program. Those with one `identity` share a compilation."""

    call: Processor = dataclasses.field(compare=False)
    identity: Any = dataclasses.field(repr=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # An identity holds addresses, which may be those of other objects after unpickling.
        vars(self).update(call=state["call"], identity=_identity(state["call"]))

    def __getstate__(self) -> dict[str, Any]:
        return {"call": self.call}

    def __repr__(self) -> str:
        """Tells namesakes apart, and reads the same in every process."""
        code, closure = getattr(self.call, "__code__", None), getattr(self.call, "__closure__", None) or ()
        parts = [self.call, code and next(iter(code.co_positions()), None), code and code.co_consts]
        parts += [code and code.co_code, [cell.cell_contents for cell in closure]]
        return re.sub(r" at 0x\w+", "", repr(parts))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _with_copied_arrays(self.call)(*args, **kwargs)


def _with_copied_arrays(value: Any) -> Any:
    """JAX remembers what it made of a float64 array, and would miss a change in place."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if type(value) is functools.partial:
        keywords = {name: _with_copied_arrays(item) for name, item in value.keywords.items()}
        return functools.partial(
            _with_copied_arrays(value.func), *map(_with_copied_arrays, value.args), **keywords
        )
    if _is_frozen_dataclass(value):
        attributes, value = _attributes(value), copy.copy(value)
        for name, item in attributes:
            object.__setattr__(value, name, _with_copied_arrays(item))
    return value


def _identity(value: Any) -> Any:
    """What a value is compared by. A list, set, dict or array that has changed is a new value."""
    if isinstance(value, functools.partial):
        return _identity((value.func, value.args, tuple(sorted(value.keywords.items()))))
    if inspect.ismethod(value):
        return _identity((value.__func__, value.__self__))
    if _is_frozen_dataclass(value):
        return type(value), _identity(_attributes(value))
    if isinstance(value, tuple):
        return type(value), *map(_identity, value)
    if isinstance(value, list | set | dict):
        return id(value), _identity(tuple(value.items() if isinstance(value, dict) else value))
    if isinstance(value, np.ndarray):
        return id(value), value.tobytes()
    if isinstance(value, jax.tree_util.PyTreeDef):
        return value, classes_in(value.unflatten([0] * value.num_leaves))
    if _is_plain_object(value):
        return id(value), tuple(item for item in vars(value).items() if isinstance(item[1], _SCALARS))
    try:
        hash(value)
    except TypeError:
        return id(value)
    return type(value), value


def _attributes(instance: Any) -> tuple[tuple[str, Any], ...]:
    """A dataclass's fields, and what else it has set. A cached property follows from those."""
    names = [spec.name for spec in dataclasses.fields(instance)] + list(getattr(instance, "__dict__", ()))
    return tuple(
        (name, getattr(instance, name))
        for name in dict.fromkeys(names)
        if not isinstance(getattr(type(instance), name, None), functools.cached_property)
    )


def _is_plain_object(value: object) -> bool:
    """Whether it is an instance with attributes, that is compared by its address or cannot be hashed."""
    has_attributes = hasattr(value, "__dict__") and not callable(value) and not inspect.ismodule(value)
    return has_attributes and type(value).__hash__ in (None, object.__hash__)


def _is_pytree(value: object) -> bool:
    return not jax.tree_util.all_leaves([value])


def _is_frozen_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(type(value)) and value.__dataclass_params__.frozen


def _is_frozen(value: object) -> bool:
    if isinstance(value, functools.partial):
        return _is_frozen(value.func)
    if inspect.ismethod(value):
        return inspect.isclass(value.__self__) or _is_frozen(value.__self__)
    if _is_frozen_dataclass(value):
        return True
    is_function = inspect.isroutine(value) or isinstance(value, jax.stages.Wrapped)
    return is_function or isinstance(value, tuple) or getattr(value, "model_config", {}).get("frozen", False)


def as_pytree(processor: Processor) -> Processor:
    if _is_pytree(processor):
        return processor
    if inspect.ismethod(processor) and _is_pytree(processor.__self__):
        return jax.tree_util.Partial(processor.__func__, processor.__self__)
    if not _is_frozen(processor):
        rule = (
            "is a mutable object, and jit would miss its changes. Make it a pytree (flax.struct.dataclass), "
            "or wrap it in jaxsample.on_host."
        )
        raise refusal(processor, rule)
    return _Static(processor, _identity(processor))


def keep_nan(old: jax.Array, new: jax.Array) -> jax.Array:
    """A processor's new logits, in which it cannot hide that an earlier one failed."""
    return jnp.where(jnp.isnan(old), old, new)


def unwrap(processor: Processor) -> Any:
    """The inverse of `as_pytree`, for an object whose methods are wanted."""
    return processor.call if isinstance(processor, _Static) else processor


def traced(name: str, f: Callable[[], Any]) -> Any:
    """Runs a user's code, and names the processor if it raises."""
    try:
        return f()
    except Exception as error:
        rule = (
            f"raised {type(error).__name__} while it was traced. It gets Tokens and an immutable JAX "
            "array. For lists and a NumPy row, wrap it in jaxsample.on_host."
        )
        raise refusal(name, rule) from error


def checked_row(name: str, old: jax.Array, new: Any) -> jax.Array:
    """The row `[V]` that a user's processor returned, as the next one gets it."""
    is_array = isinstance(new, jax.Array | np.ndarray)
    if not is_array or new.shape != old.shape or not jnp.issubdtype(new.dtype, jnp.floating):
        returned = f"{new.dtype}{list(new.shape)}" if is_array else type(new).__name__
        raise refusal(name, f"returned {returned}. It must return the new logits: floats [{len(old)}].")
    return keep_nan(old, flush(widen(jnp.asarray(new))))


@pytree_dataclass
class Function(BuiltInProcessor):
    """A user's pure function of one whole row."""

    call: Processor
    reads_prompt: bool = static_field()
    name: str = static_field()
    takes_key: bool = static_field(default=False)

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        histories = (context.prompt, context.output) if self.reads_prompt else (context.output,)
        keywords = {"key": typed_key(context.key)} if self.takes_key else {}

        def one_row(call: Processor, tokens: Sequence[Any], row: jax.Array, keywords: Any) -> jax.Array:
            return checked_row(self.name, row, traced(self.name, lambda: call(*tokens, row, **keywords)))

        return jax.vmap(one_row)(self.call, [history.tokens() for history in histories], logits, keywords)


@pytree_dataclass
class Chain(BuiltInProcessor):
    """Processors, one after another."""

    transforms: tuple[BuiltInProcessor, ...]

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        for processor in self.transforms:
            logits = processor.apply(logits, context)
        return logits

    def for_one_output(self) -> "Chain":
        own = tuple(map(for_one_output, self.transforms))
        return self if all(a is b for a, b in zip(own, self.transforms, strict=True)) else Chain(own)
