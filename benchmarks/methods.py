"""Times the decoding methods beside llama.cpp and transformers, and how two of them grow with the history."""

import argparse
import dataclasses
import itertools
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxsample as js
from benchmarks.bench import Bench
from benchmarks.cases import Case
from benchmarks.logits import real_rows
from benchmarks.peers import METHOD_PEERS, load_peers
from benchmarks.timing import Clock, Contestant, MethodPeer, interleave

ROWS, VOCAB_SIZE = 64, 131072
HISTORY = 1024  # Tokens in each prompt, and in each output so far.
CHECKED_ROWS = 4

HISTORY_METHODS: dict[str, dict[str, Any]] = {
    "n-gram": {"no_repeat_ngram_size": 3},
    "DRY": {"dry_multiplier": 0.8, "dry_sequence_breaker_ids": []},
}
METHODS = HISTORY_METHODS | {
    "top-n-sigma": {"top_n_sigma": 1.0},
    "dynamic temperature": {"dynatemp_range": 0.5},
    "typical": {"typical_p": 0.9},
    "epsilon": {"epsilon_cutoff": 3e-4},
    "eta": {"eta_cutoff": 3e-4},
    "top-a": {"top_a": 0.2},
    "XTC": {"xtc_probability": 1.0},  # Every row pays, and the kept set depends on no coin.
    "mirostat": {"mirostat": 2},
}

GROWTH_ROWS, GROWTH_VOCAB_SIZE = 16, 1024  # So few logits that the search is most of the time.
SHORT, LONG = 2048, 16384
GROWTH_LEEWAY = 1.25  # For noise, and for a long history that outgrows a cache.


class MethodBench(Bench):
    """Gives the peers the histories too, and holds their tokens to the kept set of the reference."""

    peers: Mapping[str, MethodPeer]

    def enter_peers(self, case: Case, names: Collection[str]) -> tuple[dict[str, Contestant], list[str]]:
        histories = np.concatenate([case.prompts, case.outputs], axis=1)
        arguments, _ = case.arguments(CHECKED_ROWS)
        kept = js.reference.process(np.asarray(case.buffers[0])[:CHECKED_ROWS], *arguments) > -np.inf
        rivals, wrong = {}, []
        for name in names:
            if contestant := self.peers[name](case.params[0], case.buffers, self.clock.graph, histories):
                tokens = contestant.take_turn(1).tolist()[:CHECKED_ROWS]
                if kept[np.arange(CHECKED_ROWS), tokens].all():
                    rivals[name] = contestant
                else:
                    wrong.append(name)
        return rivals, wrong


def against_peers(bench: MethodBench, names: Collection[str]) -> None:
    """Each method with `top_k=50` must be twice as fast as its fastest peer, and alone no slower."""
    buffers = bench.buffers(ROWS, VOCAB_SIZE)
    for name, (top_k, lead) in itertools.product(names, [(50, 2), (0, 1)]):
        label = f"{name}, top_k={top_k}" if top_k else f"{name} alone"
        case = Case([METHODS[name] | {"top_k": top_k}], buffers, HISTORY if name in HISTORY_METHODS else 0)
        (line,) = bench.measure({label: case}, bench.peers)
        bench.at_least(f"{label}: lead", line.lead(bench.peers), lead)


def search(request: dict[str, Any], ids: np.ndarray, config: js.SamplerConfig) -> Contestant:
    """A greedy request after the histories `ids` `[B, n]`, checked against the reference on one row."""
    params = js.SamplingParams(temperature=0, **request)
    logits = np.random.default_rng(0).gumbel(size=(len(ids), config.vocab_size)).astype(np.float32)
    histories = map(js.Tokens.from_lists, np.split(ids, 2, axis=1))
    arguments = jax.device_put((logits, js.compile_params([params] * len(ids), config), *histories))
    contestant = Contestant(lambda _: js.sample(*arguments), 1)
    expected = js.reference.sample(*jax.tree.map(lambda leaf: np.asarray(leaf)[:1], arguments))
    result = contestant.take_turn(1)
    np.testing.assert_array_equal((result.tokens[0], result.status[0]), (expected.tokens[0], js.Status.OK))
    return contestant


def growth(bench: Bench, implementation: Any) -> list[dict[str, Any]]:
    """The time for each token of the history must not rise with its length."""
    config = js.SamplerConfig(vocab_size=GROWTH_VOCAB_SIZE, implementation=implementation)
    text = np.random.default_rng(0).zipf(1.2, (GROWTH_ROWS, LONG)) % GROWTH_VOCAB_SIZE
    histories = {"text": text, "one long loop": np.tile(text[:, :16], LONG // 16)}
    requests = HISTORY_METHODS | {"n-gram of 1000": {"no_repeat_ngram_size": 1000}}
    print(f"\n{f'{GROWTH_ROWS} rows (times in ms)':42} {SHORT:9} {LONG:9}")
    lines = []
    for (name, request), (kind, ids) in itertools.product(requests.items(), histories.items()):
        pair = [search(request, ids[:, :length], config) for length in (SHORT, LONG)]
        interleave(pair, [], bench.clock)
        short, long = (contestant.seconds for contestant in pair)
        label = f"{name} on {kind}, {implementation or 'default'}"
        print(f"{label:42} {short * 1e3:9.3g} {long * 1e3:9.3g}", flush=True)
        bench.at_most(
            f"{label}: growth over {LONG // SHORT} times the history",
            long / short,
            GROWTH_LEEWAY * LONG / SHORT,
        )
        lines.append({"label": label, "seconds": {SHORT: short, LONG: long}})
    return lines


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.methods", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=[*METHODS, "growth"], default=[*METHODS, "growth"], help="default: all")
    add("--peers", nargs="*", choices=METHOD_PEERS, default=list(METHOD_PEERS), help="default: all")
    add("--rounds", type=int, default=5, help="turns for each contestant; default: 5")
    add(
        "--cache", type=Path, default=Path.home() / ".cache/jaxsample/benchmarks", help="for logits and peers"
    )
    add("--out", type=Path, default=Path("build/benchmarks"), help="the folder for the JSON")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    peers, skipped = load_peers(options.peers, options.cache, METHOD_PEERS)
    for name, reason in skipped.items():
        print(f"Skipped {name}: {reason}")
    print(f"Logits [{ROWS}, {VOCAB_SIZE}]. A peer has a dash if it lacks the method.")
    bench = MethodBench(real_rows(options.cache), peers)
    bench.start("methods", Clock(options.rounds, turn_seconds=0.05, budget_seconds=0.5, graph=False))
    against_peers(bench, [name for name in METHODS if name in options.only])
    grown = [*growth(bench, None), *growth(bench, "xla")] if "growth" in options.only else []
    bench.print_targets()

    report = {
        "device": jax.devices()[0].device_kind,
        "skipped": skipped,
        "lines": [dataclasses.asdict(line) for line in bench.lines],
        "growth": grown,
        "targets": [dataclasses.asdict(target) for target in bench.targets],
    }
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "methods.json").write_text(json.dumps(report, indent=1))
    print(f"\nThe JSON is in {options.out}.")


if __name__ == "__main__":
    main()
