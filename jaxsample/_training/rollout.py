"""Prefill and decode as one program."""

import dataclasses
import math

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsample._core.errors import ParameterError
from jaxsample._core.processor_state import ProcessorState
from jaxsample._core.pytrees import jit_by_class, serializable
from jaxsample._core.result import Logprobs, Stats
from jaxsample._core.tokens import PAD, Tokens, to_int32
from jaxsample._generation.calling import cache_types, check_cache, check_is_pytree, traced_call
from jaxsample._generation.inputs import read_config, read_count
from jaxsample._generation.model import Cache, Model
from jaxsample._generation.prefill import DEFAULT_CHUNK, MAX_CHUNK, prefill_rows
from jaxsample._params.config import SamplerConfig
from jaxsample._sampler.arguments import RequestTable
from jaxsample._sampler.batch import Batch
from jaxsample._sampler.inputs import as_array
from jaxsample._sampler.mesh import mesh_of, typed_axes
from jaxsample._slots.decode import decode_loop
from jaxsample._training.episode import Transcript
from jaxsample._training.servable import TextSupport, refuse_unservable, status_at_start, text_support
from jaxsample._training.sharding import reshard
from jaxsample._training.turn import Turn

_Carry = tuple[Cache, jax.Array]  # The cache, and the position of each row's next input.


@serializable
@flax.struct.dataclass
class Rollout:
    """What `rollout` returns. Every leaf has the row as its first axis.

    The first five attributes describe this call. The others are None unless it is a turn of an episode, whose
    rollout also holds the model's cache.

    Attributes:
        output: The generated tokens, `[B, max_tokens]`, with the token at which the row stopped.
        stats: Each `[B, max_tokens, ...]`, padded with 0 or, for ids, -1. None unless the config has `stats`.
        status: int32 `[B]`: `OK` for a row that ended well, and `INACTIVE` for a padding row or an empty
            reply. A row that failed keeps the tokens that it had. Any status but `OK` stays in later turns.
        truncated: bool `[B]`: whether a limit on the length ended the row, and not a stop.
        logprobs: Each `[B, max_tokens, 1 + N]`. None unless some request, or the pin, asks for them.
        transcript: `[B, cache_length]`: the prompts, outputs and replies so far, in order and with no gaps.
        generated: bool `[B, cache_length]`: which of those tokens were drawn. It is the mask for a loss.
        transcript_stats: Each `[B, cache_length, ...]`: the statistics of those tokens, padded elsewhere.
            None unless the config has `stats`.
    """

    output: Tokens
    stats: Stats | None
    status: jax.Array
    truncated: jax.Array
    logprobs: Logprobs | None = None
    transcript: Tokens | None = None
    generated: jax.Array | None = None
    transcript_stats: Stats | None = None
    _cache: Cache = None  # It holds all of each transcript but its last token.
    _processor_state: ProcessorState | None = None


def rollout(
    model: Model,
    prompts: Tokens,
    batch: Batch,
    max_tokens: int,
    *,
    prefill_chunk: int = DEFAULT_CHUNK,
    cache_length: int | None = None,
    after: Rollout | None = None,
) -> Rollout:
    """Generates every row's output in one jitted program, which stops when all rows have ended.

    It gives the tokens of `generate`, and may be called inside your own `jit`. Nothing in the result has a
    gradient. It visits the host only for the masks of a grammar.

    Args:
        model: Any `Model`. Its weights are dynamic, so an update does not recompile.
        prompts: `[B, capacity]`, one for each row of the batch. With `after`, they are the replies to
            the last outputs, and an empty reply ends its row for good.
        batch: From `compile_params`, which needs `tokenizer=` for stop strings and grammars.
        max_tokens: The capacity of the outputs. A row ends here, or at a limit that its request sets. Static.
        prefill_chunk: The most tokens of each prompt that the model reads at a time. Static.
        cache_length: Starts an episode, with room for this many tokens in all its turns together. A row that
            outgrows it is truncated. Static.
        after: The episode's last turn, which is left as it is. Its transcript and the replies are this turn's
            prompt. The noise and the processors' states go on, while stops and grammars start afresh.

    Raises:
        ParameterError: A request scores its prompt, or has stop strings or a grammar that cannot be served;
            or a prompt is empty, holds an id outside the vocabulary, or leaves no room in `max_model_len`.
            Where the values are traced and this cannot be known, the row gets an error status instead.
    """
    config = read_config(model, RequestTable.of(batch, None, None).batch.config)
    check_is_pytree(model)
    if isinstance(max_tokens, jax.core.Tracer):
        rule = (
            "is traced, but it sets a shape. Make it static, and vary the requests' own max_tokens instead."
        )
        raise ParameterError("max_tokens", ..., rule)
    if isinstance(max_tokens, bool) or not isinstance(max_tokens, int | np.integer) or max_tokens < 0:
        raise ParameterError("max_tokens", max_tokens, "must be an integer from 0: the outputs' capacity.")
    chunk = read_count("prefill_chunk", prefill_chunk, 1, MAX_CHUNK)
    prompts = _read_prompts(prompts, len(batch.active))
    if cache_length is not None:
        cache_length = read_count("cache_length", cache_length, 2, config.max_model_len)
    if after is not None:
        cache_length = _length_of_episode(after, cache_length, len(batch.active), config)
    support = text_support(model, batch)
    refuse_unservable(prompts, batch, support, are_replies=after is not None)
    return _rollout(
        model,
        prompts,
        batch,
        support,
        after,
        max_tokens=int(max_tokens),
        chunk=chunk,
        cache_length=cache_length,
    )


