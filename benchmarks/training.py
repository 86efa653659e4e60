"""Times the statistics of a draw and the gradient of `log_prob_from_hidden`, each against its target."""

import argparse
import os
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxsample as js
from benchmarks.logits import real_rows, resize
from benchmarks.timing import Clock, Contestant, interleave, jitted

VOCAB_SIZE, DRAWN_ROWS, SCORED_TOKENS, NUM_KEPT = 131072, 64, 8192, 64
MEGABYTE = 1e6


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    add = parser.add_argument
    add("--only", choices=["draws", "gradients"], help="default: both")
    add("--depth", type=int, default=128, help="the size of a hidden state; default: %(default)s")
    add("--plain-tokens", type=int, default=1024, help="how many plain JAX scores; default: %(default)s")
    add("--dtype", choices=["float32", "bfloat16"], default="float32", help="default: %(default)s")
    add("--cache", type=Path, default=Path.home() / ".cache/jaxsample/benchmarks", help="for the logits")
    return parser.parse_args()


def print_target(label: str, value: float, relation: str, limit: float) -> None:
    is_met = value <= limit if relation == "at most" else value >= limit
    print(f"{'met' if is_met else 'MISSED':6} {label}: {value:.3g} ({relation} {limit})")


def measure(contestants: dict[str, Contestant], clock: Clock) -> None:
    for contestant in contestants.values():
        contestant.take_turn(1)
    interleave(list(contestants.values()), [], clock)
    for name, contestant in contestants.items():
        memory = (contestant.temp_bytes or 0) / MEGABYTE
        print(f"  {name:52}{contestant.seconds * 1e3:10.2f} ms{memory:9.1f} MB", flush=True)


def time_draws(options: argparse.Namespace) -> None:
    rows = resize(real_rows(options.cache), VOCAB_SIZE)
    buffers = [jnp.asarray(part, options.dtype) for part in np.split(rows, len(rows) // DRAWN_ROWS)]

    def drawing(function: Callable[..., Any], settings: dict[str, float], **static: Any) -> Contestant:
        def draw(logits: jax.Array, key: jax.Array, settings: dict[str, jax.Array]) -> js.Result:
            return function(key, logits, **settings, **static)

        return jitted(draw, buffers, jax.random.key(0), settings, graph=False)

    both, nucleus = {"top_k": NUM_KEPT, "top_p": 0.95}, {"top_p": 0.95}
    floor = jitted(lambda logits: logits.max(-1), buffers, graph=False)
    with_ids = drawing(js.draw, both, stats=True, max_kept=NUM_KEPT)
    without_ids = drawing(js.draw, nucleus, stats=True)
    print(f"\nDraws from a real model's logits, {options.dtype}[{DRAWN_ROWS}, {VOCAB_SIZE}]")
    contestants = {
        "logits.max(-1)": floor,
        "top_k=64, top_p=0.95": drawing(js.draw, both),
        "top_k=64, top_p=0.95, with statistics and kept ids": with_ids,
        "top_p=0.95": drawing(js.draw, nucleus),
        "top_p=0.95, with statistics": without_ids,
        "draw_distinct, k=8": drawing(js.draw_distinct, {}, k=8),
    }
    measure(contestants, Clock(rounds=9, turn_seconds=0.05, budget_seconds=0, graph=False))
    print_target("statistics with top_k and top_p, over max", with_ids.seconds / floor.seconds, "at most", 3)
    print_target("statistics with top_p alone, over max", without_ids.seconds / floor.seconds, "at most", 5)


def plain_log_prob(hidden: jax.Array, head: jax.Array, tokens: jax.Array) -> jax.Array:
    logits = jnp.matmul(hidden, head, preferred_element_type=jnp.float32)
    return jnp.take_along_axis(logits, tokens[:, None], axis=1)[:, 0] - jax.nn.logsumexp(logits, axis=1)


def time_gradients(options: argparse.Namespace) -> None:
    rng, few = np.random.default_rng(0), options.plain_tokens
    head = jnp.asarray(rng.normal(0, options.depth**-0.5, (options.depth, VOCAB_SIZE)), options.dtype)

    def gradient(score: Callable[..., jax.Array], count: int, kept: bool = False) -> Contestant:
        def loss(hidden: jax.Array, head: jax.Array, ids: jax.Array) -> jax.Array:
            return score(hidden, head, ids[:, 0], **({"kept_ids": ids} if kept else {})).mean()

        hidden = jnp.asarray(rng.normal(size=(count, options.depth)), options.dtype)
        ids = np.int32([rng.choice(VOCAB_SIZE, NUM_KEPT, replace=False) for _ in range(count)])
        return jitted(jax.grad(loss, (0, 1)), [hidden], head, ids, graph=False)

    plain, ours_few = gradient(plain_log_prob, few), gradient(js.log_prob_from_hidden, few)
    ours, kept = (gradient(js.log_prob_from_hidden, SCORED_TOKENS, kept) for kept in (False, True))
    print(f"\nGradients for the hidden states and a head of {options.dtype}[{options.depth}, {VOCAB_SIZE}]")
    contestants = {
        f"{few} tokens, plain JAX": plain,
        f"{few} tokens, log_prob_from_hidden": ours_few,
        f"{SCORED_TOKENS} tokens, log_prob_from_hidden": ours,
        f"{SCORED_TOKENS} tokens, log_prob_from_hidden, {NUM_KEPT} kept ids": kept,
    }
    measure(contestants, Clock(rounds=3, turn_seconds=0.05, budget_seconds=0, graph=False))
    share = max(ours.temp_bytes or 0, kept.temp_bytes or 0) / (SCORED_TOKENS * VOCAB_SIZE * 4)
    print_target("temporary memory, over the float32 logits' bytes", share, "at most", 0.1)
    print_target("time, over plain JAX's", ours_few.seconds / plain.seconds, "at most", 1.5)
    print_target("speed-up from kept ids", ours.seconds / kept.seconds, "at least", 20)


def main() -> None:
    options = parse_options()
    print(
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} {platform.machine()} cores, jax {jax.__version__}."
    )
    print("Each line has the time of one call, and its temporary memory.")
    if options.only != "gradients":
        time_draws(options)
    if options.only != "draws":
        time_gradients(options)


if __name__ == "__main__":
    main()
