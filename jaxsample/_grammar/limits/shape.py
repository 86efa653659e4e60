"""Finding, before a grammar runs, what would make its steps slow in ways that llguidance does not count.

- Where a grammar leaves no choice, llguidance works out all the text ahead, and encodes it again in each step
  to find the usual token. So a grammar with very long such text gets the option `no_forcing`, and the model
  may then spell it in any tokens.
- The parser keeps a *row* of items for each terminal that it reads. A row costs the square of its items, and
  llguidance checks their number only afterwards.
- In an ambiguous grammar, a row costs the cube.
"""

import dataclasses
import heapq
import itertools
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from jaxsample._grammar.limits.outline import Symbol, json_of, read_outline, text_of
from jaxsample._grammar.limits.unions import measure_unions

MAX_FORCED_BYTES = 4096
_FORCED_BYTES_OF_REQUEST = 16_384  # Its outputs share these, down to the next number.
_LEAST_FORCED_BYTES = 256
_RECURSION_DEPTH = 64  # How many uses of a recursive rule are taken to close at once.
# Up to these counts, alternatives that can match the same text cost little.
_FEW_ALIKE_IN_RULE = 3
_FEW_ALIKE_IN_UNION = 24
_FEW_PAIRS_IN_UNIONS = 1500
_SEARCH_STEPS = 2_000_000
_MAX_PLAIN_CHARACTERS = 20_000
# What keeps the lexer busy, in a schema: text with a form of its own, or a count to keep.
_LEXER_WORK = re.compile(
    r'pattern": "|_separator": "(?![,:] ")|"patternProperties"|"format"|Length"|"multipleOf"'
)
_NO_FORCING = '\n%llguidance {"no_forcing": true}'
_FIXED_WHITESPACE = re.compile(r'"whitespace_flexible":(?! true)')

_Edges = Mapping[Symbol, list[Symbol]]


@dataclasses.dataclass(frozen=True)
class Shape:
    """What a grammar's limits depend on.

    Attributes:
        source: The grammar to compile, which allows the same text as the one that was given.
        width: The most items that one rule brings into a row.
        size: The items that all rules together can bring into a row.
        union_width: The most items that a union in a JSON schema brings into a row.
        pairs: The most overlapping alternatives of one rule or union, times those that wait for it in a row.
        ambiguity: 1 if no text can evidently be parsed in many ways. Else about how many times fewer items
            the parser makes in the same time.
        is_plain_schema: Whether it is a short schema that gives the lexer little to do.
        may_force_more: Whether an output could meet more forced text than the grammar shows beforehand.
    """

    source: str
    width: int = 0
    size: int = 0
    union_width: int = 0
    pairs: int = 0
    ambiguity: float = 1
    is_plain_schema: bool = False
    may_force_more: bool = True


