"""One request's step: from its logits to its token and logprobs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxsample._draw.processor_state import ProcessorState
from jaxsample._draw.result import Logprobs
from jaxsample._draw.status import Status
from jaxsample._params.errors import ParameterError
from jaxsample._processors.grammar_mask import GrammarMask
from jaxsample._sampler.batch import Batch, columns_of, secret_of, seeds_of, settings_of
from jaxsample._tokens import PAD
from jaxsample.reference import _noise
from jaxsample.reference._arithmetic import Floats, floats, log2
from jaxsample.reference._filters import Filters, only, order, status_of
from jaxsample.reference._history import History, last_start
from jaxsample.reference._methods import next_mu
from jaxsample.reference._noise import Noise
from jaxsample.reference._settings import METHODS, first_mu, method_settings
from jaxsample.reference._transforms import STAGES, transformed
from jaxsample.reference._user_list import UserList

Watch = Callable[[str, Floats], object]

_USER_LIST, _MIROSTAT, _XTC = "logits_processors", "mirostat", "xtc_probability"


@dataclasses.dataclass(frozen=True)
class Request:
    """One row of a batch, with NumPy leaves, and what the call brings for it."""

    batch: Batch
    history: History
    grammar_mask: np.ndarray | None
    uniform: float | None
    given_state: ProcessorState | None = None

    @functools.cached_property
    def user_list(self) -> UserList | None:
        """The row's own processors, with their states as far as this step has got."""
        column = columns_of(self.batch).get(_USER_LIST)
        if column is None:
            return None
        return UserList.of(column.data, self.history, self._resumed(_USER_LIST))

    @property
    def mu(self) -> Floats:
        """The state of the `mirostat` field, in a batch that has it."""
        resumed = self._resumed(_MIROSTAT)
        return first_mu(columns_of(self.batch)[_MIROSTAT].data) if resumed is None else floats(resumed)

    def _resumed(self, field: str) -> Any:
        """A field's part of the state that the caller passed, unless the row starts afresh."""
        return self.given_state.values.get(field) if self.given_state and self.history.position > 0 else None

    def state_after(self, token: int | None, row: Floats) -> ProcessorState | None:
        """The processors' state after a token. A failed row has no token, and keeps its state."""
        values: dict[str, Any] = {_MIROSTAT: self.mu} if _MIROSTAT in columns_of(self.batch) else {}
        user_list = self.user_list if self.user_list and self.user_list.packed.has_state else None
        if user_list is None and not values:
            return None
        position: Any = np.int32(0 if token is None else self.history.position + 1)
        if token is None:
            if user_list:
                values[_USER_LIST] = UserList.of(user_list.packed, self.history, None).states
            return self.given_state or ProcessorState(position, values)
        surprise = self.filters.surprise(row, token)
        if (mirostat := self.feature(_MIROSTAT)) is not None:
            values[_MIROSTAT] = next_mu(self.mu, surprise, mirostat.tau, mirostat.eta)
        if user_list:
            user_list.update(token, self.filters.stats(row, token, None)[0], surprise)
            values[_USER_LIST] = user_list.states
        return ProcessorState(position, values)

    @functools.cached_property
    def filters(self) -> Filters:
        given = {name: floats(value).item() for name, value in settings_of(self.batch).items()}
        if self.uniform is not None and _XTC in columns_of(self.batch):
            rule = "cannot serve xtc_probability, whose coin needs a key. Leave out one of the two."
            raise ParameterError("uniforms", ..., rule)
        for field in METHODS:
            if (method := self.feature(field)) is not None:
                given |= method_settings(method, self._step_key() if field == _XTC else None)
        if self.feature(_MIROSTAT) is not None:
            given["mirostat_mu"] = self.mu.item()
        return Filters(**given | {"top_k": int(given.get("top_k", 0))})

    def feature(self, field: str) -> Any:
        """What the request asks of a feature, or None."""
        column = columns_of(self.batch).get(field)
        return column.data if column is not None and column.used else None

    def rows(self, logits: Floats, watch: Watch = lambda *_: None) -> tuple[Status, Floats, Floats]:
        """The status, the row after the masks, and the row after all processors.

        `watch(name, row)` sees the row after each mask and processor that the request uses.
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
            if (processor := self.feature(field)) is None:
                continue
            if field == _USER_LIST and self.user_list:
                for name, new in self.user_list.run(row, self._step_key() if processor.takes_key else None):
                    watch(name, row := new)
            else:
                watch(field, row := transformed(processor, row, self.history))
        return status_of(row), raw, row

    def _status_on_arrival(self, logits: Floats) -> Status:
        if not self.batch.active:
            return Status.INACTIVE
        if not (self.filters.is_valid and self.history.is_valid and 0 <= (self.uniform or 0) <= 1):
            return Status.INVALID_SETTINGS
        if seeds_of(self.batch) is None and not self.filters.is_greedy:
            return Status.INVALID_SETTINGS
        if not self.filters.fits(self.batch.config.max_kept, len(logits)):
            return Status.INVALID_SETTINGS
        if self.grammar_mask is None and self.feature("structured_outputs") is not None:
            return Status.MISSING_MASK
        if (self.user_list and self.user_list.has_state) or self.feature(_MIROSTAT) is not None:
            saved_at = 0 if self.given_state is None else self.given_state.position
            if self.history.position not in (0, saved_at):
                return Status.INVALID_SETTINGS
        return Status.OK if (logits < np.inf).all() else Status.INVALID_LOGITS

    def token(self, row: Floats) -> int:
        """The token of a healthy row."""
        if (trace := self.feature("trace_decode_token_ids")) is not None:
            ids = trace.ids[trace.ids != PAD]
            if self.history.position < len(ids):
                return int(ids[self.history.position])
        if self.filters.is_greedy:
            return int(row.argmax())
        if self.uniform is None:
            return self.filters.race(row, self.noise())
        if self.feature("watermarking") is not None:
            raise ParameterError("uniforms", ..., "cannot carry a watermark. Leave out one of the two.")
        return self.filters.invert(row, self.uniform)

    def noise(self) -> Noise:
        return self.watermark_noise() or self._ordinary_noise()

    def _seed(self) -> list[Any]:
        """The two words, whether they are a seed, and the sample's index."""
        return [x.tolist() for x in seeds_of(self.batch) or ()]

    def _step_key(self) -> _noise.Key:
        (low, high), is_seeded, sample_index = self._seed()
        return _noise.step_key((low, high), is_seeded, sample_index, self.history.position)

    def _ordinary_noise(self) -> Noise:
        if self.batch.config.noise != "vllm":
            return _noise.block_noise(self._step_key())
        (low, high), _, sample_index = self._seed()
        seed = (low + (high << 32) + sample_index) % 2**64
        return _noise.vllm_noise(seed, len(self.history.prompt) + self.history.position - 1)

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
        return _noise.watermark_noise(_noise.key_of(np.asarray(secret_of(self.batch))[choice]), context)

    def cut(self, row: Floats) -> Floats:
        """A healthy row, with -inf where a token is not kept."""
        return only(row, self.filters.kept(row))

    def scaled(self, row: Floats) -> np.ndarray:
        """A healthy row, cut and over the temperature, in float64."""
        return self.cut(row).astype(np.float64) / self.filters.last_stage(row).temperature

    def logprobs(self, status: Status, raw: Floats, row: Floats, token: int) -> Logprobs | None:
        """The chosen token's column, and then those that the request asks for."""
        features = columns_of(self.batch)
        widths = [features["logprobs"].data.max_count] if "logprobs" in features else []
        widths += [len(features["logprob_token_ids"].data)] if "logprob_token_ids" in features else []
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
        values = raw.astype(np.float64) if mode.startswith("raw") else self.scaled(row)
        row = raw if mode.startswith("raw") else self.cut(row)
        if mode.endswith("logprobs"):
            values -= values.max()
            values -= np.log(np.exp(values).sum())
        ranked = order(row)
        others = ranked[row[ranked] > -np.inf][: top.count] if listed is None else listed[listed != PAD]
        ids = np.append(token, others)
        for column, filled in zip(
            columns, (ids, floats(values[ids]), np.argsort(ranked)[ids] + 1), strict=True
        ):
            column[: len(ids)] = filled
        return Logprobs(*columns)
