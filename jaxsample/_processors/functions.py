"""Users' callables as transforms."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._draw.arithmetic import flush, widen
from jaxsample._params.errors import ParameterError
from jaxsample._processors.transform import Context, Transform
from jaxsample._pytrees import classes_in, pytree_dataclass, static_field

Processor = Callable[..., Any]

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def refusal(processor: Any, rule: str) -> ParameterError:
    return ParameterError("logits_processors", processor, rule)


def name_of(processor: Any) -> str:
    processor = getattr(processor, "func", processor)
    return getattr(processor, "__qualname__", type(processor).__qualname__)


def reads_prompt(processor: Processor) -> bool:
    """Tells the two forms apart by their required positional parameters."""
    if not callable(processor):
        raise refusal(processor, "is not callable. Pass f(output, logits) or f(prompt, output, logits).")
    if inspect.isclass(processor):
        raise refusal(processor, "is a class. Pass an instance of it.")
    try:
        parameters = inspect.signature(processor).parameters.values()
    except (TypeError, ValueError) as error:
        raise refusal(processor, "has no signature to read. Wrap it in a lambda.") from error
    required = [p for p in parameters if p.default is p.empty and p.kind in (*_POSITIONAL, p.KEYWORD_ONLY)]
    if len(required) not in (2, 3) or any(p.kind not in _POSITIONAL for p in required):
        names = ", ".join(p.name for p in required)
        raise refusal(
            processor, f"requires ({names}). Make it f(output, logits) or f(prompt, output, logits)."
        )
    return len(required) == 3


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Static:
    """A callable that is a part of the program. Those with one `identity` share a compilation."""

    call: Processor = dataclasses.field(compare=False)
    identity: Any = dataclasses.field(repr=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # An identity holds addresses, which may be those of other objects after unpickling.
        vars(self).update(call=state["call"], identity=_identity(state["call"]))

    def __call__(self, *args: Any) -> Any:
        return self.call(*args)


def _identity(value: Any) -> Any:
    """What a value is compared by. A list, set, dict or array that has changed is a new value."""
    if isinstance(value, functools.partial):
        return _identity((value.func, value.args, tuple(sorted(value.keywords.items()))))
    if inspect.ismethod(value):
        return _identity((value.__func__, value.__self__))
    if _is_frozen_dataclass(value):
        return type(value), _identity(tuple(getattr(value, spec.name) for spec in dataclasses.fields(value)))
    if isinstance(value, tuple):
        return type(value), *map(_identity, value)
    if isinstance(value, list | set | dict):
        return id(value), _identity(tuple(value.items() if isinstance(value, dict) else value))
    if isinstance(value, np.ndarray):
        return id(value), value.tobytes()
    if isinstance(value, jax.tree_util.PyTreeDef):
        return value, classes_in(value.unflatten([0] * value.num_leaves))
    try:
        hash(value)
    except TypeError:
        return id(value)
    return type(value), value


def _is_pytree(value: Any) -> bool:
    return not jax.tree_util.all_leaves([value])


def _is_frozen_dataclass(value: Any) -> bool:
    return dataclasses.is_dataclass(type(value)) and value.__dataclass_params__.frozen


def _is_frozen(value: Any) -> bool:
    if isinstance(value, functools.partial):
        return _is_frozen(value.func)
    if inspect.ismethod(value):
        return inspect.isclass(value.__self__) or _is_frozen(value.__self__)
    if _is_frozen_dataclass(value):
        return True
    is_function = inspect.isroutine(value) or isinstance(value, jax.stages.Wrapped)
    return is_function or isinstance(value, tuple) or getattr(value, "model_config", {}).get("frozen", False)


def _as_pytree(processor: Processor) -> Processor:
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


@pytree_dataclass
class Function(Transform):
    """A user's pure function of one whole row."""

    call: Processor
    reads_prompt: bool = static_field()
    name: str = static_field()

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        histories = (context.prompt, context.output) if self.reads_prompt else (context.output,)
        whole = context.shard.whole(logits)
        try:
            result = self.call(*(history.tokens() for history in histories), whole)
        except Exception as error:
            rule = (
                f"raised {type(error).__name__} while it was traced. It gets Tokens and an immutable JAX "
                "array. For lists and a NumPy row, wrap it in jaxsample.on_host."
            )
            raise refusal(self.name, rule) from error
        is_array = isinstance(result, jax.Array | np.ndarray)
        if not is_array or result.shape != whole.shape or not jnp.issubdtype(result.dtype, jnp.floating):
            returned = f"{result.dtype}{list(result.shape)}" if is_array else type(result).__name__
            raise refusal(
                self.name, f"returned {returned}. It must return the new logits: floats [{len(whole)}]."
            )
        return keep_nan(logits, context.shard.part(flush(widen(jnp.asarray(result)))))


@pytree_dataclass
class Chain(Transform):
    """Transforms, one after another."""

    transforms: tuple[Transform, ...]

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        for transform in self.transforms:
            logits = transform.apply(logits, context)
        return logits


def as_transforms(processors: Iterable[Any]) -> list[Transform]:
    """Checks processors, and unpacks the chains and lists among them."""
    transforms: list[Transform] = []
    for processor in processors:
        if isinstance(processor, Chain):
            transforms += processor.transforms
        elif isinstance(processor, Transform):
            transforms.append(processor)
        elif isinstance(processor, tuple | list) and not callable(processor):
            transforms += as_transforms(processor)
        else:
            takes_three = reads_prompt(processor)
            transforms.append(Function(_as_pytree(processor), takes_three, name_of(processor)))
    return transforms


def chain(*processors: Processor) -> Processor:
    """Makes one processor, `f(prompt, output, logits)` of a row `[V]`, that runs several in order.

    Examples:
        >>> from jaxsample import Tokens, processors
        >>> both = chain(lambda output, logits: -logits, processors.TopK(1))
        >>> both(None, Tokens(jnp.array([-1]), jnp.array(0)), jnp.array([1.0, 2.0])).tolist()
        [-1.0, -inf]
    """
    return Chain(tuple(as_transforms(processors)))
