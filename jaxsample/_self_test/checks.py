"""Ways to run a case, none of which may change its tokens."""

import dataclasses
import functools
import json
import zlib
from importlib import resources
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxsample as js
from jaxsample._draw.filters import Filters, mass
from jaxsample._draw.noise import BlockNoise
from jaxsample._draw.shard import BLOCK
from jaxsample._self_test.cases import Case, made_up_logits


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
        depth = Filters.of(len(logits), jnp.float32(0.7)).depth(logits, logits.max())
        high, low = mass(depth)
        return depth + BlockNoise(key).log2(ids // BLOCK, ids % BLOCK), high, low, logits

    arrays = compute(made_up_logits(0, 2, 2**16)[1], np.array([1, 2], np.uint32))
    return [zlib.crc32(np.asarray(array).tobytes()) for array in arrays]


def difference(actual: Any, expected: Any) -> str | None:
    """Says where two lists of integers differ, if they do."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    rows = np.flatnonzero(actual != expected)
    if not len(rows):
        return None
    return (
        f"{len(rows)} of {len(actual)} differ; number {rows[0]} is {actual[rows[0]]}, not {expected[rows[0]]}"
    )
