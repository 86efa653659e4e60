"""Times jaxsample beside one read of the logits and beside other samplers. Writes a table, plots and JSON."""

import argparse
import dataclasses
import json
import os
import platform
import shutil
from pathlib import Path

import jax
import numpy as np

from benchmarks.bench import Bench
from benchmarks.logits import nucleus_sizes, real_rows
from benchmarks.peers import PEERS, load_peers
from benchmarks.plot import plot
from benchmarks.suites import LINES, SUITES, VOCAB_SIZE
from benchmarks.timing import Clock


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--suites", nargs="+", choices=[*SUITES, "all"], default=["main"], help="default: main")
    add(
        "--only",
        nargs="+",
        choices=LINES,
        metavar="LINE",
        help="time only some of: %(choices)s",
    )
    add("--peers", nargs="+", choices=PEERS, default=list(PEERS), help="default: all")
    add("--no-peers", dest="peers", action="store_const", const=[])
    add("--batches", nargs="+", type=int, default=[1, 8, 64, 256], help="for the shapes suite")
    add("--vocabs", nargs="+", type=int, default=[32000, 131072, 151936, 262144], help="for the shapes suite")
    dtypes = ["float32", "bfloat16"]
    add("--dtypes", nargs="+", choices=dtypes, default=dtypes, help="for the shapes suite")
    add("--rounds", type=int, help="turns for each contestant; default: 9, and 3 in the shapes suite")
    add("--graph", action="store_true", help="join calls in one program or CUDA graph, to hide dispatch")
    add(
        "--cache", type=Path, default=Path.home() / ".cache/jaxsample/benchmarks", help="for logits and peers"
    )
    add(
        "--export",
        type=Path,
        metavar="FOLDER",
        help="write a 26 MB cache for an offline GPU machine, and stop",
    )
    add("--out", type=Path, default=Path("build/benchmarks"), help="the folder for the plots and the JSON")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    jax.config.update("jax_enable_compilation_cache", False)  # Compile times are among the figures.
    rows = real_rows(options.cache)
    peers, skipped = load_peers(options.peers, options.cache)
    for name, reason in skipped.items():
        print(f"Skipped {name}: {reason}")
    if options.export:
        shutil.copytree(options.cache / "sources", options.export / "sources", dirs_exist_ok=True)
        np.save(options.export / "logits.npy", rows[:128])
        return

    device = jax.devices()[0].device_kind
    machine = f"{device}, {os.cpu_count()} {platform.machine()} cores, jax {jax.__version__}"
    bench = Bench(rows, peers)
    median, high = np.percentile(nucleus_sizes(bench.resized(VOCAB_SIZE)), [50, 90]).tolist()
    print(
        f"{machine}. The 0.95 nucleus: {median:.0f} tokens at the median, {high:.0f} at the 90th percentile."
    )
    print("A peer has a dash if it lacks the feature, or if it was slow and far behind at a smaller shape.")
    options.out.mkdir(parents=True, exist_ok=True)
    for suite in SUITES if "all" in options.suites else options.suites:
        rounds, turn_seconds, budget_seconds = (3, 0.02, 0.2) if suite == "shapes" else (9, 0.05, 1.0)
        bench.start(suite, Clock(options.rounds or rounds, turn_seconds, budget_seconds, options.graph))
        SUITES[suite](bench, options)
        bench.print_targets()
        report = {
            "machine": machine,
            "clock": dataclasses.asdict(bench.clock),
            "nucleus": {"median": median, "90th percentile": high},
            "skipped": skipped,
            "lines": [dataclasses.asdict(line) for line in bench.lines],
            "targets": [dataclasses.asdict(target) for target in bench.targets],
        }
        (options.out / f"{suite}.json").write_text(json.dumps(report, indent=1))
        if bench.lines:
            plot(bench.lines, f"{suite}: {machine}", options.out / f"{suite}.png")
    print(f"\nThe plots and the JSON are in {options.out}.")


if __name__ == "__main__":
    main()
