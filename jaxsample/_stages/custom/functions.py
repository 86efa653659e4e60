"""Users' pure functions as processors, and chains of processors."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._core.arithmetic import flush, widen
from jaxsample._core.errors import ParameterError
from jaxsample._core.keys import typed_key
from jaxsample._core.pytrees import pytree_dataclass, static_field
from jaxsample._params.outputs import with_host_processors
from jaxsample._params.sampling import Processor
from jaxsample._stages.built_in import BuiltInProcessor
from jaxsample._stages.context import Context
from jaxsample._stages.custom.closures import changed_variable, noting_variables
from jaxsample._stages.custom.held import identity, is_pytree, is_record, parts_of, static_parts
from jaxsample._stages.custom.host_functions import Lease

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def refusal(processor: object, rule: str) -> ParameterError:
    return ParameterError("logits_processors", processor, rule)


def name_of(processor: object) -> str:
    processor = getattr(processor, "func", processor)
    return getattr(processor, "__qualname__", type(processor).__qualname__)


class CallForm(NamedTuple):
    """What a function takes beside the output and the logits."""

    reads_prompt: bool
    takes_key: bool


def form_of(processor: Processor) -> CallForm:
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
    return CallForm(len(required) == 3, takes_key)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Static:
    """A frozen callable that is a part of the program. Those with one identity share a compilation."""

    call: Any

    @functools.cached_property
    def _identity(self) -> Hashable:
        return identity(self.call)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Static) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(call=state["call"])  # An identity holds addresses, so a stored one means nothing.

    def __getstate__(self) -> dict[str, Any]:
        return {"call": self.call}

    def __repr__(self) -> str:
        """Tells namesakes apart, and reads the same in every process."""
        code, closure = getattr(self.call, "__code__", None), getattr(self.call, "__closure__", None) or ()
        parts = [self.call, code and next(iter(code.co_positions()), None), code and code.co_consts]
        parts += [code and code.co_code, [cell.cell_contents for cell in closure]]
        return re.sub(r" at 0x\w+", "", repr(parts))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.call(*args, **kwargs)


def as_pytree(processor: Processor) -> Processor:
    if inspect.ismethod(processor) and is_pytree(processor.__self__):
        return jax.tree_util.Partial(processor.__func__, processor.__self__)
    return processor if is_pytree(processor) else _Static(processor)


def checked_statics(name: str, tree: Processor) -> _Static | None:
    """Refuses a mutable part. Returns the records in static fields, whose own `==` may pass over a value."""
    records = [part for part in _frozen_parts(name, tree) if is_record(part)]
    return _Static(tuple(records)) if records and not isinstance(tree, _Static) else None


def _frozen_parts(name: str, tree: Processor) -> list[Any]:
    parts = list(static_parts(tree))
    if any(inspect.isclass(part) and getattr(part, "runs_on_host", False) is True for _, part in parts):
        raise refusal(name, "holds a host processor. List that in the request itself, or in a chain.")
    for path, part in parts:
        if parts_of(part) is None:
            where = re.sub(r"^\.<static 0>\.call|\.__class__", "", path).lstrip(".")
            kind = "writable array" if isinstance(part, np.ndarray) else f"mutable {type(part).__name__}"
            rule = (
                f"{f'holds a {kind} at {where}' if where else 'is a mutable object'}, and jit would miss its "
                "changes. Make it a field of a pytree (flax.struct.dataclass), or use a frozen value (a "
                "tuple, a JAX array, a frozen dataclass). For a state in Python, use jaxsample.on_host."
            )
            raise refusal(name, rule)
    return [part for _, part in parts]


def check_users_code(name: str, tree: Processor, vocab_size: int) -> None:
    """Refuses what `as_pytree` has made, or a pickle has stored, unless it can be trusted under `jit`."""
    parts = _frozen_parts(name, tree)
    if variable := changed_variable(parts):
        rule = (
            f"reads {variable}, which has changed since it was traced, and jit would miss that. Make the "
            "value a field of a pytree (flax.struct.dataclass). Or define the processor again, with a copy "
            "of any array that was changed in place."
        )
        raise refusal(name, rule)
    for part in jax.tree.leaves(tree, is_leaf=is_built_in) + parts:
        if is_built_in(part):
            part._check_ranges(vocab_size)


def is_built_in(processor: object) -> TypeGuard[BuiltInProcessor]:
    """A subclass with a `__call__` of its own is a user's function."""
    return isinstance(processor, BuiltInProcessor) and type(processor).__call__ is BuiltInProcessor.__call__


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
    statics: object = static_field(default=None)

    def _check_ranges(self, vocab_size: int) -> None:
        check_users_code(self.name, self.call, vocab_size)

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        histories = (context.prompt, context.output) if self.reads_prompt else (context.output,)
        keywords = {"key": typed_key(context.key)} if self.takes_key else {}

        def one_row(call: Processor, tokens: Sequence[Any], row: jax.Array, keywords: Any) -> jax.Array:
            return checked_row(self.name, row, traced(self.name, lambda: call(*tokens, row, **keywords)))

        with noting_variables(self.call):
            return jax.vmap(one_row)(self.call, [each.tokens() for each in histories], logits, keywords)


@pytree_dataclass
class Chain(BuiltInProcessor):
    """Processors, one after another."""

    transforms: tuple[BuiltInProcessor, ...]

    def apply(self, logits: jax.Array, context: Context) -> jax.Array:
        for processor in self.transforms:
            logits = processor.apply(logits, context)
        return logits

    def _check_ranges(self, vocab_size: int) -> None:
        for processor in self.transforms:
            processor._check_ranges(vocab_size)

    def _check(self, vocab_size: int) -> None:
        for processor in self.transforms:
            processor._check(vocab_size)

    def leases(self) -> list[Lease]:
        return [lease for processor in self.transforms for lease in processor.leases()]

    def with_host_processors(self, change: Callable[[Any], Any]) -> "Chain":
        own = tuple(with_host_processors(processor, change) for processor in self.transforms)
        return self if all(a is b for a, b in zip(own, self.transforms, strict=True)) else type(self)(own)
