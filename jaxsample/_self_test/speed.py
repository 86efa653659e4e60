"""The time of a draw, beside that of reading the logits once."""

import functools
import itertools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

import jax
import jax.numpy as jnp

import jaxsample as js
from jaxsample._params.config import Implementation
from jaxsample._self_test.cases import made_up_logits

SHAPE = (64, 131_072)
FLOOR = "logits.max(-1)"

_REQUESTS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 0.8},
    {"top_k": 50, "top_p": 0.9},
    {"top_p": 0.9},
]
_ROUNDS, _CALLS = 5, 10


def times(pool: Executor, implementations: Sequence[Implementation]) -> dict[str, float]:
    """Seconds for a call of the floor, and of `sample` with some requests: the best of some rounds."""
    logits = jnp.asarray(made_up_logits(0, *SHAPE))
    sample, position = jax.jit(js.sample), jnp.int32(0)
    calls: dict[str, Callable[[], Any]] = {FLOOR: functools.partial(jax.jit(lambda x: x.max(-1)), logits)}
    for implementation, fields in itertools.product(implementations, _REQUESTS):
        config = js.SamplerConfig(vocab_size=SHAPE[1], implementation=implementation)
        batch = js.compile_params([js.SamplingParams(seed=row, **fields) for row in range(SHAPE[0])], config)
        name = ", ".join(f"{field}={value}" for field, value in fields.items())
        calls[f"{implementation}: {name}"] = functools.partial(sample, logits, batch, position=position)
    jax.block_until_ready(list(pool.map(lambda call: call(), calls.values())))
    rounds = [[_mean_time(call) for call in calls.values()] for _ in range(_ROUNDS)]
    return dict(zip(calls, map(min, *rounds), strict=True))


def _mean_time(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready([call() for _ in range(_CALLS)])
    return (time.perf_counter() - start) / _CALLS
