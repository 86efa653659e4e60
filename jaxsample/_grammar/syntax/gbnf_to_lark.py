"""Writing a GBNF grammar in Lark, with the same sentences.

GBNF works a character at a time. llguidance first cuts text into lexemes, always taking the longest, and is
fast only if they are long. So we make each largest part that has no recursion one lexeme, and then split
those that could run on into what follows: as a lexeme, `[a-z]+` would swallow an `"ing"` after it. Splitting
ends, at the latest, at single characters, which is how GBNF itself reads.
"""

import itertools
import json
from collections import defaultdict

from jaxsample._grammar.budget import Budget
from jaxsample._grammar.ranges import merged
from jaxsample._grammar.syntax.gbnf import Node
from jaxsample._grammar.syntax.overruns import find_overruns, reachable
from jaxsample._grammar.syntax.token_sets import write_token_set

# A larger part stays a rule: llguidance's lexer is slow on it, and our own walks recurse through it.
_MAX_DEPTH = 120
_MAX_LENGTH = 100_000
_MAX_OPTIONAL_PARTS = 200
_MAX_ALTERNATIVES = 64  # How far to look into a loop's body.
_MAX_JOINED = 8  # A longer sequence of lexemes is not made one.
_SEARCH_STEPS = 2_000_000
_NOTHING = r"/[^\s\S]/"


def to_lark(root: Node) -> str:
    """The grammar in Lark. The nodes are changed. Raises ValueError if it is too large."""
    _separate_token_sets(root)
    lexemes = _regular_nodes(root)
    _join_runs_in_loops(root, lexemes)
    _group_neighbours(root, lexemes)
    if root in lexemes:
        return _write(root, lexemes)
    cause = "it is too large to check for parts that run into each other, which Lark would leave to you"
    budget = Budget(_SEARCH_STEPS, cause)
    while overruns := find_overruns(root, lexemes, budget):
        for node in overruns:
            _split(node, lexemes)
    return _write(root, lexemes)


def _regular_nodes(root: Node) -> set[Node]:
    """The nodes that can be lexemes: those of a modest size, with no recursion and no token inside."""
    nodes = reachable(root)
    users = defaultdict(list)
    for node in nodes:
        for item in node.items:
            users[item].append(node)
    waiting = {node: len(node.items) for node in nodes}
    ready = [node for node in nodes if not node.items and node.kind != "tokens"]
    sizes: dict[Node, tuple[int, int, int]] = {}
    for node in ready:  # This list grows as we go.
        combine = max if node.kind == "choice" else sum
        depth = 1 + max((sizes[item][0] for item in node.items), default=0)
        length = max(1, combine(sizes[item][1] for item in node.items))
        optional = combine(sizes[item][2] for item in node.items)
        is_empty = not (node.items or node.text or node.kind == "characters")
        optional = max(optional, int(is_empty or (node.kind == "repeat" and node.least == 0)))
        if depth <= _MAX_DEPTH and length <= _MAX_LENGTH and optional <= _MAX_OPTIONAL_PARTS:
            sizes[node] = depth, length, optional
            for user in users[node]:
                waiting[user] -= 1
                if not waiting[user]:
                    ready.append(user)
    return set(sizes)


def _join_runs_in_loops(root: Node, lexemes: set[Node]) -> None:
    """Writes `(text | element)*` as `text* (element text*)*`, so that `text` never runs into itself."""
    for node in reachable(root, lexemes):
        if node in lexemes or node.kind != "repeat" or node.least > 1 or node.most is not None:
            continue
        alternatives = _alternatives(node.items[0], lexemes)
        plain = Node("choice", [item for item in alternatives if item in lexemes])
        others = Node("choice", [item for item in alternatives if item not in lexemes])
        if not (plain.items and others.items):
            continue
        run, some = Node("repeat", [plain]), Node("repeat", [plain], least=1)
        lexemes.update((plain, run, some))
        step = Node("sequence", [others, run])
        first = Node("choice", [some, step]) if node.least else run
        node.kind, node.items = "sequence", [first, Node("repeat", [step])]


