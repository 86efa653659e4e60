"""The fields that make a request run as llama.cpp's chain of samplers would."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from jaxsample._core.errors import ParameterError, quote
from jaxsample._params.filter_order import FILTER_FIELDS, filters_in_use
from jaxsample._params.validated import Validated, field_default, field_values, unchecked_clone
from jaxsample._requests.dialects.llama_cpp import IDLE_SAMPLERS, SAMPLER_ALIASES, SAMPLER_LETTERS, SAMPLERS
from jaxsample._requests.dialects.table import Dialect

_Params = TypeVar("_Params", bound=Validated)

# Over a half, so that only the likeliest token can reach it. That one is kept even if it does not.
_ONLY_THE_LIKELIEST = 0.75


def read_samplers(cls: type[Validated], given: object, fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that the key `samplers` sets: the order, and the off value of each sampler that it omits."""

    def refuse(rule: str) -> ParameterError:
        return ParameterError("samplers", given, rule)

    if isinstance(given, str):
        names = [SAMPLER_LETTERS.get(letter, letter) for letter in given]
    elif isinstance(given, list | tuple):
        spelled = (str(name).lower().replace("-", "_") for name in given)
        names = [SAMPLER_ALIASES.get(name, name) for name in spelled]
    else:
        raise refuse('must be a list of names, such as ["top_k", "temperature"], or their letters.')
    for name in names:
        if name not in SAMPLERS and name not in IDLE_SAMPLERS:
            raise refuse(f"has {quote(name)}, which is not offered. Choose from {', '.join(SAMPLERS)}.")

    in_use = {name for name in SAMPLERS if _is_on(cls, name, fields)}
    running = [name for name in names if name in in_use]
    if len(set(running)) < len(running):
        raise refuse("runs a sampler twice, which is not offered. List each one once.")
    # DRY and these two penalties only subtract, so their order among themselves makes no difference.
    only_subtracts = fields.get("repetition_penalty", 1) == 1
    edits = [name for name in ("penalties", "dry") if name in running]
    if running[: len(edits)] != edits and not (only_subtracts and running[: len(edits)] == edits[::-1]):
        raise refuse('must start with "penalties" and then "dry" while those are on. Move them there.')
    order = [name for name in dict.fromkeys(names) if name in FILTER_FIELDS]
    if fields.get("filter_order", order) != order:
        raise refuse("contradicts filter_order. Keep one.")
    return _off(cls, SAMPLERS.keys() - names) | {"filter_order": order}


def with_dialect(cls: type[Validated], fields: Mapping[str, Any], dialect: Dialect) -> dict[str, Any]:
    """A body's fields, with what its server does unasked."""
    implied = {"filter_order": dialect.filter_order, "penalty_last_n": dialect.penalty_last_n}
    own: dict[str, Any] = {name: value for name, value in implied.items() if value is not None} | dict(fields)
    if dialect.ignore_eos_bans and own.get("ignore_eos"):
        own["ban_eos"] = True
    if dialect.mirostat_runs_alone and own.get("mirostat"):
        own |= _off(cls, SAMPLERS.keys() - {"temperature"}) | {"dynatemp_range": 0.0}
    if dialect.filter_order and own.get("temperature") == 0:
        own |= _at_temperature_0(cls, own)
    return own


def _at_temperature_0(cls: type[Validated], fields: Mapping[str, Any]) -> dict[str, Any]:
    """Our 0 is plain greedy decoding. In llama.cpp, the other samplers still run."""
    if fields.get("dynatemp_range", 0) > 0:  # Either way, the temperature moves between 0 and that range.
        return dict.fromkeys(("temperature", "dynatemp_range"), fields["dynatemp_range"] / 2)
    order = list(fields["filter_order"])
    before = order[: order.index("temperature")] if "temperature" in order else order
    if not any(name in before and _is_on(cls, name, fields) for name in ("typical", "xtc")):
        return {}
    # These two can cut the likeliest token. So the request runs its filters, and takes the likeliest left.
    return {"temperature": 1.0, "epsilon_cutoff": _ONLY_THE_LIKELIEST, "filter_order": [*before, "epsilon"]}


def without_idle_settings(params: _Params, given: Collection[str]) -> _Params:
    """Leaves out an order or a window that only the dialect set, where it would change nothing."""
    fields = field_values(params)
    filters = filters_in_use(params)
    if not _is_on(type(params), "temperature", fields):
        filters.remove("temperature")
    is_idle = {
        "filter_order": fields["temperature"] == 0 or filters == sorted(filters, key=[*FILTER_FIELDS].index),
        "penalty_last_n": not has_penalties(params),
    }
    return unchecked_clone(params, **{name: None for name in is_idle if is_idle[name] and name not in given})


def has_penalties(params: Validated) -> bool:
    return _is_on(type(params), "penalties", field_values(params))


def _is_on(cls: type[Validated], sampler: str, fields: Mapping[str, Any]) -> bool:
    if sampler == "xtc" and fields.get("xtc_threshold", 0) > 0.5:
        return False
    if fields.get({"penalties": "penalty_last_n", "dry": "dry_penalty_last_n"}.get(sampler, "")) == 0:
        return False
    values = {name: fields[name] for name in SAMPLERS[sampler] if name in fields}
    if sampler in ("top_n_sigma", "top_k"):  # A negative value is off too.
        return any(value > 0 for value in values.values())
    return any(value != field_default(cls, name) for name, value in values.items())


def _off(cls: type[Validated], samplers: Collection[str]) -> dict[str, Any]:
    return {name: field_default(cls, name) for sampler in samplers for name in SAMPLERS[sampler]}
