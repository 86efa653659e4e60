"""The Jinja environment that chat templates are written for, which is that of transformers."""

import datetime
import functools
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from jaxsample._core.errors import ParameterError
from jaxsample._core.extras import import_extra
from jaxsample._core.one_line import one_line

if TYPE_CHECKING:
    import jinja2


@functools.lru_cache(maxsize=16)
def compile_template(source: str, tracing: bool = False) -> "jinja2.Template":
    """A template that runs in Jinja's sandbox, since it comes with a model from anywhere.

    With `tracing`, its output is `Traced`.
    """
    jinja2 = import_extra("jinja2", "text")
    try:
        return _environment(tracing).from_string(source)
    except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
        place = f" at line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        reason = one_line(getattr(error, "message", error))
        rule = f"is not valid Jinja{place}: {reason}. Correct it, or give the model a raw prompt."
        raise ParameterError("chat_template", ..., rule) from error


@functools.lru_cache(maxsize=16)
def literals(source: str) -> frozenset[str]:
    """The strings that are written out in a valid template."""
    from jinja2 import nodes

    tree = _environment(False).parse(source)
    constants = {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}
    return frozenset(constants | {node.data for node in tree.find_all(nodes.TemplateData)})


@functools.cache
def _environment(tracing: bool) -> "jinja2.Environment":
    from jinja2 import ext, nodes, parser, sandbox, utils

    from jaxsample._tokenizer.template_tracing import TracingEnvironment

    class Generation(ext.Extension):
        """`{% generation %}` marks the assistant's text for trainers. In a prompt it is just its body."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: parser.Parser) -> nodes.Node:
            line = next(parser.stream).lineno
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            return nodes.CallBlock(self.call_method("_body"), [], [], body, lineno=line)

        def _body(self, caller: Callable[[], str]) -> str:
            return caller()

    class Namespace(utils.Namespace):
        """Python and Jinja give a meaning to names with a leading underscore, so a template may set none."""

        def __setitem__(self, name: str, value: object) -> None:
            if isinstance(name, str) and name.startswith("_"):
                raise sandbox.SecurityError(f"the name {name!r} is unsafe in a namespace")
            super().__setitem__(name, value)

    def namespace(*args: Any, **kwargs: Any) -> Namespace:
        made = Namespace()
        for name, value in dict(*args, **kwargs).items():
            made[name] = value
        return made

    def raise_exception(reason: str) -> NoReturn:
        raise ValueError(reason)

    kind = TracingEnvironment if tracing else sandbox.ImmutableSandboxedEnvironment
    environment = kind(trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols])
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=raise_exception, strftime_now=_format_now, dict=_DictMaker(), namespace=namespace
    )
    if isinstance(environment, TracingEnvironment):
        environment.trace_filters()
    return environment


class _DictMaker:
    """Stands in for `dict`. The class itself leads to other classes, and to methods that change a dict."""

    __call__: Any = staticmethod(dict)
    fromkeys = staticmethod(dict.fromkeys)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
    **others: Any,
) -> str:
    """Jinja's own filter would sort the keys and escape the text for HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys, **others
    )


def _format_now(format: str) -> str:  # Templates may pass the argument by this name.
    return datetime.datetime.now().strftime(format)
