"""Compares the sampler with the NumPy reference on random inputs, for as long as you like.

From the repository's root: `python -m scripts.fuzz [--minutes 10] [--seed 0] [TARGET ...]`.
The tests run the same comparisons on their first few seeds.
"""

import argparse
import itertools
import random
import time

import jax

from jaxsample._kernels import native
from tests.draw import test_native
from tests.fuzzing.programs import PROGRAMS


def check_the_kernel(seed: int) -> None:
    """One call of the C++ at each instruction level, with shapes of its own."""
    size = round(2 ** random.Random(seed).uniform(0, 16))
    make = test_native.random_case_with_methods if seed % 11 < 5 else test_native.random_case
    test_native.check(*make(seed, size))


def main() -> None:
    targets = {name: program.check for name, program in PROGRAMS.items()}
    if native.why_unavailable() is None:
        targets["kernel"] = check_the_kernel
    parser = argparse.ArgumentParser(description="Compares the sampler with the reference on random inputs.")
    parser.add_argument("names", nargs="*", metavar="TARGET", help=f"of {', '.join(targets)}; all by default")
    parser.add_argument("--minutes", type=float, default=10, help="0 tries one seed")
    parser.add_argument("--seed", type=int, default=random.randrange(2**40), help="the first seed")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(targets):
        parser.error(f"There is no target {unknown.pop()}. Choose from {', '.join(targets)}.")

    jax.config.update("jax_num_cpu_devices", 8)
    end = time.monotonic() + 60 * arguments.minutes
    for seed in itertools.count(arguments.seed):
        for name in arguments.names or targets:
            try:
                targets[name](seed)
            except Exception as error:
                error.add_note(f"To repeat it: python -m scripts.fuzz --minutes 0 --seed {seed} {name}")
                raise
        if time.monotonic() > end:
            break
    print(f"No difference with the seeds {arguments.seed} to {seed}.")


if __name__ == "__main__":
    main()
