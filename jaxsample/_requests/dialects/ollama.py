"""Ollama, by its api/types.go and llm/llama_server.go. It hands its options to llama.cpp's server."""

from jaxsample._requests.dialects.llama_cpp import LLAMA_CPP
from jaxsample._requests.dialects.table import Dialect, Keys, words

_PASSED_OVER = words(
    """
    _debug_render_only context draft_num_predict embedding_only f16_kv images keep_alive logits_all low_vram
    main_gpu num_batch num_ctx num_gpu num_gqa num_keep num_thread numa raw runner shift system template think
    truncate use_mlock use_mmap vocab_only
    """
)

OLLAMA = Dialect(
    keys=Keys(renamed={"num_predict": "max_tokens"}, passed_over=_PASSED_OVER),
    marks=_PASSED_OVER | {"format", "num_predict"},
    limits=("num_predict",),
    filter_order=LLAMA_CPP.filter_order,
    penalty_last_n=64,
    ranges=LLAMA_CPP.ranges,
    unset=LLAMA_CPP.unset,
)
