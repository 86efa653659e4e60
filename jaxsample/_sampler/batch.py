"""Compiled requests."""

import dataclasses
from typing import Any, Generic, NamedTuple, TypeVar

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxsample._core.errors import ParameterError
from jaxsample._core.keys import step_key, typed_key
from jaxsample._core.pytrees import serializable
from jaxsample._params.config import SamplerConfig
from jaxsample._params.validated import field_names
from jaxsample._sampler.inputs import as_array, per_row
from jaxsample._sampler.text_rules import TextRules
from jaxsample._stages.custom.host_functions import keep_in_program
from jaxsample._stages.registry import BATCH_FILTERS, STAGES
from jaxsample._stages.stage import Stage

T = TypeVar("T", bound=Stage)


@serializable
class Seeds(NamedTuple):
    """Where each row's noise comes from: `words` `[B, 2]` are its seed if it is `seeded`, or else its key."""

    words: Any
    seeded: Any
    sample_index: Any


@serializable
class Column(NamedTuple, Generic[T]):
    """One stage of a batch: which rows `[B]` use it, and its arrays, each with a first axis `[B]`."""

    used: Any
    data: T


@serializable
@flax.struct.dataclass
class Batch:
    """Requests as one pytree, made by `compile_params`. Its structure is static and its values are dynamic.

    Every leaf has the row as its first axis, so `jax.tree.map` can pick rows and one spec shards them all.

    Attributes:
        config: The config, less its processors and its watermark's key. Static.
        active: bool `[B]`; False for padding.
        temperature: float32 `[B]`; 0 is greedy. An unpinned batch of only greedy requests has no noise, so a
            row whose temperature is later raised gets `INVALID_SETTINGS`.
        min_p: float32 `[B]`, or None if no row uses it.
        top_k: int32 `[B]`, or None if no row uses it; 0 is off.
        top_p: float32 `[B]`, or None if no row uses it.
    """

    config: SamplerConfig = flax.struct.field(pytree_node=False)
    active: jax.Array
    temperature: jax.Array
    min_p: jax.Array | None
    top_k: jax.Array | None
    top_p: jax.Array | None
    _seeds: Seeds | None  # None if every row is greedy.
    _columns: dict[str, Column]  # By the request's field.
    _secret: jax.Array | None  # The watermark's keys, `[B, keys, 2]`.
    _text_rules: TextRules | None = None  # Only `rollout` reads them.

    def keys(self, position: ArrayLike) -> jax.Array:
        """Each row's key `[B]` at an output position, a scalar or `[B]`.

        A drafter that passes them to `draw` shares the target's noise, so that its drafts often agree.
        """
        position = per_row("position", as_array("position", position), self.active.shape, np.int32)
        if self._seeds is None:
            words = jnp.zeros((len(self.active), 2), jnp.uint32)
            return typed_key(step_key(words, False, 0, position))
        if self.config.noise != "jaxsample":
            rule = "has no keys that `draw` could use. Draft with `sample` on this batch instead."
            raise ParameterError("noise", self.config.noise, rule)
        return typed_key(step_key(*self._seeds, position))

    def why_recompile(self, other: "Batch") -> dict[str, str]:
        """What keeps another batch from sharing this one's compilation, by field. Empty if nothing does.

        Examples:
            >>> import jaxsample as js
            >>> config = js.SamplerConfig(vocab_size=100)
            >>> old = js.compile_params([js.SamplingParams(seed=1)], config)
            >>> old.why_recompile(js.compile_params([js.SamplingParams(seed=2, top_k=5)], config))
            {'top_k': 'not used -> used'}
        """
        old, new = self._structure(), other._structure()
        pairs = {name: (old.get(name, _OFF), new.get(name, _OFF)) for name in old | new}
        return {
            name: f"{a.text} -> {b.text}" + (", but other ones" if a.text == b.text else "")
            for name, (a, b) in pairs.items()
            if a.identity != b.identity
        }

    def _structure(self) -> dict[str, "_Part"]:
        parts = {"rows": _Part(str(len(self.active)), len(self.active))}
        for name in field_names(self.config):
            parts[f"config.{name}"] = _Part(repr(value := getattr(self.config, name)), value)
        parts |= {name: _ON for name in settings_of(self) if name != "temperature"}
        if self._seeds is not None:
            parts["temperature"] = _ON
        for name, (_, data) in self._columns.items():
            leaves, tree = jax.tree.flatten(data)
            parts[name] = _Part(data.describe(), (tree, [(leaf.shape[1:], leaf.dtype) for leaf in leaves]))
        if self._text_rules is not None and self.config.pin is False:
            leaves, tree = jax.tree.flatten(self._text_rules)
            identity = tree, [leaf.shape[1:] for leaf in leaves]
            parts["tokenizer"] = _Part(self._text_rules.describe(), identity)
        return parts

    def __repr__(self) -> str:
        if not isinstance(self.active, jax.Array | np.ndarray) or not self.active.ndim:
            return f"Batch({self.config}, stages={list(self._columns)})"
        static = [f"{name}: {part.text}" for name, part in self._structure().items() if "." not in name]
        dynamic = [f"{name}: {_show(x)}" for name, x in {"active": self.active, **settings_of(self)}.items()]
        if self._seeds is not None:
            dynamic.append(f"seeded: {_show(self._seeds.seeded)}")
        dynamic += [f"{name} in use: {_show(column.used)}" for name, column in self._columns.items()]
        lines = ["static:", f"  {self.config}", *_indent(static), "dynamic:", *_indent(dynamic)]
        return "\n".join(["Batch(", *_indent(lines), ")"])


