"""Slots: requests and their histories, kept on the device."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._core.errors import ParameterError
from jaxsample._core.id_lists import IdLists
from jaxsample._core.keys import Tag, derive, key_words, typed_key
from jaxsample._core.processor_state import ProcessorState
from jaxsample._core.pytrees import serializable
from jaxsample._core.tokens import PAD, Tokens, token_array
from jaxsample._params.admission import Request
from jaxsample._params.config import SamplerConfig, check_config
from jaxsample._params.sampling import SamplingParams
from jaxsample._params.validated import unchecked_clone
from jaxsample._params.words import TextEncoder
from jaxsample._sampler.arguments import check_processor_state
from jaxsample._sampler.batch import (
    Batch,
    columns_of,
    keep_host_functions,
    secret_of,
    seeds_of,
    with_secret,
    with_seeds,
    without_host_functions,
)
from jaxsample._sampler.compile import missing_key, needs_key, one_row, with_keys
from jaxsample._sampler.mesh import replicate
from jaxsample._sampler.packing import pack
from jaxsample._sampler.report import is_finished
from jaxsample._sampler.states import check_fits, initial_states
from jaxsample._stages.context import Context
from jaxsample._stages.registry import has_state, pinned_shapes

T = TypeVar("T")


@serializable
@flax.struct.dataclass
class State:
    """`S` slots, made by `init_state`. Every leaf has the slot as its first axis.

    Attributes:
        batch: The slots' requests. `batch.active` `[S]` says which slots hold one.
        prompt: Their prompts, `[S, max_model_len]`.
        output: Their outputs so far, `[S, max_model_len]`.
        finished: bool `[S]`: whether a slot's request has ended.
    """

    batch: Batch
    prompt: Tokens
    output: Tokens
    finished: jax.Array
    _key: jax.Array | None  # The same in every slot, as is the count of admissions.
    _admissions: jax.Array
    _processor_state: ProcessorState | None = None

    def slot_key(self, slot: int) -> jax.Array:
        """The key of a slot's unseeded request. Pass it to `admit`, and the request resumes its stream."""
        seeds = seeds_of(self.batch)
        assert seeds is not None
        return typed_key(_read_slot(seeds.words, checked_slot(self, slot))[0])

    def slot_processor_state(self, slot: int) -> ProcessorState | None:
        """The state of a slot's processors, for `admit` to resume from. None if the pin has no state."""
        return _read_slot(self._processor_state, checked_slot(self, slot))


def init_state(config: SamplerConfig, num_slots: int, key: jax.Array | None = None) -> State:
    """Makes empty slots. Their structure is pinned: to the config's `pin` or, if it has none, to `pin=True`.

    Args:
        config: The model's and the server's settings.
        num_slots: How many requests can run at once.
        key: One key, from which unseeded requests take their noise.

    Examples:
        >>> init_state(SamplerConfig(vocab_size=100, max_model_len=16), num_slots=4).output.ids.shape
        (4, 16)
    """
    check_config(config)
    if not is_count(num_slots):
        raise ParameterError("num_slots", num_slots, "must be an integer from 1.")
    config = config.clone(pin=True) if config.pin is False else config
    slot = State(
        pack([None], config, pinned_shapes(config)),
        _histories([], 1, config),
        _histories([], 1, config),
        np.zeros(1, bool),  # type: ignore[arg-type]
        None if key is None else _one_key(key)[None],
        np.zeros(1, np.int32),  # type: ignore[arg-type]
    )
    return _repeat(dataclasses.replace(slot, _processor_state=_blank_processor_state(slot)), int(num_slots))


def admit(
    state: State,
    slot: int,
    params: SamplingParams,
    prompt_ids: Sequence[int],
    output_ids: Sequence[int] = (),
    key: jax.Array | None = None,
    tokenizer: TextEncoder | None = None,
    processor_state: ProcessorState | None = None,
) -> State:
    """Puts a request in a slot, over whatever it held. The state is consumed, unless the request is refused.

    Args:
        state: From `init_state`, or from the last call.
        slot: In `[0, num_slots)`.
        params: The request, with `n=1`.
        prompt_ids: Its prompt.
        output_ids: What it has generated already, if it is resumed. If that ends it, the slot is finished.
        key: An unseeded request's key, such as an earlier `slot_key`. By default it comes from the state's.
        tokenizer: Needed only for `bad_words` and for DRY's string breakers.
        processor_state: An earlier `slot_processor_state`. A stateful processor needs it to resume.
    """
    index, config = checked_slot(state, slot), state.batch.config
    prompt = token_array("prompt_ids", prompt_ids, config.vocab_size)
    output = token_array("output_ids", output_ids, config.vocab_size)
    request = one_row(params, config, prompt_length=len(prompt), tokenizer=tokenizer)
    if len(prompt) + len(output) > config.max_model_len:
        rule = f"and the prompt together are over max_model_len={config.max_model_len}. Raise that."
        raise ParameterError("output_ids", ..., rule)
    if key is None and state._key is None and needs_key(request):
        raise missing_key()
    processor_state = _resumed_state(state, request, len(output), processor_state)
    admission = Admission(int(index), request, prompt, output, processor_state)
    return _admit(state, _rows_of(state, [admission], 1), None if key is None else _one_key(key), None)


