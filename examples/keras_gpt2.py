"""Adapts keras-hub's GPT-2 to the `Model` protocol, checks the adapter, and generates with it.

pip install keras-hub
KERAS_BACKEND=jax python examples/keras_gpt2.py
"""

import flax.struct
import jax
import jax.numpy as jnp
import keras
import keras_hub
import numpy as np

import jaxsample as js

NAME = "openai-community/gpt2"


@flax.struct.dataclass
class KerasGPT2:
    """The weights are the pytree's leaves, so that `jit` takes them as arguments and not as constants."""

    weights: list[jax.Array]
    network: keras_hub.models.GPT2CausalLM = flax.struct.field(pytree_node=False)
    sampler_config: js.SamplerConfig = flax.struct.field(pytree_node=False)
    tokenizer: js.Tokenizer = flax.struct.field(pytree_node=False)

    def init_cache(self, rows: int, length: int) -> jax.Array:
        backbone = self.network.backbone
        heads = backbone.num_heads, backbone.hidden_dim // backbone.num_heads
        return jnp.zeros((rows, backbone.num_layers, 2, length, *heads), self.network.compute_dtype)

    def __call__(
        self, cache: jax.Array, tokens: jax.Array, positions: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        # Keras has one cache index for the whole batch. Under `vmap`, each row is a batch of its own.
        return jax.vmap(self._read_row)(cache, tokens, positions[:, 0])

    def _read_row(self, cache: jax.Array, tokens: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        with keras.StatelessScope(zip(self.network.weights, self.weights, strict=True)):
            logits, _, written = self.network.call_with_cache(tokens[None], cache[None], start.clip(0))
        # Padding after a row's tokens does no harm, as those places are written again before they are read.
        # A row that is nothing but padding would land on its own first tokens.
        return logits[0], jnp.where(start < 0, cache, written[0])


def load() -> KerasGPT2:
    network = keras_hub.models.GPT2CausalLM(keras_hub.models.GPT2Backbone.from_preset(f"hf://{NAME}"))
    tokenizer = js.load_tokenizer(NAME)
    config = js.SamplerConfig(
        vocab_size=network.backbone.vocabulary_size,
        eos_token_ids=tokenizer.eos_token_ids,
        max_model_len=network.backbone.max_sequence_length,
    )
    return KerasGPT2([weight.value for weight in network.weights], network, config, tokenizer)


def main() -> None:
    model = load()
    js.check_model(model)
    print("The adapter follows the protocol.")

    prompts = ["The capital of France is", "Once upon a time, in a village by the sea, there"]
    for result in js.generate(model, prompts, js.SamplingParams(temperature=0, max_tokens=12)):
        print(repr(result.prompt), "->", repr(result.outputs[0].text))
        # Keras's own pass, which has no cache, must find the same tokens likeliest.
        output = result.outputs[0].token_ids
        ids = np.array([result.prompt_token_ids + output])
        logits = model.network({"token_ids": ids, "padding_mask": np.ones_like(ids)})
        assert logits[0, -len(output) - 1 : -1].argmax(-1).tolist() == output


if __name__ == "__main__":
    main()
