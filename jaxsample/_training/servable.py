"""What `rollout` cannot serve: a refusal where the values are known, and a status where they are traced."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

from jaxsample._core.errors import ParameterError
from jaxsample._core.status import Status, fail
from jaxsample._core.tokens import Tokens
from jaxsample._generation.model import Model
from jaxsample._sampler.batch import Batch, column_of, text_rules_of
from jaxsample._sampler.text_rules import MOST_ROOM, PINNED_ROOM, Obstacle, StaticTokenizer, TextRules
from jaxsample._stages.arrays import is_pinned
from jaxsample._stages.grammar import Grammar
from jaxsample._stages.rollout import ForRollout
from jaxsample._tokenizer.token_bytes import TokenBytes, token_bytes
from jaxsample._tokenizer.tokenizer import backend_of
from jaxsample._training.host_grammars import check_compiles

_NO_TOKENIZER = "has no tokenizer for it. Pass tokenizer= to compile_params."
_NO_TOKENIZER_UNDER_A_PIN = (
    "has no tokenizer for it. Under a pin, give the model its tokenizer, and pass that to compile_params."
)
_STOP_OBSTACLES = {
    Obstacle.NO_ROOM: (
        f"has room for {MOST_ROOM.stops} strings of {MOST_ROOM.stop_bytes} bytes, or under a pin for "
        f"{PINNED_ROOM.stops} of {PINNED_ROOM.stop_bytes}. Use fewer or shorter ones, or call generate."
    ),
    Obstacle.REPLACEMENT_CHARACTER: "cannot match U+FFFD, which also stands for broken bytes. Call generate.",
}
_GRAMMAR_OBSTACLES = {
    Obstacle.NO_ROOM: (
        f"has room for {MOST_ROOM.grammar_bytes} bytes of a compressed grammar, or under a pin for "
        f"{PINNED_ROOM.grammar_bytes}. Shorten it, or call generate."
    )
}


@flax.struct.dataclass
class TextSupport:
    """What a program needs for a batch's stop strings and for its grammars, or None if it serves none."""

    table: TokenBytes | None = None
    grammar_tokenizer: StaticTokenizer | None = flax.struct.field(pytree_node=False, default=None)


class _Fault(NamedTuple):
    field: str
    rule: str
    rows: Any  # bool `[B]`, in NumPy or JAX.


def text_support(model: Model, batch: Batch) -> TextSupport:
    """Prepares the tokenizer. It refuses one that cannot serve, and a grammar that does not compile."""
    config, rules = batch.config, text_rules_of(batch) or TextRules()
    tokenizer = rules.tokenizer
    if config.pin is not False and model.tokenizer is not None:
        tokenizer = StaticTokenizer(backend_of(model.tokenizer))
    facts, grammar = column_of(batch, ForRollout), column_of(batch, Grammar)
    if tokenizer is None or facts is None:
        return TextSupport()

    table = None
    if rules.stops is not None:
        try:
            table = token_bytes(tokenizer.backend, config.vocab_size)
        except ParameterError:
            if config.pin is False or np.any(_known(facts.data.has_stop_strings)):
                raise
    if rules.grammars is None or grammar is None:
        return TextSupport(table)
    used, (packed, obstacle) = _known(grammar.used), map(_known, rules.grammars)
    if used is not None and packed is not None and obstacle is not None:
        for text in dict.fromkeys(row.tobytes() for row in packed[used & (obstacle == Obstacle.NONE)]):
            check_compiles(text, config, tokenizer.backend)
    # A pinned batch always has room for grammars, and a program that may need none must have no callback.
    has_grammar = config.pin is False or is_pinned(Grammar.field, config) or np.any(used)
    return TextSupport(table, tokenizer if has_grammar else None)


def refuse_unservable(prompts: Tokens, batch: Batch, support: TextSupport, *, are_replies: bool) -> None:
    """Refuses the first row that is known not to be servable."""
    active = _known(batch.active)
    for field, rule, rows in _request_faults(batch, support, _known_or_traced):
        if (rows := _known(rows)) is not None:
            for row in np.flatnonzero(rows if active is None else rows & active):
                raise ParameterError(field, ..., f"is set in row {row}, but rollout {rule}")
    # Without a pin, only its users give a batch this column.
    if column_of(batch, Grammar) and batch.config.pin is False and support.grammar_tokenizer is None:
        raise ParameterError(Grammar.field, ..., f"is set in this batch, but rollout {_NO_TOKENIZER}")

    ids, length = _known(prompts.ids), _known(prompts.length)
    if active is not None and ids is not None and length is not None:
        kind = "reply" if are_replies else "prompt"
        for rule, is_broken in _prompt_faults(ids, length, batch, are_replies).items():
            for row in np.flatnonzero(is_broken & active):
                raise ParameterError("prompts", ..., f"has a {kind} in row {row} that {rule}")


