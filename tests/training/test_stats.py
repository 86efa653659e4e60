"""The statistics of each draw, from every call that gives them, against float64 arithmetic."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import NamedSharding

import jaxsample as js
from jaxsample import SamplingParams, Status
from tests import collectives
from tests.implementations import NATIVE
from tests.training import float64

SIZE, KEY = 1500, jax.random.key(0)
each_implementation = pytest.mark.parametrize(
    "implementation", [NATIVE, pytest.param("xla", marks=pytest.mark.slow)]
)

# The last three rows can keep more than 100 ids.
SETTINGS = {
    "temperature": np.float32([0, 1, 0.7, 1.5, 1, 2, 0.6, 1, 1.2]),
    "top_k": np.int32([0, 1, 20, 100, 64, 90, 0, 0, 101]),
    "top_p": np.float32([0.5, 1, 1, 0.9, 0.83, 1, 0.9, 1, 1]),
    "min_p": np.float32([0, 0, 0, 0, 0, 0.2, 0, 0, 0.001]),
}


def settings_of(row):
    return {name: values[row].item() for name, values in SETTINGS.items()}


def logits_of(*shape, dtype=np.float32):
    """With masked tokens and, in 16 bits, with ties. Row 2 has only ten tokens."""
    logits = np.random.default_rng(0).normal(3, 2, (*shape, SIZE))
    logits[..., ::7] = -np.inf
    logits[2, ..., 12:] = -np.inf
    return logits.astype(dtype)


def at(stats, *place):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[place], stats)


def assert_blank(stats):
    assert (stats.logprob, stats.entropy, stats.num_kept) == (0, 0, 0)
    assert stats.kept_ids is None or (set(stats.kept_ids), stats.kept_logmass) == ({-1}, 0)


def assert_drawn(out, logits, max_kept):
    plain = js.reference.draw(KEY, logits, **SETTINGS)
    for row in range(9):
        assert (out.status[row], out.tokens[row]) == (Status.OK, plain.tokens[row])
        float64.assert_stats(at(out.stats, row), logits[row], plain.tokens[row], **settings_of(row))
    assert max_kept != 100 or (out.stats.kept_ids[7:] == -2).all()


@each_implementation
@pytest.mark.parametrize(
    ("max_kept", "dtype"), [(None, np.float32), (100, jnp.bfloat16), (SIZE + 3, np.float16)]
)
@pytest.mark.optimized
def test_draw_reports_its_distribution_and_keeps_its_tokens(implementation, max_kept, dtype):
    logits, traced = logits_of(9, dtype=dtype), jax.tree.map(jnp.asarray, SETTINGS)
    out = js.draw(KEY, logits, **traced, stats=True, max_kept=max_kept, implementation=implementation)
    assert (out.stats.kept_ids is None) == (max_kept is None)
    assert_drawn(jax.device_get(out), logits, max_kept)


@pytest.mark.slow
def test_a_sharded_vocabulary_gives_the_same_and_is_not_gathered():
    mesh, logits = jax.make_mesh((4,), ("v",)), logits_of(9)
    draw = jax.jit(lambda x, settings: js.draw(KEY, x, **settings, stats=True, max_kept=100))
    sharded = jax.device_put(logits, NamedSharding(mesh, P(None, "v")))
    assert_drawn(jax.device_get(draw(sharded, SETTINGS)), logits, 100)
    assert collectives.names(draw.lower(sharded, SETTINGS).compile().as_text()) == [
        "all-to-all",
        "all-gather",
    ]


@each_implementation
def test_failed_rows_are_blank_in_any_leading_shape_and_a_uniform_draw_is_measured_too(implementation):
    logits = logits_of(3, 2)
    logits[0, 0, 5], logits[0, 1] = np.nan, -np.inf
    options = {"stats": True, "max_kept": 5, "implementation": implementation}
    out = js.draw(None, logits, top_k=5, uniforms=np.full((3, 2), 0.9), **options)
    for column in range(2):
        assert_blank(at(out.stats, 0, column))
        float64.assert_stats(at(out.stats, 1, column), logits[1, column], out.tokens[1, column], top_k=5)


@each_implementation
def test_sample_measures_the_row_after_its_processors_and_a_replayed_token_too(implementation):
    logits, config = logits_of(5), js.SamplerConfig(vocab_size=SIZE, implementation=implementation)
    first, second, *_, last = float64.kept(logits[0]).tolist()
    logits[1:] = logits[0]
    requests = [
        SamplingParams(seed=1, temperature=0.8, top_k=9, logit_bias={last: 30.0}, frequency_penalty=0.5),
        SamplingParams(seed=1, top_k=9, trace_decode_token_ids=[0, 0, second]),
        SamplingParams(seed=1, top_k=9, trace_decode_token_ids=[0, 0, last]),
        SamplingParams(temperature=0, trace_decode_token_ids=[0, 0, second]),
        None,
    ]
    output = js.Tokens.from_lists([[first, first]] * 5)
    out = js.sample(logits, js.compile_params(requests, config.clone(stats=True, max_kept=9)), output=output)
    plain = js.reference.sample(logits, js.compile_params(requests, config), output=output)
    assert out.tokens.tolist() == plain.tokens.tolist() and out.tokens[1:4].tolist() == [second, last, second]
    edited = np.float64(logits[0])
    edited[[first, last]] += -1, 30
    float64.assert_stats(at(out.stats, 0), edited, out.tokens[0], temperature=0.8, top_k=9)
    float64.assert_stats(at(out.stats, 1), logits[1], second, top_k=9)
    float64.assert_stats(at(out.stats, 2), logits[2], last, top_k=9)
    float64.assert_stats(at(out.stats, 3), logits[3], second, temperature=0)
    assert out.stats.logprob[2:4].tolist() == [-np.inf] * 2
    assert_blank(at(out.stats, 4))


@pytest.mark.slow
@each_implementation
def test_each_token_of_step_and_verify_has_its_own(implementation):
    config = js.SamplerConfig(vocab_size=SIZE, max_model_len=8, pin=set(), implementation=implementation)
    logits, settings = logits_of(3, 3), {"temperature": 0.9, "top_p": 0.55}
    keys = [js.request_key(seed, np.arange(3)) for seed in range(3)]
    plain = np.stack(
        [js.reference.draw(key, own, **settings).tokens for key, own in zip(keys, logits, strict=True)]
    )
    drafts, lengths = plain[:, :2] + [[0, 0], [0, 1], [1, 0]], [3, 2, 1]
    state = js.init_state(config.clone(stats=True, max_kept=32), num_slots=3)
    for seed in range(3):
        state = js.admit(state, seed, SamplingParams(seed=seed, **settings), [1])

    probs = np.full((3, 2, SIZE), 1 / SIZE, np.float32)
    verified = js.verify(logits, drafts, state.batch, state.prompt, state.output)
    resampled = js.verify(logits, drafts, state.batch, state.prompt, state.output, draft_probs=probs)
    stepped, single = js.step(state, logits, drafts=drafts)[1], js.step(state, logits[:, 0])[1]
    wanted = np.where(np.arange(3) < np.c_[lengths], plain, -1).tolist()
    assert verified.tokens.tolist() == stepped.tokens.tolist() == wanted
    assert single.tokens.tolist() == plain[:, 0].tolist()
    for out in (verified, resampled, stepped, jax.tree.map(lambda leaf: leaf[:, None], single)):
        for place, token in np.ndenumerate(out.tokens):
            if token < 0:
                assert_blank(at(out.stats, *place))
            else:
                float64.assert_stats(at(out.stats, *place), logits[place], token, **settings)


def reverse(output, logits):
    return logits[::-1]


@pytest.mark.slow
@each_implementation
@pytest.mark.parametrize("own_processors", [[], [reverse]], ids=["edits", "a copy"])
def test_a_set_that_does_not_fit_is_weighed_before_any_mask_or_processor(implementation, own_processors):
    config = js.SamplerConfig(
        vocab_size=SIZE, masked_token_ids=[1], stats=True, max_kept=8, implementation=implementation
    )
    logits, settings = logits_of(4), {"temperature": 0.7, "top_p": 0.95}
    logits[1, 1], logits[3, 0] = 150, np.nan  # Row 1 leaves the other ids almost nothing.
    params = SamplingParams(seed=0, logit_bias={5: 7.0}, logits_processors=own_processors, **settings)
    padded = np.pad(logits, [(0, 0), (0, 4)], constant_values=np.nan)
    call = padded, js.compile_params([params] * 4, config), None, js.Tokens.from_lists([[]] * 4)
    edited = np.float64(logits)
    edited[:, [1, 5]] += -np.inf, 7
    for out in (js.sample(*call), js.reference.sample(*call)):
        for row, own in enumerate(edited[:3, :: -1 if own_processors else 1]):
            float64.assert_stats(at(out.stats, row), own, out.tokens[row], logits[row], **settings)
        assert np.asarray(out.stats.num_kept > 8).tolist() == [True, True, False, False]
        assert_blank(at(out.stats, 3))


@pytest.mark.slow
def test_a_pools_outputs_have_none_and_the_mass_for_a_set_that_does_not_fit():
    config = js.SamplerConfig(vocab_size=SIZE, max_model_len=8, pin=set(), stats=True, max_kept=32)
    pool, logits = js.RequestPool(config, 3), logits_of(3)
    for row in range(3):
        pool.add(str(row), SamplingParams(seed=0, top_p=0.9, max_tokens=1, detokenize=False), [1])
    pool.fill()
    pending = pool.step(logits)
    outputs = [result.outputs[0] for result in pool.collect(pending)]
    small = float64.kept(logits[2], top_p=0.9).tolist()
    assert [output.sampling_mask.token_ids for output in outputs] == [[None], [None], [small]]
    masses = np.exp([output.stats.kept_logmass for output in outputs])
    np.testing.assert_allclose(masses, [[0.9], [0.9], [1]], atol=1e-3)


@pytest.mark.parametrize(
    "options", [{"max_kept": 8}, {"stats": True, "max_kept": 0}, {"stats": True, "max_kept": 2.5}]
)
def test_a_max_kept_that_means_nothing_is_refused(options):
    with pytest.raises(js.ParameterError, match=r"^max_kept"):
        js.draw(KEY, logits_of(3), top_k=1, **options)
