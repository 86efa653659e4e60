"""Drafting with a second, smaller model."""

import numpy as np

from jaxsample._core.errors import ParameterError, blame
from jaxsample._core.tokens import PAD
from jaxsample._generation.cached import CachedModel
from jaxsample._generation.calling import check_cache
from jaxsample._generation.inputs import read_config
from jaxsample._generation.model import Model
from jaxsample._slots.draft import draft
from jaxsample._slots.state import State
from jaxsample._tokenizer.tokenizer import backend_of


def check_drafter(drafter: Model, target: Model, longest: int, num_slots: int) -> None:
    """Refuses a model that cannot draft for the target, in sequences of up to `longest` tokens."""
    with blame("draft_model", ...):
        config = read_config(drafter, None)
        check_cache(drafter, num_slots, longest)
    if drafter.tokenizer is None or target.tokenizer is None:
        is_alike = config.vocab_size == target.sampler_config.vocab_size
    else:
        is_alike = backend_of(drafter.tokenizer).get_vocab() == backend_of(target.tokenizer).get_vocab()
    if not is_alike:
        rule = (
            "has another tokenizer than the model, so its ids mean other tokens. Use one of the same family."
        )
        raise ParameterError("draft_model", ..., rule)
    if longest > config.max_model_len:
        rule = (
            f"reads at most {config.max_model_len} tokens, and a request needs {longest}. Lower max_tokens."
        )
        raise ParameterError("draft_model", ..., rule)


def model_drafts(
    drafter: CachedModel,
    state: State,
    latest: np.ndarray,
    positions: np.ndarray,
    counts: np.ndarray,
    width: int,
) -> np.ndarray:
    """int32 `[B, width]`, padded with -1. Afterwards the drafter counts as having read nothing new.

    Args:
        drafter: Its cache holds all of each row but the latest token.
        state: The pool's.
        latest: int32 `[B]`: each row's latest token.
        positions: int32 `[B]`: where those stand.
        counts: `[B]`: the most drafts that each row has room for.
        width: The greatest of them, or more.
    """
    own_size = drafter.model.sampler_config.vocab_size  # Models of one family pad to different sizes.
    vocab_ids = np.arange(own_size, dtype=np.int32) if own_size < state.batch.config.vocab_size else None
    drafts, saved = np.full((len(latest), width), PAD, np.int32), drafter.save()
    for place in range(width):
        goes_on = (place < counts) & (latest != PAD)
        if not goes_on.any():
            break
        logits = drafter.read(latest[:, None], np.where(goes_on, positions + place, PAD)[:, None])
        drafts[:, place] = latest = np.where(goes_on, draft(state, logits, drafts, vocab_ids=vocab_ids), PAD)
    drafter.restore(saved)
    return drafts
