"""Writing a structural tag's graph in Lark.

llguidance's lexer takes the longest match and never goes back. So a part that could run on into what follows,
such as free text, becomes one terminal together with each fixed text that can come next.

Its parser is slow on right recursion. So the grammar is cut at each loop: the rule `upto_7` is the output up
to step 7, which is left-recursive, and `from_7_to_3` is a stretch that has no loop.
"""

import bisect
import json
from collections import defaultdict
from collections.abc import Iterator

from jaxsample._grammar.syntax.lark import prepare_lark
from jaxsample._grammar.tags.steps import Graph, Step, one_of, past
from jaxsample._grammar.token_table import TokenTable

_Edge = tuple[str, Step]  # Some items of a rule, and the step after them.
_MAX_JOINED = 16  # Parts in one terminal.


def graph_to_lark(graph: Graph, start: Step, table: TokenTable) -> str:
    """Where a fixed text holds the name of a special token, it stands for that token."""
    writer = _Writer(graph, table)
    edges: dict[Step, list[_Edge]] = {}
    for step in (steps := [start]):  # This list grows as we go.
        if step not in edges:
            edges[step] = [*dict.fromkeys(writer.edges(step))]
            steps += [after for _, after in edges[step]]
    cuts = {step for step in edges if any(after.number >= step.number for _, after in edges[step])}
    cuts.add(graph.end)

    rules: defaultdict[str, list[str]] = defaultdict(list)
    reaches: dict[Step, dict[Step, None]] = {}  # The cuts that can come first after each step.
    for step in sorted(edges, key=lambda step: (step in cuts, step.number)):
        reaches[step] = {}
        for items, after in edges[step]:
            for cut in [after] if after in cuts else reaches[after]:
                graph.spend_on(items)
                rest = "" if after is cut else f"from_{after.number}_to_{cut.number}"
                rules[f"from_{step.number}_to_{cut.number}"].append(f"{items} {rest}".strip() or '""')
                reaches[step][cut] = None
        for cut in reaches[step] if step in cuts else ():
            rules[f"upto_{cut.number}"].append(f"upto_{step.number} from_{step.number}_to_{cut.number}")
    for cut in [start] if start in cuts else reaches[start]:
        rules[f"upto_{cut.number}"].append('""' if cut is start else f"from_{start.number}_to_{cut.number}")

    lines = [
        f"start: upto_{graph.end.number}",
        "ANY: /(?s:.*)/",
        *(f"{name}: {' | '.join(alternatives)}" for name, alternatives in rules.items()),
        *(f"{name}{body}" for body, name in writer.definitions.items()),
    ]
    return prepare_lark("\n".join(lines), table, lambda schema: f"%json {json.dumps(schema)}")


class _Writer:
    def __init__(self, graph: Graph, table: TokenTable) -> None:
        self.definitions: dict[str, str] = {}  # The name of each, by the rest of its line.
        self._graph, self._table = graph, table
        self._texts = sorted({step.text for step in graph.steps})

    def edges(self, step: Step) -> Iterator[_Edge]:
        """The ways to go on from the start of a step."""
        if step.kind in ("fork", "end"):
            yield from (("", after) for after in step.then)
        elif step.kind in ("json", "grammar", "token", "tokens"):
            yield self._define("part", f": {step.lark}"), step.then[0]
        else:
            yield from self._joined(step, [], ())

    def _joined(self, step: Step, parts: list[str], taken: tuple[Step, ...]) -> Iterator[_Edge]:
        """The edges that go on through `step`, in a terminal that has the `parts` of the steps `taken`."""
        has_free_text = any(one.kind == "free" for one in taken)
        if step.kind in ("json", "grammar") and has_free_text:
            raise ValueError("free text needs a fixed text after it, and not JSON or a grammar")
        if step.kind not in ("text", "space", "regex", "free") or step in taken or len(taken) >= _MAX_JOINED:
            yield self._terminal(parts), step
            return
        if step.kind == "text":
            plain, *rest = [step.text] if step.is_spelled else self._table.split_at_special(step.text)
            parts = [*parts, one_of([plain])] if plain else parts
            if rest:  # A special token ends any terminal.
                special = self._table.special
                items = [one_of([p]) if i % 2 else f"<[{special[p]}]>" for i, p in enumerate(rest) if p]
                yield " ".join([self._terminal(parts), *items]), step.then[0]
                return
            if has_free_text or not self._begins_another(plain):
                yield self._terminal(parts, is_lazy=has_free_text), step.then[0]
                return
        else:
            parts = [*parts, self._define("PART", f": {step.lark}")]
        following, work = past(step.then[0])
        self._graph.budget.spend(work)
        for after in following:
            yield from self._joined(after, parts, (*taken, step))

    def _begins_another(self, text: str) -> bool:
        index = bisect.bisect_right(self._texts, text)
        return index < len(self._texts) and self._texts[index].startswith(text)

    def _terminal(self, parts: list[str], *, is_lazy: bool = False) -> str:
        if not parts:
            return ""
        name = self._define("TEXT", f": {' '.join(parts)}")
        return self._define("shortest", f"[lazy]: {name}") if is_lazy else name

    def _define(self, kind: str, body: str) -> str:
        self._graph.spend_on(body)
        return self.definitions.setdefault(body, f"{kind}_{len(self.definitions)}")
