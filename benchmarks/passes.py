"""Counts how often the XLA implementation reads a batch's logits: `python -m benchmarks.passes`.

It runs a GPU's branches of the code on the CPU, with a callback at each place that reads whole rows.
"""

import argparse
import collections
import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxsample as js
from benchmarks.logits import real_rows, resize
from benchmarks.suites import VOCAB_SIZE
from jaxsample._kernels.xla import race, table
from jaxsample._kernels.xla.row import ArrayRow
from tests.platforms import branches_of

STEPS = 8
# Each request has its settings, those of its config, and the most passes over all rows that it may take.
REQUESTS: dict[str, tuple[dict[str, Any], dict[str, Any], int]] = {
    "temperature": ({"temperature": 0.8}, {}, 1),
    "top_k+top_p": ({"top_k": 50, "top_p": 0.9}, {}, 1),
    "top_p": ({"top_p": 0.9}, {}, 2),
    "statistics": ({"top_p": 0.9}, {"stats": True}, 3),
    "processed": ({"top_p": 0.9, "logprobs": 1}, {"logprobs_mode": "processed_logprobs"}, 3),
}


@contextlib.contextmanager
def recording() -> Iterator[dict[str, list[int]]]:
    """How many rows each read took: of the `logits`, and in a `reduction` over rows that have been read."""
    reads = collections.defaultdict[str, list[int]](list)

    def counted(f: Callable[..., Any], kind: str, num_rows: Callable[..., int]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            result, rows = f(*args), num_rows(*args)
            if not rows:
                return result

            def record(values: np.ndarray) -> np.ndarray:  # Under `vmap` it gets a value for each row.
                reads[kind].append(rows * values.size)
                return np.ones(values.shape, bool)

            # The result depends on the callback, so that the one runs exactly when the other is computed.
            first = jax.tree.leaves(result)[0].ravel()[0]
            flag = jax.pure_callback(record, jnp.bool_(True), first, vmap_method="broadcast_all")
            return jax.tree.map(lambda x: jnp.where(flag, x, 0), result)

        return call

    def is_whole(row: ArrayRow, *_: object) -> int:
        return row.tokens.id.size == VOCAB_SIZE

    with contextlib.ExitStack() as stack:
        for owner, name, kind, num_rows in [
            (table, "block_maxima", "logits", lambda logits, _: len(logits)),
            (table, "widen", "logits", lambda _: 1),  # Only `Table.row_of` calls it.
            (ArrayRow, "reduce", "reduction", is_whole),
            (race, "_leader", "reduction", is_whole),
        ]:
            stack.enter_context(mock.patch.object(owner, name, counted(getattr(owner, name), kind, num_rows)))
        yield reads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, default=Path.home() / ".cache/jaxsample/benchmarks")
    rows = resize(real_rows(parser.parse_args().cache), VOCAB_SIZE)
    print("request       rows   passes over all rows   rows copied to groups   reductions over those")
    for name, (settings, options, target) in REQUESTS.items():
        config = js.SamplerConfig(vocab_size=VOCAB_SIZE, implementation="xla", **options)
        for size in (64, 256):
            batch = js.compile_params([js.SamplingParams(seed=i, **settings) for i in range(size)], config)
            with branches_of("cuda"), recording() as reads:
                sample = jax.jit(lambda x, position, batch: js.sample(x, batch, position=position))
                for step in range(STEPS):
                    jax.block_until_ready(sample(np.roll(rows, -step * size, axis=0)[:size], step, batch))
            passes = reads["logits"].count(size) / STEPS
            copied, reduced = (
                sum(n for n in reads[kind] if n < size) / size / STEPS for kind in ("logits", "reduction")
            )
            verdict = "met" if passes <= target else "MISSED"
            print(f"{name:12} {size:5} {passes:10.2f} ({target}: {verdict}) {copied:18.2f} {reduced:22.2f}")


if __name__ == "__main__":
    main()