def release(state: State, slot: int) -> State:
    """Empties a slot, and drops its host functions. The state is consumed, unless the slot is refused."""
    return _release(state, checked_slot(state, slot))


class Admission(NamedTuple):
    """A request that has passed every check, and the slot for it. `processor_state` has one row."""

    slot: int
    request: Request
    prompt_ids: Sequence[int] | np.ndarray
    output_ids: Sequence[int] | np.ndarray
    processor_state: ProcessorState | None
    key: np.ndarray | None = None  # The two words of a key that it has brought from other slots.


def admit_many(state: State, admissions: Sequence[Admission], numbers: Sequence[int], size: int) -> State:
    """Fills distinct slots in one device call, which is compiled for `size` of them.

    An unseeded request that brings no key gets the one that `admit` gives after `numbers[i]` admissions.
    """
    padded = np.zeros(size, np.uint32)
    padded[: len(numbers)] = [number % 2**32 for number in numbers]
    return _admit(checked_state(state), _rows_of(state, admissions, size), None, padded)


def admission_key(state: State, number: int) -> np.ndarray:
    """The two words of the key that `admit_many` gives to an admission with that number."""
    return np.asarray(_admission_key(checked_state(state)._key, np.uint32(number % 2**32)))


def checked_state(state: State) -> State:
    if not isinstance(state, State):
        rule = "is not a State. Make one with init_state, and mind that step returns (state, result)."
        raise ParameterError("state", ..., rule)
    ids = state.output.ids
    if isinstance(ids, jax.Array) and not isinstance(ids, jax.core.Tracer) and ids.is_deleted():
        rule = "was donated to an earlier admit, release or step. Use the state that this call returned."
        raise ParameterError("state", ..., rule)
    return state


def is_count(value: Any) -> bool:
    return is_integer(value) and value >= 1


def is_integer(value: Any) -> bool:
    return np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iu"


def checked_slot(state: State, slot: int) -> np.int32:
    num_slots = len(checked_state(state).finished)
    if not is_integer(slot) or not 0 <= operator.index(slot) < num_slots:
        raise ParameterError("slot", slot, f"must be an integer in [0, {num_slots}).")
    return np.int32(operator.index(slot))


def _one_key(key: jax.Array) -> jax.Array:
    words = key_words(key)
    if words.ndim > 1:
        raise ParameterError("key", ..., f"has the batch shape {words.shape[:-1]}. Pass a single key.")
    return words


def _blank_processor_state(slot: State) -> ProcessorState | None:
    """Zeros in the shapes of one slot's state. A request's own is made at its first token."""

    def init(slot: State) -> ProcessorState | None:
        prompt = IdLists.of(slot.prompt.ids, slot.prompt.length)
        return initial_states(slot.batch, Context(slot.batch.active, slot.batch.config, prompt))

    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), jax.eval_shape(init, slot))


def _resumed_state(
    state: State, request: Request, num_output_ids: int, given: ProcessorState | None
) -> ProcessorState | None:
    """The processors' state to write to a slot, or None if the request needs none."""
    check_processor_state(given)
    if not num_output_ids or not has_state(request):
        return None
    if given is None:
        rule = "is needed to resume a stateful processor. Save state.slot_processor_state(slot), and pass it."
        raise ParameterError("processor_state", None, rule)
    check_fits(given, jax.eval_shape(_read_slot, state._processor_state, np.int32(0)))
    if (position := int(given.position[0])) != num_output_ids:
        rule = f"was saved after {position} tokens, but output_ids has {num_output_ids}. Save both together."
        raise ParameterError("processor_state", ..., rule)
    return given


