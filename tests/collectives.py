"""Reading from a compiled program which collectives it has, and how many bytes they carry."""

import functools
import math
import re

_COLLECTIVE = re.compile(
    r" = (.*?) (all-gather|all-reduce|all-to-all|reduce-scatter|collective-[a-z]+)(?:-done)?\("
)
_ARRAY = re.compile(r"([a-z]+)(\d*)\[([\d,]*)\]")
_CALLED = re.compile(r"(?:body|condition|to_apply|calls|\w+_computations?)=(\{.*?\}|%?[\w.\-]+)")


def names(hlo):
    """The program's collectives, in order. One that stands in a loop or a branch is "nested"."""
    entry = re.search(r"^ENTRY .*?^\}", hlo, re.MULTILINE | re.DOTALL)
    return [
        found[2] if entry.start() < found.start() < entry.end() else "nested"
        for found in _COLLECTIVE.finditer(hlo)
    ]


def carried_bytes(hlo):
    """The size of the results that one device receives, on the costliest path through the branches.

    A loop counts as often as it runs, or once if that depends on the data.
    """
    found = re.findall(r"^(ENTRY )?%?([\w.\-]+) \(.*?\{\n(.*?)^\}", hlo, re.MULTILINE | re.DOTALL)
    bodies = {name: body for _, name, body in found}

    @functools.cache
    def cost(name):
        total = 0
        for line in bodies[name].splitlines():
            if collective := _COLLECTIVE.search(line):
                for _, bits, shape in _ARRAY.findall(collective[1]):
                    total += int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", shape)))
            called = [cost(n) for names in _CALLED.findall(line) for n in re.findall(r"[\w.\-]+", names)]
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
            total += max(called) if " conditional(" in line else sum(called) * int(trips[1] if trips else 1)
        return total

    return cost(next(name for is_entry, name, _ in found if is_entry))
