"""OpenAI's chats, completions and responses, with the keys that vLLM adds and in vLLM's meaning."""

from jaxsample._requests.dialects.table import Dialect, Keys, words

_PASSED_OVER = words(
    """
    access_programs add_generation_prompt add_special_tokens audio background background_options cache_salt
    chat_template chat_template_kwargs client_metadata context_management continue_final_message conversation
    documents ec_transfer_params enable_response_messages guided_decoding_backend image include_reasoning
    input instructions kv_transfer_params max_tool_calls media_io_kwargs messages metadata mm_payload
    mm_processor_kwargs modalities model moderation prediction previous_input_messages previous_response_id
    priority prompt prompt_cache_key prompt_cache_options prompt_cache_retention prompt_embeds reasoning
    reasoning_effort request_id return_mm_kwargs return_prompt_text return_token_ids return_token_offsets
    return_tokens_as_token_ids return_weight_versions safety_identifier service_tier session_id
    storage_routing store stream stream_options suffix truncate_prompt_tokens truncation truncation_side user
    verbosity web_search_options
    """
)

OPENAI = Dialect(
    keys=Keys(
        renamed={
            "max_output_tokens": "max_tokens",
            "max_completion_tokens": "max_tokens",
            "vllm_xargs": "extra_args",
        },
        passed_over=_PASSED_OVER,
    ),
    limits=("max_completion_tokens", "max_output_tokens", "max_tokens"),
    limits_completions=True,
    max_bias=100.0,
)
