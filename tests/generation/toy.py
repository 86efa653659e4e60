"""A model whose logits are exact at any shape, and depend on every token in its cache."""

import functools

import flax.struct
import jax.numpy as jnp
import numpy as np
import tokenizers

import jaxsample as js
from jaxsample._tokenizer.tokenizer import Tokenizer

_PIN = {"all", "trace_replay"}
_LETTERS = "abcdefgh"
_HASHES = 61


@flax.struct.dataclass
class Toy:
    """The logits are `by_token[latest token] + by_hash[a hash of all tokens and their places]`."""

    by_token: np.ndarray
    by_hash: np.ndarray
    sampler_config: js.SamplerConfig = flax.struct.field(pytree_node=False)
    tokenizer: Tokenizer | None = flax.struct.field(pytree_node=False, default=None)

    def init_cache(self, rows, length):
        return jnp.zeros((rows, length), jnp.int32)

    def __call__(self, cache, tokens, positions):
        places = jnp.arange(cache.shape[1])
        columns = jnp.where(positions < 0, cache.shape[1], positions)
        cache = cache.at[jnp.arange(len(cache))[:, None], columns].set(tokens + 1, mode="drop")
        seen = jnp.where(places <= positions[..., None], (cache * (places + 1) % _HASHES)[:, None], 0)
        logits = self.by_token[tokens] + self.by_hash[seen.sum(-1) % _HASHES]
        return jnp.where(positions[..., None] < 0, jnp.nan, logits), cache

    def logits(self, ids):
        """Those after `ids`, without a cache."""
        total = sum((token + 1) * (place + 1) for place, token in enumerate(ids))
        return self.by_token[ids[-1]] + self.by_hash[total % _HASHES]

    def logprobs(self, ids, temperature=1):
        logits = self.logits(ids).astype(np.float64) / temperature
        return logits - np.logaddexp.reduce(logits)

    def greedy(self, ids, count):
        ids = list(ids)
        for _ in range(count):
            ids.append(int(self.logits(ids).argmax()))
        return ids[-count:]

    def with_nan_after(self, token):
        by_token = self.by_token.copy()
        by_token[token, 0] = np.nan
        return self.replace(by_token=by_token)


def toy(vocab_size, seed=0, **config):
    rng = np.random.default_rng(seed)
    by_token, by_hash = rng.normal(0, 2, (vocab_size, vocab_size)), rng.normal(0, 1, (_HASHES, vocab_size))
    return Toy(np.float32(by_token), np.float32(by_hash), js.SamplerConfig(vocab_size=vocab_size, **config))


@functools.cache
def byte_tokenizer():
    """Each byte is the token of that id, and EOS is 256."""
    # Byte-level tokenizers spell the printable bytes as themselves, and the others from U+0100 on.
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    vocabulary = {chr(byte): byte for byte in printable} | {chr(256 + i): b for i, b in enumerate(others)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["</s>"])
    template = "{% for message in messages %}Q: {{ message.content }} {% endfor %}A:"
    return Tokenizer(backend, {"eos_token": "</s>", "chat_template": template}, {"top_k": 1})


@functools.cache
def speller():
    """A toy that writes a few letters, over and over, and rarely ends. Its tests share one pin."""
    model = toy(257, eos_token_ids=[256], max_model_len=128, max_logprobs=3, pin=_PIN)
    model.by_hash[:, list(_LETTERS.encode())] += 20
    model.by_hash[:, 256] += 14
    return model.replace(tokenizer=byte_tokenizer())