def status_at_start(prompts: Tokens, batch: Batch, support: TextSupport, *, are_replies: bool) -> jax.Array:
    """Each row's status before the model runs."""
    is_idle = ~batch.active | (are_replies & (prompts.length == 0))
    status = fail(jnp.zeros_like(prompts.length), is_idle, Status.INACTIVE)
    for is_broken in _prompt_faults(prompts.ids, prompts.length, batch, are_replies).values():
        status = fail(status, is_broken, Status.INVALID_SETTINGS)
    for field, _, rows in _request_faults(batch, support, jnp.asarray):
        status = fail(
            status, rows, Status.MISSING_MASK if field == Grammar.field else Status.INVALID_SETTINGS
        )
    return status


def _request_faults(batch: Batch, support: TextSupport, read: Callable[[Any], Any]) -> Iterator[_Fault]:
    """Each thing that can keep a request from being served. `read` makes a leaf a NumPy or a JAX array."""
    rules = text_rules_of(batch) or TextRules()
    no_tokenizer = _NO_TOKENIZER if batch.config.pin is False else _NO_TOKENIZER_UNDER_A_PIN

    def obstacles(field: str, rules: dict[Obstacle, str], obstacle: Any) -> Iterator[_Fault]:
        for kind, rule in (rules | {Obstacle.NO_TOKENIZER: no_tokenizer}).items():
            yield _Fault(field, rule, read(obstacle) == kind.value)

    if facts := column_of(batch, ForRollout):
        has_stops = read(facts.data.has_stop_strings)
        if rules.stops is None or support.table is None:
            yield _Fault("stop", no_tokenizer, has_stops)
        else:
            yield from obstacles("stop", _STOP_OBSTACLES, rules.stops.obstacle)
            rule = "cannot follow the text that this gives the tokenizer's added tokens. Leave it out."
            is_rewritten = read(rules.stops.joins_added) & read(support.table.rewrites_added_tokens)
            yield _Fault("spaces_between_special_tokens", rule, has_stops & is_rewritten)
        rule = "scores no prompts. Leave it and prompt_logprob_token_ids out, or call generate."
        yield _Fault("prompt_logprobs", rule, read(facts.data.scores_prompt))
    if grammar := column_of(batch, Grammar):
        if rules.grammars is None or support.grammar_tokenizer is None:
            yield _Fault(Grammar.field, no_tokenizer, read(grammar.used))
        else:
            yield from obstacles(Grammar.field, _GRAMMAR_OBSTACLES, rules.grammars.obstacle)


def _prompt_faults(ids: Any, length: Any, batch: Batch, are_replies: bool) -> dict[str, Any]:
    """For each thing that can be wrong with a prompt, the rows where it is. It takes NumPy or JAX arrays."""
    vocab_size, longest, capacity = batch.config.vocab_size, batch.config.max_model_len, ids.shape[1]
    is_token = np.arange(capacity, dtype=np.int32)[None] < length[:, None]
    has_bad_id = (is_token & ((ids < 0) | (ids >= vocab_size))).any(1)
    faults = {"has a negative length. Make the prompts with Tokens.from_lists.": length < 0}
    if not are_replies:  # An empty reply ends its row, and one that is too long truncates it.
        faults["is empty. Give it a token, or make its request None."] = length == 0
        faults[f"leaves no room in max_model_len={longest}. Shorten it, or raise that."] = length >= longest
    return faults | {
        f"is longer than the capacity of {capacity}. Make the prompts with more room.": length > capacity,
        f"holds an id outside [0, {vocab_size}). Pass this model's ids, padded on the right.": has_bad_id,
    }


def _known(array: Any) -> np.ndarray | None:
    """An array's values, unless it is traced or a part of it is in another process."""
    if isinstance(array, jax.core.Tracer):
        return None
    if isinstance(array, jax.Array) and not (array.is_fully_addressable or array.is_fully_replicated):
        return None
    return np.asarray(array)


def _known_or_traced(array: Any) -> Any:
    return array if (values := _known(array)) is None else values
