"""The checks of an implementation: ways to run a case, none of which may change its tokens."""

import dataclasses
import functools
import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import resources
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxsample as js
from jaxsample._core.errors import shorten
from jaxsample._kernels.depth import BLOCK, depth_below, mass, scale_of
from jaxsample._kernels.noise import BlockNoise
from jaxsample._params.config import Implementation
from jaxsample._self_test.cases import Case, all_cases, made_up_logits, reports_case

REPORTS = "sample, float32, filter orders, logprobs and statistics"
THREADS = 8  # Compiling takes most of the time, and runs in parallel.
_TOLERANCE = 1e-4  # For logprobs and statistics, which are ordinary floats.


class Check(NamedTuple):
    """What was checked, and what was wrong with it, if anything."""

    name: str
    fault: str | None


def check_all(implementation: Implementation, names: Sequence[str] | None, num_seeds: int) -> Iterator[Check]:
    """Holds the named cases, or all, to their golden tokens, and with other values to the reference."""
    yield Check("bits of the arithmetic", attempt(lambda: difference(checksums(), golden()["arithmetic"])))
    frozen = {name: case for name, case in all_cases().items() if names is None or name in names}
    seeded = {seed: all_cases(seed) | {REPORTS: reports_case(seed)} for seed in range(1, num_seeds + 1)}

    def start(run: Callable[[Case], Any], case: Case) -> Future[Any]:
        return pool.submit(run, case.on(implementation))

    def fault(compare: Callable[[Any, Any], str | None], run: Future[Any], expected: Any) -> str | None:
        return attempt(lambda: compare(run.result(), expected))

    with ThreadPoolExecutor(THREADS) as pool:
        plain = {name: start(Case.tokens, case) for name, case in frozen.items()}
        heads = {name: start(behind_a_head, case) for name, case in frozen.items() if "bfloat16" in name}
        for way, runs in {"golden": plain, "golden, closed over and behind a head": heads}.items():
            for name, run in runs.items():
                yield Check(f"{way}: {name}", fault(difference, run, golden()[name]))
        for name in [name for name in seeded[1] if names is None or name in names]:
            started = {seed: start(Case.result, cases[name]) for seed, cases in seeded.items()}
            expected = {seed: cases[name].result(js.reference) for seed, cases in seeded.items()}
            faults = {seed: fault(result_difference, run, expected[seed]) for seed, run in started.items()}
            first = next((f"with seed {seed}, {found}" for seed, found in faults.items() if found), None)
            yield Check(f"against the reference: {name}", first)


def attempt(check: Callable[..., str | None], *arguments: object) -> str | None:
    """A check's fault, or its exception as one. A kernel that has never met this chip may not compile."""
    try:
        return check(*arguments)
    except Exception as error:
        return f"{type(error).__name__}: {shorten(str(error))}"


@functools.cache
def golden() -> dict[str, list[int]]:
    """Each golden case's tokens, and under "arithmetic" the `checksums`."""
    return json.loads(resources.files(__package__).joinpath("golden.json").read_bytes())


def head_for(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two bfloat16 matrices whose product is a little off each logit, until it is rounded to bfloat16."""
    logits = np.maximum(logits.astype(np.float32), -(2.0**100))  # A product would make NaN of -inf.
    nudges = logits * (np.arange(logits.shape[1]) % 3 - 1) / 1024
    hidden, weights = np.tile(np.eye(len(logits)), 2), np.concatenate([logits, nudges])
    return hidden.astype(jnp.bfloat16), weights.astype(jnp.bfloat16)


def behind_a_head(case: Case) -> jax.Array:
    """The tokens from one program that has the parameters as constants, and makes the logits by a product."""
    return jax.jit(lambda x, w: dataclasses.replace(case, logits=x @ w).tokens())(*head_for(case.logits))


def checksums() -> list[int]:
    """CRC-32 of the bits of scores, masses and penalised logits. Tokens alone seldom show a last bit."""

    @jax.jit
    def compute(logits: jax.Array, key: jax.Array) -> Any:
        ids = jnp.arange(len(logits), dtype=jnp.int32)
        seen = js.Tokens(ids // 3, jnp.int32(len(ids)))
        logits = js.processors.RepetitionPenalty(1.3)(seen, seen, logits)
        logits = js.processors.FrequencyPenalty(0.7)(seen, seen, logits)
        depth = depth_below(logits.max(), logits, scale_of(jnp.float32(0.7)))
        high, low = mass(depth)
        return depth + BlockNoise(key).log2(ids // BLOCK, ids % BLOCK), high, low, logits

    arrays = compute(made_up_logits(0, 2, 2**16)[1], np.array([1, 2], np.uint32))
    return [zlib.crc32(np.asarray(array).tobytes()) for array in arrays]


def difference(actual: Any, expected: Any) -> str | None:
    """Says where two lists of numbers differ, if they do."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    rows = np.flatnonzero(actual != expected)
    if not len(rows):
        return None
    return (
        f"{len(rows)} of {len(actual)} differ; number {rows[0]} is {actual[rows[0]]}, not {expected[rows[0]]}"
    )


def result_difference(actual: js.Result, expected: js.Result) -> str | None:
    """Says where two results differ, if they do. Their integers must be equal, and their floats close."""
    for (path, own), other in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        own, other = np.ravel(own), np.ravel(other)
        if own.dtype.kind == "f":
            own = np.where(np.isclose(own, other, _TOLERANCE, _TOLERANCE), other, own)
        if fault := difference(own, other):
            return f"in {jax.tree_util.keystr(path, simple=True, separator='.')}, {fault}"
    return None
