"""The model's side of the decode loop: the tokens that it reads next, and their drafts."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jaxsample._core.tokens import PAD
from jaxsample._generation.cached import CachedModel, read_next
from jaxsample._generation.drafter import model_drafts
from jaxsample._generation.lookup import PromptLookup
from jaxsample._generation.model import Cache, Model
from jaxsample._generation.prefill import padded
from jaxsample._params.config import SamplerConfig
from jaxsample._pool.output import StartedOutput
from jaxsample._pool.pending import PendingStep
from jaxsample._pool.pool import RequestPool
from jaxsample._streams.outputs import RequestOutput
from jaxsample._streams.stream import RequestStream


@dataclasses.dataclass
class _Sequence:
    """One row of the cache. `token`, its latest, stands at `position` and is not yet in the cache."""

    started: StartedOutput
    token: int
    position: int
    last_position: int
    lookup: PromptLookup | None

    def advance(self, tokens: list[int]) -> None:
        if tokens:
            self.token, self.position = tokens[-1], self.position + len(tokens)
        if self.lookup:
            self.lookup.extend(tokens)


class Decoder:
    """Runs a model for a pool. `models` are that model and then, if there is one, its drafter."""

    def __init__(
        self, models: Sequence[Model], pool: RequestPool, *, length: int, num_drafts: int, num_steps: int
    ) -> None:
        self._pool, self._length, self._num_drafts, self._num_steps = pool, length, num_drafts, num_steps
        rows = len(pool.active)
        self._models = [CachedModel(model, rows, length, reads_drafts=num_drafts > 0) for model in models]
        self._target, self._drafter = self._models[0], self._models[1] if len(models) > 1 else None
        self._sequences: dict[int, _Sequence] = {}

    @property
    def running(self) -> list[StartedOutput]:
        """The outputs that hold a slot."""
        return [self._sequences[slot].started for slot in np.flatnonzero(self._pool.active).tolist()]

    def fill(self, prefill: Callable[[StartedOutput], Sequence[Cache]]) -> None:
        """Starts the waiting outputs. `prefill` gives each model's cache of all their tokens but the last."""
        for started in self._pool.fill():
            assert started.slot is not None
            ids = started.token_ids
            for model, row in zip(self._models, prefill(started), strict=True):
                model.insert(row, started.slot)
            last_position = min(len(ids) + (started.params.max_tokens or 0), self._length) - 1
            lookup = PromptLookup(ids) if self._num_drafts and not self._drafter else None
            self._sequences[started.slot] = _Sequence(started, ids[-1], len(ids) - 1, last_position, lookup)

    def step(self) -> list[RequestOutput]:
        """Decodes once, and returns what there is to send."""
        active = self._pool.active
        self._sequences = {slot: sequence for slot, sequence in self._sequences.items() if active[slot]}
        latest, positions = np.full((2, len(active)), PAD, np.int32)
        for slot, sequence in self._sequences.items():
            latest[slot], positions[slot] = sequence.token, sequence.position
        if self._num_steps == 1:
            return self._verify(latest, positions, self._drafts(latest, positions))
        forward, carry = jax.tree_util.Partial(read_next, self._target.model), (self._target.cache, positions)
        pending, (self._target.cache, _) = self._pool.decode(forward, carry, latest.clip(0), self._num_steps)
        return self._collect(pending)[0]

    def _drafts(self, latest: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """int32 `[B, num_drafts]`, or `[B, 0]` if no row has any."""
        width, counts = self._num_drafts, np.zeros_like(latest)
        # JAX would shift a slice that overhangs the cache, so no row drafts while one is near its end.
        if not width or positions.max() + width >= self._length:
            return np.zeros((len(latest), 0), np.int32)
        for slot, sequence in self._sequences.items():
            counts[slot] = min(width, sequence.last_position - sequence.position - 1)
        if self._drafter:
            drafts = model_drafts(self._drafter, self._pool.state, latest, positions, counts, width)
        else:
            found = {
                slot: own.lookup.draft(counts[slot]) for slot, own in self._sequences.items() if own.lookup
            }
            drafts = padded([found.get(slot, []) for slot in range(len(latest))], width)
        return drafts if (drafts != PAD).any() else drafts[:, :0]

    def _verify(self, latest: np.ndarray, first: np.ndarray, drafts: np.ndarray) -> list[RequestOutput]:
        """Reads the latest tokens, which stand at `first`, and any drafts. The caches keep those accepted."""
        tokens, has_drafts = np.column_stack([latest, drafts]), drafts.shape[1] > 0
        places = np.arange(tokens.shape[1], dtype=np.int32)
        positions = np.where(tokens == PAD, PAD, first[:, None] + places)
        saved = self._target.save() if has_drafts else {}
        logits = self._target.read(tokens, positions)
        results, counts = self._collect(self._pool.step(logits, drafts=drafts if has_drafts else None))
        accepted = np.where(places < counts[:, None], positions, PAD)
        if saved and (accepted != positions).any():
            self._target.restore(saved)
            self._target.read(tokens, accepted)
        if self._drafter:
            self._drafter.read(tokens, accepted)
        return results

    def _collect(self, pending: PendingStep) -> tuple[list[RequestOutput], np.ndarray]:
        """What there is to send, and how many tokens each row has moved on by."""
        results = self._pool.collect(pending)
        drawn = np.asarray(pending.tokens).reshape(len(pending.tokens), -1)
        for slot, sequence in self._sequences.items():
            sequence.advance([token for token in drawn[slot].tolist() if token != PAD])
        return results, (drawn != PAD).sum(1)


def final_length(stream: RequestStream, prompt_length: int, config: SamplerConfig) -> int:
    """The most tokens that a request's prompt and one output can have together."""
    max_tokens = stream.params.max_tokens
    return (
        config.max_model_len if max_tokens is None else min(prompt_length + max_tokens, config.max_model_len)
    )
