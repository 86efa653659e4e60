"""`python -m jaxsample --self-test` and `--report`: whether each implementation is right, and how fast.

`plan.py` lists the jobs, which are in `checks.py` and `speed.py`. Each runs in a process of its own, and this
module prints their results as Markdown. It never starts a JAX backend, which would hold the chip.
"""

import functools
import math
import time
from collections.abc import Iterable, Iterator, Sequence

from jaxsample._core.version import __version__
from jaxsample._self_test import machine
from jaxsample._self_test.checks import Check
from jaxsample._self_test.isolation import Crash, isolated
from jaxsample._self_test.plan import PLANS, Job, jobs
from jaxsample._self_test.speed import FLOOR, REQUESTS, Time

_OUR_SHARE = 4  # A job of ours may take as long as so many peers' jobs.
_say = functools.partial(print, flush=True)


def main(size: str = "self-test") -> int:
    """Prints the report for one of `PLANS`. Returns 0 if all checks pass, else 1."""
    plan, start = PLANS[size], time.monotonic()
    _say(f"### jaxsample {__version__}\n\n```text")
    *_, found = isolated(machine.look, plan.seconds)
    if isinstance(found, Crash):
        _say(f"FAILED  JAX found no device: {found.cause}", *found.last_lines, "```", sep="\n")
        return 1
    _say(*found.description, sep="\n")
    deadline = None if plan.seconds is None else start + plan.seconds
    failures, times = run_jobs(list(jobs(plan, found)), deadline)
    _say(f"\nChecks that failed: {failures}." if failures else "\nAll checks passed.")
    if plan.cases is not None:
        _say("This small run left out most checks. For all of them, use --report alone.")
    _say(f"```\n\nMicroseconds for a call on synthetic float32 logits of {plan.workload.vocab_size:,} ids.")
    _say(f"The brackets give each as a multiple of the time of `{FLOOR}`, in the same process.\n")
    _say(*table(times), f"\nAll this took {time.monotonic() - start:.0f} s.", sep="\n")
    return int(failures > 0)


def run_jobs(waiting: Sequence[Job], deadline: float | None) -> tuple[int, dict[str, list[Time]]]:
    """Prints each check as it comes. Gives the number of failures, and each job's times."""
    failures, times = 0, {job.name: list[Time]() for job in waiting}
    for index, job in enumerate(waiting):
        _say(f"\n{job.name}:")
        seconds = None if deadline is None else (deadline - time.monotonic()) * _share(waiting[index:])
        for result in isolated(job.run, seconds):
            if isinstance(result, Time):
                times[job.name].append(result)
            elif isinstance(result, Check):
                name, fault = result
                failures += fault is not None
                _say(f"  FAILED  {name}: {fault}" if fault else f"  ok      {name}")
            else:
                failures += job.is_ours
                _say(f"  {'FAILED' if job.is_ours else 'cut off':8}{result.cause}")
                for line in result.last_lines:
                    _say(f"          {line}")
        _say(f"  calls timed: {len(times[job.name])}")
    return failures, times


def table(times: dict[str, list[Time]]) -> Iterator[str]:
    """The lines of a table with a column for each job, and a dash for what it did not time."""
    cells: dict[tuple[str, int], dict[str, str]] = {}
    for name, own in times.items():
        for each in own:
            multiple = f"{_figure(each.seconds / each.floor_seconds)} x {_figure(each.floor_seconds * 1e6)}"
            row = cells.setdefault((each.request, each.rows), {})
            row[name] = f"{_figure(each.seconds * 1e6)} ({multiple})"
    names = list(times)
    keys = sorted(cells, key=lambda key: (list(REQUESTS).index(key[0]), key[1]))
    rows = [["Request", "Batch", *names]]
    rows += [[key[0], str(key[1]), *(cells[key].get(name, "-") for name in names)] for key in keys]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def line(texts: Iterable[str]) -> str:
        return "| " + " | ".join(text.ljust(width) for text, width in zip(texts, widths, strict=True)) + " |"

    return map(line, [rows[0], ["-" * width for width in widths], *rows[1:]])


def _share(waiting: Sequence[Job]) -> float:
    """The part of the remaining time that the first job may take. One that hangs leaves time for the rest."""
    own, *others = (_OUR_SHARE if job.is_ours else 1 for job in waiting)
    return 2 * own / (2 * own + sum(others))


def _figure(value: float) -> str:
    return f"{value:,.{max(1 - math.floor(math.log10(value)), 0)}f}"
