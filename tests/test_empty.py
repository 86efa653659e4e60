"""An empty batch, or `vmap` over an empty axis, gives empty results in the types of any other."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxsample as js
from tests.generation.toy import toy
from tests.implementations import NATIVE

V, KEY = 40, jax.random.key(0)
CONFIG = js.SamplerConfig(vocab_size=V, stats=True)
PLAIN = js.SamplingParams(seed=1, top_p=0.9, logprobs=2, presence_penalty=1)
HEAD = np.ones((V, V), np.float32)


def ids_for(logits, *more):
    return jnp.zeros(logits.shape[:-1] + more, jnp.int32)


def requests_for(logits, params=PLAIN):
    rows = js.compile_params([params], CONFIG), *[js.Tokens.from_lists([[1]])] * 2
    return jax.tree.map(lambda leaf: leaf.repeat(len(logits), axis=0), rows)


def with_gradient(score):
    return lambda x: (score(x), jax.grad(lambda x: score(x).sum())(x))


CALLS = {
    "draw": lambda x: js.draw(KEY, x, top_p=0.9, stats=True),
    "draw_distinct": lambda x: js.draw_distinct(KEY, x, 3, top_k=5),
    "sample": lambda x: js.sample(x, *requests_for(x)),
    "process": with_gradient(lambda x: js.process(x, *requests_for(x))),
    "verify": lambda x: js.verify(jnp.stack([x] * 3, axis=1), ids_for(x, 2), *requests_for(x)),
    "score_prompt": lambda x: js.score_prompt(x, ids_for(x), CONFIG, num_logprobs=1),
    "entropy": with_gradient(js.entropy),
    "log_prob": with_gradient(lambda x: js.log_prob(x, ids_for(x), kept_ids=ids_for(x, 3))),
    "from_hidden": with_gradient(lambda x: js.log_prob_from_hidden(x, HEAD, ids_for(x))),
    "from_hidden_kept": with_gradient(
        lambda x: js.log_prob_from_hidden(x, HEAD, ids_for(x), 1, ids_for(x, 3))
    ),
}


def assert_empty_like(f, shape):
    """The results for a shape with a 0 are those for the shape with a 1 in its place, but for that axis."""
    axis = shape.index(0)
    full = jax.eval_shape(f, jnp.zeros([size or 1 for size in shape]))
    wanted = jax.tree.map(lambda x: (np.zeros(x.shape).take([], axis).shape, x.dtype), full)
    assert jax.tree.map(lambda x: (x.shape, x.dtype), jax.jit(f)(jnp.zeros(shape))) == wanted


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_no_rows_give_no_results(name):
    assert_empty_like(CALLS[name], (0, V))
    assert_empty_like(jax.vmap(CALLS[name]), (0, 2, V))
    assert_empty_like(jax.vmap(CALLS[name]), (2, 0, V))


@pytest.mark.slow
@pytest.mark.parametrize("implementation", [NATIVE, "xla", "pallas"])
def test_every_implementation_takes_no_rows(implementation):
    def draw(logits):
        return js.draw(KEY, logits, implementation=implementation)

    assert_empty_like(draw, (2, 0, V))
    assert_empty_like(jax.vmap(draw), (0, V))


@pytest.mark.slow
def test_the_decoding_methods_take_no_rows_too():
    loops = js.RepetitionDetectionParams(max_pattern_size=2, min_count=3)
    params = PLAIN.clone(
        dry_multiplier=1,
        dry_sequence_breaker_ids=[[3]],
        no_repeat_ngram_size=2,
        typical_p=0.9,
        top_n_sigma=1,
        dynatemp_range=0.5,
        xtc_probability=0.5,
        bad_words_token_ids=[[1, 2]],
        repetition_detection=loops,
        logits_processors=[lambda output, logits: -logits],
    )

    def verify(x):
        return js.verify(x[:, None], ids_for(x, 0), *requests_for(x, params))

    assert_empty_like(verify, (0, V))
    assert_empty_like(jax.vmap(verify), (0, 2, V))


@pytest.mark.slow
@pytest.mark.parametrize("pin", [False, frozenset()])
def test_a_batch_may_have_no_requests(pin):
    batch, nothing = js.compile_params([], CONFIG.clone(pin=pin), key=KEY), js.Tokens.from_lists([])
    assert js.sample(np.zeros((0, V)), batch, nothing, nothing).tokens.shape == (0,)
    model = toy(V, stats=True)
    assert js.rollout(model, nothing, batch, 3).stats.logprob.shape == (0, 3)


@pytest.mark.slow
def test_a_step_of_no_rows_changes_nothing():
    state = js.admit(
        js.init_state(js.SamplerConfig(vocab_size=V, pin=set()), 2), 0, js.SamplingParams(seed=1), [1]
    )
    after, result = js.step(state, np.zeros((0, V)), slots=[])
    assert result.tokens.shape == (0,)
    jax.tree.map(np.testing.assert_array_equal, after, state)


def test_empty_lists_are_ids():
    logits = np.zeros((0, V), np.float32)
    assert js.log_prob(logits, []).shape == js.score_prompt(logits, [], CONFIG).status.shape == (0,)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("name", ["draw", "entropy", "from_hidden"])
def test_no_rows_may_be_sharded(name, kind):
    with jax.set_mesh(jax.make_mesh((2, 2), ("d", "v"), axis_types=(kind, kind))):
        results = jax.jit(CALLS[name])(jax.device_put(np.zeros((0, V), np.float32), P("d", "v")))
    assert {len(leaf) for leaf in jax.tree.leaves(results)} == {0}