def _read_prompts(prompts: Tokens, rows: int) -> Tokens:
    if not isinstance(prompts, Tokens):
        raise ParameterError("prompts", prompts, "is not Tokens. Make them with Tokens.from_lists.")
    ids, length = as_array("prompts", prompts.ids), as_array("prompts", prompts.length)
    are_integers = ids.dtype.kind in "iu" and length.dtype.kind in "iu"
    if not (are_integers and ids.ndim == 2 and ids.shape[1] and ids.shape[:1] == length.shape == (rows,)):
        rule = (
            f"has the ids {ids.dtype}{list(ids.shape)}, for a batch of {rows} rows. Pass integer ids "
            f"[{rows}, capacity] and lengths [{rows}], with a prompt repeated for each of its outputs."
        )
        raise ParameterError("prompts", ..., rule)
    return Tokens(ids, length)


def _length_of_episode(after: Rollout, cache_length: int | None, rows: int, config: SamplerConfig) -> int:
    """The `cache_length` of an episode that this call can go on with."""
    if not isinstance(after, Rollout) or after.transcript is None:
        raise ParameterError(
            "after", ..., "is no turn of an episode. Pass cache_length= to the first rollout."
        )
    earlier_rows, length = after.transcript.ids.shape
    if cache_length not in (None, length):
        raise ParameterError(
            "cache_length", cache_length, f"differs from the episode's {length}. Leave it out."
        )
    if earlier_rows != rows:
        rule = f"has {earlier_rows} rows, and the batch has {rows}. To end a row, give it an empty reply."
        raise ParameterError("after", ..., rule)
    stats = after.transcript_stats
    max_kept = None if stats is None or stats.kept_ids is None else stats.kept_ids.shape[2]
    if (stats is not None, max_kept) != (config.stats, config.max_kept) or length > config.max_model_len:
        rule = "was made under another stats, max_kept or max_model_len. Use one config for all turns."
        raise ParameterError("after", ..., rule)
    return length


