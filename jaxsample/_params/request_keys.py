"""Which keys a request body may have."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from jaxsample._params.errors import ParameterError
from jaxsample._params.other_samplers import NEUTRAL, TUNING, is_one_of
from jaxsample._params.validated import suggestion

# Keys about the prompt, the transport, the response's layout or the server: OpenAI's and vLLM's, then
# llama.cpp's, then Ollama's.
_PASSED_OVER = frozenset(
    """
    access_programs add_generation_prompt add_special_tokens audio background background_options cache_prompt
    cache_salt chat_template chat_template_kwargs context_management continue_final_message conversation
    documents ec_transfer_params enable_response_messages guided_decoding_backend image include_reasoning
    input instructions kv_transfer_params max_tool_calls media_io_kwargs messages metadata mm_payload
    mm_processor_kwargs modalities model moderation prediction previous_input_messages previous_response_id
    priority prompt prompt_cache_key prompt_cache_options prompt_cache_retention prompt_embeds reasoning
    reasoning_effort request_id return_mm_kwargs return_prompt_text return_token_ids return_token_offsets
    return_tokens_as_token_ids return_weight_versions safety_identifier service_tier session_id
    storage_routing store stream stream_options suffix truncate_prompt_tokens truncation truncation_side user
    verbosity web_search_options

    backend_sampling chat_format generation_prompt id_slot lora n_cache_reuse n_discard n_keep
    parse_tool_calls reasoning_format reasoning_in_content response_fields return_progress return_tokens
    speculative.n_max speculative.n_min speculative.p_min speculative.types thinking_forced_open
    timings_per_token verbose

    context f16_kv images keep_alive low_vram main_gpu num_batch num_ctx num_gpu num_keep num_thread numa raw
    runner shift system template think truncate use_mlock use_mmap vocab_only
    """.split()  # noqa: SIM905
)

_FOR_BEAM_SEARCH = "asks for a beam search. Build a BeamSearchParams instead."
# Keys that do concern sampling, with the values at which they ask for nothing, and the rule for any other.
_ONLY_NEUTRAL: dict[str, tuple[tuple[object, ...], str]] = {
    "best_of": ((1,), "asks to rank outputs, which is not offered. Use n, and compare cumulative_logprob."),
    "use_beam_search": ((False,), _FOR_BEAM_SEARCH),
    "length_penalty": (NEUTRAL["length_penalty"], _FOR_BEAM_SEARCH),
    "num_beams": (NEUTRAL["num_beams"], _FOR_BEAM_SEARCH),
    "samplers": ((), "sets the order of the stages, which is fixed here. Remove it, or use processors."),
    "do_sample": ((True,), "asks for greedy decoding. Use a temperature of 0 instead."),
    "logits_processors": (
        ([], ()),
        "cannot come from a request. Add them with clone(logits_processors=...).",
    ),
    "extra_body": (({},), "is an argument of OpenAI's client, not a key. Move its entries to the top level."),
    "version": ((), "marks stored parameters, which are not a request. Read them with from_json."),
}


def check_keys(given: Mapping[str, Any], understood: Collection[str]) -> None:
    """Refuses a key that is not `understood`, unless it does not concern sampling or asks for nothing."""
    for key, value in given.items():
        if key in _ONLY_NEUTRAL:
            neutral, rule = _ONLY_NEUTRAL[key]
            if not is_one_of(value, [*neutral, given.get("n")] if key == "best_of" else neutral):
                raise ParameterError(key, value, rule)
        elif key in understood or key in _PASSED_OVER or key in TUNING:
            continue
        elif key not in NEUTRAL:
            way_out = suggestion(str(key), {*understood, *_PASSED_OVER})
            raise ParameterError(key, ..., f"is not a known request key. {way_out}")
        elif not is_one_of(value, NEUTRAL[key]):
            or_else = f", or set it to {json.dumps(NEUTRAL[key][0])}" if NEUTRAL[key] else ""
            raise ParameterError(key, value, f"asks for something that is not offered. Remove it{or_else}.")
