"""The Jinja environment that chat templates are written for, which is that of transformers."""

import datetime
import functools
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from jaxsample._extras import import_extra
from jaxsample._params.errors import ParameterError
from jaxsample._text.one_line import one_line

if TYPE_CHECKING:
    import jinja2


@functools.lru_cache(maxsize=16)
def compile_template(source: str) -> "jinja2.Template":
    """A template that runs in Jinja's sandbox, since it comes with a model from anywhere."""
    jinja2 = import_extra("jinja2", "text")
    try:
        return _environment().from_string(source)
    except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
        place = f" at line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        reason = one_line(getattr(error, "message", error))
        rule = f"is not valid Jinja{place}: {reason}. Correct it, or give the model a raw prompt."
        raise ParameterError("chat_template", ..., rule) from error


@functools.cache
def _environment() -> "jinja2.Environment":
    from jinja2 import ext, nodes, parser, sandbox

    class Generation(ext.Extension):
        """`{% generation %}` marks the assistant's text for trainers. In a prompt it is just its body."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: parser.Parser) -> nodes.Node:
            line = next(parser.stream).lineno
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            return nodes.CallBlock(self.call_method("_body"), [], [], body, lineno=line)

        def _body(self, caller: Callable[[], str]) -> str:
            return caller()

    def raise_exception(reason: str) -> NoReturn:
        raise ValueError(reason)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=raise_exception, strftime_now=_format_now)
    return environment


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
