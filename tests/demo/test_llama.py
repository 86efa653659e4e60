import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import jaxsample as js
from jaxsample._core.errors import ParameterError
from jaxsample.demo import load_model, loading
from tests.demo.families import write_checkpoint

CONFIG = {
    "model_type": "llama",
    "vocab_size": 37,
    "hidden_size": 24,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rope_theta": 50.0,
    "rope_scaling": None,
    "eos_token_id": [2, 5],
}
LAYER_SHAPES = {
    "input_layernorm": (24,),
    "self_attn.q_proj": (24, 24),
    "self_attn.k_proj": (8, 24),
    "self_attn.v_proj": (8, 24),
    "self_attn.o_proj": (24, 24),
    "post_attention_layernorm": (24,),
    "mlp.gate_proj": (20, 24),
    "mlp.up_proj": (20, 24),
    "mlp.down_proj": (24, 20),
}
SHAPES = {"model.embed_tokens": (37, 24), "model.norm": (24,), "lm_head": (37, 24)} | {
    f"model.layers.{i}.{name}": shape for i in range(2) for name, shape in LAYER_SHAPES.items()
}
RNG = np.random.default_rng(0)
WEIGHTS = {
    f"{name}.weight": RNG.normal(len(shape) == 1, 0.3, shape).astype(jnp.bfloat16)
    for name, shape in SHAPES.items()
}
TOKENS = RNG.integers(37, size=(2, 8), dtype=np.int32)
POSITIONS = np.tile(np.arange(8, dtype=np.int32), (2, 1))

forward = jax.jit(lambda model, *args: model(*args))


def write_model(folder, weights=WEIGHTS, **changes):
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    save_file(weights, folder / "model.safetensors")
    return folder


def without(name):
    return {key: value for key, value in WEIGHTS.items() if key != name}


def one_pass(model):
    return forward(model, model.init_cache(2, 8), TOKENS, POSITIONS)[0]


