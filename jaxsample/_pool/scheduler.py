"""The bookkeeping of a pool: which output waits, which slot it runs in, and what it is sent."""

import bisect
import collections
import contextlib
import operator
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from jaxsample._core.errors import ParameterError
from jaxsample._core.status import Status
from jaxsample._core.tokens import PAD
from jaxsample._params.backend import Backend
from jaxsample._params.config import SamplerConfig
from jaxsample._pool.device import DecodeCall, DeviceSlots
from jaxsample._pool.guard import Changes, Guard
from jaxsample._pool.metrics import PoolMetrics, Totals
from jaxsample._pool.moving import MovedRequest, packed
from jaxsample._pool.output import Entry, Output, StartedOutput
from jaxsample._pool.pending import PendingStep, Transfer
from jaxsample._streams.masks import masks_of
from jaxsample._streams.outputs import RequestOutput
from jaxsample._streams.scores import ScoresRow
from jaxsample._streams.stream import (
    append_tokens,
    fail_all,
    first_unscored,
    forget_prompt_scores,
    lacks_prompt_scores,
)

_by_arrival = operator.attrgetter("number")


class Scheduler:
    """What `RequestPool` does once it has checked its arguments. Its methods of the same names describe it.

    Those that take `Changes` are called through `guard.run`.

    Attributes:
        entries: The unfinished requests, by id. All else can be made again from these.
        running: The output in each slot.
    """

    def __init__(self, config: SamplerConfig, device: DeviceSlots) -> None:
        self.guard, self._config, self._device = Guard(), config, device
        self.entries: dict[str, Entry] = {}
        self.running: list[Output | None] = [None] * len(device.state.finished)
        self._waiting: list[Output] = []  # In order of arrival.
        self._only_scored: list[Entry] = []  # Requests for no tokens, until `fill` has returned them.
        self._awaiting_scores: set[Entry] = set()
        self._uncollected: collections.deque[Transfer] = collections.deque()
        self._num_added = 0
        self._totals, self._mask_seconds = Totals(0, collections.Counter()), 0.0

    @property
    def num_unfinished(self) -> int:
        """It counts those whose last result was lost, so that no loop ends without them."""
        if not self.guard.failed:
            return len(self.entries)
        return len({*self.entries.values()}.union(*(changes.ended for changes in self.guard.failed)))

    def metrics(self) -> PoolMetrics:
        totals = self._totals
        return PoolMetrics(
            waiting=len(self._waiting) + sum(entry.stream.params.n for entry in list(self._only_scored)),
            running=len(self.running) - self.running.count(None),
            uncollected=len(self._uncollected),
            preemptions=totals.preemptions,
            finished=dict(totals.finished),
            mask_seconds=self._mask_seconds,
        )

    def find(self, request_id: str) -> Entry | None:
        try:
            return self.entries.get(request_id)
        except TypeError:
            raise ParameterError("request_id", request_id, "cannot name a request. Use a string.") from None

    def check_unused(self, request_id: str) -> None:
        self.guard.check()
        if self.find(request_id) is not None:
            rule = "is that of an unfinished request. Give each request its own."
            raise ParameterError("request_id", request_id, rule)

    def warm_up(self, changes: Changes, compile_all: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return compile_all(*arguments)
        finally:
            changes.have_begun = self._device.is_lost

    def add(self, changes: Changes, entry: Entry) -> None:
        with self.guard.lock:
            self.check_unused(entry.request_id)
            entry.number = self._num_added
            changes.added = entry
            self._num_added += entry.num_outputs
            self.entries[entry.request_id] = entry
            self._enqueue(entry)

    def fill(self, changes: Changes, limit: int | None) -> list[StartedOutput]:
        if not self._waiting and not self._only_scored:
            return []
        with self.guard.lock:
            self.guard.check()
            changes.have_begun = True
            free = [slot for slot, output in enumerate(self.running) if output is None][:limit]
            placed = list(zip(free, self._next_to_start(), strict=False))
            for slot, output in placed:
                self._take_out(output)
                output.slot, self.running[slot] = slot, output
            started = [self._started(output.entry, output.index, slot) for slot, output in placed]
            started += [self._started(entry, 0, None) for entry in self._only_scored]
            self._only_scored.clear()
        self._device.admit(placed)
        return started

    def step(
        self,
        changes: Changes,
        logits: Any,
        slots: list[int],
        drafts: np.ndarray | None,
        mask: ArrayLike | None,
    ) -> PendingStep:
        outputs, taken, mask = self._rows(slots, drafts, mask)
        try:
            transfer = Transfer(self._device.step(logits, taken, mask, drafts), outputs, drafts)
        finally:
            changes.have_begun = self._device.is_lost
        self._uncollected.append(transfer)
        return transfer.pending

    def decode(self, changes: Changes, call: DecodeCall, slots: list[int]) -> tuple[PendingStep, Any]:
        outputs, taken, mask = self._rows(slots, None, None)
        try:
            result, carry = self._device.decode(call, taken, mask)
        finally:
            changes.have_begun = self._device.is_lost
        self._uncollected.append(Transfer(result, outputs, None))
        return self._uncollected[-1].pending, carry

    def collect(self, changes: Changes, pending: PendingStep) -> list[RequestOutput]:
        if isinstance(pending, PendingStep) and pending._is_discarded:
            return []
        transfer = self._next_transfer(pending)
        rows = zip(transfer.status, transfer.tokens, transfer.scores(), transfer.stats(), strict=False)
        states, results = pending.result.processor_state, []
        with self.guard.lock:
            self.guard.check()
            self._check_prompt_scores(transfer)
            changes.have_begun, changes.totals = True, self._totals
            self._uncollected.popleft()
            for row, (status, tokens, scores, stats) in enumerate(rows):
                output = transfer.outputs[row]
                if output is None or output.completion.finish_reason:
                    continue
                changes.progress.append((output, output.checkpoint()))
                if tokens:
                    if result := append_tokens(output.stream, output.index, tokens, scores, stats):
                        results.append(result)
                    if states is not None:
                        output.state_row = states, row
                if status:
                    if transfer.had_drafts(row):
                        output.takes_drafts = False
                        self._preempt(output)
                    elif result := output.stream.fail(
                        output.cause or Status(status).name, index=output.index
                    ):
                        results.append(result)
                if reason := output.completion.finish_reason:
                    self._totals = self._totals.with_finished(reason, output.cause_of_error(status))
                    self._end(output)
                    if output.stream.finished:
                        self._forget(changes, output.entry)
        return results

    def push_prompt_scores(
        self, changes: Changes, request_id: str, logprobs: ScoresRow | None, candidates: ArrayLike | None
    ) -> RequestOutput | None:
        with self.guard.lock:
            self.guard.check()
            if (entry := self.find(request_id)) is None:
                return None
            stream, result = entry.stream, None
            if lacks_prompt_scores(stream):
                changes.scored = entry
            if stream.finished:
                result = stream.result()
            elif lacks_prompt_scores(stream) or _has_positions(logprobs, candidates):
                result = stream.push_prompt_scores(logprobs, candidates)
            if stream.finished:
                changes.totals = self._totals
                self._totals = self._totals.with_finished("length", "", stream.params.n)
                self._forget(changes, entry)
            elif not lacks_prompt_scores(stream):
                self._awaiting_scores.discard(entry)
            return result

    def abort(self, changes: Changes, request_id: str, error: str | None) -> RequestOutput | None:
        with self.guard.lock:
            self.guard.check()
            if (entry := self.find(request_id)) is None:
                return None
            if not entry.outputs:
                changes.scored = entry
            changes.totals, count = self._totals, len(entry.outputs) or entry.stream.params.n
            self._totals = self._totals.with_finished("abort" if error is None else "error", "caller", count)
            for output in list(entry.outputs.values()):
                changes.progress.append((output, output.checkpoint()))
                self._end(output)
            self._forget(changes, entry)
            result = entry.stream.abort() if error is None else fail_all(entry.stream, error)
            return result or entry.stream.result()

    def preempt(self, changes: Changes, slot: int) -> None:
        with self.guard.lock:
            self.guard.check()
            if (output := self.running[slot]) is None:
                return
            changes.have_begun, changes.totals = True, self._totals
            self._preempt(output)
        output.save_processor_state()

    def detach(self, changes: Changes, request_id: str, tokenizer: "Backend | None") -> MovedRequest | None:
        with self.guard.lock:
            self.guard.check()
            if (entry := self.find(request_id)) is None:
                return None
            changes.have_begun = True
            for output in entry.outputs.values():
                self._take_out(output)
            self._drop_uncollected(set(entry.outputs.values()))
            self._forget(changes, entry)
        return packed(entry, self._device, tokenizer)

    def recover(self) -> None:
        """Each part of this can be done twice, so that it may itself be interrupted and called again."""
        self.guard.failed.append(Changes())
        with contextlib.suppress(RuntimeError):  # A debugger's interrupt can leave this thread with the lock.
            while True:
                self.guard.lock.release()
        with self.guard.lock:
            for changes in reversed(self.guard.failed):
                self._undo(changes)
            for transfer in self._uncollected:
                transfer.pending._is_discarded = True
            self._uncollected.clear()
            self.running = [None] * len(self.running)
            self._waiting, self._only_scored, self._awaiting_scores = [], [], set()
            for entry in self.entries.values():
                entry.scorer = None
                for output in entry.outputs.values():
                    output.restart()
                self._enqueue(entry)
            self._waiting.sort(key=_by_arrival)
            self._device.reset()
            self.guard.failed = []

    def _undo(self, changes: Changes) -> None:
        self._totals = changes.totals or self._totals
        if changes.added:
            self.entries.pop(changes.added.request_id, None)
            self._num_added = changes.added.number
        for entry in changes.ended:
            self.entries[entry.request_id] = entry
        for output, progress in changes.progress:
            output.rewind(progress)
        if changes.scored:
            forget_prompt_scores(changes.scored.stream)

    def _enqueue(self, entry: Entry) -> None:
        if lacks_prompt_scores(entry.stream):
            self._awaiting_scores.add(entry)
        if not entry.outputs:
            self._only_scored.append(entry)
        self._waiting += entry.outputs.values()

    def _next_to_start(self) -> Iterator[Output]:
        """The waiting outputs, oldest first, but for those of a request that may have no more slots."""
        held = collections.Counter(output.entry for output in self.running if output)
        place = 0
        while place < len(self._waiting):
            entry = self._waiting[place].entry
            end = bisect.bisect_left(self._waiting, entry.number + entry.stream.params.n, key=_by_arrival)
            yield from self._waiting[place : min(end, place + entry.max_slots - held[entry])]
            place = end

    def _started(self, entry: Entry, index: int, slot: int | None) -> StartedOutput:
        score_from = None
        if entry.scorer is None and (slot is None or entry in self._awaiting_scores):
            entry.scorer, score_from = index, first_unscored(entry.stream)
        token_ids = [*entry.prompt_ids, *(() if slot is None else entry.outputs[index].token_ids)]
        return StartedOutput(slot, entry.request_id, index, token_ids, entry.stream.params, score_from)

    def _rows(
        self, slots: list[int], drafts: np.ndarray | None, mask: ArrayLike | None
    ) -> tuple[list[Output | None], np.ndarray, ArrayLike | None]:
        """Each row's output and slot, if it takes tokens, and the mask. It pads the drafts not to be used."""
        running = [*self.running, None]  # So that slot -1 has no output.
        outputs = [running[slot] for slot in slots]
        if drafts is not None:
            drafts[[not (output and output.takes_drafts) for output in outputs]] = PAD
        if any(output.completion.grammar for output in outputs if output):
            for row, output in enumerate(outputs):
                if drafts is not None and output and output.entry.max_drafts is not None:
                    drafts[row, output.entry.max_drafts :] = PAD
            for transfer in self._uncollected:
                transfer.foresee()
            outputs = [output if output and not output.has_failed else None for output in outputs]
            mask = self._grammar_mask(outputs, drafts, mask)
        taken = np.array([slot if o else PAD for slot, o in zip(slots, outputs, strict=True)], np.int32)
        return outputs, taken, mask

    def _grammar_mask(
        self, outputs: list[Output | None], drafts: np.ndarray | None, given: ArrayLike | None
    ) -> ArrayLike | None:
        grammars = [o.completion.grammar if o and not o.completion.finish_reason else None for o in outputs]
        if not any(grammars):
            return given
        if given is not None:
            rule = "came with a row that has structured_outputs. Leave all masks to the pool, or none."
            raise ParameterError("grammar_mask", ..., rule)
        start = time.perf_counter()
        masks = masks_of(grammars, self._config, drafts)  # type: ignore[arg-type]
        self._mask_seconds += time.perf_counter() - start
        return masks

    def _next_transfer(self, pending: PendingStep) -> Transfer:
        if self._uncollected and self._uncollected[0].pending is pending:
            return self._uncollected[0]
        if not isinstance(pending, PendingStep):
            rule = "is not a pending step. Pass what pool.step returned."
        elif any(transfer.pending is pending for transfer in self._uncollected):
            rule = (
                "comes after a step that is not yet collected. Collect steps in the order of their start. "
                "If that step is lost, call pool.recover()."
            )
        else:
            rule = "was collected already, or is another pool's. Collect each step once."
        raise ParameterError("pending", ..., rule)

    def _check_prompt_scores(self, transfer: Transfer) -> None:
        if self._awaiting_scores:
            for output in transfer.outputs:
                if output and output.entry in self._awaiting_scores:
                    rule = (
                        "has a token in this step, but still lacks prompt scores. "
                        "Call push_prompt_scores, and then collect the step again. "
                        "In a chunked prefill, keep commit False for all its outputs until then."
                    )
                    raise ParameterError("request_id", output.entry.request_id, rule)

    def _preempt(self, output: Output) -> None:
        self._totals = self._totals._replace(preemptions=self._totals.preemptions + 1)
        self._take_out(output)
        bisect.insort(self._waiting, output, key=_by_arrival)
        if output.entry.scorer == output.index:
            output.entry.scorer = None
        self._drop_uncollected({output})
        output.completion.forget_foreseen()
        output.has_failed = False

    def _drop_uncollected(self, outputs: set[Output]) -> None:
        for transfer in self._uncollected:
            transfer.outputs[:] = [None if each in outputs else each for each in transfer.outputs]

    def _take_out(self, output: Output) -> None:
        """Takes an output out of its slot, or out of the queue."""
        if output.slot is None:
            del self._waiting[bisect.bisect_left(self._waiting, output.number, key=_by_arrival)]
        else:
            self.running[output.slot], output.slot = None, None

    def _end(self, output: Output) -> None:
        self._take_out(output)
        del output.entry.outputs[output.index]

    def _forget(self, changes: Changes, entry: Entry) -> None:
        changes.ended.append(entry)
        del self.entries[entry.request_id]
        self._awaiting_scores.discard(entry)
        if entry in self._only_scored:
            self._only_scored.remove(entry)


def _has_positions(logprobs: ScoresRow | None, candidates: ArrayLike | None) -> bool:
    return any(np.size(x) for x in (getattr(logprobs, "token_ids", None), candidates) if x is not None)
