"""A compact Llama in Flax NNX, with a key-value cache. It also runs Qwen2 and Qwen3."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxsample._core.tokens import PAD, Tokens
from jaxsample._params.config import SamplerConfig
from jaxsample._tokenizer.tokenizer import Tokenizer
from jaxsample.demo.checkpoint import LlamaConfig, Weights

# A GPU's default would round the operands of float32 products to ten bits.
PRECISION = jax.lax.Precision.HIGHEST

LayerCache = tuple[jax.Array, jax.Array]
"""Keys and values, each `[B, key-value heads, length, head_dim]`."""


def linear(x: jax.Array, weight: nnx.Param) -> jax.Array:
    """Multiplies `[..., in]` by a weight stored as `[out, in]`."""
    return jnp.einsum("...i,oi->...o", x, weight[...], precision=PRECISION)


def rms_norm(x: jax.Array, scale: nnx.Param, epsilon: float) -> jax.Array:
    """Scales the last axis to a root mean square of 1, in float32, and then by `scale`."""
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + epsilon)
    return wide.astype(x.dtype) * scale[...]


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Rotary position embedding: turns each pair `(x[i], x[i + head_dim / 2])` by its angle."""
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Layer(nnx.Module):
    """Grouped-query attention, then a gated feed-forward network."""

    def __init__(self, config: LlamaConfig, weights: Weights, index: int) -> None:
        def param(name: str, *shape: int, part: str = "weight") -> nnx.Param:
            return nnx.Param(weights(f"model.layers.{index}.{name}.{part}", *shape))

        width, inner = config.hidden_size, config.intermediate_size
        query_width = config.num_attention_heads * config.head_dim
        key_width = config.num_key_value_heads * config.head_dim
        self.config = config
        self.attention_norm = param("input_layernorm", width)
        self.query = param("self_attn.q_proj", query_width, width)
        self.key = param("self_attn.k_proj", key_width, width)
        self.value = param("self_attn.v_proj", key_width, width)
        if config.model_type == "qwen2":
            self.query_bias = param("self_attn.q_proj", query_width, part="bias")
            self.key_bias = param("self_attn.k_proj", key_width, part="bias")
            self.value_bias = param("self_attn.v_proj", key_width, part="bias")
        if config.model_type == "qwen3":
            self.query_norm = param("self_attn.q_norm", config.head_dim)
            self.key_norm = param("self_attn.k_norm", config.head_dim)
        self.output = param("self_attn.o_proj", width, query_width)
        self.mlp_norm = param("post_attention_layernorm", width)
        self.gate = param("mlp.gate_proj", inner, width)
        self.up = param("mlp.up_proj", inner, width)
        self.down = param("mlp.down_proj", width, inner)

    @jax.jit  # Traced once for all layers.
    def __call__(
        self, cache: LayerCache, x: jax.Array, positions: jax.Array, cos: jax.Array, sin: jax.Array
    ) -> tuple[jax.Array, LayerCache]:
        """Updates the activations `[B, T, hidden_size]` and this layer's cache."""
        rows, heads, length, head_dim = cache[0].shape
        query, key, value = self._project(rms_norm(x, self.attention_norm, self.config.rms_norm_eps))
        # Padding is sent past the end, where a write is dropped; -1 would wrap around.
        column = jnp.where(positions < 0, length, positions)
        place = np.arange(rows)[:, None, None], np.arange(heads), column[..., None]
        keys = cache[0].at[place].set(rotate(key, cos, sin), mode="drop")
        values = cache[1].at[place].set(value, mode="drop")

        # With these orders of operands and axes, XLA reads the cache in place instead of transposing it.
        query = rotate(query, cos, sin).reshape(*positions.shape, heads, -1, head_dim)
        scores = jnp.einsum("bhsd,bthgd->bhstg", keys, query, precision=PRECISION)
        scores = jnp.moveaxis(scores, 2, -1).astype(jnp.float32) * head_dim**-0.5
        visible = jnp.arange(length) <= column[:, None, :, None, None]
        attention = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)).astype(x.dtype)
        mixed = jnp.einsum("bhtgs,bhsd->bhtgd", attention, values, precision=PRECISION)
        x += linear(mixed.swapaxes(1, 2).reshape(*positions.shape, -1), self.output)

        h = rms_norm(x, self.mlp_norm, self.config.rms_norm_eps)
        x += linear(jax.nn.silu(linear(h, self.gate)) * linear(h, self.up), self.down)
        return x, (keys, values)

    def _project(self, h: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The queries, keys and values of `[B, T, hidden_size]`, each `[B, T, its heads, head_dim]`."""
        config = self.config
        query, key, value = (linear(h, weight) for weight in (self.query, self.key, self.value))
        if config.model_type == "qwen2":
            query += self.query_bias[...]
            key += self.key_bias[...]
            value += self.value_bias[...]
        query, key, value = (x.reshape(*h.shape[:2], -1, config.head_dim) for x in (query, key, value))
        if config.model_type == "qwen3":
            query = rms_norm(query, self.query_norm, config.rms_norm_eps)
            key = rms_norm(key, self.key_norm, config.rms_norm_eps)
        return query, key, value


class Llama(nnx.Module):
    """A Llama that follows the `Model` protocol. `load_model` makes one.

    The layers are unrolled. A scan would compile faster, but on a CPU it copies every layer's weights and
    cache at every step.
    """

    def __init__(
        self,
        config: LlamaConfig,
        weights: Weights,
        sampler_config: SamplerConfig,
        tokenizer: Tokenizer | None,
    ) -> None:
        self.config = config
        self.sampler_config = sampler_config
        self.tokenizer = tokenizer
        table = config.vocab_size, config.hidden_size
        self.embedding = nnx.Param(weights("model.embed_tokens.weight", *table))
        self.layers = nnx.List([Layer(config, weights, i) for i in range(config.num_hidden_layers)])
        self.norm = nnx.Param(weights("model.norm.weight", config.hidden_size))
        self.head = None if config.tie_word_embeddings else nnx.Param(weights("lm_head.weight", *table))

    def init_cache(self, rows: int, length: int) -> list[LayerCache]:
        """An empty cache for `rows` sequences of up to `length` tokens."""
        shape, dtype = (rows, self.config.num_key_value_heads, length, self.config.head_dim), self.norm.dtype
        return [(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in self.layers]

    def __call__(
        self, cache: list[LayerCache], tokens: jax.Array, positions: jax.Array
    ) -> tuple[jax.Array, list[LayerCache]]:
        """Maps tokens and positions `[B, T]` to logits `[B, T, V]` and the updated cache."""
        hidden, cache = self._read(cache, tokens, positions)
        return linear(hidden, self._head), cache

    def hidden_states(self, tokens: Tokens) -> jax.Array:
        """Maps whole sequences `[B, T]` to the states `[B, T, D]` that `output_head` turns into logits.

        The state at a position scores the token after it. Those at padding are finite, and mean nothing.
        """
        rows, length = tokens.ids.shape
        positions = jnp.where(tokens.mask, jnp.arange(length, dtype=jnp.int32)[None], PAD)
        return self._read(self.init_cache(rows, length), jnp.asarray(tokens.ids), positions)[0]

    @property
    def output_head(self) -> jax.Array:
        """`[D, V]`: the logits are `hidden_states(tokens) @ output_head`."""
        return self._head[...].T

    @property
    def _head(self) -> nnx.Param:
        return self.embedding if self.head is None else self.head

    def _read(
        self, cache: list[LayerCache], tokens: jax.Array, positions: jax.Array
    ) -> tuple[jax.Array, list[LayerCache]]:
        x = self.embedding[...].at[tokens].get(mode="clip")
        angles = positions[..., None, None].astype(jnp.float32) * self.config.rotary_frequencies()
        cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
        updated = []
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            x, layer_cache = layer(layer_cache, x, positions, cos, sin)
            updated.append(layer_cache)
        return rms_norm(x, self.norm, self.config.rms_norm_eps), updated
