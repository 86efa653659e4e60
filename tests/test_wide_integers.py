"""An integer too wide for int32 never wraps. From the host it is refused, and on a device it is no id."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from tests.generation.toy import toy

LOGITS = np.float32([[0, 1, 3, 2]])
CONFIG = js.SamplerConfig(vocab_size=4, pin=frozenset({"repetition_penalty"}))
BATCH = js.compile_params([js.SamplingParams(temperature=0, repetition_penalty=9)], CONFIG)
ONE = js.Tokens.from_lists([[0]], capacity=2)

CALLS = [
    ("tokens", lambda x: js.log_prob(LOGITS, x([1]))),
    ("tokens", lambda x: js.log_prob_from_hidden(LOGITS, np.eye(4), x([1]))),
    ("tokens", lambda x: jax.jit(lambda logits: js.log_prob(logits, x([1])))(LOGITS)),
    ("kept_ids", lambda x: js.entropy(LOGITS, kept_ids=x([1, 1]))),
    ("temperature", lambda x: js.draw(jax.random.key(0), LOGITS, temperature=x([1]))),
    ("token_ids", lambda x: js.score_prompt(LOGITS, x([1]), CONFIG)),
    ("candidates", lambda x: js.score_prompt(LOGITS, [0], CONFIG, candidates=x([1, 1]))),
    ("position", lambda x: js.sample(LOGITS, BATCH, ONE, ONE, position=x([1]))),
    ("position", lambda x: BATCH.keys(x([1]))),
    ("position", lambda x: js.request_key(1, x([1]))),
    ("prompt", lambda x: js.sample(LOGITS, BATCH, js.Tokens(x([1, 1]), [1]), ONE)),
    ("output", lambda x: js.process(LOGITS, BATCH, ONE, js.Tokens([[0]], x([1])))),
    ("drafts", lambda x: js.verify(np.zeros((1, 2, 4)), x([1, 1]), BATCH, ONE, ONE)),
    ("slots", lambda x: js.step(js.init_state(CONFIG, 1), LOGITS, x([1]))),
    ("prompts", lambda x: js.rollout(toy(4), js.Tokens(x([1, 1]), [1]), BATCH, 2)),
    ("tokens", lambda x: ONE.append(x([1]))),
    ("logits_processors", lambda x: js.processors.TopK(x([]))(None, None, LOGITS[0])),
    ("logits_processors", lambda x: js.processors.AllowedIds(x([1]))(None, None, LOGITS[0])),
    ("output", lambda x: js.processors.PresencePenalty(1.0)(None, js.Tokens(x([1]), 1), LOGITS[0])),
    ("length", lambda x: js.Tokens(np.zeros((1, 2), int), x([1])).mask),
    ("rows", lambda x: js.Tokens.from_lists(x([1, 1]))),
]


@pytest.mark.parametrize(("name", "call"), CALLS)
def test_one_from_the_host_is_refused_by_name(name, call):
    values = [
        np.int64(2**31),
        np.uint32(2**32 - 1),
        np.int64(2**32 + 1),
        np.int64(1 - 2**32),
        np.uint64(2**63),
    ]
    for value in values:
        for make in (
            lambda shape, x=value: np.full(shape, x),
            lambda shape, x=value: np.full(shape, x).tolist(),
        ):
            with pytest.raises(js.ParameterError) as refusal:
                call(make)
            assert refusal.value.parameter == name


@pytest.mark.slow
@pytest.mark.parametrize("value", [np.uint32(2**32 - 1), np.int64(2**32 + 2)])
def test_one_on_a_device_is_past_the_vocabulary(value):
    with jax.enable_x64(value.dtype == np.int64):
        wide = jnp.full((1, 1), value)
        assert js.log_prob(LOGITS, wide[0]).tolist() == [-np.inf]
        assert js.score_prompt(LOGITS, wide[0], CONFIG).status.tolist() == [js.Status.INVALID_SETTINGS]
        assert js.sample(LOGITS, BATCH, js.Tokens(wide, [1]), ONE).tokens.tolist() == [2]
        too_long = js.Tokens(ONE.ids, wide[0])
        assert js.sample(LOGITS, BATCH, ONE, too_long).status.tolist() == [js.Status.INVALID_SETTINGS]
        assert ONE.append(wide).ids.tolist() == [[0, 2**31 - 1]]


@pytest.mark.slow
def test_the_words_of_a_mask_may_be_unsigned():
    for mask in ([[2**32 - 5]], np.uint32([[2**32 - 5]])):
        assert js.sample(LOGITS, BATCH, ONE, ONE, grammar_mask=mask).tokens.tolist() == [3]
