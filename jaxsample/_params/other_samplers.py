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
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "guidance_scale": (1,),
    "length_penalty": (1,),
    "min_length": (0,),
    "no_repeat_ngram_size": (0,),
    "num_beam_groups": (1,),
    "num_beams": (1,),
    "num_return_sequences": (1,),
    "penalty_alpha": (0,),
    "remove_invalid_values": (False,),
    "token_healing": (False,),
    "typical_p": (1,),
    # llama.cpp, and the front ends that speak to several servers
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "mirostat": (0,),
    "mirostat_mode": (0,),
    "repeat_penalty": (1,),
    "smoothing_factor": (0,),
    "tfs": (1,),
    "tfs_z": (1,),
    "top_a": (0,),
    "top_n_sigma": (-1, 0),
    "xtc_probability": (0,),
}

# These only tune one of the methods above, so they ask for nothing while that method is off.
TUNING = frozenset(
    """
    dry_allowed_length dry_base dry_penalty_last_n dry_sequence_breakers dynatemp_exponent mirostat_eta
    mirostat_tau repeat_last_n xtc_threshold
    """.split()  # noqa: SIM905
)


def is_one_of(value: object, allowed: Collection[object]) -> bool:
    """`value in allowed`, where "1" passes for 1 and "false" for False, as elsewhere in a request."""
    return _unquoted(value) in map(_unquoted, allowed)


def _unquoted(value: object) -> object:
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            return float({"true": "1", "false": "0"}.get(value.strip().lower(), value))
    return plain(value)
