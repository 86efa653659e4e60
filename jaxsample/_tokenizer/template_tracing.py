"""The Jinja environment in which a template's output is `Traced`. It is imported once Jinja is needed."""

import functools
import re
from collections.abc import Iterable
from typing import Any

import jinja2
import markupsafe
from jinja2 import nodes, sandbox, visitor

from jaxsample._tokenizer.traced_text import Traced, concat, follow, marks_of, own, traced

# The filters and methods that lay text out, and that `Traced` does not implement.
_CASES = ("upper", "lower", "capitalize", "title")
_LAYOUT_FILTERS = (*_CASES, "center", "indent", "tojson", "truncate", "wordwrap")
_LAYOUT_METHODS = (*_CASES, "center", "ljust", "rjust", "format", "format_map")


class TracingEnvironment(sandbox.ImmutableSandboxedEnvironment):
    """Renders the same text as the sandbox that it extends."""

    concat = staticmethod(concat)  # type: ignore[assignment]
    intercepted_binops = frozenset("+")

    def from_string(self, source: Any, *args: Any, **kwargs: Any) -> jinja2.Template:
        tree = _MarkLiterals().visit(self.parse(source))
        return super().from_string(tree.set_environment(self), *args, **kwargs)

    def trace_filters(self) -> None:
        """Makes the filters keep marks. Call it once, when they are all in place."""
        filters: dict[str, Any] = self.filters
        for name in _LAYOUT_FILTERS:  # `wraps` keeps the note by which a filter asks for the environment.
            filters[name] = functools.wraps(filters[name])(functools.partial(follow, filters[name]))
        filters.update({"replace": _replace, "join": _join, "safe": _safe, "<own>": _own, "<text>": _text})

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        """Adding a text to one that went through `safe` escapes it."""
        are_texts = isinstance(left, str) and isinstance(right, str)
        if are_texts and any(isinstance(side, markupsafe.Markup) for side in (left, right)):
            return _safe(concat([_escaped(left), _escaped(right)]))
        return left + right

    def getattr(self, obj: Any, attribute: str) -> Any:
        if not isinstance(obj, str) or isinstance(obj, markupsafe.Markup):
            return super().getattr(obj, attribute)
        if attribute not in _LAYOUT_METHODS:
            return super().getattr(traced(obj), attribute)  # Its arguments may have marks.
        method_of = super().getattr

        def call(text: str, /, *args: Any, **kwargs: Any) -> Any:
            return method_of(str.__str__(text), attribute)(*args, **kwargs)

        return lambda *args, **kwargs: follow(call, obj, *args, **kwargs)


class _MarkLiterals(visitor.NodeTransformer):
    def visit_Const(self, node: nodes.Const) -> nodes.Expr:
        return _filtered(node, "<own>") if isinstance(node.value, str) else node

    def visit_TemplateData(self, node: nodes.TemplateData) -> nodes.Expr:
        return _filtered(nodes.Const(node.data), "<own>")

    def visit_Concat(self, node: nodes.Concat) -> nodes.Expr:
        return _filtered(nodes.List([self.visit(part) for part in node.nodes]), "<text>")

    def visit_Output(self, node: nodes.Output) -> nodes.Output:
        parts = [_filtered(nodes.List([self.visit(part)]), "<text>") for part in node.nodes]
        return nodes.Output(parts, lineno=node.lineno)


def _filtered(node: nodes.Expr, name: str) -> nodes.Expr:
    return nodes.Filter(node, name, [], [], None, None)


@jinja2.pass_context  # Otherwise Jinja would run it when it compiles, and keep only the characters.
def _own(context: object, literal: str) -> Traced:
    return own(literal)


def _text(values: Iterable[object]) -> Traced:
    """The values as one text. A template may number its tokens, so an integer counts as its own."""
    return concat(own(str(value)) if type(value) is int else str(value) for value in values)


def _replace(s: object, old: object, new: object, count: int | None = None) -> str:
    return traced(str(s)).replace(str(old), str(new), -1 if count is None else count)


@jinja2.pass_eval_context
def _join(context: nodes.EvalContext, value: Iterable[object], d: object = "", attribute: Any = None) -> str:
    return jinja2.filters.sync_do_join(context, value, traced(str(d)), attribute)


class _Safe(markupsafe.Markup):
    _marks = b""

    def __str__(self) -> Traced:
        return traced(self)


def _escaped(text: str) -> str:
    if isinstance(text, markupsafe.Markup):
        return text
    runs = [
        (run[0][0], text[run.start() : run.end()]) for run in re.finditer(rb"\x00+|\x01+", marks_of(text))
    ]
    return concat((own if mark else str)(markupsafe.escape(run)) for mark, run in runs)


def _safe(value: object) -> _Safe:
    result = _Safe(value)
    result._marks = marks_of(value) if isinstance(value, str) else b""
    return result
