"""One request's step: from its logits to its token and logprobs."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxsample._draw.draw import Logprobs
from jaxsample._draw.status import Status
from jaxsample._params.errors import ParameterError
from jaxsample._processors.grammar_mask import GrammarMask
from jaxsample._sampler.batch import Batch
from jaxsample._tokens import PAD
from jaxsample.reference import _noise
from jaxsample.reference._arithmetic import Floats, floats, log2
from jaxsample.reference._history import History, last_start
from jaxsample.reference._noise import Noise
from jaxsample.reference._race import Settings, only, order, status_of
from jaxsample.reference._transforms import named_transforms, transformed

Watch = Callable[[str, Floats], object]

STAGES = (
    "allowed_token_ids",
    "logit_bias",
    "min_tokens",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
    "bad_words",
    "logits_processors",
    "thinking_token_budget",
)


@dataclasses.dataclass(frozen=True)
class Request:
    """One row of a batch, with NumPy leaves, and what the call brings for it."""

    batch: Batch
    history: History
    grammar_mask: np.ndarray | None
    uniform: float | None

    @property
    def settings(self) -> Settings:
        given = {name: floats(value).item() for name, value in self.batch._settings().items()}
        return Settings(**given | {"top_k": int(given.get("top_k", 0))})

    def feature(self, field: str) -> Any:
        """What the request asks of a feature, or None."""
        column = self.batch._features.get(field)
        return column.data if column is not None and column.used else None

    def rows(self, logits: Floats, watch: Watch = lambda *_: None) -> tuple[Status, Floats, Floats]:
        """The status, the row after the masks, and the row after all transforms.

        `watch(name, row)` sees the row after each mask and transform that the request uses.
        """
        status, raw = self._status_on_arrival(logits), logits.copy()
        if masked := self.batch.config.masked_token_ids:
            raw[list(masked)] = -np.inf
            watch("masked_token_ids", raw)
        if self.grammar_mask is not None:
            raw = transformed(GrammarMask(self.grammar_mask), raw, self.history)
            watch("grammar_mask", raw)
        if status != Status.OK:
            return status, raw, raw
        row = raw
        for field in STAGES:
            for name, transform in named_transforms(field, self.feature(field)):
                row = transformed(transform, row, self.history)
                watch(name, row)
        return status_of(row), raw, row

    def _status_on_arrival(self, logits: Floats) -> Status:
        if not self.batch.active:
            return Status.INACTIVE
        if not (self.settings.is_valid and self.history.is_valid and 0 <= (self.uniform or 0) <= 1):
            return Status.INVALID_SETTINGS
        if self.batch._streams is None and not self.settings.is_greedy:
            return Status.INVALID_SETTINGS
        if self.grammar_mask is None and self.feature("structured_outputs") is not None:
            return Status.MISSING_MASK
        return Status.OK if (logits < np.inf).all() else Status.INVALID_LOGITS

    def token(self, row: Floats) -> int:
        """The token of a healthy row."""
        if (trace := self.feature("trace_decode_token_ids")) is not None:
            ids = trace.ids[trace.ids != PAD]
            if self.history.position < len(ids):
                return int(ids[self.history.position])
        if self.settings.is_greedy:
            return int(row.argmax())
        if self.uniform is None:
            return self.settings.race(row, self.noise())
        if self.feature("watermarking") is not None:
            raise ParameterError("uniforms", ..., "cannot carry a watermark. Leave out one of the two.")
        return self.settings.invert(row, self.uniform)

    def noise(self) -> Noise:
        return self.watermark_noise() or self._ordinary_noise()

    def _ordinary_noise(self) -> Noise:
        assert self.batch._streams is not None
        (low, high), is_seeded, sample_index = (x.tolist() for x in self.batch._streams)
        position = self.history.position
        if self.batch.config.noise == "vllm":
            seed = (low + (high << 32) + sample_index) % 2**64
            return _noise.vllm_noise(seed, len(self.history.prompt) + position - 1)
        return _noise.block_noise(_noise.step_key((low, high), is_seeded, sample_index, position))

    def watermark_noise(self) -> Noise | None:
        config = self.batch.config.watermark
        if config is None or self.feature("watermarking") is None:
            return None
        output, width = self.history.output, config.context_width
        if len(output) < width:
            return None
        context = output[-width:]
        if config.deduplicate_contexts != "none":
            ids = self.history.prompt + output if config.deduplicate_contexts == "all" else output
            reach = config.deduplicate_contexts_max_history or len(ids)
            if last_start(ids[-reach - width : -1], context) >= 0:
                return None
        choice = 0
        if config.algorithm == "dual_key_gumbel":
            shares = floats([1 - config.alpha, config.alpha])
            depths = np.where(shares > 0, -log2(shares), np.inf)
            choice = int(np.argmin(depths + log2(self._ordinary_noise()(np.arange(2)))))
        return _noise.watermark_noise(_noise.key_of(np.asarray(self.batch._secret)[choice]), context)

    def cut(self, row: Floats) -> Floats:
        """A healthy row, with -inf where a token is not kept."""
        return only(row, self.settings.kept(row))

    def scaled(self, row: Floats) -> np.ndarray:
        """A row over the temperature, in float64."""
        return row.astype(np.float64) / (1 if self.settings.is_greedy else self.settings.temperature)

    def logprobs(self, status: Status, raw: Floats, row: Floats, token: int) -> Logprobs | None:
        """The chosen token's column, and then those that the request asks for."""
        features = self.batch._features
        widths = [features["logprobs"].data.width] if "logprobs" in features else []
        widths += [len(features["logprob_token_ids"].data.ids)] if "logprob_token_ids" in features else []
        if not widths:
            return None
        size = 1 + max(widths)
        columns: Any = (
            np.full(size, PAD, np.int32),
            np.full(size, -np.inf, np.float32),
            np.zeros(size, np.int32),
        )
        top, listed = self.feature("logprobs"), self.feature("logprob_token_ids")
        if status != Status.OK or (top is None and listed is None):
            return Logprobs(*columns)

        mode = self.batch.config.logprobs_mode
        row = raw if mode.startswith("raw") else self.cut(row)
        values = row.astype(np.float64) if mode.startswith("raw") else self.scaled(row)
        if mode.endswith("logprobs"):
            values -= values.max()
            values -= np.log(np.exp(values).sum())
        ranked = order(row)
        others = (
            ranked[row[ranked] > -np.inf][: top.count] if listed is None else listed.ids[listed.ids != PAD]
        )
        ids = np.append(token, others)
        for column, filled in zip(
            columns, (ids, floats(values[ids]), np.argsort(ranked)[ids] + 1), strict=True
        ):
            column[: len(ids)] = filled
        return Logprobs(*columns)
