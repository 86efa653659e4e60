"""Sampling and scoring together: before an update, the importance ratio is 1 at every token."""

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from tests.generation.toy import byte_tokenizer

VOCAB_SIZE, WIDTH, DEPTH, SOFT_CAP, MAX_KEPT, MAX_TOKENS = 257, 384, 8, 8.0, 4, 24
LETTERS = list(range(ord("a"), ord("z") + 1))

CUTS_AND_BANS = [
    {},
    {"temperature": 0},
    {"top_k": 3},
    {"top_k": 40},
    {"top_p": 0.6},
    {"top_p": 0.95},
    {"min_p": 0.2},
    {"top_a": 0.9},
    {"top_n_sigma": 0.5},
    {"typical_p": 0.5},
    {"epsilon_cutoff": 0.03},
    {"eta_cutoff": 0.1},
    {"xtc_probability": 0.5, "xtc_threshold": 0.05},
    {"mirostat": 2, "mirostat_tau": 3},
    {"top_p": 0.5, "temperature": 3, "filter_order": ["top_p", "temperature"]},
    {"allowed_token_ids": LETTERS},
    {"allowed_token_ids": LETTERS, "top_p": 0.8},
    {"bad_words_token_ids": [[token] for token in LETTERS], "top_p": 0.7},
    {"no_repeat_ngram_size": 1, "top_p": 0.7},
    {"min_tokens": MAX_TOKENS, "max_tokens": None, "stop_token_ids": LETTERS},
    {"structured_outputs": {"regex": "([a-z]{2}[01] )+"}},
    {"structured_outputs": {"regex": "([a-z]{2}[01] )+"}, "top_p": 0.9},
]


@flax.struct.dataclass
class Bigram:
    """A model with a padded head, a bias and a soft cap, whose hidden state is its token's embedding."""

    embedding: jax.Array
    head: jax.Array
    bias: jax.Array
    sampler_config: js.SamplerConfig = flax.struct.field(pytree_node=False)
    tokenizer = None

    def init_cache(self, rows, length):
        return ()

    def __call__(self, cache, tokens, positions):
        return SOFT_CAP * jnp.tanh((self.embedding[tokens] @ self.head + self.bias) / SOFT_CAP), cache


@jax.jit
def scores_of(model, before, tokens, temperature, stats):
    given = {"stats": stats, "vocab_size": VOCAB_SIZE}
    from_hidden = {"soft_cap": SOFT_CAP, "bias": model.bias, **given}
    hidden, logits = model.embedding[before], model((), before, None)[0]
    scores = js.scores_from_hidden(hidden, model.head, tokens[..., None], temperature, **from_hidden)
    logprobs = [
        js.log_prob(logits, tokens, temperature, **given),
        js.log_prob_from_hidden(hidden, model.head, tokens, temperature, **from_hidden),
        scores.logprobs[..., 0],
    ]
    return logprobs, [js.entropy(logits, temperature, **given), scores.entropy]


@pytest.mark.slow
def test_the_ratio_is_one_under_any_filter_ban_or_grammar():
    config = js.SamplerConfig(
        vocab_size=VOCAB_SIZE, eos_token_ids=[256], masked_token_ids=[1, 2, 3], stats=True, max_kept=MAX_KEPT
    )
    rng = np.random.default_rng(0)
    shapes = (VOCAB_SIZE, DEPTH), (DEPTH, WIDTH), WIDTH
    model = Bigram(*(jnp.float32(rng.normal(size=shape)) for shape in shapes), config)
    requests = [js.SamplingParams(**{"seed": 1, "temperature": 0.8} | fields) for fields in CUTS_AND_BANS]
    batch = js.compile_params(requests, config, tokenizer=byte_tokenizer())
    prompts = js.Tokens.from_lists([[9]] * len(requests))
    out = jax.device_get(js.rollout(model, prompts, batch, MAX_TOKENS))
    assert (out.status == js.Status.OK).all()

    before = np.concatenate([prompts.ids[:, :1], out.output.ids[:, :-1]], axis=1)
    logprobs, entropies = scores_of(model, before, out.output.ids, batch.temperature[:, None], out.stats)
    fits = out.stats.num_kept <= MAX_KEPT
    assert min((fits & out.output.mask).sum(), (~fits).sum()) > 100
    for logprob in logprobs:
        np.testing.assert_allclose(np.exp(logprob - out.stats.logprob), 1, 0, 1e-5)
    for entropy in entropies:
        np.testing.assert_allclose(entropy[fits], out.stats.entropy[fits], 0, 1e-5)
