"""Measures the statistics of a draw, the scores' gradients and importance ratios, against their targets."""

import argparse
import os
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxsample as js
from benchmarks.logits import MODEL, QUESTIONS, real_rows, resize
from benchmarks.timing import Clock, Contestant, interleave, jitted
from jaxsample.demo import load_model
from jaxsample.demo.llama import Llama

VOCAB_SIZE, DRAWN_ROWS, SCORED_TOKENS, NUM_KEPT, NUM_IDS = 131072, 64, 8192, 64, 128
ROLLOUT_TOKENS = 32
MEGABYTE = 1e6
AS_FAST = 1.1  # Two timings of one program can differ by this much.
SCORES = f"scores_from_hidden, {NUM_IDS} ids and the entropy"

Loss = Callable[[jax.Array, "Scored"], jax.Array]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    add("--tokens", type=int, default=SCORED_TOKENS, help="how many are timed; default: %(default)s")
    add("--rounds", type=int, default=3, help="for the gradients; default: %(default)s")
    add("--depth", type=int, default=128, help="the size of a hidden state; default: %(default)s")
    add("--plain-tokens", type=int, default=1024, help="how many have logits; default: %(default)s")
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


class Scored(NamedTuple):
    """What a loss reads, apart from the hidden states or the logits."""

    head: jax.Array
    ids: jax.Array
    stats: js.Stats | None


def plain_loss(hidden: jax.Array, given: Scored) -> jax.Array:
    logits = jnp.matmul(hidden, given.head, preferred_element_type=jnp.float32)
    return (jnp.take_along_axis(logits, given.ids[:, :1], axis=1)[:, 0] - jax.nn.logsumexp(logits, 1)).mean()


def token_loss(hidden: jax.Array, given: Scored) -> jax.Array:
    return js.log_prob_from_hidden(hidden, given.head, given.ids[:, 0], stats=given.stats).mean()


def kept_ids_loss(hidden: jax.Array, given: Scored) -> jax.Array:
    return js.log_prob_from_hidden(hidden, given.head, given.ids[:, 0], kept_ids=given.stats.kept_ids).mean()


def scores_loss(hidden: jax.Array, given: Scored) -> jax.Array:
    scores = js.scores_from_hidden(hidden, given.head, given.ids, stats=given.stats)
    return jnp.exp(scores.logprobs).mean() + scores.entropy.mean()


def gradient_of(loss: Loss) -> Callable[[jax.Array, Scored], tuple[jax.Array, jax.Array]]:
    """For the hidden states and the head."""
    both = jax.grad(lambda hidden, head, given: loss(hidden, given._replace(head=head)), (0, 1))
    return lambda hidden, given: both(hidden, given.head, given)


def scoring_inputs(options: argparse.Namespace, count: int) -> tuple[jax.Array, Scored, Scored, Scored]:
    """Hidden states, and the rest: with no sets, with sets that all fit, and with sets of which half do."""
    rng = np.random.default_rng(0)
    hidden = jnp.asarray(rng.normal(size=(count, options.depth)), options.dtype)
    head = jnp.asarray(rng.normal(0, options.depth**-0.5, (options.depth, VOCAB_SIZE)), options.dtype)
    ids = np.int32([rng.choice(VOCAB_SIZE, NUM_IDS, replace=False) for _ in range(count)])
    zeros, is_odd = np.zeros(count, np.float32), np.arange(count) % 2 == 1
    fitting = js.Stats(zeros, zeros, np.full(count, NUM_KEPT, np.int32), ids[:, :NUM_KEPT], zeros)
    mixed = fitting.replace(
        kept_ids=np.where(is_odd[:, None], -2, fitting.kept_ids), kept_logmass=np.float32(is_odd * -0.05)
    )
    return hidden, *(Scored(head, ids, stats) for stats in (None, fitting, mixed))


def measure_memory(options: argparse.Namespace) -> None:
    """Compiles the programs, and does not run them."""
    hidden, no_sets, _, mixed = scoring_inputs(options, SCORED_TOKENS)
    print(f"\nTemporary memory of a gradient for {SCORED_TOKENS} tokens, over their float32 logits' bytes")
    for name, loss in {"log_prob_from_hidden": token_loss, SCORES: scores_loss}.items():
        for label, given in {name: no_sets, f"{name}, under stats": mixed}.items():
            analysis = jax.jit(gradient_of(loss)).lower(hidden, given).compile().memory_analysis()
            print_target(
                label, analysis.temp_size_in_bytes / (SCORED_TOKENS * VOCAB_SIZE * 4), "at most", 0.1
            )


