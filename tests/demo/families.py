"""Tiny random checkpoints of each family that the demo loads.

`python -m tests.demo.families`, with transformers and torch installed, records their logits in families.json.
"""

import json
import tempfile
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

RECORDED = Path(__file__).with_suffix(".json")
TOKENS = [(7 * position * position + 3) % 11 for position in range(24)]
_SHARED = {
    "vocab_size": 11,
    "hidden_size": 32,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rope_theta": 100.0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# With these, a head's four pairs fall in all three of Llama 3's bands of frequency.
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "llama3": {
        "model_type": "llama",
        "rope_scaling": {"rope_type": "llama3", "original_max_position_embeddings": 40, **_LLAMA3},
    },
    "linear": {"model_type": "llama", "rope_scaling": {"type": "linear", "factor": 3.0}},
    "qwen2": {"model_type": "qwen2", "sliding_window": 4, "use_sliding_window": False},
    "qwen3": {"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": True},
}


def write_checkpoint(family, folder):
    config = _SHARED | FAMILIES[family]
    head = config.get("head_dim", 8)
    layer = {"input_layernorm.weight": (32,), "post_attention_layernorm.weight": (32,)}
    layer |= {"mlp.gate_proj.weight": (20, 32), "mlp.up_proj.weight": (20, 32)}
    layer |= {"mlp.down_proj.weight": (32, 20), "self_attn.o_proj.weight": (32, 4 * head)}
    for name, heads in {"q": 4, "k": 2, "v": 2}.items():
        layer[f"self_attn.{name}_proj.weight"] = (heads * head, 32)
        if family == "qwen2":
            layer[f"self_attn.{name}_proj.bias"] = (heads * head,)
        if family == "qwen3" and name != "v":
            layer[f"self_attn.{name}_norm.weight"] = (head,)
    shapes = {f"model.layers.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens.weight": (11, 32), "model.norm.weight": (32,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (11, 32)
    weights = {  # NumPy promises that RandomState's numbers never change.
        name: np.random.RandomState(zlib.crc32(name.encode())).normal("norm" in name, 0.3, shape).astype("f")
        for name, shape in shapes.items()
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def record():
    import torch
    import transformers

    logits = {}
    for family in FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            model = transformers.AutoModelForCausalLM.from_pretrained(write_checkpoint(family, Path(folder)))
            logits[family] = [round(x, 5) for x in model(torch.tensor([TOKENS])).logits[0, -1].tolist()]
    RECORDED.write_text(json.dumps({"transformers": transformers.__version__, "last_logits": logits}) + "\n")


if __name__ == "__main__":
    record()
