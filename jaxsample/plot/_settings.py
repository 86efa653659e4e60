"""The values that a stage works with, by name: a request's fields, or what a processor holds."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping

import jax
import numpy as np

from jaxsample._core.errors import quote
from jaxsample._params.sampling import SamplingParams
from jaxsample._stages.built_in import BuiltInProcessor
from jaxsample._stages.custom.functions import Function, name_of, unwrap
from jaxsample._stages.custom.on_host import OnHost
from jaxsample._stages.custom.stateful import Stateful
from jaxsample._stages.penalty_window import PENALTIES, PenaltyWindow
from jaxsample._stages.registry import STAGES

# A value that is not a number is held as a short text.
Settings = dict[str, float | str]

_MOST_ELEMENTS, _MOST_CHARACTERS = 4, 40


def field_settings(stage: str, params: SamplingParams) -> Settings:
    """The field that names one of the sampler's own stages, and the numbers that tune it. A mask has none."""
    names = [stage, *(STAGES[stage].request_fields.values() if stage in STAGES else ())]
    names += [PenaltyWindow.field] if STAGES.get(stage) in PENALTIES else []
    values = {name: getattr(params, name, None) for name in names}
    return {
        name: _brief(value)
        for name, value in values.items()
        if isinstance(value, int | float) or (value and name.startswith(stage))
    }


def processor_name(processor: BuiltInProcessor) -> str:
    if isinstance(processor, OnHost):
        return "on_host"
    return _local_name(processor.name if isinstance(processor, Function | Stateful) else name_of(processor))


def processor_settings(processor: BuiltInProcessor) -> Settings:
    """A processor's fields, or the arguments that `functools.partial` has given it."""
    match processor:
        case OnHost():
            return {"function": _local_name(name_of(processor.function))} | _held_by(processor.function)
        case Function():
            return _held_by(unwrap(processor.call))
        case Stateful():
            return _held_by(unwrap(processor.processor))
    return _held_by(processor)


def _local_name(qualified_name: str) -> str:
    return qualified_name.rpartition("<locals>.")[2]


def _held_by(holder: object) -> Settings:
    values: dict[str, object]
    if inspect.ismethod(holder):
        return _held_by(holder.__self__)
    if isinstance(holder, functools.partial):
        values = inspect.signature(holder.func).bind_partial(*holder.args).arguments | holder.keywords
        owner = values.pop("self", holder.func)
        return _held_by(owner) | {name: _brief(value) for name, value in values.items()}
    if dataclasses.is_dataclass(holder) and not isinstance(holder, type):
        values = {spec.name: getattr(holder, spec.name) for spec in dataclasses.fields(holder) if spec.repr}
    else:  # Any other pytree. A plain function is a leaf itself, and has no path.
        leaves = jax.tree.leaves_with_path(holder)
        values = {jax.tree_util.keystr(path).lstrip("."): leaf for path, leaf in leaves if path}
    return {name: _brief(value) for name, value in values.items()}


def _brief(value: object) -> float | str:
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        if value.size > _MOST_ELEMENTS or jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            return f"{value.dtype}{list(value.shape)}"
        # Going through text gives a float32 its own shortest digits: 0.1, and not 0.10000000149.
        array = np.asarray(value)
        value = (array.astype(str).astype(float) if array.dtype == np.float32 else array).tolist()
    if isinstance(value, int | float):
        return value
    if inspect.isroutine(value):
        return _local_name(name_of(value))
    text = quote(
        dict(value) if isinstance(value, Mapping) else list(value) if isinstance(value, list) else value
    )
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."
