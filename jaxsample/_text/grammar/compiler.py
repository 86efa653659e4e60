"""Compiling a request's constraint once, for all the outputs that follow it."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jaxsample._extras import import_extra
from jaxsample._params.backend import Backend
from jaxsample._params.config import SamplerConfig
from jaxsample._params.internal import refusal
from jaxsample._params.structured import StructuredOutputsParams, read_constraint
from jaxsample._text.grammar.errors import is_over_work_limit, reason
from jaxsample._text.grammar.source import grammar_source, named_tokens, without_tokens
from jaxsample._text.grammar.trial import COMPILER_STACK_BYTES, check_compiles_within_limits
from jaxsample._text.grammar.vocabulary import Vocabulary, vocabulary_for

DEFAULT_WORK = 50_000  # Parser items in one step.
_LEXER_FUEL_PER_WORK = 4  # As in llguidance's defaults.
_MAX_WORK = 1 << 40  # No step comes near this, and llguidance's counters hold it.
_CACHED_GRAMMARS = 64
_STACK_SIZE_LOCK = threading.Lock()


class CompiledGrammar:
    """A source of matchers at a grammar's start.

    Copies of a matcher share its lexer, which is built as it is used. That makes later outputs fast. But when
    one output drives the lexer past a limit, it fails for all of them, and `renew` must replace it.

    Attributes:
        named_tokens: The ids that the grammar names one by one.
    """

    def __init__(self, vocabulary: Vocabulary, source: str, work: int) -> None:
        self.vocabulary, self.work = vocabulary, work
        self.named_tokens = named_tokens(source)
        self._source = source
        check_compiles_within_limits(without_tokens(source))
        self.renew()
        first_step = self.new_matcher()
        first_step.compute_bitmask()  # Some faults show only here.
        error = first_step.get_error()
        if error and not (is_over_work_limit(error) and work < DEFAULT_WORK):
            raise ValueError(error)
        if not error:
            self._start = first_step

    def new_matcher(self) -> Any:
        """An `LLMatcher` that has taken no token."""
        return self._start.deep_copy()

    def renew(self) -> None:
        """Compiles afresh, on a thread with a deep stack. llguidance releases the GIL meanwhile."""
        llguidance = import_extra("llguidance", "structured")
        limits = llguidance.LLParserLimits(
            step_max_items=self.work, step_lexer_fuel=_LEXER_FUEL_PER_WORK * self.work, verbose_errors=False
        )
        with ThreadPoolExecutor(max_workers=1) as pool:
            with _STACK_SIZE_LOCK:
                usual = threading.stack_size(COMPILER_STACK_BYTES)
                try:
                    matcher = pool.submit(
                        llguidance.LLMatcher,
                        self.vocabulary.tokenizer,
                        self._source,
                        log_level=0,
                        limits=limits,
                    )
                finally:
                    threading.stack_size(usual)
            self._start = matcher.result()


def compile_grammar(
    constraint: StructuredOutputsParams, config: SamplerConfig, backend: Backend
) -> CompiledGrammar:
    """The compiled grammar for a `tokenizers.Tokenizer`. Raises `ParameterError` if there is none."""
    vocabulary = vocabulary_for(backend, config)
    kind, value = read_constraint(constraint)
    work = min(config.max_grammar_work or DEFAULT_WORK, _MAX_WORK)
    try:
        return _compiled(vocabulary, grammar_source(kind, value, constraint, vocabulary), work)
    except (TypeError, ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else reason(str(error))
        rule = f"cannot be compiled: {cause}. Correct or simplify it."
        raise refusal(constraint, kind, rule) from None


_compiled = functools.lru_cache(maxsize=_CACHED_GRAMMARS)(CompiledGrammar)


def prepare(backend: Backend, config: SamplerConfig) -> None:
    """Does what only the first grammar needs: builds the vocabulary and starts a child process."""
    compile_grammar(StructuredOutputsParams(json_object=True), config, backend)
