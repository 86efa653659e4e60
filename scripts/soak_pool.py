"""Runs a request pool under random traffic, and fails if memory grows or anything compiles. Linux only.

From the repository's root: `python -m scripts.soak_pool [STEPS]`. The default is a million steps.
"""

import sys

from scripts.soak_slots import resident_megabytes
from tests.pool.engine import Engine, new_pool
from tests.serving import traffic

ALLOWED_GROWTH_MEGABYTES = 8


def main(steps: int) -> None:
    engine, sizes = Engine(new_pool(), seed=1), []
    with traffic.compilations() as compiled:
        for step in range(1, steps + 1):
            engine.turn()
            engine.done.clear()
            if step % max(steps // 10, 1) == 0:
                sizes.append(resident_megabytes())
                print(f"step {step}: {sizes[-1]:.1f} MiB, {len(compiled)} compilations", flush=True)
        engine.drain()
    print(dict(engine.events))
    assert not compiled, compiled
    # The first steps fill bounded caches, so only the second half counts.
    assert sizes[-1] - sizes[len(sizes) // 2] < ALLOWED_GROWTH_MEGABYTES, sizes


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