def _alternatives(node: Node, lexemes: set[Node]) -> list[Node]:
    """What a node chooses from, seen through brackets and rules that only choose."""
    nodes, alternatives = [node], []
    for inner in nodes:  # This list grows as we go.
        only_chooses = inner.kind == "choice" or (inner.kind == "sequence" and len(inner.items) == 1)
        if only_chooses and inner not in lexemes and len(nodes) < _MAX_ALTERNATIVES:
            nodes += [item for item in inner.items if item not in nodes[:_MAX_ALTERNATIVES]]
        else:
            alternatives.append(inner)
    return alternatives


def _group_neighbours(root: Node, lexemes: set[Node]) -> None:
    """In the nodes that stay rules, joins the lexemes that follow each other, or are alternatives."""
    for node in reachable(root, lexemes):
        if node in lexemes or all(item in lexemes for item in node.items):
            continue  # A rule of nothing but lexemes was too large to be one.
        items = sorted(node.items, key=lexemes.__contains__) if node.kind == "choice" else node.items
        node.items = []
        for is_lexeme, run in itertools.groupby(items, lexemes.__contains__):
            members = list(run)
            if is_lexeme and len(members) > 1 and (node.kind == "choice" or len(members) <= _MAX_JOINED):
                members = [Node(node.kind, members)]
                lexemes.add(members[0])
            node.items += members


def _split(node: Node, lexemes: set[Node]) -> None:
    """Makes a lexeme a rule, whose items are the lexemes now."""
    lexemes.remove(node)
    if node.kind == "text":
        node.kind, node.items = "sequence", [Node("text", text=character) for character in node.text]
        lexemes.update(node.items)


def _separate_token_sets(root: Node) -> None:
    """Makes any two sets of tokens the same or disjoint, as llguidance reads a token as only one set."""
    nodes = [node for node in reachable(root) if node.kind == "tokens"]
    sets = list({node.ranges for node in nodes})
    edges = sorted({edge for ranges in sets for low, high in ranges for edge in (low, high + 1)})
    if len(edges) * sum(map(len, sets)) > _SEARCH_STEPS * 2:
        raise ValueError("it names too many different sets of tokens")
    pieces = defaultdict(list)
    for start, end in itertools.pairwise(edges):
        owners = frozenset(i for i, ranges in enumerate(sets) if any(a <= start <= b for a, b in ranges))
        pieces[owners].append((start, end - 1))
    members = {
        ranges: [Node("tokens", ranges=merged(piece)) for owners, piece in pieces.items() if index in owners]
        for index, ranges in enumerate(sets)
    }
    for node in nodes:
        node.kind, node.items = "choice", members[node.ranges] or [Node("characters")]


def _write(root: Node, lexemes: set[Node]) -> str:
    """One definition for each node, so that nothing nests. A split node can be a rule and a terminal too."""
    numbers = {node: number for number, node in enumerate(reachable(root))}
    lines, needed = [], {}

    def name(node: Node, in_terminal: bool) -> str:
        if node.kind == "text" or (node.kind == "sequence" and not node.items):
            return json.dumps(node.text, ensure_ascii=False).replace("\x7f", r"\u007f")
        written = f"T{numbers[node]}" if in_terminal or node in lexemes else f"r{numbers[node]}"
        if written not in needed:
            needed[written] = node
            queue.append(written)
        return written

    queue: list[str] = []
    lines.append(f"start: {name(root, False)}")
    for head in queue:  # This list grows as we go.
        node = needed[head]
        lines.append(f"{head}: {_body(node, [name(item, head[0] == 'T') for item in node.items])}")
    return "\n".join(lines)


def _body(node: Node, names: list[str]) -> str:
    match node.kind:
        case "characters":
            ranges = "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in node.ranges)
            return f"/[{ranges}]/" if ranges else _NOTHING
        case "tokens":
            return write_token_set(node.ranges)
        case "repeat":
            short = {(0, None): "*", (1, None): "+", (0, 1): "?"}.get((node.least, node.most))
            return '""' if node.most == 0 else names[0] + (short or f"{{{node.least},{node.most or ''}}}")
        case _:
            return (" | " if node.kind == "choice" else " ").join(names)
