"""Finding the lexemes that would make a longest-match lexer miss a sentence of a grammar.

The lexer runs all the lexemes that can come next side by side, and ends one only when none can take the next
character. So it errs where one lexeme could end, a character could begin what follows it, and some lexeme
could take that same character and *overrun*. We search the lexer's states for such places. The search takes a
counted repeat for a loop, and forgets where a rule was used, so it may report too much but never too little.
"""

import bisect
from collections import defaultdict
from collections.abc import Collection

from jaxsample._grammar.budget import Budget
from jaxsample._grammar.ranges import Ranges
from jaxsample._grammar.syntax.gbnf import Node


def reachable(root: Node, leaves: Collection[Node] = ()) -> list[Node]:
    """The nodes under `root`, each once, without looking inside `leaves`."""
    nodes, seen = [root], {root}
    for node in nodes:  # This list grows as we go.
        if node not in leaves:
            for item in node.items:
                if item not in seen:
                    seen.add(item)
                    nodes.append(item)
    return nodes


def find_overruns(root: Node, lexemes: set[Node], budget: Budget) -> set[Node]:
    """The lexemes that may overrun. Those that it leaves out are safe only once these have been split."""
    nodes = reachable(root, lexemes)
    automaton = _Automaton([node for node in nodes if node in lexemes], budget)
    first, follow = _first_and_follow(nodes, automaton, budget)
    starts = {n: automaton.first_positions(follow[n]) for n in nodes if n in lexemes or n.kind == "tokens"}

    overruns: set[Node] = set()
    # A state holds the positions that can take the next character, and the lexemes that could end before it.
    initial = {automaton.first_positions(first[root]), *(starts[n] for n in nodes if n.kind == "tokens")}
    states: list[tuple[frozenset[int], frozenset[Node]]] = [(positions, frozenset()) for positions in initial]
    seen = set(states)
    for positions, ended in states:  # This list grows as we go.
        successors = list(automaton.steps(positions))
        if ended:
            after = frozenset().union(*(starts[lexeme] for lexeme in ended))
            budget.spend(len(after))
            begins = 0
            for position in after:
                begins |= automaton.characters[position]
            overruns.update(automaton.owner[p] for p in positions if automaton.characters[p] & begins)
            successors.append((after, frozenset()))
        for state in successors:
            if state not in seen:
                seen.add(state)
                states.append(state)
    return overruns


class _Automaton:
    """The position automaton of some lexemes: one position for each character or set that they hold."""

    def __init__(self, lexemes: list[Node], budget: Budget) -> None:
        self._budget = budget
        self._ranges: list[Ranges] = []
        self._next: list[set[int]] = []
        self._last: set[int] = set()
        self.owner: list[Node] = []
        self.first: dict[Node, list[int]] = {}
        self.optional: set[Node] = set()
        for lexeme in lexemes:
            optional, self.first[lexeme], last = self._add(lexeme)
            self._last.update(last)
            self.owner += [lexeme] * (len(self._ranges) - len(self.owner))
            if optional:
                self.optional.add(lexeme)

        # Each set of characters becomes a bit mask over the stretches that no set divides.
        sets = set(self._ranges)
        edges = sorted({edge for ranges in sets for low, high in ranges for edge in (low, high + 1)})
        budget.spend(len(edges) * (1 + len(edges) // 10_000))
        masks = {
            ranges: sum(
                (1 << bisect.bisect(edges, high)) - (1 << bisect.bisect_left(edges, low))
                for low, high in ranges
            )
            for ranges in sets
        }
        self.characters = [masks[ranges] for ranges in self._ranges]

    def first_positions(self, lexemes: set[Node]) -> frozenset[int]:
        positions = frozenset(position for lexeme in lexemes for position in self.first[lexeme])
        self._budget.spend(len(positions) // 4)
        return positions

    def steps(self, positions: frozenset[int]) -> list[tuple[frozenset[int], frozenset[Node]]]:
        """The state after each character that some of the positions can take."""
        by_mask = defaultdict(list)
        for position in positions:
            by_mask[self.characters[position]].append(position)
        classes: list[tuple[int, list[int]]] = []  # Disjoint masks, each with the positions that take it.
        for mask, takers in by_mask.items():
            self._budget.spend(len(classes) // 4 + len(takers))
            divided = []
            for other, others in classes:
                if other & mask:
                    divided.append((other & mask, others + takers))
                if other & ~mask:
                    divided.append((other & ~mask, others))
                mask &= ~other
            classes = [*divided, (mask, takers)] if mask else divided
        states = []
        for _, takers in classes:
            self._budget.spend(len(takers) + sum(len(self._next[position]) for position in takers) // 4)
            following = frozenset().union(*(self._next[position] for position in takers))
            states.append((following, frozenset(self.owner[p] for p in takers if p in self._last)))
        return states

    def _add(self, node: Node) -> tuple[bool, list[int], list[int]]:
        """Adds a node's positions. Returns whether it can be empty, and its first and last positions."""
        self._budget.spend(2 + 2 * len(node.text))
        if node.kind == "characters":
            return self._position(node.ranges)
        if node.kind == "text" and not node.items:
            parts = [self._position(((ord(character), ord(character)),)) for character in node.text]
        else:
            parts = [self._add(item) for item in node.items]
        if node.kind == "choice":
            return (
                any(p[0] for p in parts),
                [q for p in parts for q in p[1]],
                [q for p in parts for q in p[2]],
            )
        optional = True
        first: list[int] = []
        last: list[int] = []
        for is_optional, its_first, its_last in parts:
            self._link(last, its_first)
            first = first + its_first if optional else first
            last = last + its_last if is_optional else its_last
            optional &= is_optional
        if node.kind == "repeat":
            if node.most is None or node.most > 1:
                self._link(last, first)
            optional |= node.least == 0
        return optional, first, last

    def _position(self, ranges: Ranges) -> tuple[bool, list[int], list[int]]:
        self._ranges.append(ranges)
        self._next.append(set())
        return False, [len(self._ranges) - 1], [len(self._ranges) - 1]

    def _link(self, last: list[int], first: list[int]) -> None:
        self._budget.spend(len(last) * len(first) // 8)
        for position in last:
            self._next[position].update(first)


def _first_and_follow(
    nodes: list[Node], automaton: _Automaton, budget: Budget
) -> tuple[dict[Node, set[Node]], dict[Node, set[Node]]]:
    """For each node, the lexemes that can begin it, and those that can come straight after it."""
    rules = [node for node in nodes if node not in automaton.first and node.kind != "tokens"]
    optional = set(automaton.optional)
    first = {node: {node} if node in automaton.first else set() for node in nodes}
    follow: dict[Node, set[Node]] = {node: set() for node in nodes}

    def size() -> int:
        return len(optional) + sum(map(len, first.values())) + sum(map(len, follow.values()))

    def extend(target: set[Node], source: set[Node]) -> None:
        budget.spend(1 + len(source) // 16)
        target |= source

    known = -1
    while known != (known := size()):
        for node in reversed(rules):
            can_be_empty = any if node.kind == "choice" else all
            if can_be_empty(item in optional for item in node.items) or (
                node.kind == "repeat" and not node.least
            ):
                optional.add(node)
            for item in node.items:
                extend(first[node], first[item])
                if node.kind != "choice" and item not in optional:
                    break
        for node in rules:
            after = follow[node]
            if node.kind == "repeat" and (node.most is None or node.most > 1):
                after = after | first[node]
            for item in reversed(node.items):
                extend(follow[item], after)
                if node.kind == "sequence":
                    after = after | first[item] if item in optional else first[item]
    return first, follow
