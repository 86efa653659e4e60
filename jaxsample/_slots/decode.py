"""Several steps of a model and the sampler in one program."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsample._core.branching import select
from jaxsample._core.loops import max_over_devices, repeat
from jaxsample._core.result import Logprobs, Result, Stats
from jaxsample._core.status import Status
from jaxsample._core.tokens import PAD

S = TypeVar("S")
C = TypeVar("C")

Forward = Callable[[C, jax.Array, jax.Array], tuple[C, jax.Array]]
"""`forward(carry, tokens, is_running)`: from int32 and bool `[B]`, the new carry and logits `[B, V]`."""

Step = Callable[[S, jax.Array, jax.Array], tuple[S, Result]]
"""`step(state, logits, is_running)`: the sampler's new state, and a result that has `finished`."""


class _Loop(NamedTuple):
    num_taken: jax.Array
    state: Any
    carry: Any
    latest: jax.Array
    is_running: jax.Array
    so_far: Result


def decode_loop(
    step: Step[S],
    state: S,
    forward: Forward[C],
    carry: C,
    tokens: jax.Array,
    is_running: jax.Array,
    num_steps: int,
) -> tuple[S, C, Result]:
    """Takes up to `num_steps` steps, and fewer if every row has finished or failed before that.

    `tokens` are the first step's inputs. `step` must give a row that is not running a status other than `OK`.

    Returns:
        The last state and carry, and the result of all steps. Its tokens, logprobs and statistics are padded,
        `[B, num_steps, ...]`. Its `status` is that of a row's last step, and `INACTIVE` if it never ran.
    """

    def take_step(now: _Loop) -> tuple[S, C, Result]:
        carry, logits = forward(now.carry, now.latest, now.is_running)
        state, result = step(now.state, logits, now.is_running)
        return state, carry, result

    def body(now: _Loop) -> _Loop:
        state, carry, new = take_step(now)
        has_token, old = new.status == 0, now.so_far
        tokens, logprobs, stats = jax.tree.map(
            lambda record, one: lax.dynamic_update_index_in_dim(record, one, now.num_taken, axis=1),
            (old.tokens, old.logprobs, old.stats),
            (jnp.where(has_token, new.tokens, PAD), new.logprobs, new.stats),
        )
        status, finished = select(now.is_running, (new.status, new.finished), (old.status, old.finished))
        so_far = Result(tokens, status, logprobs, finished, stats)
        return _Loop(now.num_taken + 1, state, carry, new.tokens, has_token & ~jnp.asarray(finished), so_far)

    status = jnp.where(is_running, np.int32(Status.OK), np.int32(Status.INACTIVE))
    loop = _Loop(jnp.int32(0), state, carry, tokens, is_running, Result(tokens, status))
    like = jax.eval_shape(lambda: take_step(loop)[2])
    empty = jax.tree.map(
        lambda one: jnp.zeros((len(tokens), num_steps, *one.shape[1:]), one.dtype),
        (like.tokens, like.logprobs, like.stats),
    )
    blank = Result(empty[0], status, empty[1], jnp.zeros_like(is_running), empty[2])
    loop = loop._replace(so_far=padded_outside(jnp.zeros((len(tokens), num_steps), bool), blank))
    if num_steps:
        loop = repeat(
            lambda now: (now.num_taken < num_steps) & max_over_devices(now.is_running.any()), body, loop
        )
    return loop.state, loop.carry, loop.so_far


def padded_outside(is_token: jax.Array, result: Result) -> Result:
    """A result whose tokens, logprobs and statistics are padding wherever `is_token` `[B, n]` is False."""
    logprobs = result.logprobs and select(is_token, result.logprobs, Logprobs(PAD, -np.inf, 0))  # type: ignore[arg-type]
    stats = result.stats and padded_stats(is_token, result.stats)
    return result.replace(tokens=jnp.where(is_token, result.tokens, PAD), logprobs=logprobs, stats=stats)  # type: ignore[attr-defined]


def padded_stats(is_token: jax.Array, stats: Stats) -> Stats:
    """Statistics with 0, or -1 for ids, wherever `is_token` is False."""
    zeros = jax.tree.map(lambda _: 0, stats)
    return select(is_token, stats, zeros if stats.kept_ids is None else zeros.replace(kept_ids=PAD))