def _histories(rows: Sequence[Sequence[int] | np.ndarray], size: int, config: SamplerConfig) -> Tokens:
    ids, lengths = np.full((size, config.max_model_len), PAD, np.int32), np.zeros(size, np.int32)
    for index, row in enumerate(rows):
        ids[index, : len(row)], lengths[index] = row, len(row)
    return Tokens(ids, lengths)  # type: ignore[arg-type]


class _Rows(NamedTuple):
    """What is written to some slots. A row whose slot is out of range is padding."""

    slots: np.ndarray
    batch: Batch
    prompt: Tokens
    output: Tokens
    processor_state: ProcessorState | None
    keys: np.ndarray
    has_key: np.ndarray


def _rows_of(state: State, admissions: Sequence[Admission], size: int) -> _Rows:
    config, padding = state.batch.config, size - len(admissions)
    shapes = {field: column.data for field, column in columns_of(state.batch).items()}
    shapes = jax.tree.map(lambda table: np.zeros(table.shape[1:], table.dtype), shapes)
    states = jax.tree.map(lambda leaf: np.zeros((size, *leaf.shape[1:]), leaf.dtype), state._processor_state)
    keys, has_key = np.zeros((size, 2), np.uint32), np.zeros(size, bool)
    for row, admission in enumerate(admissions):
        if admission.key is not None:
            keys[row], has_key[row] = admission.key, True
        for table, leaf in zip(
            jax.tree.leaves(states), jax.tree.leaves(admission.processor_state), strict=False
        ):
            table[row] = np.asarray(leaf)[0]
    requests = [*(each.request for each in admissions), *[None] * padding]
    batch = pack(requests, config, shapes, with_secret=False)
    keep_host_functions(batch)
    return _Rows(
        np.array([each.slot for each in admissions] + [len(state.finished)] * padding, np.int32),
        batch,
        _histories([each.prompt_ids for each in admissions], size, config),
        _histories([each.output_ids for each in admissions], size, config),
        states,
        keys,
        has_key,
    )


@functools.partial(jax.jit, static_argnums=1)
def _repeat(slot: State, count: int) -> State:
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *leaf.shape[1:])), slot)


@jax.jit
def _read_slot(table: T, slot: jax.Array) -> T:
    return jax.tree.map(lambda leaf: jax.lax.dynamic_slice_in_dim(replicate(leaf, leaf), slot, 1), table)


@jax.jit
def _admission_key(keys: jax.Array, number: jax.Array) -> jax.Array:
    return derive(replicate(keys, keys)[0], Tag.ROW, number)


def _write(table: T, rows: T, slots: jax.Array | np.ndarray) -> T:
    return jax.tree.map(lambda old, new: old.at[slots].set(new, mode="drop"), table, rows)


@functools.partial(jax.jit, donate_argnums=0)
def _admit(state: State, rows: _Rows, words: jax.Array | None, numbers: jax.Array | None) -> State:
    """Unseeded rows without a key get `words`, or else the state's key folded with their `numbers`."""
    state, rows, numbers = replicate((state, rows, numbers), state.finished)
    slots, batch, prompt, output, processor_state, keys, has_key = rows
    if words is None and state._key is not None:
        words = derive(state._key[0], Tag.ROW, state._admissions[0] if numbers is None else numbers)
    if words is not None:
        words = jnp.where(has_key[:, None], keys, words.reshape(-1, 2))
        batch = with_seeds(batch, with_keys(seeds_of(batch), words))
    history = IdLists.of(prompt.ids, prompt.length), IdLists.of(output.ids, output.length)
    finished = is_finished(
        batch, Context(batch.active, unchecked_clone(batch.config, implementation="xla"), *history)
    )
    return dataclasses.replace(
        state,
        batch=with_secret(_write(with_secret(state.batch, None), batch, slots), secret_of(state.batch)),
        prompt=_write(state.prompt, prompt, slots),
        output=_write(state.output, output, slots),
        finished=_write(state.finished, finished, slots),
        _admissions=state._admissions + 1,
        _processor_state=_write(state._processor_state, processor_state, slots),
    )


@functools.partial(jax.jit, donate_argnums=0)
def _release(state: State, slot: jax.Array) -> State:
    state = replicate(state, state.finished)
    empty = Tokens(jnp.full_like(state.prompt.ids[:1], PAD), jnp.zeros_like(state.prompt.length[:1]))
    batch = without_host_functions(state.batch, slot)
    return state.replace(
        batch=dataclasses.replace(batch, active=batch.active.at[slot].set(False)),
        prompt=_write(state.prompt, empty, slot[None]),
        output=_write(state.output, empty, slot[None]),
        finished=state.finished.at[slot].set(False),
    )
