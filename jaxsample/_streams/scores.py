"""Reading one row of the sampler's logprobs, with checks."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from jaxsample._core.errors import ParameterError
from jaxsample._core.tokens import PAD
from jaxsample._streams.logprobs import Scores


class ScoresRow(Protocol):
    """One row of the sampler's `Logprobs`."""

    @property
    def token_ids(self) -> ArrayLike: ...
    @property
    def values(self) -> ArrayLike: ...
    @property
    def ranks(self) -> ArrayLike: ...


def read_scores(
    name: str, row: ScoresRow | None, tokens: Sequence[int], count: int, vocab_size: int
) -> list[Scores]:
    """Splits the device's result, `[len(tokens), 1 + N]`, into one entry for each token that is not -1.

    Args:
        name: The request's field that asked for it.
        row: The result.
        tokens: The tokens that it scores.
        count: How many columns were asked for after the chosen token's; -1 for all.
        vocab_size: How many there are in all.
    """
    if row is None or not hasattr(row, "ranks"):
        rule = "was asked for, but no scores came with the tokens. Pass this row of the result's .logprobs."
        raise ParameterError(name, count, rule)
    count = vocab_size if count == -1 else count
    arrays = ids, values, ranks = np.atleast_2d(row.token_ids, row.values, row.ranks)
    fits = ids.ndim == 2 and len(ids) == len(tokens) and ids.shape[1] > min(count, vocab_size)
    if not fits or not ids.shape == values.shape == ranks.shape:
        rule = f"needs scores of shape [{len(tokens)}, {1 + count}], not {list(ids.shape)}. Pass one row's."
        raise ParameterError(name, count, rule)
    columns = [array[:, : 1 + count].tolist() for array in arrays]
    scores = []
    for token, entry in zip(tokens, map(Scores, *columns), strict=True):
        if token == PAD:
            continue
        if (scored := entry.token_ids[0]) != token:
            rule = f"came with the scores of token {scored}, not {token}. Pass the same row of both."
            if scored == PAD:
                rule = "came with the scores of a row that failed. Check its status, and end the request."
            raise ParameterError(name, count, rule)
        scores.append(entry)
    return scores
