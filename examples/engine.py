"""A decode loop for any `js.Model`. The pool does the bookkeeping, and this keeps the model's cache."""

import functools
import logging
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jaxsample as js

CHUNK = 64  # Prompt tokens that the model reads at a time.
ATTEMPTS = 3  # After this many failed turns in a row, the running requests end with an error.


@functools.partial(jax.jit, donate_argnames="cache")
def forward(model: js.Model, cache: Any, tokens: Any, positions: Any) -> tuple[jax.Array, Any]:
    logits, cache = model(cache, tokens, positions)
    return logits.reshape(-1, logits.shape[-1]), cache


@functools.partial(jax.jit, donate_argnames="cache")
def insert(cache: Any, row: Any, slot: int) -> Any:
    return jax.tree.map(lambda rows, one: rows.at[slot].set(one[0]), cache, row)


class Engine:
    """Row `i` of the cache belongs to slot `i` of the pool."""

    def __init__(self, model: js.Model, config: js.SamplerConfig, num_slots: int, key: jax.Array) -> None:
        self.model, self.config = model, config
        self.pool = js.RequestPool(config, num_slots, tokenizer=model.tokenizer, key=key)
        self.cache = model.init_cache(num_slots, config.max_model_len)
        # What each slot reads next, and where.
        self.tokens, self.positions = np.zeros((2, num_slots), np.int32)
        self.started: list[js.StartedOutput] = []  # By the latest `fill`.

    def run(self) -> Iterator[js.RequestOutput | None]:
        """Takes turns until no request is left. After one that fails, all outputs go on where they were."""
        failures = 0
        while self.pool.num_unfinished:
            try:
                yield from self.turn()
                failures = 0
            except Exception:
                logging.exception("A turn has failed.")
                self.pool.recover()
                self.cache = self.model.init_cache(len(self.tokens), self.config.max_model_len)
                if (failures := failures + 1) >= ATTEMPTS:
                    for started in self.started:
                        yield self.pool.abort(started.request_id, error="the model has failed")

    def turn(self) -> Iterator[js.RequestOutput | None]:
        """Starts the waiting outputs and decodes one token in every slot. Yields what there is to send."""
        self.started = self.pool.fill()
        for started in self.started:
            ids, row = started.token_ids, self.model.init_cache(1, self.config.max_model_len)
            for start in range(0, max(len(ids) - 1, 1), CHUNK):  # The last token is left for the next step.
                count = min(len(ids) - 1 - start, CHUNK)
                tokens, next_ids, positions = np.full((3, CHUNK), -1, np.int32)
                tokens[:count], next_ids[:count] = ids[start:][:count], ids[start + 1 :][:count]
                positions[:count] = range(start, start + count)
                logits, row = forward(self.model, row, tokens[None], positions[None])
                if started.score_from is not None:
                    wanted = slice(max(started.score_from - start, 0), count)
                    yield self.score(started.request_id, logits, next_ids, wanted)
            if started.slot is not None:
                self.cache = insert(self.cache, row, started.slot)
                self.tokens[started.slot], self.positions[started.slot] = ids[-1], len(ids) - 1
        if self.pool.active.any():
            positions = np.where(self.pool.active, self.positions, -1)
            logits, self.cache = forward(self.model, self.cache, self.tokens[:, None], positions[:, None])
            pending = self.pool.step(logits)
            yield from self.pool.collect(pending)
            self.tokens, self.positions = np.array(pending.tokens), positions + 1

    def score(
        self, name: str, logits: jax.Array, next_ids: np.ndarray, rows: slice
    ) -> js.RequestOutput | None:
        scored = js.score_prompt(logits, next_ids, self.config, num_logprobs=self.config.max_logprobs)
        scored = jax.tree.map(lambda leaf: np.asarray(leaf)[rows], scored)
        if scored.status.any():
            return self.pool.abort(name, error=js.Status(scored.status.max()).name)
        return self.pool.push_prompt_scores(name, scored.logprobs)