def max_forced_bytes(outputs: int) -> int:
    """The longest text that a request with this many outputs may force."""
    return min(max(_FORCED_BYTES_OF_REQUEST // outputs, _LEAST_FORCED_BYTES), MAX_FORCED_BYTES)


def shape_of(source: str, max_forced: int = MAX_FORCED_BYTES) -> Shape:
    """For Lark or llguidance's list of grammars. Raises ValueError for a grammar that has no bound."""
    is_list = source.lstrip().startswith("{")
    document = json.loads(source) if is_list else {"grammars": [{"lark_grammar": source}]}
    grammars = document.get("grammars")
    if not (grammars and isinstance(grammars, list) and all(isinstance(g, dict) for g in grammars)):
        return Shape(source)  # llguidance names the fault.
    named: defaultdict[str, Symbol] = defaultdict(lambda: Symbol([[text_of(1)]]))
    starts = []
    for grammar in grammars:
        if isinstance(grammar.get("lark_grammar"), str):
            start, grammar["lark_grammar"] = read_outline(grammar["lark_grammar"], named)
        else:
            start = json_of(grammar.get("json_schema"))
        named[str(grammar.get("name"))].alternatives = [[start]]
        starts.append(start)

    symbols = _reachable(starts[0], into_terminals=True)
    shortest = _shortest_lengths(symbols)
    rules = [symbol for symbol in _reachable(starts[0], into_terminals=False) if not symbol.is_terminal]
    first = grammars[0]
    if forces_nothing := _longest_forced_text(symbols, rules, shortest) > max_forced:
        lark = first.get("lark_grammar") or f"start: %json {json.dumps(first.pop('json_schema', None))}"
        first["lark_grammar"] = f"{lark}{_NO_FORCING}"

    empty = {symbol for symbol in symbols if shortest.get(symbol) == 0}
    first_items = {rule: [s for items in rule.alternatives for s in _leading(items, empty)] for rule in rules}
    last_items = {
        rule: [s for items in rule.alternatives for s in _leading(items[::-1], empty)] for rule in rules
    }
    # A rule of one alternative is written into its users, and brings no item of its own.
    items = {
        rule: (len(rule.alternatives) > 1) * sum(map(bool, rule.alternatives))
        + sum(_longest_run(items, empty) for items in rule.alternatives)
        for rule in rules
    }
    alike = {rule: _alike(rule, empty) for rule in rules}
    width, pairs = _widest_row(first_items, items, alike)
    # A rule that can both begin and end with itself is ambiguous, and so are alternatives that need the same.
    divides = _cycles(first_items).keys() & _cycles(last_items).keys() or _loops_a_loop(rules, empty)
    ambiguity = (2 if divides else 1) * max(alike.values(), default=_FEW_ALIKE_IN_RULE) / _FEW_ALIKE_IN_RULE
    unions = [measure_unions(symbol.schema) for symbol in symbols if symbol.schema]
    nested = max(
        (union.alike * union.alternatives for union in unions if union.alike > _FEW_ALIKE_IN_UNION), default=0
    )
    is_short = len(source) <= _MAX_PLAIN_CHARACTERS
    is_plain_schema = is_short and is_list and not nested and not _LEXER_WORK.search(source)
    # Free whitespace is a choice, so such a schema forces no more than one of its own strings.
    forces_only_strings = is_plain_schema and "json_schema" in first and not _FIXED_WHITESPACE.search(source)
    return Shape(
        json.dumps(document) if is_list else first["lark_grammar"],
        width=width,
        size=sum(items.values()),
        union_width=max((union.width for union in unions), default=0),
        pairs=max(pairs, nested),
        ambiguity=max(ambiguity, nested / _FEW_PAIRS_IN_UNIONS),
        is_plain_schema=is_plain_schema,
        may_force_more=not (forces_nothing or forces_only_strings),
    )


def _alike(rule: Symbol, empty: set[Symbol]) -> int:
    """How many of a rule's alternatives differ only in their optional parts. A few count as that many."""
    needed = Counter(tuple(item for item in items if item not in empty) for items in rule.alternatives)
    return max([_FEW_ALIKE_IN_RULE, *(count for items, count in needed.items() if items)])


def _reachable(start: Symbol, *, into_terminals: bool) -> list[Symbol]:
    symbols, seen = [start], {start}
    for symbol in symbols:  # This list grows as we go.
        for items in symbol.alternatives if into_terminals or not symbol.is_terminal else ():
            for item in items:
                if item not in seen:
                    seen.add(item)
                    symbols.append(item)
    return symbols


def _length(symbol: Symbol, items: list[Symbol], shortest: dict[Symbol, int]) -> int:
    length = symbol.length + symbol.times * sum(shortest.get(item, 0) for item in items)
    return min(length, MAX_FORCED_BYTES + 1)


def _shortest_lengths(symbols: list[Symbol]) -> dict[Symbol, int]:
    """The least bytes of each symbol that can end, by Knuth's form of Dijkstra's algorithm."""
    alternatives = [(symbol, items) for symbol in symbols for items in symbol.alternatives]
    waiting = [len(items) for _, items in alternatives]
    users = defaultdict(list)
    for index, (_, items) in enumerate(alternatives):
        for item in items:
            users[item].append(index)
    shortest: dict[Symbol, int] = {}
    heap = sorted((symbol.length, index) for index, (symbol, items) in enumerate(alternatives) if not items)
    while heap:
        length, index = heapq.heappop(heap)
        if (symbol := alternatives[index][0]) not in shortest:
            shortest[symbol] = length
            for user in users[symbol]:
                waiting[user] -= 1
                if not waiting[user]:
                    heapq.heappush(heap, (_length(*alternatives[user], shortest), user))
    return shortest


def _longest_forced_text(symbols: list[Symbol], rules: list[Symbol], shortest: dict[Symbol, int]) -> int:
    """Forced text begins every way to end, so it is no longer than the shortest one."""
    if len(shortest) < len(symbols):  # A rule that never ends may force text for ever.
        return MAX_FORCED_BYTES + 1
    lengths = [_length(symbol, items, shortest) for symbol in symbols for items in symbol.alternatives]
    cycles = _cycles({rule: [item for items in rule.alternatives for item in items] for rule in rules})
    for rule, cycle in cycles.items():
        for items in rule.alternatives:
            items = items[1:] if items[:1] == [rule] else items  # That is a loop, and leaves nothing open.
            inner = [index for index, item in enumerate(items) if cycles.get(item) == cycle]
            if inner:
                lengths.append(_RECURSION_DEPTH * _length(rule, items[inner[0] + 1 :], shortest))
    return max(lengths)


def _leading(items: list[Symbol], empty: set[Symbol]) -> Iterator[Symbol]:
    """The items that a sequence can begin with."""
    for item in items:
        yield item
        if item not in empty:
            return


def _longest_run(items: list[Symbol], empty: set[Symbol]) -> int:
    """The most optional items in a row."""
    runs = itertools.groupby(items, empty.__contains__)
    return max((len([*run]) for is_empty, run in runs if is_empty), default=0)


def _widest_row(
    first_items: _Edges, items: Mapping[Symbol, int], alike: Mapping[Symbol, int]
) -> tuple[int, int]:
    """The most items, and the most pairs of them, that one rule brings into a row."""
    widest = pairs = steps = 0
    covered: set[Symbol] = set()  # These bring no more than a rule that begins with them.
    for rule in first_items:
        if rule in covered and not rule.changes_parameter:
            continue
        row, seen = [rule], {rule}
        for symbol in row:  # This list grows as we go.
            steps += 1 + len(first_items[symbol])
            for item in first_items[symbol]:
                if rule.changes_parameter and item.changes_parameter:  # Each value would get its own items.
                    raise ValueError("a rule's parameter can change twice with no text between")
                if item in first_items and item not in seen:
                    seen.add(item)
                    row.append(item)
        if steps > _SEARCH_STEPS:
            raise ValueError("too many of its rules begin with other rules")
        covered |= seen
        widest = max(widest, sum(items[symbol] for symbol in row))
        waiting = Counter(item for symbol in row for item in first_items[symbol] if item in first_items)
        pairs = max([pairs, *(count * alike[item] for item, count in waiting.items())])
    return widest, pairs


def _cycles(edges: _Edges) -> dict[Symbol, int]:
    """The symbols that lead back to themselves. Those that lead to each other have the same number."""
    numbers = {symbol: number for number, symbol in enumerate(edges)}
    pairs = [
        (numbers[symbol], numbers[item]) for symbol in edges for item in edges[symbol] if item in numbers
    ]
    if not pairs:
        return {}
    from scipy.sparse import coo_array, csgraph  # Slow to import, and only grammars need it.

    graph = coo_array(([1.0] * len(pairs), tuple(zip(*pairs, strict=True))), shape=(len(edges), len(edges)))
    groups = csgraph.connected_components(graph, connection="strong")[1].tolist()
    cycles = {groups[source] for source, target in pairs if groups[source] == groups[target]}
    return {symbol: group for symbol, group in zip(edges, groups, strict=True) if group in cycles}


def _loops_a_loop(rules: list[Symbol], empty: set[Symbol]) -> bool:
    """Whether some loop repeats a part that can be nothing but another loop, as `("a"+)+` does."""
    users = defaultdict(list)  # The rules that can be nothing but each symbol.
    for rule in rules:
        for items in rule.alternatives:
            needed = [item for item in items if item not in empty]
            for item in (needed or items) if len(needed) <= 1 else ():
                users[item].append(rule)
    loops = [
        (rule, items[items[0] is rule])
        for rule in rules
        for items in rule.alternatives
        if len(items) == 2 and rule in items
    ]
    seen = {loop for loop, _ in loops}
    for run in (runs := list(seen)):  # This list grows as we go.
        runs += [user for user in dict.fromkeys(users[run]) if user not in seen]
        seen.update(users[run])
    return any(part in seen for _, part in loops)
