"""Prefill and decode as one program, which never visits the host."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsample._draw.inputs import as_array
from jaxsample._draw.manual_axes import vary
from jaxsample._draw.mesh import as_axes, mesh_of
from jaxsample._draw.processor_state import ProcessorState
from jaxsample._draw.result import Logprobs, Result
from jaxsample._draw.seam import Stats
from jaxsample._draw.status import Status, fail
from jaxsample._features.grammar import GRAMMAR
from jaxsample._features.stop_strings import STOP_STRINGS
from jaxsample._features.stops import STOPS
from jaxsample._generation.inputs import read_config, read_count
from jaxsample._generation.model import Cache, Model
from jaxsample._generation.prefill import DEFAULT_CHUNK, MAX_CHUNK
from jaxsample._params.errors import ParameterError
from jaxsample._pytrees import jit_by_class, serializable
from jaxsample._sampler.arguments import RequestTable, StepArrays
from jaxsample._sampler.batch import Batch, column_of
from jaxsample._serving.verify import advance
from jaxsample._tokens import PAD, Tokens
from jaxsample._training.sharding import reshard, typed_axes

T = TypeVar("T")

# `forward(cache, tokens, positions)` is the model's call.
_Forward = Callable[[Cache, jax.Array, jax.Array], tuple[jax.Array, Cache]]


@serializable
@flax.struct.dataclass
class Rollout:
    """What `rollout` returns.

    Attributes:
        output: The generated tokens, `[B, max_tokens]`, with the stop token if one ended the row.
        stats: Each `[B, max_tokens, ...]`, padded with 0 or, for ids, -1. None unless the config has `stats`.
        status: int32 `[B]`: `OK` for a row that ended well, and `INACTIVE` for a padding row. A row that
            failed keeps the tokens that it had.
        truncated: bool `[B]`: whether a limit on the length ended the row, and not a stop token.
        logprobs: Each `[B, max_tokens, 1 + N]`. None unless some request, or the pin, asks for them.
    """

    output: Tokens
    stats: Stats | None
    status: jax.Array
    truncated: jax.Array
    logprobs: Logprobs | None = None


def rollout(
    model: Model, prompts: Tokens, batch: Batch, max_tokens: int, *, prefill_chunk: int = DEFAULT_CHUNK
) -> Rollout:
    """Generates every row's output in one jitted program, which stops when all rows have ended.

    It gives the tokens of `generate`, and may be called inside your own `jit`. Nothing in the result has a
    gradient. A row with stop strings gets `INVALID_SETTINGS`, and one with a grammar gets `MISSING_MASK`.

    Args:
        model: Any `Model`. Its weights are dynamic, so an update does not recompile.
        prompts: `[B, capacity]`, one for each row of the batch. A row gets `INVALID_SETTINGS` if its prompt
            is empty, holds an id outside the vocabulary, or leaves no room in `max_model_len`.
        batch: From `compile_params`.
        max_tokens: The capacity of the outputs. A row ends here, or at its request's own limit. Static.
        prefill_chunk: The most tokens of each prompt that the model reads at a time. Static.
    """
    table = RequestTable.of(batch, None, None)
    read_config(model, table.batch.config)
    if isinstance(max_tokens, jax.core.Tracer):
        rule = (
            "is traced, but it sets a shape. Make it static, and vary the requests' own max_tokens instead."
        )
        raise ParameterError("max_tokens", ..., rule)
    if isinstance(max_tokens, bool) or not isinstance(max_tokens, int | np.integer) or max_tokens < 0:
        raise ParameterError("max_tokens", max_tokens, "must be an integer from 0: the outputs' capacity.")
    chunk = read_count("prefill_chunk", prefill_chunk, 1, MAX_CHUNK)
    prompts = _read_prompts(prompts, len(batch.active))
    return _rollout(model, prompts, batch, max_tokens=int(max_tokens), chunk=chunk)


def _read_prompts(prompts: Tokens, rows: int) -> Tokens:
    if not isinstance(prompts, Tokens):
        raise ParameterError("prompts", prompts, "is not Tokens. Make them with Tokens.from_lists.")
    ids, length = as_array("prompts", prompts.ids), as_array("prompts", prompts.length)
    are_integers = ids.dtype.kind in "iu" and length.dtype.kind in "iu"
    if not (are_integers and ids.ndim == 2 and ids.size and ids.shape[:1] == length.shape == (rows,)):
        rule = (
            f"has the ids {ids.dtype}{list(ids.shape)}, for a batch of {rows} rows. Pass integer ids "
            f"[{rows}, capacity] and lengths [{rows}], with a prompt repeated for each of its outputs."
        )
        raise ParameterError("prompts", ..., rule)
    return Tokens(ids, length)


class _Progress(NamedTuple):
    """The decode loop's state. Each row that `is_running` has `step` tokens; `latest` is not in the cache."""

    step: jax.Array
    cache: Cache
    latest: jax.Array
    is_running: jax.Array
    status: jax.Array
    output: Tokens
    processor_state: ProcessorState | None = None
    records: tuple[Stats | None, Logprobs | None] = (None, None)


