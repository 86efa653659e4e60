"""The keys of transformers, and those that front ends such as SillyTavern send to every server."""

from jaxsample._requests.dialects.table import Keys, words

TRANSFORMERS = Keys(
    renamed={"max_new_tokens": "max_tokens"},
    not_offered={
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
    },
)

FRONT_ENDS = Keys(
    renamed={
        "ban_eos_token": "ban_eos",
        "nsigma": "top_n_sigma",
        "rep_pen": "repetition_penalty",
        "sampler_seed": "seed",
        "stopping_strings": "stop",
    },
    passed_over=words(
        """
        add_bos_token api_key api_server api_type legacy_api max_tokens_second speculative_ngram
        truncation_length
        """
    ),
    not_offered={
        "banned_strings": ([],),
        "custom_token_bans": ("", []),
        "dynamic_temperature": (False,),
        "grammar_string": ("",),
        "rep_pen_range": (0,),
        "rep_pen_slope": (1, 0),
        "repetition_decay": (0,),
        "repetition_penalty_range": (0,),
        "sampler_order": ([],),
        "sampler_priority": ([],),
        "skew": (0,),
        "smoothing_factor": (0,),
        "temperature_last": (False,),
        "tfs": (1,),
        "tfs_z": (1,),
    },
    tuning=words("dynatemp_high dynatemp_low negative_prompt smoothing_curve"),
)
