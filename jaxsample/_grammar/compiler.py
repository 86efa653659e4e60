"""Compiling a request's constraint, for all the outputs that follow it."""

import functools
from typing import Any

from jaxsample._core.errors import quote
from jaxsample._core.extras import import_extra
from jaxsample._grammar.guard.guards import Guard
from jaxsample._grammar.limits.deep_stack import run_on_deep_stack
from jaxsample._grammar.limits.shape import Shape, max_forced_bytes, shape_of
from jaxsample._grammar.limits.step_limits import Limits, limits_for
from jaxsample._grammar.limits.trial import check_compiles_within_limits, errors_of
from jaxsample._grammar.messages import is_over_work_limit, reason
from jaxsample._grammar.schemas import SchemaError
from jaxsample._grammar.source import named_tokens, translate, without_tokens
from jaxsample._grammar.token_table import TokenTable, token_table_for
from jaxsample._params.backend import Backend
from jaxsample._params.config import SamplerConfig
from jaxsample._params.structured import StructuredOutputsParams, read_constraint
from jaxsample._params.validated import refusal
from jaxsample._requests.tool_calls import tool_at

_CACHED_GRAMMARS = 64


class CompiledGrammar:
    """One request's source of matchers at the grammar's start.

    Copies of a matcher share its lexer, which is built as it is used, and which fails for good once it passes
    a limit. So requests never share a matcher, and each compiles its own.

    Attributes:
        named_tokens: The ids that the grammar names one by one.
        guard: The last check of an output's JSON, if the grammar has any.
        may_force_more: As in `Shape`.
    """

    guard: Guard | None = None

    def __init__(self, table: TokenTable, shape: Shape, limits: Limits) -> None:
        self.table, self.limits, self.may_force_more = table, limits, shape.may_force_more
        self.named_tokens = named_tokens(shape.source)
        self._start = import_extra("llguidance", "structured").LLMatcher(
            table.tokenizer, shape.source, log_level=0, limits=limits.for_llguidance
        )
        self._start.compute_bitmask()  # Some faults show only here.
        error = self._start.get_error()
        if error and not (is_over_work_limit(error) and limits.is_lowered):
            raise ValueError(self.explain(error))

    def explain(self, message: str) -> str:
        """llguidance's message for the user."""
        if is_over_work_limit(message):
            return f"a step of the grammar went over max_grammar_work={self.limits.work} ({reason(message)})"
        return reason(message)

    def new_matcher(self) -> Any:
        """An `LLMatcher` that has taken no token."""
        return self._start.deep_copy()


def compile_grammar(
    constraint: StructuredOutputsParams, config: SamplerConfig, backend: Backend, outputs: int
) -> CompiledGrammar:
    """The compiled grammar for a `tokenizers.Tokenizer`. Raises `ParameterError` if there is none."""

    def compile_or_refuse() -> CompiledGrammar:
        table = token_table_for(backend, config)
        kind, value = read_constraint(constraint)
        try:
            translation = translate(kind, value, constraint, table)
            shape = _tried_shape(translation.source, max_forced_bytes(outputs))
            like = "grammar" if translation.holds_grammar else kind
            limits = limits_for(shape, config.max_grammar_work, kind=like, outputs=outputs)
            try:
                compiled = CompiledGrammar(table, shape, limits)
            except ValueError as error:
                raise translation.reader.located(str(error), errors_of) from None
            compiled.guard = translation.guard()
            return compiled
        except (TypeError, ValueError, RecursionError) as error:
            cause = "it is nested too deeply" if isinstance(error, RecursionError) else reason(str(error))
            rule = f"cannot be compiled{_place_of(error, constraint)}: {cause}. Correct or simplify it."
            raise refusal(constraint, kind, rule) from None

    return run_on_deep_stack(compile_or_refuse)


def _place_of(error: Exception, constraint: StructuredOutputsParams) -> str:
    """Where a fault is, if that is known. The schema of a forced call is made of those of its tools."""
    if not isinstance(error, SchemaError):
        tool, _ = tool_at(constraint, ())
        return "" if tool is None else f" for the tool {quote(tool)}"
    tool, path = tool_at(constraint, error.path)
    return " " + (error if tool is None else SchemaError("", path, f"the tool {quote(tool)}")).place


@functools.lru_cache(maxsize=_CACHED_GRAMMARS)
def _tried_shape(source: str, max_forced: int) -> Shape:
    shape = shape_of(source, max_forced)
    check_compiles_within_limits(without_tokens(shape.source))
    return shape


def prepare(backend: Backend, config: SamplerConfig) -> None:
    """Does what only the first grammar needs: imports, builds the token table and starts a child process."""
    compile_grammar(StructuredOutputsParams(grammar='start: ("a" "b")+'), config, backend, outputs=1)
