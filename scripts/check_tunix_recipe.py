"""Runs the Tunix recipe in Tunix's own sampler, on its toy transformer. Needs `google-tunix`.

From the repository's root: `python -m scripts.check_tunix_recipe`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from flax import nnx
from tunix.generate import sampler
from tunix.tests import test_common as toys

import jaxsample as js
from examples.recipes import tunix_recipe as recipe

PROMPTS = ["input string", "hello world", "My name is"]
PROMPT_LENGTH, STEPS = 4, 12


class FailingTransformer(toys.ToyTransformer):
    """Gives NaN in row 1, from position 5 on."""

    def __call__(self, x: jax.Array, positions: jax.Array, cache: Any, attention_mask: Any) -> tuple:
        logits, cache = super().__call__(x, positions, cache, attention_mask)
        is_broken = (jnp.arange(len(x)) == 1)[:, None] & (positions >= 5)
        return jnp.where(is_broken[..., None], jnp.nan, logits), cache


def make(kind: type, model: type = toys.ToyTransformer, **options: Any) -> Any:
    vocabulary = toys.MockVocab()
    transformer = model(toys.ModelConfig(vocab_size=vocabulary.GetPieceSize()), rngs=nnx.Rngs(0))
    cache = sampler.CacheConfig(cache_size=64, num_layers=4, num_kv_heads=4, head_dim=16)
    return kind(transformer, vocabulary, cache, **options)


def generate(instance: Any, **settings: Any) -> Any:
    return instance(PROMPTS, STEPS, PROMPT_LENGTH, return_logprobs=True, seed=1, **settings)


def assert_same(ours: Any, stock: Any) -> None:
    assert ours.text == stock.text
    np.testing.assert_allclose(np.concatenate(ours.logprobs), np.concatenate(stock.logprobs), rtol=1e-5)


def check_tunix_meaning_is_kept() -> None:
    one_token = {"temperature": 0.7, "top_p": 0.9, "top_k": 1, "forbidden_tokens": [5]}
    for settings in ({}, {"beam_size": 2}, one_token):
        stock = generate(make(sampler.Sampler), **settings)
        assert_same(generate(make(recipe.Sampler), **settings), stock)
    greedy = generate(make(sampler.Sampler))
    sampler.sample_top_p = functools.partial(recipe.sample_top_p, eos_token_id=0)
    sampler.sample_best = functools.partial(recipe.sample_best, eos_token_id=0)
    assert_same(generate(make(sampler.Sampler), **one_token), stock)
    assert_same(generate(make(sampler.Sampler)), greedy)
    print("Greedy decoding, beam search and top_k=1 give Tunix's own text and logprobs.")


def check_drawn_logprobs_and_kept_ids(ours: Any, settings: dict[str, float]) -> None:
    for step in range(STEPS):
        key = jax.random.fold_in(jax.random.PRNGKey(1), PROMPT_LENGTH - 1 + step)
        rows = [row for row, tokens in enumerate(ours.tokens) if step < len(tokens)]
        for row in rows:
            logits, token = np.float64(ours.logits[row][step]), ours.tokens[row][step]
            assert (
                js.reference.draw(key, np.float32([logits] * len(PROMPTS)), **settings).tokens[row] == token
            )
            top = np.argsort(-logits)[: settings["top_k"]]
            mass = scipy.special.softmax(logits[top] / settings["temperature"])
            kept = top[np.cumsum(mass) - mass < settings["top_p"]].tolist()
            assert ours.kept_ids[row, step].tolist() == kept + [-1] * (8 - len(kept))
            expected = scipy.special.log_softmax(logits[kept] / settings["temperature"])[kept.index(token)]
            np.testing.assert_allclose(ours.logprobs[row][step], expected, atol=1e-5)
    print(f"{sum(map(len, ours.tokens))} tokens are the reference's, with float64's kept ids and logprobs.")


def main() -> None:
    check_tunix_meaning_is_kept()
    settings, options = {"temperature": 2.0, "top_p": 0.8, "top_k": 6}, {"logprobs": "drawn", "max_kept": 8}
    instance = make(recipe.Sampler, **options)
    ours = generate(instance, return_logits=True, eos_tokens=[0], **settings)
    assert not ours.status.any() and sum(map(len, ours.tokens)) > STEPS
    check_drawn_logprobs_and_kept_ids(ours, settings)

    failed = generate(make(recipe.Sampler, FailingTransformer, **options), eos_tokens=[0], **settings)
    assert failed.status.tolist() == [js.Status.OK, js.Status.INVALID_LOGITS, js.Status.OK]
    assert (failed.text[0], failed.text[2]) == (ours.text[0], ours.text[2])
    assert 0 < len(failed.tokens[1]) < len(ours.tokens[1]) and ours.text[1].startswith(failed.text[1])
    print("A row with NaN ends with its status and its text so far, and the others go on.")

    for mode in (settings, {}):
        whole = generate(make(sampler.Sampler), eos_tokens=[0], **mode)
        cut = generate(make(sampler.Sampler, FailingTransformer), eos_tokens=[0], **mode)
        assert (cut.text[0], cut.text[2]) == (whole.text[0], whole.text[2])
        assert len(cut.tokens[1]) == len(failed.tokens[1]) < len(whole.tokens[1])
    print("With the two functions replaced, Tunix's own sampler ends that row too.")

    wide = generate(instance, return_logits=True, eos_tokens=[0], temperature=2.0, top_p=0.99)
    assert (wide.kept_ids[:, 0] == -2).all()
    for row, tokens in enumerate(wide.tokens):
        uncut = scipy.special.log_softmax(np.float64(wide.logits[row][0]) / 2)[tokens[0]]
        np.testing.assert_allclose(uncut - wide.kept_logmass[row, 0], wide.logprobs[row][0], atol=1e-5)
    print("Without top_k, a set that does not fit has the mass that explains its logprob.")


if __name__ == "__main__":
    main()
