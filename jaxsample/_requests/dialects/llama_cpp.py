"""llama.cpp's server, by its tools/server/server-schema.cpp and common/sampling.cpp."""

import math

from jaxsample._requests.dialects.table import Dialect, Keys, words

# Its samplers in their default order, and the fields that turn each one on.
SAMPLERS = {
    "penalties": ("repetition_penalty", "frequency_penalty", "presence_penalty"),
    "dry": ("dry_multiplier",),
    "top_n_sigma": ("top_n_sigma",),
    "top_k": ("top_k",),
    "typical": ("typical_p",),
    "top_p": ("top_p",),
    "min_p": ("min_p",),
    "xtc": ("xtc_probability",),
    "temperature": ("temperature", "dynatemp_range"),
}
# The key `samplers` is a string of letters, or a list of names with `_` or `-` between their words.
SAMPLER_LETTERS = dict(zip("edskypmxt", SAMPLERS, strict=True)) | {"a": "adaptive_p", "f": "tfs_z"}
SAMPLER_ALIASES = {
    "nucleus": "top_p",
    "temp": "temperature",
    "tfs": "tfs_z",
    "typ": "typical",
    "typ_p": "typical",
    "typical_p": "typical",
}
IDLE_SAMPLERS = ("adaptive_p", "tfs_z")  # The keys that would turn these on are refused.

_SERVER_NAMES = {
    "n_predict": "max_tokens",
    "n_cmpl": "n",
    "n_probs": "logprobs",
    "repeat_penalty": "repetition_penalty",
    "repeat_last_n": "penalty_last_n",
    "reasoning_budget_tokens": "thinking_token_budget",
    "thinking_budget_tokens": "thinking_token_budget",
    "typ_p": "typical_p",  # As its web UI sends it.
}
_COMMAND_LINE_NAMES = {
    "dynatemp_exp": "dynatemp_exponent",
    "mirostat_ent": "mirostat_tau",
    "mirostat_lr": "mirostat_eta",
    "mirostat_mode": "mirostat",
    "temp": "temperature",
    "top_nsigma": "top_n_sigma",
    "typical": "typical_p",
}
_PASSED_OVER = words(
    """
    backend_sampling cache_prompt chat_format chat_parser generation_prompt grammar_type id_slot image_data
    input_extra input_prefix input_suffix lora n_cache_reuse n_discard n_keep parse_tool_calls
    reasoning_control reasoning_format reasoning_in_content response_fields return_progress return_tokens
    slot_id speculative.n_max speculative.n_min speculative.ngram_min_hits speculative.ngram_size_m
    speculative.ngram_size_n speculative.p_min speculative.type speculative.types sse_ping_interval
    t_max_prompt_ms thinking_forced_open timings_per_token verbose
    """
)
_NOT_OFFERED: dict[str, tuple[object, ...]] = {
    "adaptive_target": (-1,),
    "grammar_lazy": (False,),
    "min_keep": (0, 1),
    "n_indent": (0,),
    "post_sampling_probs": (False,),
    "preserved_tokens": ([],),
    "t_max_predict_ms": (-1, 0),
    # The config's `thinking` has the markers of a thought, and what is forced at its end.
    "reasoning_budget_end_tag": ("",),
    "reasoning_budget_message": ("",),
    "reasoning_budget_start_tag": ("",),
}
_TUNING = words("adaptive_decay grammar_triggers")
_ONE_TOKEN = 1e-9  # A share of the mass that the first token always reaches, as it does llama.cpp's 0.

LLAMA_CPP = Dialect(
    keys=Keys(
        renamed=_SERVER_NAMES | _COMMAND_LINE_NAMES,
        passed_over=_PASSED_OVER,
        not_offered=_NOT_OFFERED,
        tuning=_TUNING,
    ),
    marks=_PASSED_OVER.union(_SERVER_NAMES, _NOT_OFFERED, _TUNING, ["grammar", "json_schema", "samplers"]),
    limits=("n_predict", "max_completion_tokens", "max_tokens"),
    filter_order=("top_n_sigma", "top_k", "typical", "top_p", "min_p", "xtc", "temperature"),
    penalty_last_n=64,
    ranges={
        "dynatemp_range": (0, math.inf),
        "min_p": (0, 1),
        "temperature": (0, math.inf),
        "top_k": (0, math.inf),
        "top_p": (_ONE_TOKEN, 1),
        "typical_p": (_ONE_TOKEN, 1),
        "xtc_probability": (0, 1),
        "xtc_threshold": (0, 1),
    },
    unset={
        "dry_base": (-math.inf, 1),
        "n_probs": (-math.inf, 1),
        "seed": (2**32 - 1, 2**32),  # -1, without a sign.
    },
    has_text_biases=True,
    ignore_eos_bans=True,
    mirostat_runs_alone=True,
    repeats={
        "custom_token_bans": "logit_bias",
        "dynamic_temperature": "dynatemp_range",
        "grammar_string": "grammar",
        "rep_pen_range": "repeat_last_n",
        "repetition_penalty_range": "repeat_last_n",
        "sampler_priority": "samplers",
        "temperature_last": "samplers",
    },
)
