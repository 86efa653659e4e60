"""Loading a Llama or Qwen checkpoint in the Hugging Face format."""

import functools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxsample._core.errors import ParameterError
from jaxsample._core.extras import import_extra
from jaxsample._core.one_line import one_line
from jaxsample._params.config import SamplerConfig
from jaxsample._params.json_text import parse_json
from jaxsample._requests.generation_config import eos_token_ids
from jaxsample._tokenizer.hub import check_cached, model_folder, read_file
from jaxsample._tokenizer.tokenizer import Tokenizer, load_tokenizer, read_generation_config
from jaxsample.demo.checkpoint import LlamaConfig, Refusal, Weights, read_architecture

if TYPE_CHECKING:
    from jaxsample.demo.llama import Llama

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_SETTINGS = ("config.json", "generation_config.json", "tokenizer.json")
_INDEX = "model.safetensors.index.json"


def load_model(name_or_folder: str | os.PathLike = DEFAULT_MODEL, dtype: DTypeLike = jnp.float32) -> "Llama":
    """Loads a Llama (1 to 3), Qwen2 or Qwen3 model for `generate`, with its tokenizer if it has one.

    Args:
        name_or_folder: The name of a model on the Hugging Face hub, or a folder, with config.json and
            safetensors weights.
        dtype: Of the weights, the cache and the logits: float32, bfloat16 or float16.

    Returns:
        A `Model`. For training, its `hidden_states(tokens)` maps `Tokens` `[B, T]` to `[B, T, D]`, and its
        `output_head` is `[D, V]`.

    Raises:
        ParameterError: If the model is not found, or is of another kind. Its config is checked before
            its weights are downloaded.
    """
    if not any(dtype in (name, jnp.dtype(name)) for name in ("float32", "bfloat16", "float16")):
        raise ParameterError("dtype", dtype, "must be float32, bfloat16 or float16.")
    import_extra("safetensors", "demo")
    from jaxsample.demo.llama import Llama  # Not before: NNX needs the JAX that the extra asks for.

    folder, config, sampler_config, tokenizer = load_settings(name_or_folder)
    refusal = functools.partial(_refusal, name_or_folder)
    files = _weight_files(folder, refusal)
    folder = model_folder(name_or_folder, files)
    return Llama(
        config, _open_weights([folder / name for name in files], dtype, refusal), sampler_config, tokenizer
    )


def load_settings(
    name_or_folder: str | os.PathLike,
) -> tuple[Path, LlamaConfig, SamplerConfig, Tokenizer | None]:
    """A model's folder, and all of the model but its weights, which take far longer to fetch and read."""
    refusal = functools.partial(_refusal, name_or_folder)
    folder = model_folder(name_or_folder, [*_SETTINGS, _INDEX])
    has_weights = (folder / "model.safetensors").exists()
    check_cached(name_or_folder, folder, _SETTINGS if has_weights else [*_SETTINGS, _INDEX])
    entries = _read(folder / "config.json", refusal)
    config = read_architecture(entries, refusal)
    tokenizer = load_tokenizer(name_or_folder) if os.path.lexists(folder / "tokenizer.json") else None
    sampler_config = SamplerConfig(
        vocab_size=config.vocab_size,
        eos_token_ids=tokenizer.eos_token_ids if tokenizer else eos_token_ids(read_generation_config(folder)),
        max_model_len=config.max_position_embeddings,
    )
    return folder, config, sampler_config, tokenizer


def _refusal(name_or_folder: str | os.PathLike, fault: str) -> ParameterError:
    rule = f"{fault}. Use a Llama, Qwen2 or Qwen3 with safetensors weights, such as {DEFAULT_MODEL}."
    return ParameterError("model", os.fspath(name_or_folder), rule)


def _read(path: Path, refusal: Refusal) -> dict[str, Any]:
    """The entries of a JSON file, without its nulls."""
    if not path.is_file():
        raise refusal(f"has no {path.name}")
    refuse_file = functools.partial(ParameterError, "model", path.name)
    entries = parse_json(read_file(path, refuse_file), refuse_file)
    return {key: value for key, value in entries.items() if value is not None}


def _weight_files(folder: Path, refusal: Refusal) -> list[str]:
    if not (folder / _INDEX).exists():
        return ["model.safetensors"]
    file_of = _read(folder / _INDEX, refusal).get("weight_map")
    if not isinstance(file_of, dict) or not all(isinstance(name, str) for name in file_of.values()):
        raise refusal(f"has no weight_map in {_INDEX} that gives the name of a file for each tensor")
    return sorted(set(file_of.values()))


def _open_weights(paths: list[Path], dtype: DTypeLike, refusal: Refusal) -> Weights:
    safetensors = import_extra("safetensors", "demo")
    holders: dict[str, Any] = {}
    for path in paths:
        try:
            file = safetensors.safe_open(path, framework="numpy")
        except (OSError, safetensors.SafetensorError) as error:
            raise refusal(f"has no readable {one_line(path.name)} ({one_line(error)})") from None
        holders |= dict.fromkeys(file.keys(), file)

    def weights(name: str, *shape: int) -> jax.Array:
        if name not in holders:
            raise refusal(f"has no tensor {name}")
        if (stored := holders[name].get_slice(name).get_dtype()) not in ("F64", "F32", "F16", "BF16"):
            raise refusal(f"has a {name} that is quantized to {stored}, which is not implemented")
        tensor = holders[name].get_tensor(name)
        if tensor.shape != shape:
            raise refusal(f"has a {name} of shape {tensor.shape}, where its config.json implies {shape}")
        return jax.device_put(tensor.astype(dtype))

    return weights
