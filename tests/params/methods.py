"""A value for each field of the decoding methods, none of them its default."""

METHODS = {
    "no_repeat_ngram_size": 3, "dry_multiplier": 0.8, "dry_base": 2, "dry_allowed_length": 3,
    "dry_penalty_last_n": 64, "dry_sequence_breakers": [], "dry_sequence_breaker_ids": [[1, 2], [3]],
    "top_n_sigma": 1, "dynatemp_range": 0.5, "dynatemp_exponent": 2, "typical_p": 0.9, "epsilon_cutoff": 3e-4,
    "eta_cutoff": 2e-3, "xtc_probability": 0.5, "xtc_threshold": 0.2, "mirostat": 2, "mirostat_tau": 3,
    "mirostat_eta": 0.2, "top_a": 0.3,
}  # fmt: skip