# The rest of the library reaches a batch's private fields through these, which are not a part of its API.


def new_batch(
    config: SamplerConfig,
    active: Any,
    settings: dict[str, Any],
    seeds: Seeds | None,
    columns: dict[str, Column],
    secret: Any,
) -> Batch:
    return Batch(config, active, **settings, _seeds=seeds, _columns=columns, _secret=secret)


def settings_of(batch: Batch) -> dict[str, jax.Array]:
    """The temperature, and the filters that some row uses."""
    settings = {
        name: getattr(batch, name) for name in ("temperature", *(stage.field for stage in BATCH_FILTERS))
    }
    return {name: value for name, value in settings.items() if value is not None}


def columns_of(batch: Batch) -> dict[str, Column]:
    return batch._columns


def with_columns(batch: Batch, columns: dict[str, Column]) -> Batch:
    """With some columns replaced."""
    return dataclasses.replace(batch, _columns=batch._columns | columns)


def column_of(batch: Batch, stage: type[T]) -> Column[T] | None:
    """A stage's rows, or None if the batch does not have it."""
    return batch._columns.get(stage.field)


def stages_of(batch: Batch) -> list[Column[Stage]]:
    """Every stage that the batch has, in order."""
    settings = settings_of(batch)
    own: list[Column] = [Column(True, f(settings[f.field])) for f in BATCH_FILTERS if f.field in settings]
    return own + [batch._columns[field] for field in STAGES if field in batch._columns]


def keep_host_functions(batch: Batch) -> None:
    """Under `jit`, makes the program own the host functions of a batch that is one of its constants."""
    keep_in_program(lease for column in batch._columns.values() for lease in column.data.leases())


def without_host_functions(batch: Batch, row: jax.Array) -> Batch:
    columns = batch._columns.items()
    return with_columns(batch, {field: Column(used, data.released(row)) for field, (used, data) in columns})


def text_rules_of(batch: Batch) -> TextRules | None:
    return batch._text_rules


def with_text_rules(batch: Batch, rules: TextRules | None) -> Batch:
    return dataclasses.replace(batch, _text_rules=rules)


def seeds_of(batch: Batch) -> Seeds | None:
    return batch._seeds


def with_seeds(batch: Batch, seeds: Seeds) -> Batch:
    return dataclasses.replace(batch, _seeds=seeds)


def secret_of(batch: Batch) -> jax.Array | None:
    return batch._secret


def with_secret(batch: Batch, secret: jax.Array | None) -> Batch:
    return dataclasses.replace(batch, _secret=secret)


@dataclasses.dataclass(frozen=True)
class _Part:
    """Something static: how it reads, and what it is compared by."""

    text: str
    identity: Any


_ON, _OFF = _Part("used", True), _Part("not used", False)


def _indent(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _show(x: Any) -> str:
    if isinstance(x, jax.core.Tracer) or (isinstance(x, jax.Array) and x.is_deleted()):
        return f"{x.dtype}{list(x.shape)}"
    return np.array2string(np.asarray(x), threshold=8, precision=3, separator=", ")