@jit_by_class(static_argnames=["max_tokens", "chunk", "cache_length"])
def _rollout(
    model: Model,
    prompts: Tokens,
    batch: Batch,
    support: TextSupport,
    after: Rollout | None,
    *,
    max_tokens: int,
    chunk: int,
    cache_length: int | None,
) -> Rollout:
    model, batch, after = lax.stop_gradient((model, batch, after))
    meshes = [mesh_of(leaf) for leaf in jax.tree.leaves((prompts, model, batch))]
    mesh, row_axes = next((own for own in meshes if not own.empty), meshes[0]), typed_axes(prompts.ids)[:1]
    (rows, capacity), longest = prompts.ids.shape, cache_length or batch.config.max_model_len
    length = cache_length or min(capacity + max_tokens, longest)
    cache = _cache_of(after, model, rows, length)
    # The model gets its rows sharded as the prompts were. The rest is small, and every device has all of it.
    after = after and dataclasses.replace(after, _cache=None)
    prompts, batch, after = reshard((jax.tree.map(to_int32, prompts), batch, after), mesh, [])

    def call(cache: Cache, tokens: jax.Array, positions: jax.Array) -> tuple[jax.Array, Cache]:
        tokens = jnp.where(positions == PAD, 0, tokens)
        return traced_call(model, cache, *reshard((tokens, positions), mesh, row_axes))

    def forward(carry: _Carry, tokens: jax.Array, is_running: jax.Array) -> tuple[_Carry, jax.Array]:
        cache, position = carry
        logits, cache = call(cache, tokens[:, None], jnp.where(is_running, position, PAD)[:, None])
        return (cache, position + 1), logits[:, 0]

    earlier, status = _start(after, rows, cache_length or capacity)
    status = jnp.where(status == 0, status_at_start(prompts, batch, support, are_replies=bool(after)), status)
    transcript = earlier.with_prompts(Tokens(prompts.ids, jnp.where(status == 0, prompts.length, 0)))
    ids, position = transcript.tokens.ids, transcript.tokens.length - 1
    is_running = (status == 0) & (transcript.tokens.length < longest)

    # The last token of a transcript is left for the first step to read.
    unread = (earlier.tokens.length - 1).clip(0) if after else None
    width = _even_width(min(capacity, length), chunk)
    end = jnp.where(is_running, position, 0)
    cache = prefill_rows(call, cache, ids if after else ids[:, :capacity], unread, end, width, length)

    turn = Turn(batch, support, transcript.tokens, earlier.generated.sum(1, dtype=jnp.int32), longest)
    state, carry = turn.start(max_tokens), (cache, position)
    latest = jnp.take_along_axis(ids, position[:, None].clip(0), axis=1, mode="clip")[:, 0]
    like, _ = jax.eval_shape(lambda: turn.step(state, forward(carry, latest, is_running)[1], is_running))
    state = state._replace(processor_state=_processor_state_of(after, like.processor_state))
    state, (cache, _), result = decode_loop(turn.step, state, forward, carry, latest, is_running, max_tokens)

    output, result = turn.judged(state.output, result)
    status = jnp.where(is_running, result.status, status)
    truncated = (status == 0) & turn.is_cut(state)
    if after:  # A row that has outgrown the cache stays truncated, even once its replies are empty.
        truncated |= after.truncated & (earlier.tokens.length == length)
    out = Rollout(output, result.stats, status, truncated, result.logprobs)
    if cache_length is None:
        return reshard(out, mesh, row_axes)
    tokens, generated, stats = transcript.with_outputs(output, result.stats)
    out = dataclasses.replace(
        out,
        transcript=tokens,
        generated=generated,
        transcript_stats=stats,
        _processor_state=state.processor_state,
    )
    return dataclasses.replace(reshard(out, mesh, row_axes), _cache=cache)


def _start(after: Rollout | None, rows: int, capacity: int) -> tuple[Transcript, jax.Array]:
    """The transcript before this turn, and the status of the rows that have ended or failed."""
    if after is None:
        return Transcript.empty(rows, capacity), jnp.zeros(rows, jnp.int32)
    assert after.transcript is not None and after.generated is not None
    return Transcript(after.transcript, after.generated, after.transcript_stats), after.status


def _cache_of(after: Rollout | None, model: Model, rows: int, length: int) -> Cache:
    check_cache(model, rows, length)
    if after is None:
        return model.init_cache(rows, length)
    if _types(after._cache) != _types(cache_types(model, rows, length)):
        raise ParameterError("after", ..., "holds the cache of another model. Use one model for all turns.")
    return after._cache


def _processor_state_of(after: Rollout | None, like: ProcessorState | None) -> ProcessorState | None:
    if after is None:  # At its first step a processor starts afresh, whatever state it is given.
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), like)
    if _types(after._processor_state) != _types(like):
        rule = (
            "holds the states of other processors. Give all turns the same stateful processors and mirostat."
        )
        raise ParameterError("after", ..., rule)
    return after._processor_state


def _types(tree: object) -> object:
    return jax.tree.structure(tree), [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(tree)]


def _even_width(count: int, chunk: int) -> int:
    """The narrowest chunk that reads `count` tokens in as few calls as one of `chunk` tokens does."""
    return math.ceil(count / math.ceil(count / chunk))
