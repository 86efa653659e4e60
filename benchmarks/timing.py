"""Interleaved timing."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

import jaxsample as js

MAX_CALLS = 128  # In one turn.
GRAPH_CALLS = 8  # In one graph.
LONG_CALL_SECONDS = 1
FAR_BEHIND = 3  # Times the fastest peer.


@dataclasses.dataclass(frozen=True)
class Clock:
    """How to time.

    Attributes:
        rounds: Turns for each contestant. Its time is the median of its turns.
        turn_seconds: The length that a turn aims at.
        budget_seconds: A peer that has used this much time gets no more turns.
        graph: Whether to join several calls in one program or CUDA graph, to hide the cost of dispatch.
    """

    rounds: int
    turn_seconds: float
    budget_seconds: float
    graph: bool


@dataclasses.dataclass
class Contestant:
    """Something to time.

    Attributes:
        call: `call(i)` starts the work on buffer `i`, and returns the result.
        buffers: The number of buffers that `call` rotates through.
        wait: Waits for a result.
        reset: Runs before each turn, untimed.
        joined: The number of draws that one call makes. Its result is that of the first.
        turns: The seconds that one draw took, in each turn so far.
    """

    call: Callable[[int], Any]
    buffers: int
    wait: Callable[[Any], Any] = jax.block_until_ready
    reset: Callable[[], None] = lambda: None
    joined: int = 1
    compile_seconds: float | None = None
    temp_bytes: int | None = None
    turns: list[float] = dataclasses.field(default_factory=list)

    @property
    def seconds(self) -> float:
        return statistics.median(self.turns)

    def take_turn(self, calls: int) -> Any:
        """Times `calls` calls, and returns the last result. An accelerator is awaited only at the end."""
        self.reset()
        on_cpu = jax.default_backend() == "cpu"
        start = time.perf_counter()
        for i in range(calls):
            result = self.call(i % self.buffers)
            if on_cpu or i == calls - 1:
                self.wait(result)
        self.turns.append((time.perf_counter() - start) / calls / self.joined)
        return result


Peer = Callable[[js.SamplingParams, Sequence[jax.Array], bool], Contestant | None]
"""`peer(params, buffers, graph)` is a contestant that draws `[B]` tokens, or None if it lacks a feature."""


class MethodPeer(Protocol):
    """A `Peer` that also takes each row's prompt and output, as `histories` `[B, n]`."""

    def __call__(
        self,
        params: js.SamplingParams,
        buffers: Sequence[jax.Array],
        graph: bool,
        histories: np.ndarray | None = None,
        /,
    ) -> Contestant | None: ...


def jitted(
    function: Callable[..., Any], buffers: Sequence[jax.Array], *args: Any, graph: bool, state: Any = None
) -> Contestant:
    """Compiles `function(logits, *args)`, or `function(state, logits, *args)` with the state donated."""

    def chain(state: Any, group: Sequence[jax.Array], args: Any) -> tuple[Any, list[Any]]:
        results: list[Any] = []
        for logits in group:
            if results:  # The barrier stops the calls from overlapping or sharing work.
                results, logits, args = jax.lax.optimization_barrier((results, logits, args))
            state, result = (
                (None, function(logits, *args)) if state is None else function(state, logits, *args)
            )
            results.append(result)
        return state, results

    groups = [list(buffers[:GRAPH_CALLS])] if graph else [[logits] for logits in buffers]
    args = jax.device_put(args)
    start = time.perf_counter()
    program = jax.jit(chain, donate_argnums=0).lower(state, groups[0], args).compile()
    compile_seconds = time.perf_counter() - start
    current = None

    def reset() -> None:
        nonlocal current
        current = jax.block_until_ready(jax.tree.map(jnp.copy, state))

    def call(i: int) -> Any:
        nonlocal current
        current, results = program(current, groups[i], args)
        return results[0]

    contestant = Contestant(call, len(groups), reset=reset, joined=len(groups[0]))
    if not graph:
        contestant.compile_seconds = compile_seconds
        contestant.temp_bytes = program.memory_analysis().temp_size_in_bytes
    return contestant


def interleave(own: Sequence[Contestant], peers: Sequence[Contestant], clock: Clock) -> None:
    """Gives the contestants turns, in rounds. Each has already made one call, whose result was checked."""
    spent = [0.0] * len(peers)

    def turn(contestant: Contestant, first: bool, whole_rotation: bool) -> float:
        call_seconds = contestant.seconds * contestant.joined
        if first:
            if call_seconds > LONG_CALL_SECONDS and not whole_rotation:
                return call_seconds  # So long a call is not worth repeating to warm it up.
            contestant.turns.clear()
        calls = max(1, min(int(clock.turn_seconds / call_seconds), MAX_CALLS // contestant.joined))
        if whole_rotation or calls > contestant.buffers:
            calls = max(calls // contestant.buffers, 1) * contestant.buffers
        contestant.take_turn(calls)
        return calls * contestant.joined * contestant.turns[-1]

    for index in range(clock.rounds):
        for contestant in own:  # Our time depends on the rows, so each turn sees them all.
            turn(contestant, index == 0, whole_rotation=True)
        for i, peer in enumerate(peers):
            far_behind = index > 1 and min(peer.turns) > FAR_BEHIND * min(other.seconds for other in peers)
            if spent[i] < clock.budget_seconds and not far_behind:
                spent[i] += turn(peer, index == 0, whole_rotation=False)
                time.sleep(0.01)  # A peer's idle threads spin for a while, which would slow the next one.