def time_from_hidden(options: argparse.Namespace) -> None:
    hidden, no_sets, fitting, mixed = scoring_inputs(options, options.tokens)

    def gradient(loss: Loss, given: Scored, count: int = options.tokens) -> Contestant:
        given = given._replace(ids=given.ids[:count])
        return jitted(gradient_of(loss), [hidden[:count]], given, graph=False)

    few = min(options.plain_tokens, options.tokens)
    plain, ours_few = (gradient(loss, no_sets, few) for loss in (plain_loss, token_loss))
    whole, scores = gradient(token_loss, no_sets), gradient(scores_loss, no_sets)
    kept, all_fit = gradient(kept_ids_loss, fitting), gradient(token_loss, fitting)
    half_fit, scores_half_fit = gradient(token_loss, mixed), gradient(scores_loss, mixed)
    head_type = f"{options.dtype}[{options.depth}, {VOCAB_SIZE}]"
    print(f"\nGradients for {options.tokens} tokens and a head of {head_type}")
    contestants = {
        f"plain JAX, {few} tokens": plain,
        f"log_prob_from_hidden, {few} tokens": ours_few,
        "log_prob_from_hidden": whole,
        f"  with {NUM_KEPT} kept ids": kept,
        "  under stats, where all sets fit": all_fit,
        "  under stats, where half of them do": half_fit,
        SCORES: scores,
        "  under stats, where half of the sets fit": scores_half_fit,
    }
    measure(contestants, Clock(rounds=options.rounds, turn_seconds=0.05, budget_seconds=0, graph=False))
    print_target("time, over plain JAX's", ours_few.seconds / plain.seconds, "at most", 1.5)
    print_target(
        "scores_from_hidden, over log_prob_from_hidden", scores.seconds / whole.seconds, "at most", 1.5
    )
    print_target(
        "scores_from_hidden under stats, over no set",
        scores_half_fit.seconds / scores.seconds,
        "at most",
        1.3,
    )
    print_target("under stats, over no set", half_fit.seconds / whole.seconds, "at most", 1.3)
    print_target("where all sets fit, over kept_ids", all_fit.seconds / kept.seconds, "at most", AS_FAST)
    if options.tokens >= SCORED_TOKENS:  # With fewer, most of the time goes to writing the head's gradient.
        print_target("speed-up from kept ids", whole.seconds / kept.seconds, "at least", 20)


def time_from_logits(options: argparse.Namespace) -> None:
    hidden, no_sets, fitting, mixed = scoring_inputs(options, options.plain_tokens)
    buffers = [hidden @ no_sets.head]

    def gradient(**sets: js.Stats | jax.Array | None) -> Contestant:
        def loss(logits: jax.Array, tokens: jax.Array, sets: dict[str, Any]) -> jax.Array:
            return js.log_prob(logits, tokens, **sets).mean()

        return jitted(jax.grad(loss), buffers, no_sets.ids[:, 0], sets, graph=False)

    whole, kept = gradient(), gradient(kept_ids=fitting.stats.kept_ids)
    all_fit, half_fit = gradient(stats=fitting.stats), gradient(stats=mixed.stats)
    print(f"\nGradients for logits of {options.dtype}[{options.plain_tokens}, {VOCAB_SIZE}]")
    contestants = {
        "log_prob": whole,
        f"  with {NUM_KEPT} kept ids": kept,
        "  under stats, where all sets fit": all_fit,
        "  under stats, where half of them do": half_fit,
    }
    measure(contestants, Clock(rounds=options.rounds, turn_seconds=0.05, budget_seconds=0, graph=False))
    print_target("under stats, over no set", half_fit.seconds / whole.seconds, "at most", 1.3)
    print_target("where all sets fit, over kept_ids", all_fit.seconds / kept.seconds, "at most", AS_FAST)


def measure_ratios(options: argparse.Namespace) -> None:
    """Samples from a real model, and scores the tokens again with the same weights, in one pass."""
    model = load_model(MODEL, options.dtype)
    config = model.sampler_config.clone(stats=True, max_kept=NUM_KEPT)
    messages = [[{"role": "user", "content": question}] for question in QUESTIONS[:8]]
    chats = [model.tokenizer.apply_chat_template(own, tokenize=True) for own in messages]
    plain = js.SamplingParams(top_p=0.95)
    with_regex = plain.clone(structured_outputs={"regex": r"[A-Za-z0-9 ,.']{200,}"})
    requests = [(with_regex if row % 2 else plain).clone(seed=row) for row in range(len(chats))]
    batch = js.compile_params(requests, config, tokenizer=model.tokenizer)
    length = max(map(len, chats)) + ROLLOUT_TOKENS
    out = js.rollout(model, js.Tokens.from_lists(chats), batch, ROLLOUT_TOKENS, cache_length=length)
    stats, is_drawn = jax.tree.map(lambda x: x[:, 1:], (out.transcript_stats, out.generated))

    @jax.jit
    def ratios(model: Llama, transcript: js.Tokens, stats: js.Stats) -> jax.Array:
        hidden, tokens = model.hidden_states(transcript)[:, :-1], transcript.ids[:, 1:]
        return jnp.exp(
            js.log_prob_from_hidden(hidden, model.output_head, tokens, stats=stats) - stats.logprob
        )

    found = np.asarray(ratios(model, out.transcript, stats))[is_drawn]
    distances, too_large = abs(found - 1), (stats.num_kept[is_drawn] > NUM_KEPT).mean()
    print(f"\nImportance ratios of {len(found)} tokens from {MODEL} in {options.dtype}, before any update")
    print(f"  Sets that did not fit: {too_large:.0%}")
    print(f"  Least, mean and greatest ratio: {found.min():.6f}, {found.mean():.6f}, {found.max():.6f}")
    print(f"  Median distance from 1: {np.median(distances):.2g}")
    if options.dtype == "float32":
        print_target("greatest distance from 1", distances.max(), "at most", 1e-4)


PARTS = {
    "ratios": measure_ratios,
    "draws": time_draws,
    "memory": measure_memory,
    "hidden": time_from_hidden,
    "logits": time_from_logits,
}


def main() -> None:
    options = parse_options()
    print(
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} {platform.machine()} cores, jax {jax.__version__}."
    )
    print("Each line has the time of one call, and its temporary memory.")
    for name in options.only:
        PARTS[name](options)


if __name__ == "__main__":
    main()