def plain_llama(tokens, head="lm_head"):
    """Float64 logits of one row, a head at a time, with no cache."""
    w = {name.removesuffix(".weight"): value.astype(np.float64) for name, value in WEIGHTS.items()}
    turns = np.exp(1j * np.arange(len(tokens))[:, None] / 50.0 ** np.array([0, 0.5]))

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * w[name]

    def turned(x):
        return (x[:, :2] + 1j * x[:, 2:]) * turns

    x = w["model.embed_tokens"][tokens]
    for layer in ("model.layers.0.", "model.layers.1."):
        h = norm(x, layer + "input_layernorm")
        q, k, v = ((h @ w[f"{layer}self_attn.{n}_proj"].T).reshape(len(x), -1, 4) for n in "qkv")
        mixed = []
        for i in range(6):
            mass = np.tril(np.exp((turned(q[:, i]) @ turned(k[:, i // 3]).conj().T).real / 2))
            mixed.append(mass / mass.sum(1, keepdims=True) @ v[:, i // 3])
        x = x + np.hstack(mixed) @ w[layer + "self_attn.o_proj"].T
        h = norm(x, layer + "post_attention_layernorm")
        gate, up = h @ w[layer + "mlp.gate_proj"].T, h @ w[layer + "mlp.up_proj"].T
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w[layer + "mlp.down_proj"].T
    return norm(x, "model.norm") @ w[head].T


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load_model(write_model(tmp_path_factory.mktemp("llama")))


def test_logits_equal_those_of_plain_numpy(model):
    np.testing.assert_allclose(one_pass(model), [plain_llama(row) for row in TOKENS], atol=1e-4)


def test_the_sampler_config_comes_from_the_checkpoint(model):
    config = model.sampler_config
    assert (config.vocab_size, config.eos_token_ids, config.max_model_len) == (37, (2, 5), 64)
    assert model.tokenizer is None


def test_a_tied_head_is_the_embedding(tmp_path):
    tied = load_model(write_model(tmp_path, without("lm_head.weight"), tie_word_embeddings=True))
    np.testing.assert_allclose(one_pass(tied)[0], plain_llama(TOKENS[0], "model.embed_tokens"), atol=1e-4)


def test_chunked_prefill_and_decode_equal_one_pass(model):
    cache, pieces = model.init_cache(2, 8), []
    for start, end in [(0, 3), (3, 6), (6, 7), (7, 8)]:
        logits, cache = forward(model, cache, TOKENS[:, start:end], POSITIONS[:, start:end])
        pieces.append(logits)
    np.testing.assert_allclose(np.concatenate(pieces, axis=1), one_pass(model), atol=1e-4)


def test_padding_leaves_the_cache_and_the_other_tokens_alone(model):
    _, full = forward(model, model.init_cache(2, 8), TOKENS, POSITIONS)
    tokens = np.int32([[-1, 999, *TOKENS[0, :5], 3], [1] * 8])
    positions = np.int32([[-1, -1, 0, 1, 2, 3, 4, -1], [-1] * 8])
    logits, cache = forward(model, full, tokens, positions)
    np.testing.assert_allclose(logits[0, 2:7], one_pass(model)[0, :5], atol=1e-4)
    for before, after in zip(jax.tree.leaves(full), jax.tree.leaves(cache), strict=True):
        np.testing.assert_array_equal(after[0, :, 5:], before[0, :, 5:])
        np.testing.assert_array_equal(after[1], before[1])


def test_rejected_drafts_are_overwritten_and_never_seen(model):
    drafted = np.where(POSITIONS < 4, TOKENS, (TOKENS + 1) % 37)
    _, cache = forward(model, model.init_cache(2, 8), drafted, POSITIONS)
    logits, _ = forward(model, cache, TOKENS[:, 4:5], POSITIONS[:, 4:5])
    np.testing.assert_allclose(logits, one_pass(model)[:, 4:5], atol=1e-4)


@pytest.mark.optimized
def test_a_step_reuses_a_donated_cache(model):
    cache = model.init_cache(2, 4096)
    step = jax.jit(type(model).__call__, donate_argnums=1).lower(
        model, cache, TOKENS[:, :1], POSITIONS[:, :1]
    )
    memory = step.compile().memory_analysis()
    assert memory.alias_size_in_bytes == sum(leaf.nbytes for leaf in jax.tree.leaves(cache))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", jnp.bfloat16, np.float16])
def test_narrow_dtypes_stay_close(model, tmp_path, dtype):
    logits = one_pass(load_model(write_model(tmp_path), dtype))
    assert logits.dtype == dtype
    assert np.abs(logits.astype(np.float32) - one_pass(model)).mean() < 0.05


def test_sharded_weights_and_the_newer_config_give_the_same_model(model, tmp_path):
    write_model(tmp_path, rope_theta=None, rope_parameters={"rope_type": "default", "rope_theta": 50.0})
    (tmp_path / "model.safetensors").unlink()
    weight_map = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(WEIGHTS)}
    for file in set(weight_map.values()):
        save_file({name: WEIGHTS[name] for name in WEIGHTS if weight_map[name] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    np.testing.assert_array_equal(one_pass(load_model(tmp_path)), one_pass(model))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, "model_type='gpt2'"),
        ({"model_type": ["llama"] * 999}, r"model_type=\[.{0,70}\], which"),
        ({"rope_scaling": "linear"}, "rope_scaling='linear', where an object"),
        ({"rope_parameters": [2]}, r"rope_parameters=\[2\], where an object"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "no low_freq_factor in its rope_scaling"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling.type='dynamic'"),
        ({"rope_scaling": {"type": "linear", "factor": "twice"}}, "bad factor"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "use_sliding_window"),
        ({"num_key_value_heads": 4}, "does not divide"),
        ({"head_dim": 3}, "head_dim"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type='yarn'"),
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights_are_fetched(
    tmp_path, monkeypatch, changes, cause
):
    fetched = []
    write_model(tmp_path, **changes)
    monkeypatch.setattr(loading, "model_folder", lambda name, patterns: fetched.extend(patterns) or tmp_path)
    with pytest.raises(ParameterError, match=cause) as refusal:
        load_model(tmp_path)
    assert refusal.value.parameter == "model"
    assert fetched and all(name.endswith(".json") for name in fetched)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_missing_or_damaged_file_is_named(tmp_path, name):
    path = write_model(tmp_path) / name
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ParameterError, match=name):
        load_model(tmp_path)
    path.unlink()
    with pytest.raises(ParameterError, match=name):
        load_model(tmp_path)


@pytest.mark.parametrize("weight_map", [None, ["model.safetensors"], {"model.norm.weight": 1}])
def test_a_broken_index_is_named(tmp_path, weight_map):
    (write_model(tmp_path) / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": weight_map})
    )
    with pytest.raises(ParameterError, match="no weight_map"):
        load_model(tmp_path)


def test_quantized_weights_are_refused(tmp_path):
    with pytest.raises(ParameterError, match="quantized to I8"):
        load_model(write_model(tmp_path, WEIGHTS | {"model.norm.weight": np.ones(24, np.int8)}))


def test_weights_that_do_not_fit_the_config_are_refused(tmp_path):
    with pytest.raises(ParameterError, match=r"no tensor lm_head\.weight"):
        load_model(write_model(tmp_path, without("lm_head.weight")))
    with pytest.raises(ParameterError, match=r"gate_proj\.weight of shape \(20, 24\)"):
        load_model(write_model(tmp_path, intermediate_size=21))


@pytest.mark.parametrize("dtype", [np.int8, "float64", "half precision", None])
def test_another_dtype_is_refused(tmp_path, dtype):
    with pytest.raises(ParameterError, match="dtype"):
        load_model(write_model(tmp_path), dtype)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "dtype"), [("qwen2", "float32"), ("qwen3", "bfloat16")])
def test_it_follows_the_protocol(family, dtype, tmp_path):
    assert js.check_model(load_model(write_checkpoint(family, tmp_path), dtype)) is None


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_the_hidden_states_and_the_head_make_the_logits(family, tmp_path):
    model = load_model(write_checkpoint(family, tmp_path))
    tokens = js.Tokens.from_lists([[3, 1, 4, 1], [5, 9]])

    @jax.jit
    def both(model):
        logits, _ = model(model.init_cache(2, 8), tokens.ids.clip(0), np.tile(np.arange(4), (2, 1)))
        return model.hidden_states(tokens) @ model.output_head, logits

    ours, wanted = both(model)
    np.testing.assert_allclose(ours[tokens.mask], wanted[tokens.mask], atol=1e-4)
    assert np.isfinite(ours).all()
