"""Slots: requests and their histories, kept on the device."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._draw.keys import key_words, typed_key
from jaxsample._draw.mesh import replicate
from jaxsample._params.config import SamplerConfig, check_config
from jaxsample._params.errors import ParameterError
from jaxsample._params.sampling import SamplingParams
from jaxsample._processors.history import History
from jaxsample._sampler.batch import Batch
from jaxsample._sampler.compile import missing_key, needs_key, one_row, pack, with_keys
from jaxsample._sampler.features import pinned_shapes
from jaxsample._serving.finish import is_finished
from jaxsample._tokens import PAD, Tokens, token_array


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

    def slot_key(self, slot: int) -> jax.Array:
        """The key of a slot's unseeded request. Pass it to `admit`, and the request resumes its stream."""
        assert self.batch._streams is not None
        return _read_key(self.batch._streams.words, _checked_slot(self, slot))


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
        _history(np.empty(0, np.int32), config),
        _history(np.empty(0, np.int32), config),
        np.zeros(1, bool),  # type: ignore[arg-type]
        None if key is None else _one_key(key)[None],
        np.zeros(1, np.int32),  # type: ignore[arg-type]
    )
    return _repeat(slot, int(num_slots))


def admit(
    state: State,
    slot: int,
    params: SamplingParams,
    prompt_ids: Sequence[int],
    output_ids: Sequence[int] = (),
    key: jax.Array | None = None,
    tokenizer: Any = None,
) -> State:
    """Puts a request in a slot, over whatever it held. The state is consumed, unless the request is refused.

    Args:
        state: From `init_state`, or from the last call.
        slot: In `[0, num_slots)`.
        params: The request, with `n=1`.
        prompt_ids: Its prompt.
        output_ids: What it has generated already, if it is resumed. If that ends it, the slot is finished.
        key: An unseeded request's key, such as an earlier `slot_key`. By default it comes from the state's.
        tokenizer: Needed only for `bad_words`.
    """
    index, config = _checked_slot(state, slot), state.batch.config
    prompt = token_array("prompt_ids", prompt_ids, config.vocab_size)
    output = token_array("output_ids", output_ids, config.vocab_size)
    request = one_row(params, config, prompt_length=len(prompt), tokenizer=tokenizer)
    if len(prompt) + len(output) > config.max_model_len:
        rule = f"and the prompt together are over max_model_len={config.max_model_len}. Raise that."
        raise ParameterError("output_ids", ..., rule)
    if key is None and state._key is None and needs_key(request):
        raise missing_key()
    shapes = {field: column.data for field, column in state.batch._features.items()}
    shapes = jax.tree.map(lambda table: np.empty(table.shape[1:], table.dtype), shapes)
    row = pack([request], config, shapes, with_secret=False)
    words = None if key is None else _one_key(key)
    return _admit(state, index, row, _history(prompt, config), _history(output, config), words)


def release(state: State, slot: int) -> State:
    """Empties a slot. The state is consumed, unless the slot is refused."""
    return _release(state, _checked_slot(state, slot))


def checked_state(state: State) -> State:
    if not isinstance(state, State):
        rule = "is not a State. Make one with init_state, and mind that step returns (state, result)."
        raise ParameterError("state", ..., rule)
    return state


def is_count(value: Any) -> bool:
    return _is_integer(value) and value >= 1


def _is_integer(value: Any) -> bool:
    return np.ndim(value) == 0 and np.asarray(value).dtype.kind in "iu"


def _checked_slot(state: State, slot: int) -> np.int32:
    num_slots = len(checked_state(state).finished)
    if not _is_integer(slot) or not 0 <= operator.index(slot) < num_slots:
        raise ParameterError("slot", slot, f"must be an integer in [0, {num_slots}).")
    return np.int32(operator.index(slot))


def _one_key(key: jax.Array) -> jax.Array:
    words = key_words(key)
    if words.ndim > 1:
        raise ParameterError("key", ..., f"has the batch shape {words.shape[:-1]}. Pass a single key.")
    return words


def _history(ids: np.ndarray, config: SamplerConfig) -> Tokens:
    padded = np.full((1, config.max_model_len), PAD, np.int32)
    padded[0, : len(ids)] = ids
    return Tokens(padded, np.array([len(ids)], np.int32))  # type: ignore[arg-type]


@functools.partial(jax.jit, static_argnums=1)
def _repeat(slot: State, count: int) -> State:
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *leaf.shape[1:])), slot)


@jax.jit
def _read_key(words: jax.Array, slot: jax.Array) -> jax.Array:
    return typed_key(replicate(words, words)[slot])


def _write(table: Any, row: Any, slot: jax.Array) -> Any:
    return jax.tree.map(lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, slot, 0), table, row)


@functools.partial(jax.jit, donate_argnums=0)
def _admit(
    state: State, slot: jax.Array, row: Batch, prompt: Tokens, output: Tokens, words: jax.Array | None
) -> State:
    state, row, prompt, output = replicate((state, row, prompt, output), state.finished)
    if words is not None:
        row = row.replace(_streams=with_keys(row._streams, words[None], 0))
    elif state._key is not None:
        row = row.replace(_streams=with_keys(row._streams, state._key[0], state._admissions[0]))
    first = jnp.int32(0)
    history = History.of(output, first, tokens_per_trip=2**31)
    finished = is_finished(row, first, prompt.length[0], history, history.length > 0)
    return state.replace(
        batch=_write(state.batch.replace(_secret=None), row, slot).replace(_secret=state.batch._secret),
        prompt=_write(state.prompt, prompt, slot),
        output=_write(state.output, output, slot),
        finished=_write(state.finished, finished[None], slot),
        _admissions=state._admissions + 1,
    )


@functools.partial(jax.jit, donate_argnums=0)
def _release(state: State, slot: jax.Array) -> State:
    state = replicate(state, state.finished)
    empty = Tokens(jnp.full_like(state.prompt.ids[:1], PAD), jnp.zeros_like(state.prompt.length[:1]))
    return state.replace(
        batch=state.batch.replace(active=state.batch.active.at[slot].set(False)),
        prompt=_write(state.prompt, empty, slot),
        output=_write(state.output, empty, slot),
        finished=state.finished.at[slot].set(False),
    )
