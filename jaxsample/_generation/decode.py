"""The decode loop's state: slots on the device, the model's cache, and the outputs that fill them."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxsample._draw.result import Result
from jaxsample._draw.status import Status
from jaxsample._generation.lookup import PromptLookup
from jaxsample._generation.model import Cache, Model
from jaxsample._generation.prefill import padded
from jaxsample._params.config import SamplerConfig
from jaxsample._params.sampling import SamplingParams
from jaxsample._pytrees import jit_by_class
from jaxsample._serving.state import admit, init_state, release
from jaxsample._serving.step import step
from jaxsample._text.masks import grammar_mask
from jaxsample._text.outputs import RequestOutput
from jaxsample._text.stream import RequestStream
from jaxsample._tokens import PAD

# The model and the sampler compile apart, so that a change of either's shapes spares the other.
_step = jax.jit(step, donate_argnums=0)


@jit_by_class(donate_argnums=[1])
def _forward(model: Model, cache: Cache, tokens: Any, positions: Any) -> tuple[jax.Array, Cache]:
    logits, cache = model(cache, tokens, positions)
    return logits[:, 0] if tokens.shape[1] == 1 else logits, cache


@jit_by_class(donate_argnums=[0])
def _insert(cache: Cache, row: Cache, slot: Any) -> Cache:
    return jax.tree.map(lambda rows, one: jax.lax.dynamic_update_slice_in_dim(rows, one, slot, 0), cache, row)


@dataclasses.dataclass
class _Output:
    """One running output. `token`, its latest, stands at `position` and is not yet in the cache."""

    stream: RequestStream
    index: int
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
    """Runs up to `num_slots` outputs at a time. Row `i` of the cache belongs to slot `i`."""

    def __init__(
        self,
        model: Model,
        config: SamplerConfig,
        key: jax.Array | None,
        *,
        num_slots: int,
        length: int,
        num_drafts: int,
    ) -> None:
        self._model, self._config = model, config
        self._num_drafts = num_drafts
        # Without a key no request reads one, but a state that has one shares its compiled programs.
        self._state = init_state(config, num_slots, key=jax.random.key(0) if key is None else key)
        self._cache = model.init_cache(num_slots, length)
        self._slots: list[_Output | None] = [None] * num_slots

    @property
    def is_full(self) -> bool:
        return all(self._slots)

    @property
    def is_empty(self) -> bool:
        return not any(self._slots)

    def start(
        self, stream: RequestStream, index: int, params: SamplingParams, ids: Sequence[int], prefilled: Cache
    ) -> None:
        """Gives a free slot to one output, whose one-row request is `params`."""
        slot = self._slots.index(None)
        self._state = admit(self._state, slot, params, ids, tokenizer=self._model.tokenizer)
        self._cache = _insert(self._cache, prefilled, np.int32(slot))
        lookup = PromptLookup(ids) if self._num_drafts else None
        last_position = final_length(stream, len(ids), self._config) - 1
        self._slots[slot] = _Output(stream, index, ids[-1], len(ids) - 1, last_position, lookup)

    def step(self) -> Iterator[tuple[RequestOutput | None, bool]]:
        """Decodes once. For each running output, yields what its stream sends and whether it has ended."""
        drafts = [output.draft(self._num_drafts) if output else [] for output in self._slots]
        result = jax.device_get(self._sample(drafts))
        for slot, output in enumerate(self._slots):
            if output is None:
                continue
            row = jax.tree.map(lambda leaf, slot=slot: leaf[slot], result)
            if row.status == Status.OK:
                sent = output.stream.push(row.tokens, row.logprobs, index=output.index)
                output.advance(row.tokens[row.tokens != PAD].tolist())
            elif drafts[slot]:
                # A failed row commits nothing, so the tokens before the fault are drawn again, one by one.
                sent = output.lookup = None
            else:
                sent = output.stream.fail(Status(row.status).name, index=output.index)
            if has_ended := output.stream.is_finished(output.index):
                self._state, self._slots[slot] = release(self._state, slot), None
            yield sent, has_ended

    def _sample(self, drafts: list[list[int]]) -> Result:
        width = self._num_drafts if any(drafts) else 0
        tokens, positions = np.full((2, len(drafts), 1 + width), PAD, np.int32)
        for slot, (output, draft) in enumerate(zip(self._slots, drafts, strict=True)):
            if output:
                tokens[slot, : 1 + len(draft)] = [output.token, *draft]
                positions[slot, : 1 + len(draft)] = output.position + np.arange(1 + len(draft))
        logits, self._cache = _forward(self._model, self._cache, tokens.clip(0), positions)

        # The model is running meanwhile. A mask is passed even if no row needs it, to share one program.
        given = padded(drafts, width) if width else None
        rows = [(output.stream, output.index) if output else None for output in self._slots]
        mask = grammar_mask(rows, self._config, given)  # type: ignore[arg-type]
        self._state, result = _step(self._state, logits, grammar_mask=mask, drafts=given)
        return result


def final_length(stream: RequestStream, prompt_length: int, config: SamplerConfig) -> int:
    """The most tokens that a request's prompt and one output can have together."""
    return min(prompt_length + (stream.params.max_tokens or config.max_model_len), config.max_model_len)
