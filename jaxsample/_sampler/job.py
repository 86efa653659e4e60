"""Pairing each row of logits with its request."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._draw.filters import Filters
from jaxsample._draw.inputs import checked_logits, per_row
from jaxsample._draw.mesh import full_width, map_rows, replicate
from jaxsample._draw.row import Row
from jaxsample._draw.schedule import take
from jaxsample._draw.status import Status, fail
from jaxsample._params.config import SamplerConfig
from jaxsample._params.errors import ParameterError
from jaxsample._processors.feature import Feature
from jaxsample._processors.grammar_mask import mask_words
from jaxsample._processors.history import History
from jaxsample._processors.transform import Context
from jaxsample._sampler.batch import Batch, Streams
from jaxsample._tokens import PAD, Tokens

F = TypeVar("F", bound=Feature)


@flax.struct.dataclass
class Requests:
    """Requests and their histories, `[S, ...]`."""

    batch: Batch
    prompt: Tokens | None
    output: Tokens | None


@flax.struct.dataclass
class Call:
    """What one call brings beside the logits, `[B, ...]`.

    Attributes:
        slots: Which request each row serves, in range. None if row `i` serves request `i`.
        status: What is already known to be wrong with a row.
        drafts: `[B, K]`. With them the logits and the mask have an axis `K + 1` after the first.
    """

    slots: Any = None
    status: Any = None
    position: Any = None
    grammar_mask: Any = None
    uniforms: Any = None
    drafts: Any = None


@dataclasses.dataclass(frozen=True)
class Job:
    """One token to draw. The request's data is read where it is needed, so an unused feature costs nothing.

    Attributes:
        batch: All requests.
        slot: This one's index.
        context: The row of logits, and the histories as they are once the drafts before it are accepted.
        status: What is known before the logits are read.
        settings: The request's settings of the draw.
        grammar_mask: The packed mask.
        uniform: The number for a draw by inverse CDF.
        draft: The token that was drafted for this position, or -1.
        draft_probs: The distribution that it came from, as an aligned row.
    """

    batch: Batch
    slot: jax.Array
    context: Context
    status: jax.Array
    settings: Filters
    grammar_mask: jax.Array | None
    uniform: jax.Array | None
    draft: jax.Array | None
    draft_probs: jax.Array | None

    @property
    def config(self) -> SamplerConfig:
        return self.batch.config

    @property
    def streams(self) -> Streams | None:
        return take(self.batch._streams, self.slot)

    def has(self, kind: type[Feature]) -> bool:
        """Whether the program has a feature."""
        return kind.field in self.batch._features

    def uses(self, *kinds: type[Feature]) -> jax.Array | bool:
        """Whether the request uses one of some features. A Python False if the program has none of them."""
        flags = [take(self.batch._features[kind.field].used, self.slot) for kind in kinds if self.has(kind)]
        return jnp.stack(flags).any() if flags else False

    def get(self, kind: type[F]) -> F:
        return take(self.batch._features[kind.field].data, self.slot)


def map_jobs(
    f: Callable[[Job], Any],
    logits: jax.Array,
    requests: Requests,
    call: Call,
    *,
    draft_probs: jax.Array | None = None,
    returns_rows: bool = False,
) -> Any:
    """Checks a call's shapes, runs `f` on each row of the logits and stacks its results; see `map_rows`."""
    config = requests.batch.config
    call = _checked(checked_logits(logits, config.vocab_axis), requests, call)
    positions = 1 if call.drafts is None else call.drafts.shape[1] + 1
    batch = requests.batch
    tables = (requests, Filters.of(config.vocab_size, **batch._settings()))

    def run(row: Row, index: jax.Array, by_row: Any, shared: Any) -> Any:
        shared, probs = (shared, None) if draft_probs is None else shared
        (requests, settings), number, offset = by_row[1] or shared, index // positions, index % positions
        call = take(by_row[0].replace(grammar_mask=None), number)
        slot = number if call.slots is None else call.slots
        prompt, output = (
            tokens and History.of(tokens, slot, row.schedule.tokens_per_trip)
            for tokens in (requests.prompt, requests.output)
        )
        is_active, draft = take(requests.batch.active, slot), None
        if call.drafts is not None and output is not None:
            output = output.followed_by(call.drafts, offset)
            is_active &= ((call.drafts >= 0) | (jnp.arange(positions - 1) >= offset)).all()
            draft = jnp.append(call.drafts, np.int32(PAD))[offset]
        position = output.length if call.position is None and output is not None else call.position
        status = fail(
            jnp.int32(Status.OK) if call.status is None else call.status, ~is_active, Status.INACTIVE
        )
        status = fail(status, _is_misplaced(requests, slot, call.position), Status.INVALID_SETTINGS)
        mask = by_row[0].grammar_mask
        job = Job(
            requests.batch,
            slot,
            Context(row, prompt, output, position),
            status,
            take(settings, slot),
            None if mask is None else take(mask.reshape(-1, mask.shape[-1]), index),
            call.uniforms,
            draft,
            None if probs is None else row.shard.align(take(probs, index)),
        )
        return f(job)

    # Requests in the rows' own order are sharded as the rows are. Slots may be anywhere, so all are shared.
    by_row, shared = ((call, tables), None) if call.slots is None else ((call, None), tables)
    return map_rows(
        run,
        logits,
        by_row,
        shared,
        vocab_size=config.vocab_size,
        vocab_axis=config.vocab_axis,
        beside=draft_probs,
        returns_rows=returns_rows,
    )


