"""What a Llama or Qwen checkpoint holds: an architecture, and named tensors."""

import reprlib
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np
import pydantic
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

from jaxsample._core.errors import ParameterError

Weights = Callable[..., jax.Array]
"""`weights(name, *shape)` gives the checkpoint's tensor of that name, which has that shape."""

Refusal = Callable[[str], ParameterError]
"""Makes the error for a checkpoint's fault, such as "has no config.json"."""

# For each model_type, the entries that transformers assumes, where they differ from LlamaConfig's defaults.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "qwen2": {"max_position_embeddings": 32768},
    "qwen3": {"max_position_embeddings": 32768, "head_dim": 128},
}
# Entries of config.json, with the only value that is implemented. It is also the value if they are absent.
_SUPPORTED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "quantization_config": None,
}
# For each kind of rotary scaling, the settings that it needs.
_ROPE_TYPES = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


class LlamaConfig(BaseModel, frozen=True, allow_inf_nan=False):
    """The architecture, with the names and defaults of a checkpoint's config.json.

    A Qwen2 is a Llama with biases on its queries, keys and values. A Qwen3 is one that normalises each head's
    query and key. The fields from `rope_type` on are the entries of `rope_scaling` or `rope_parameters`.
    """

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt = Field(default_factory=lambda known: known["num_attention_heads"])
    head_dim: PositiveInt = Field(
        default_factory=lambda known: known["hidden_size"] // known["num_attention_heads"]
    )
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    rope_theta: PositiveFloat = 10000.0
    tie_word_embeddings: bool = False
    model_type: Literal["llama", "qwen2", "qwen3"] = "llama"
    rope_type: Literal["default", "linear", "llama3"] = "default"
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveInt = 8192

    def rotary_frequencies(self) -> np.ndarray:
        """float32 `[head_dim / 2]`: the angle by which each pair of a head turns from a token to the next."""
        frequencies = self.rope_theta ** -(np.arange(0, self.head_dim, 2) / self.head_dim)
        if self.rope_type == "linear":
            frequencies /= self.factor
        elif self.rope_type == "llama3":
            # Only the pairs that turn few times over the original context are slowed.
            turns = self.original_max_position_embeddings * frequencies / (2 * np.pi)
            frequencies *= np.interp(
                turns, [self.low_freq_factor, self.high_freq_factor], [1 / self.factor, 1]
            )
        return frequencies.astype(np.float32)


def read_architecture(entries: dict[str, Any], refusal: Refusal) -> LlamaConfig:
    """The architecture that the entries of a config.json describe, if it is implemented."""
    model_type = entries.get("model_type")
    if not isinstance(model_type, str) or model_type not in _DEFAULTS:
        raise refusal(f"has model_type={reprlib.repr(model_type)}, which is not implemented")
    entries = _DEFAULTS[model_type] | entries | _rope_entries(entries, refusal)
    for name, value in _SUPPORTED.items():
        if entries.get(name, value) != value:
            raise refusal(f"has {name}={reprlib.repr(entries[name])}, which is not implemented")
    if model_type != "llama" and entries.get("use_sliding_window"):
        raise refusal("has use_sliding_window=True, which is not implemented")
    try:
        config = LlamaConfig.model_validate(entries)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise refusal(f"has a bad {first['loc'][0]} in config.json: {first['msg'].lower()}") from None
    if config.num_attention_heads % config.num_key_value_heads:
        raise refusal("has a num_key_value_heads in config.json that does not divide num_attention_heads")
    if config.head_dim % 2 or not config.head_dim:
        raise refusal(f"has heads of {config.head_dim} values (head_dim), which cannot be turned in pairs")
    if config.rope_type == "llama3" and config.low_freq_factor >= config.high_freq_factor:
        raise refusal("has a low_freq_factor in config.json that is not below high_freq_factor")
    return config


def _rope_entries(entries: dict[str, Any], refusal: Refusal) -> dict[str, Any]:
    """The rotary settings, whose place and names have changed between versions of transformers."""
    rope: dict[str, Any] = {}
    for name in ("rope_scaling", "rope_parameters"):
        given = entries.get(name, {})
        if not isinstance(given, dict):
            example = '{"rope_type": "linear", "factor": 2}'
            raise refusal(f"has {name}={reprlib.repr(given)}, where an object such as {example} belongs")
        rope |= {key: value for key, value in given.items() if value is not None}
        for key in filter(given.get, ("type", "rope_type")):
            kind = rope["rope_type"] = given[key]
            if not isinstance(kind, str) or kind not in _ROPE_TYPES:
                raise refusal(f"has {name}.{key}={reprlib.repr(kind)}, which is not implemented")
        for needed in _ROPE_TYPES[rope.get("rope_type", "default")]:
            if needed not in rope:
                raise refusal(f"has no {needed} in its {name}")
    return {"rope_type": "default"} | rope
