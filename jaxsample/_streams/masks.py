"""The grammar masks of a whole batch."""

import contextlib
from collections.abc import Sequence

import numpy as np

from jaxsample._core.errors import ParameterError
from jaxsample._grammar import Grammar, next_token_masks
from jaxsample._grammar.compiler import prepare
from jaxsample._params.config import SamplerConfig
from jaxsample._streams.stream import RequestStream, grammar_of, request_of
from jaxsample._tokenizer.tokenizer import AnyTokenizer, backend_of

Row = RequestStream | tuple[RequestStream, int] | None


def prepare_grammars(tokenizer: AnyTokenizer, config: SamplerConfig) -> None:
    """Builds the tables that all grammars of a tokenizer share, which the first grammar would else pay for.

    Where no grammar could run, because the `structured` extra is missing or the tokenizer or the config does
    not suit one, this does nothing. A request for a grammar is then refused, with the reason.
    """
    backend = backend_of(tokenizer)
    with contextlib.suppress(ImportError, ParameterError):
        prepare(backend, config)


def grammar_mask(
    rows: Sequence[Row], config: SamplerConfig, drafts: Sequence[Sequence[int]] | None = None
) -> np.ndarray:
    """The tokens that each row's grammar allows next, as `sample`, `step` and `verify` take them.

    A row without a grammar, or one that has finished, gets all ones. One whose grammar has failed gets
    all zeros, so that the sampler gives it an error status. No stream moves.

    Args:
        rows: For each of the `B` rows: its stream, a `(stream, index)` pair if `n > 1`, or None.
        config: The sampler's config.
        drafts: For `verify`, each row's draft tokens: lists of any lengths, or `[B, K]` padded with -1.

    Returns:
        A new int32 `[B, ceil(V / 32)]`, in which bit `t % 32` of word `t // 32` allows token `t`.
        With drafts, `[B, K + 1, ceil(V / 32)]`; positions after a draft that breaks the grammar, or ends
        the output, are all ones.
    """
    return masks_of([_grammar_of(row, config) for row in rows], config, drafts)


def masks_of(
    grammars: Sequence[Grammar | None], config: SamplerConfig, drafts: Sequence[Sequence[int]] | None
) -> np.ndarray:
    """`grammar_mask`, for a caller that holds each row's grammar."""
    masks = [next_token_masks(grammars, config.vocab_size)]
    if drafts is None:
        return masks[0]
    if len(drafts) != len(grammars):
        rule = f"must have one list of ids for each of the {len(grammars)} rows."
        raise ParameterError("drafts", drafts, rule)
    lists = [
        np.asarray(row).tolist() for row in (drafts if isinstance(drafts, Sequence) else np.asarray(drafts))
    ]
    forks = [
        grammar.fork() if grammar and ids else None for grammar, ids in zip(grammars, lists, strict=True)
    ]
    for position in range(max(map(len, lists), default=0)):
        for row, (fork, ids) in enumerate(zip(forks, lists, strict=True)):
            is_token = position < len(ids) and 0 <= ids[position] < config.vocab_size
            if fork and not (is_token and not fork.ends_at(ids[position]) and fork.advance(ids[position])):
                forks[row] = None
        masks.append(next_token_masks(forks, config.vocab_size))
    return np.stack(masks, axis=1)


def _grammar_of(row: Row, config: SamplerConfig) -> Grammar | None:
    match row:
        case None:
            return None
        case RequestStream() if row.params.n == 1:
            stream, index = row, 0
        case (RequestStream() as stream, index):
            pass
        case _:
            raise ParameterError("rows", row, "must be a stream, None, or (stream, index) where n > 1.")
    if (own := request_of(stream).config.vocab_size) != config.vocab_size:
        rule = f"differs from a stream's, {own}. Use one config for both."
        raise ParameterError("vocab_size", config.vocab_size, rule)
    return grammar_of(stream, index)