def _is_misplaced(requests: Requests, slot: jax.Array, position: jax.Array | None) -> jax.Array:
    """Whether the position is negative, or a history has outgrown its buffer and would repeat its noise."""
    misplaced = jnp.bool_(False) if position is None else position < 0
    for tokens in (requests.prompt, requests.output):
        if tokens is not None:
            length = take(tokens.length, slot).astype(jnp.int32)
            misplaced |= (length < 0) | (length > tokens.ids.shape[1])
    return misplaced


def _checked(logits: jax.Array, requests: Requests, call: Call) -> Call:
    config, count = requests.batch.config, len(requests.batch.active)
    shape: tuple[int, ...] = (count if call.slots is None else len(call.slots),)
    if call.drafts is not None:
        if call.drafts.ndim != 2 or len(call.drafts) != shape[0] or call.drafts.dtype.kind != "i":
            rule = f"has the type {jax.typeof(call.drafts)}. Pass integers [{shape[0]}, K], padded with -1."
            raise ParameterError("drafts", ..., rule)
        if requests.output is None:
            raise ParameterError("output", None, "is what the drafts follow. Pass the outputs as Tokens.")
        call = dataclasses.replace(call, drafts=call.drafts.astype(jnp.int32))
        shape += (call.drafts.shape[1] + 1,)
    if logits.shape[:-1] != shape or full_width(logits, config.vocab_axis) < config.vocab_size:
        rule = f"has the shape {logits.shape}. Pass {(*shape, config.vocab_size)}, or more columns."
        raise ParameterError("logits", ..., rule)
    for name, tokens in {"prompt": requests.prompt, "output": requests.output}.items():
        if tokens is not None and not _is_a_batch(tokens, count):
            rule = f"must have integer ids [{count}, capacity] and lengths [{count}]. Use Tokens.from_lists."
            raise ParameterError(name, ..., rule)
    if (mask := call.grammar_mask) is not None:
        shape += (mask_words(config.vocab_size),)
        fits = mask.shape[:-1] == shape[:-1] and mask.shape[-1] >= shape[-1]
        # It may cover padding too, but a word for each token means that it was never packed.
        most = max(config.vocab_size - 1, mask_words(full_width(logits, config.vocab_axis)))
        if mask.dtype not in (jnp.int32, jnp.uint32) or not fits or mask.shape[-1] > most:
            rule = f"has the type {jax.typeof(mask)}. Pass packed int32 {list(shape)}, a bit for each token."
            raise ParameterError("grammar_mask", ..., rule)
    for name, dtype in {"position": jnp.int32, "uniforms": jnp.float32}.items():
        if (value := getattr(call, name)) is not None:
            call = dataclasses.replace(
                call, **{name: per_row(name, replicate(value, logits), shape[:1], dtype)}
            )
    return call


def _is_a_batch(tokens: Tokens, count: int) -> bool:
    if tokens.ids.ndim != 2 or any(x.size and x.dtype.kind not in "iu" for x in (tokens.ids, tokens.length)):
        return False
    return tokens.ids.shape[:1] == tokens.length.shape == (count,)
