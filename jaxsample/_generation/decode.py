"""The model's side of the decode loop: its cache, and the tokens that it reads next."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxsample._generation.lookup import PromptLookup
from jaxsample._generation.model import Cache, Model
from jaxsample._generation.prefill import padded
from jaxsample._params.config import SamplerConfig
from jaxsample._pool.output import StartedOutput
from jaxsample._pool.pool import RequestPool
from jaxsample._pytrees import jit_by_class
from jaxsample._text.outputs import RequestOutput
from jaxsample._text.stream import RequestStream
from jaxsample._tokens import PAD


# The model and the sampler compile apart, so that a change of either's shapes spares the other.
@jit_by_class(donate_argnums=[1])
def _forward(model: Model, cache: Cache, tokens: Any, positions: Any) -> tuple[jax.Array, Cache]:
    logits, cache = model(cache, tokens, positions)
    return logits[:, 0] if tokens.shape[1] == 1 else logits, cache


@jit_by_class(donate_argnums=[0])
def _insert(cache: Cache, row: Cache, slot: np.int32) -> Cache:
    return jax.tree.map(lambda rows, one: jax.lax.dynamic_update_slice_in_dim(rows, one, slot, 0), cache, row)


@dataclasses.dataclass
class _Sequence:
    """One row of the cache. `token`, its latest, stands at `position` and is not yet in the cache."""

    started: StartedOutput
    token: int
    position: int
    last_position: int
    lookup: PromptLookup | None

    def draft(self, count: int) -> list[int]:
        return self.lookup.draft(min(count, self.last_position - self.position - 1)) if self.lookup else []

    def advance(self, tokens: list[int]) -> None:
        self.token, self.position = tokens[-1], self.position + len(tokens)
        if self.lookup:
            self.lookup.extend(tokens)


class Decoder:
    """Runs a model for a pool. Row `i` of the cache belongs to slot `i`."""

    def __init__(self, model: Model, pool: RequestPool, *, length: int, num_drafts: int) -> None:
        self._model, self._pool = model, pool
        self._length, self._num_drafts = length, num_drafts
        self._cache = model.init_cache(len(pool.active), length)
        self._sequences: dict[int, _Sequence] = {}

    @property
    def running(self) -> list[StartedOutput]:
        """The outputs that hold a slot."""
        return [self._sequences[slot].started for slot in np.flatnonzero(self._pool.active).tolist()]

    def fill(self, prefill: Callable[[StartedOutput], Cache]) -> None:
        """Starts the waiting outputs. `prefill` gives a one-row cache of all their tokens but the last."""
        for started in self._pool.fill():
            assert started.slot is not None
            ids = started.token_ids
            self._cache = _insert(self._cache, prefill(started), np.int32(started.slot))
            last_position = min(len(ids) + (started.params.max_tokens or 0), self._length) - 1
            lookup = PromptLookup(ids) if self._num_drafts else None
            self._sequences[started.slot] = _Sequence(started, ids[-1], len(ids) - 1, last_position, lookup)

    def step(self) -> list[RequestOutput]:
        """Decodes once, and returns what there is to send."""
        active = self._pool.active
        sequences = {slot: sequence for slot, sequence in self._sequences.items() if active[slot]}
        drafts = [sequences[slot].draft(self._num_drafts) if on else [] for slot, on in enumerate(active)]
        width = self._num_drafts if any(drafts) else 0
        tokens, positions = np.full((2, len(active), 1 + width), PAD, np.int32)
        for slot, sequence in sequences.items():
            read = [sequence.token, *drafts[slot]]
            tokens[slot, : len(read)] = read
            positions[slot, : len(read)] = range(sequence.position, sequence.position + len(read))
        logits, self._cache = _forward(self._model, self._cache, tokens.clip(0), positions)
        pending = self._pool.step(logits, drafts=padded(drafts, width) if width else None)
        results = self._pool.collect(pending)
        drawn = np.asarray(pending.tokens).reshape(len(active), -1).tolist()
        for slot, sequence in sequences.items():
            sequence.advance([token for token in drawn[slot] if token != PAD])
        return results


def final_length(stream: RequestStream, prompt_length: int, config: SamplerConfig) -> int:
    """The most tokens that a request's prompt and one output can have together."""
    max_tokens = stream.params.max_tokens
    return (
        config.max_model_len if max_tokens is None else min(prompt_length + max_tokens, config.max_model_len)
    )