@jit_by_class(static_argnames=["max_tokens", "chunk"])
def _rollout(model: Model, prompts: Tokens, batch: Batch, *, max_tokens: int, chunk: int) -> Rollout:
    model, batch = lax.stop_gradient((model, batch))
    meshes = [mesh_of(leaf) for leaf in jax.tree.leaves((prompts, model, batch))]
    mesh, row_axes = next((own for own in meshes if not own.empty), meshes[0]), typed_axes(prompts.ids)[:1]
    # The model gets its rows sharded as the prompts were. The rest is small, and every device has all of it.
    prompts, batch = reshard((jax.tree.map(lambda x: jnp.asarray(x, jnp.int32), prompts), batch), mesh, [])

    def forward(cache: Cache, tokens: jax.Array, positions: jax.Array) -> tuple[jax.Array, Cache]:
        tokens = jnp.where(positions == PAD, 0, tokens)
        return _forward(model, cache, *reshard((tokens, positions), mesh, row_axes))

    rows, capacity = prompts.ids.shape
    status = _status_at_start(prompts, batch)
    length = jnp.where(status == 0, prompts.length, 0)
    prompts = Tokens(jnp.where(Tokens(prompts.ids, length).mask, prompts.ids, PAD), length)
    cache_length = min(capacity + max_tokens, batch.config.max_model_len)
    cache = model.init_cache(rows, cache_length)
    if max_tokens:
        cache = _prefill(forward, cache, prompts, min(chunk, capacity, cache_length))
    latest = jnp.take_along_axis(prompts.ids, length[:, None] - 1, axis=1, mode="clip")[:, 0]
    empty = Tokens(jnp.full((rows, max_tokens), PAD, jnp.int32), jnp.zeros(rows, jnp.int32))
    start = _Progress(jnp.int32(0), cache, latest, status == 0, status, empty)
    end = _decode(forward, start, prompts, batch)
    truncated = (end.status == 0) & _is_cut(end, prompts, batch)
    stats, logprobs = end.records
    return reshard(Rollout(end.output, stats, end.status, truncated, logprobs), mesh, row_axes)


@jit_by_class()  # So that the model is traced once for each shape.
def _forward(model: Model, cache: Cache, tokens: jax.Array, positions: jax.Array) -> tuple[jax.Array, Cache]:
    return model(cache, tokens, positions)


def _status_at_start(prompts: Tokens, batch: Batch) -> jax.Array:
    """What `generate` would refuse, and what only the host can do."""
    config, length = batch.config, prompts.length
    is_unfit = (length < 1) | (length > min(prompts.ids.shape[1], config.max_model_len - 1))
    is_unfit |= (prompts.mask & ((prompts.ids < 0) | (prompts.ids >= config.vocab_size))).any(1)
    status = fail(jnp.zeros_like(length), ~batch.active, Status.INACTIVE)
    status = fail(status, is_unfit, Status.INVALID_SETTINGS)
    if has_strings := column_of(batch, STOP_STRINGS):
        status = fail(status, jnp.asarray(has_strings.data), Status.INVALID_SETTINGS)
    if grammar := column_of(batch, GRAMMAR):
        status = fail(status, grammar.used, Status.MISSING_MASK)
    return status


def _prefill(forward: _Forward, cache: Cache, prompts: Tokens, width: int) -> Cache:
    """Reads all of each prompt but its last token. The logits are not used, so XLA never computes them."""

    def read_chunk(state: tuple[jax.Array, Cache]) -> tuple[jax.Array, Cache]:
        offset, cache = state
        places = offset + jnp.arange(width, dtype=jnp.int32)
        positions = jnp.where(places[None] < prompts.length[:, None] - 1, places[None], PAD)
        return offset + width, forward(cache, jnp.take(prompts.ids, places, axis=1, mode="clip"), positions)[
            1
        ]

    longest = _everywhere(prompts.length.max())
    return _repeat(lambda state: state[0] < longest - 1, read_chunk, (jnp.int32(0), cache))[1]


