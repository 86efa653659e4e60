"""The settings of other samplers that jaxsample lacks, and the values at which they ask for nothing."""

import contextlib
from collections.abc import Collection

from jaxsample._params.fields import plain

NEUTRAL: dict[str, tuple[object, ...]] = {
    # transformers
    "diversity_penalty": (0,),
    "early_stopping": (False,),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "guidance_scale": (1,),
    "length_penalty": (1,),
    "min_length": (0,),
    "num_beam_groups": (1,),
    "num_beams": (1,),
    "num_return_sequences": (1,),
    "penalty_alpha": (0,),
    "remove_invalid_values": (False,),
    "token_healing": (False,),
    "top_h": (),
    # llama.cpp, and the front ends that speak to several servers
    "adaptive_target": (-1,),
    "grammar_lazy": (False,),
    "min_keep": (0, 1),
    "n_indent": (0,),
    "post_sampling_probs": (False,),
    "preserved_tokens": ([],),
    "smoothing_factor": (0,),
    "t_max_predict_ms": (-1, 0),
    "tfs": (1,),
    "tfs_z": (1,),
    "top_a": (0,),
}

# These only tune one of the settings above, so they ask for nothing while that one is off.
TUNING = frozenset(["adaptive_decay", "grammar_triggers"])


def is_one_of(value: object, allowed: Collection[object]) -> bool:
    """`value in allowed`, where "1" passes for 1 and "false" for False, as elsewhere in a request."""
    return _unquoted(value) in map(_unquoted, allowed)


def is_between(value: object, low: float, high: float) -> bool:
    """Whether a value is a number, quoted or not, with `low <= value < high`."""
    number = _unquoted(value)
    return isinstance(number, int | float) and low <= number < high


def _unquoted(value: object) -> object:
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return float({"true": "1", "false": "0"}.get(value.strip().lower(), value))
    return plain(value)
