"""One request's step: from its logits to its token and logprobs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxsample._core.errors import ParameterError
from jaxsample._core.processor_state import ProcessorState
from jaxsample._core.result import Logprobs, Result
from jaxsample._core.status import Status
from jaxsample._core.tokens import PAD, Tokens
from jaxsample.processors import GrammarMask
from jaxsample.reference import _noise
from jaxsample.reference._arithmetic import Floats, floats, log2
from jaxsample.reference._asked import Asked
from jaxsample.reference._filters import Filters, log_softmax, only, order, stats_of, status_of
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
    """What a request asks for, and what the call brings for it."""

    asked: Asked
    history: History
    grammar_mask: np.ndarray | None
    uniform: float | None
    given_state: ProcessorState | None = None

    def result(self, logits: Floats) -> Result:
        """The whole step, from a row of logits without padding."""
        status, raw, row = self.rows(logits)
        token, config = self.token(row) if status == Status.OK else None, self.asked.config
        arrays: Any = np.int32(token or 0), np.int32(status)
        return Result(
            tokens=arrays[0],
            status=arrays[1],
            logprobs=self.logprobs(raw, row, token),
            stats=stats_of(self.filters, logits, row, token, config.max_kept) if config.stats else None,
            processor_state=self.state_after(token, row),
        )

    @functools.cached_property
    def user_list(self) -> UserList | None:
        """The row's own processors, with their states as far as this step has got."""
        if (packed := self.asked.in_batch.get(_USER_LIST)) is None:
            return None
        return UserList.of(packed, self.history, self._resumed(_USER_LIST))

    @property
    def mu(self) -> Floats:
        """The state of the `mirostat` field, in a batch that has it."""
        resumed = self._resumed(_MIROSTAT)
        return first_mu(self.asked.in_batch[_MIROSTAT]) if resumed is None else floats(resumed)

    def _resumed(self, field: str) -> Any:
        """A field's part of the state that the caller passed, unless the row starts afresh."""
        return self.given_state.values.get(field) if self.given_state and self.history.position > 0 else None

    def state_after(self, token: int | None, row: Floats) -> ProcessorState | None:
        """The processors' state after a token. A failed row has no token, and keeps its state."""
        values: dict[str, Any] = {_MIROSTAT: self.mu} if _MIROSTAT in self.asked.in_batch else {}
        user_list = self.user_list if self.user_list and self.user_list.packed.has_state else None
        if user_list is None and not values:
            return None
        position: Any = np.int32(0 if token is None else self.history.position + 1)
        if token is None:
            if user_list:
                values[_USER_LIST] = UserList.of(user_list.packed, self.history, None).states
            return self.given_state or ProcessorState(position, values)
        surprise = self.filters.surprise(row, token)
        if (mirostat := self.stage(_MIROSTAT)) is not None:
            values[_MIROSTAT] = next_mu(self.mu, surprise, mirostat.tau, mirostat.eta)
        if user_list:
            ids, logprobs = self.filters.logprobs(row)
            user_list.update(token, logprobs[ids == token].max(initial=-np.inf), surprise)
            values[_USER_LIST] = user_list.states
        return ProcessorState(position, values)

    @functools.cached_property
    def filters(self) -> Filters:
        asked, given = self.asked, dict[str, Any]()
        if self.uniform is not None and _XTC in asked.in_batch:
            rule = "cannot serve xtc_probability, whose coin needs a key. Leave out one of the two."
            raise ParameterError("uniforms", ..., rule)
        for field in METHODS:
            if (method := self.stage(field)) is not None:
                given |= method_settings(method, self._step_key() if field == _XTC else None)
        if self.stage(_MIROSTAT) is not None:
            given["mirostat_mu"] = self.mu.item()
        usual = asked.temperature, asked.min_p, asked.top_k, asked.top_p
        return Filters(*usual, **given, xtc_spared_ids=asked.end_ids, order=asked.filter_order)

    def stage(self, field: str) -> Any:
        """What the request asks of a stage, or None."""
        return self.asked.processors.get(field)

    def rows(self, logits: Floats, watch: Watch = lambda *_: None) -> tuple[Status, Floats, Floats]:
        """The status, the row after the masks, and the row after all processors.

        `watch(name, row)` sees the row after each mask and processor that the request uses.
        """
        status, raw = self._status_on_arrival(logits), logits.copy()
        if masked := self.asked.config.masked_token_ids:
            raw[list(masked)] = -np.inf
            watch("masked_token_ids", raw)
        if self.grammar_mask is not None:
            raw = transformed(GrammarMask(self.grammar_mask), raw, self.history)
            watch("grammar_mask", raw)
        if status != Status.OK:
            return status, raw, raw
        row = raw
        for field in STAGES:
            if (processor := self.stage(field)) is None:
                continue
            if field == _USER_LIST and self.user_list:
                for name, new in self.user_list.run(row, self._step_key() if processor.takes_key else None):
                    watch(name, row := new)
            else:
                watch(field, row := transformed(processor, row, self._history_for(field)))
        return status_of(row), raw, row

    def _history_for(self, field: str) -> History:
        """Under `penalty_last_n`, the three penalties take the window for the output, and see no prompt."""
        last_n = self.asked.penalty_last_n
        if last_n is None or field not in ("repetition_penalty", "frequency_penalty", "presence_penalty"):
            return self.history
        tokens = self.history.prompt + self.history.output
        tokens = tokens if last_n < 0 else tokens[max(len(tokens) - last_n, 0) :]
        buffers = {"prompt": Tokens.from_lists([[]]), "output": Tokens.from_lists([tokens])}
        return History(dict(buffers), 0, None)

    def _status_on_arrival(self, logits: Floats) -> Status:
        if not self.asked.is_active:
            return Status.INACTIVE
        if not (self.filters.is_valid and self.history.is_valid and 0 <= (self.uniform or 0) <= 1):
            return Status.INVALID_SETTINGS
        if self.asked.seed is None and not self.filters.is_greedy:
            return Status.INVALID_SETTINGS
        if self.grammar_mask is None and self.asked.has_grammar:
            return Status.MISSING_MASK
        if (self.user_list and self.user_list.has_state) or self.stage(_MIROSTAT) is not None:
            saved_at = 0 if self.given_state is None else self.given_state.position
            if self.history.position not in (0, saved_at):
                return Status.INVALID_SETTINGS
        return Status.OK if (logits < np.inf).all() else Status.INVALID_LOGITS

    def token(self, row: Floats) -> int:
        """The token of a healthy row."""
        if (trace := self.asked.trace_decode_token_ids) and self.history.position < len(trace):
            return trace[self.history.position]
        if self.filters.is_greedy:
            return int(row.argmax())
        if self.uniform is None:
            return self.filters.race(row, self.noise())
        if self.asked.watermark_keys:
            raise ParameterError("uniforms", ..., "cannot carry a watermark. Leave out one of the two.")
        return self.filters.invert(row, self.uniform)

    def noise(self) -> Noise:
        return self.watermark_noise() or self._ordinary_noise()

    def _step_key(self) -> _noise.Key:
        assert self.asked.seed is not None
        return _noise.step_key(*self.asked.seed, self.history.position)

    def _ordinary_noise(self) -> Noise:
        if self.asked.config.noise != "vllm":
            return _noise.block_noise(self._step_key())
        assert self.asked.seed is not None
        (low, high), _, sample_index = self.asked.seed
        seed = (low + (high << 32) + sample_index) % 2**64
        return _noise.vllm_noise(seed, len(self.history.prompt) + self.history.position - 1)

    def watermark_noise(self) -> Noise | None:
        config = self.asked.config.watermark
        if config is None or not self.asked.watermark_keys:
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
        return _noise.watermark_noise(self.asked.watermark_keys[choice], context)

    def cut(self, row: Floats) -> Floats:
        """A healthy row, with -inf where a token is not kept."""
        return only(row, self.filters.kept(row))

    def scaled(self, row: Floats) -> np.ndarray:
        """A healthy row, cut and over the temperature, in float64."""
        return self.cut(row).astype(np.float64) / self.filters.last_stage(row).temperature

    def logprobs(self, raw: Floats, row: Floats, token: int | None) -> Logprobs | None:
        """The chosen token's column, and then those that the request asks for. A failed row has no token."""
        size, count, listed = self.asked.num_columns, self.asked.logprobs, self.asked.logprob_token_ids
        if size is None:
            return None
        columns: Any = (
            np.full(size, PAD, np.int32),
            np.full(size, -np.inf, np.float32),
            np.zeros(size, np.int32),
        )
        if token is None or (count is None and not listed):
            return Logprobs(*columns)

        mode = self.asked.config.logprobs_mode
        values = raw if mode.startswith("raw") else self.scaled(row)
        values = log_softmax(values) if mode.endswith("logprobs") else values
        row = raw if mode.startswith("raw") else self.cut(row)
        ranked = order(row)
        ids = np.append(token, listed or ranked[row[ranked] > -np.inf][:count])
        ranks = np.argsort(ranked)[ids] + 1
        for column, filled in zip(columns, (ids, floats(values[ids]), ranks), strict=True):
            column[: len(ids)] = filled
        return Logprobs(*columns)