def _decode(forward: _Forward, start: _Progress, prompts: Tokens, batch: Batch) -> _Progress:
    max_tokens = start.output.ids.shape[1]

    def draw(now: _Progress) -> tuple[Result, Cache]:
        positions = jnp.where(now.is_running, prompts.length - 1 + now.step, PAD)
        logits, cache = forward(now.cache, now.latest[:, None], positions[:, None])
        table = RequestTable(batch, prompts, now.output, now.processor_state)
        status = fail(jnp.zeros_like(now.status), ~now.is_running, Status.INACTIVE)
        return advance(logits[:, 0], table, StepArrays(status=status), None), cache

    def step(now: _Progress) -> _Progress:
        result, cache = draw(now)
        has_token = result.status == 0
        records = jax.tree.map(
            lambda record, new: lax.dynamic_update_index_in_dim(record, new, now.step, axis=1),
            now.records,
            (result.stats, result.logprobs),
        )
        return _Progress(
            now.step + 1,
            cache,
            result.tokens,
            has_token & ~jnp.asarray(result.finished),
            jnp.where(now.is_running, result.status, now.status),
            now.output.append(result.tokens, where=has_token),
            result.processor_state,
            records,
        )

    like = jax.eval_shape(lambda: draw(start)[0])
    # At position 0 a processor starts afresh, whatever state it is given.
    blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), like.processor_state)
    start = start._replace(processor_state=blank, records=_blank_records(like, max_tokens))
    if not max_tokens:
        return start
    return _repeat(lambda now: (now.step < max_tokens) & _everywhere(now.is_running.any()), step, start)


def _blank_records(like: Result, count: int) -> tuple[Stats | None, Logprobs | None]:
    """Room for `count` steps, filled with what a row that has ended reports."""

    def blank(one: Any, filler: float) -> Any:
        return None if one is None else jnp.full((one.shape[0], count, *one.shape[1:]), filler, one.dtype)

    stats, logprobs = like.stats, like.logprobs
    if stats is not None:
        zeros = (blank(x, 0) for x in (stats.logprob, stats.entropy, stats.num_kept))
        stats = Stats(*zeros, kept_ids=blank(stats.kept_ids, PAD))  # type: ignore[misc]
    if logprobs is not None:
        logprobs = Logprobs(
            blank(logprobs.token_ids, PAD), blank(logprobs.values, -np.inf), blank(logprobs.ranks, 0)
        )
    return stats, logprobs


def _is_cut(end: _Progress, prompts: Tokens, batch: Batch) -> jax.Array:
    """Whether `generate` would end each row with "length". A stop token in the last place comes first."""
    output = end.output
    is_full = output.length >= jnp.minimum(output.ids.shape[1], batch.config.max_model_len - prompts.length)
    if (stops := column_of(batch, STOPS)) is None:
        return is_full
    is_last = jnp.arange(output.ids.shape[1], dtype=jnp.int32)[None] == output.length[:, None] - 1
    last = jnp.where(is_last, output.ids, PAD).max(1, keepdims=True, initial=PAD)
    is_stop = ((last == stops.data.ids) & (last != PAD)).any(1)
    return (is_full | (output.length >= stops.data.max_tokens)) & ~is_stop


def _everywhere(x: jax.Array) -> jax.Array:
    """The greatest value in a caller's `shard_map`. A model's collectives need all devices to loop alike."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    return lax.pmax(vary(x.astype(jnp.int32), set(axes)), axes).astype(x.dtype) if axes else x


def _repeat(condition: Callable[[T], jax.Array], body: Callable[[T], T], state: T) -> T:
    """`lax.while_loop`, whose state first takes the sharding that the body gives it, as its type must."""

    def settled(leaf: jax.Array, like: Any) -> jax.Array:
        if like.sharding is not None:
            leaf = reshard(leaf, like.sharding.mesh, [as_axes(entry) for entry in like.sharding.spec])
        return vary(leaf, like.manual_axis_type.varying)

    def types(tree: T) -> list[Any]:
        return [jax.typeof(leaf) for leaf in jax.tree.leaves(tree)]

    while True:
        before = types(state)
        after = jax.make_jaxpr(body)(state).out_avals
        leaves, tree = jax.tree.flatten(state)
        state = jax.tree.unflatten(tree, map(settled, leaves, after))
        if types(state) == before:
            return lax.while_loop(condition, body, state)
