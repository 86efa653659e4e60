"""The filters, dynamic temperature and mirostat, through the calls that serve requests."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats

import jaxsample as js
from jaxsample import plot, processors
from tests.generation.toy import toy
from tests.methods.mixed import EACH_METHOD, PIN, PROCESSORS

SIZE = 300
PLAIN = js.SamplerConfig(vocab_size=SIZE, max_model_len=16)
TABLE = np.random.default_rng(0).gumbel(size=(8, SIZE)).astype(np.float32) * 1.5


def batch_of(*requests, config=PLAIN):
    return js.compile_params([js.SamplingParams(**{"seed": 1} | own) for own in requests], config)


def decode(fields, count=8):
    """The reference's tokens, with `TABLE[position]` as the logits of each step."""
    batch, state, tokens = batch_of(fields), None, []
    for position in range(count):
        out = js.reference.sample(TABLE[None, position], batch, position=position, processor_state=state)
        tokens, state = [*tokens, out.tokens.item()], out.processor_state
    return tokens


def test_the_mirostat_processor_gives_the_tokens_of_the_field():
    own = decode({"logits_processors": [processors.Mirostat(2.5)]})
    assert own == decode(EACH_METHOD["mirostat"]) != decode({})


@pytest.mark.parametrize("name", EACH_METHOD)
def test_a_pin_has_a_method_only_if_it_names_it(name):
    for pin in (True, {"all"}, PIN - {name}):
        with pytest.raises(js.ParameterError, match=f'Add "{name}" to the config\'s pin'):
            batch_of(EACH_METHOD[name], config=PLAIN.clone(pin=pin))
    assert batch_of(EACH_METHOD[name], config=PLAIN.clone(pin={name})).active.all()


def test_a_method_that_is_off_adds_nothing_to_a_batch():
    off = {"top_n_sigma": -1, "dynatemp_exponent": 2, "xtc_threshold": 0.3, "mirostat_tau": 3, "typical_p": 1}
    assert batch_of({}).why_recompile(batch_of(off)) == {}
    assert batch_of({}).why_recompile(batch_of({"eta_cutoff": 0.1})) == {"eta_cutoff": "not used -> used"}


@pytest.mark.parametrize("library", [js, js.reference], ids=["device", "reference"])
def test_xtc_is_refused_with_uniforms(library):
    with pytest.raises(js.ParameterError, match=r"uniforms.*xtc_probability"):
        library.sample(TABLE[:1], batch_of(EACH_METHOD["xtc"]), position=0, uniforms=[0.5])


def test_xtc_needs_a_key_even_to_score_a_replay():
    replay = js.SamplingParams(trace_decode_token_ids=[1], xtc_probability=0.5)
    with pytest.raises(js.ParameterError, match="key=None"):
        js.compile_params([replay], PLAIN)


@pytest.mark.parametrize("processor", [processors.XTC(0.5), processors.Mirostat()], ids=["XTC", "Mirostat"])
def test_a_processor_with_a_key_or_a_state_says_that_it_needs_a_request(processor):
    with pytest.raises(js.ParameterError, match="List it in logits_processors"):
        processor(None, None, TABLE[0])


@pytest.mark.parametrize("as_field", [True, False])
@pytest.mark.slow
def test_the_coin_of_xtc_is_independent_between_outputs_positions_and_the_draw(as_field):
    fields = {"xtc_probability": 0.3, "xtc_threshold": 0.02}
    fields = fields if as_field else {"logits_processors": [processors.XTC(0.3, 0.02)]}
    children = js.SamplingParams(n=200, seed=5, **fields).children()
    config = js.SamplerConfig(vocab_size=102, stats=True)
    # The coin cuts only id 0, and the winner among ids from 2 on does not depend on that.
    logits = np.tile(np.log(np.float32([0.04, 0.03, *[0.0093] * 100])), (200, 1))
    batch = js.compile_params(children, config)
    steps = [js.sample(logits, batch, position=position) for position in range(100)]
    acts, tokens = np.array([s.stats.num_kept == 101 for s in steps]), np.array([s.tokens for s in steps])
    assert scipy.stats.binomtest(acts.sum(), acts.size, 0.3).pvalue > 1e-3
    pairs = [(acts[::2], acts[1::2]), (acts[:, ::2], acts[:, 1::2]), (acts[tokens > 1], tokens[tokens > 1])]
    for a, b in pairs:
        counts = scipy.stats.contingency.crosstab(a.ravel(), b.ravel()).count
        assert scipy.stats.chi2_contingency(counts).pvalue > 1e-3


@pytest.mark.slow
def test_the_mean_surprise_under_mirostat_settles_at_tau():
    taus, rng, state, surprises = [1.5, 3, 5], np.random.default_rng(0), None, []
    batch = batch_of(*({"mirostat": 2, "mirostat_tau": tau} for tau in taus), config=PLAIN.clone(stats=True))
    for position in range(600):
        logits = rng.gumbel(size=(3, SIZE)).astype(np.float32) * rng.uniform(0.3, 1.2)
        out = js.sample(logits, batch, position=position, processor_state=state)
        state = out.processor_state
        surprises.append(-np.asarray(out.stats.logprob) / np.log(2))
    np.testing.assert_allclose(np.mean(surprises[100:], axis=0), taus, atol=0.1)


@pytest.mark.parametrize("library", [js, js.reference], ids=["device", "reference"])
def test_mirostat_never_starts_afresh_in_the_middle_of_an_output(library):
    out = library.sample(TABLE[:2], batch_of(EACH_METHOD["mirostat"], {}), position=3)
    assert out.status.tolist() == [js.Status.INVALID_SETTINGS, js.Status.OK]


@pytest.mark.parametrize("library", [js, js.reference], ids=["device", "reference"])
def test_a_replayed_token_that_mirostat_cut_leaves_mu_as_it_was(library):
    ends = [{"trace_decode_token_ids": [int(token)]} for token in (TABLE[0].argmin(), TABLE[0].argmax())]
    batch = batch_of(*(EACH_METHOD["mirostat"] | end for end in ends))
    cut, kept = library.sample(TABLE[[0, 0]], batch, position=0).processor_state.values["mirostat"]
    assert cut == 5 != kept


@pytest.mark.slow
def test_slots_give_plain_decodings_tokens_through_drafts_dry_runs_and_a_resumption():
    config, requests = PLAIN.clone(pin=PIN), list(EACH_METHOD.values())
    expected = np.array([decode(fields) for fields in requests])
    state, step = js.init_state(config, len(requests)), jax.jit(js.step)
    for slot, fields in enumerate(requests):
        state = js.admit(state, slot, js.SamplingParams(seed=1, **fields), [0])

    def advance(state, commit=True):
        places = np.asarray(state.output.length)[:, None] + np.arange(3)
        drafts = np.take_along_axis(expected, places[:, :2], axis=1)
        return step(state, TABLE[places], commit=np.full(len(requests), commit), drafts=drafts)[0]

    state = advance(advance(state, commit=False))
    assert state.output.length.tolist() == [3] * 7 + [1]  # Mirostat accepts no drafts.
    saved, resumed = (
        state.slot_processor_state(7),
        (js.SamplingParams(seed=1, **requests[7]), [0], expected[7, :1]),
    )
    with pytest.raises(js.ParameterError, match="processor_state=None"):
        js.admit(state, 7, *resumed)
    state = advance(js.admit(js.release(state, 7), 7, *resumed, processor_state=saved))
    np.testing.assert_array_equal(state.output.ids[:7, :6], expected[:7, :6])
    assert state.output.ids[7, :3].tolist() == [*expected[7, :2], -1]
    batch, mu = batch_of(requests[7]), None
    for position in range(2):
        mu = js.reference.sample(
            TABLE[None, position], batch, position=position, processor_state=mu
        ).processor_state
    assert state.slot_processor_state(7).values["mirostat"] == mu.values["mirostat"]


@pytest.mark.slow
def test_the_classic_rule_for_drafts_keeps_the_distribution_of_the_methods():
    count, fields = 4000, {"dynatemp_range": 0.8, "typical_p": 0.8, "temperature": 2}
    logits, config = np.float32([3, 1.5, 1, 0.5, 0, -3]), js.SamplerConfig(vocab_size=6)
    expected = scipy.special.softmax(js.reference.process(logits[None], batch_of(fields, config=config))[0])
    batch = js.compile_params(js.SamplingParams(n=count, seed=0, **fields).children(), config)
    drafts, empty = np.random.default_rng(0).integers(6, size=(count, 1)), js.Tokens.from_lists([[]] * count)
    probs = np.full((count, 1, 6), 1 / 6, np.float32)
    tokens = js.verify(np.tile(logits, (count, 2, 1)), drafts, batch, empty, empty, draft_probs=probs).tokens
    seen, is_kept = np.bincount(tokens[:, 0], minlength=6), expected > 0
    assert not seen[~is_kept].any() and not is_kept.all()
    assert (
        scipy.stats.chisquare(seen[is_kept], np.float64(expected[is_kept]) * count, sum_check=False).pvalue
        > 1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("as_fields", [True, False])
def test_process_has_the_true_gradient_with_the_cut_held_constant(as_fields):
    fields = {"top_n_sigma": 2, "temperature": 0.9, "dynatemp_range": 0.5, "dynatemp_exponent": 0.7}
    fields |= {"typical_p": 0.7}
    own = [processors.TopNSigma(2.0), processors.DynamicTemperature(0.9, 0.5, 0.7), processors.Typical(0.7)]
    batch = batch_of(*[fields if as_fields else {"logits_processors": own}] * 3, {"temperature": 0})
    logits = TABLE[:4].copy()
    logits[:, ::7] = logits[1:3, 2:] = -np.inf  # Row 1 has one token, and row 2 two with no entropy.
    logits[2, 1:4] = 64, 0, -5000
    kept, weights = np.isfinite(js.reference.process(logits, batch)), np.float32(np.arange(SIZE) % 5 - 2)
    near = np.flatnonzero(np.isfinite(js.reference.process(logits[:1], batch_of({"top_n_sigma": 2}))))

    def by_hand(row):
        entropy = jax.scipy.special.entr(jax.nn.softmax(row[near])).sum()
        temperature = 0.4 + (entropy / np.log(len(near))) ** 0.7
        return (row[kept[0]] / temperature) @ weights[kept[0]]

    actual = jax.grad(lambda x: (jnp.where(kept, js.process(x, batch), 0) @ weights).sum())(logits)
    np.testing.assert_allclose(actual[0], jax.grad(by_hand)(logits[0]), rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(actual[1:], kept[1:] * weights / np.c_[[0.9, 0.4, 1]], rtol=1e-5)


def test_explain_has_a_stage_for_each_method_and_gives_the_token_of_sample():
    fields = {name: value for own in EACH_METHOD.values() for name, value in own.items()} | {"top_k": 40}
    batch, params = batch_of(fields), js.SamplingParams(seed=1, **fields)
    first = js.reference.sample(TABLE[:1], batch, position=0)
    shown = plot.explain(TABLE[1], params, output_ids=[0], processor_state=first.processor_state)
    assert shown.token == decode(fields)[1]
    assert [stage.name for stage in shown.stages] == [
        *("model", "top_n_sigma", "dynatemp_range", "top_k", "typical_p"),
        *("epsilon_cutoff", "eta_cutoff", "top_a", "xtc_probability", "mirostat"),
    ]
    assert "Pass processor_state=" in plot.explain(TABLE[1], params, output_ids=[0]).reason
    listed = plot.explain(TABLE[0], js.SamplingParams(seed=1, logits_processors=PROCESSORS[5:]))
    assert [stage.name for stage in listed.stages] == ["model", "XTC", "Mirostat"]
    assert listed.token == decode({"logits_processors": PROCESSORS[5:]}, 1)[0]


@pytest.mark.slow
def test_the_pool_keeps_mirostats_state_through_a_preemption():
    pool, tokens = js.RequestPool(PLAIN.clone(pin=PIN), 2), {}
    for name in ("mirostat", "xtc"):
        pool.add(name, js.SamplingParams(seed=1, max_tokens=8, detokenize=False, **EACH_METHOD[name]), [0])
    for position in range(8):
        if position == 3:
            pool.preempt(0)
        pool.fill()
        for result in pool.collect(pool.step(TABLE[[position] * 2])):
            tokens[result.request_id] = result.outputs[0].token_ids
    assert tokens == {name: decode(EACH_METHOD[name]) for name in ("mirostat", "xtc")}


@pytest.mark.slow
def test_the_types_hold_inside_a_shard_map_and_under_strict_promotion():
    config = PLAIN.clone(pin=PIN, processors=PROCESSORS, vocab_axis="v", stats=True)
    mesh = jax.make_mesh((2, 4), ("d", "v"), axis_types=(jax.sharding.AxisType.Auto,) * 2)

    def step(state, logits, drafts):
        return js.step(state, logits, drafts=drafts, draft_probs=logits[:, 1:])

    specs = jax.P("d"), jax.P("d", None, "v"), jax.P("d")
    with jax.set_mesh(mesh), jax.enable_x64(True), jax.numpy_rank_promotion("raise"):
        state = jax.eval_shape(lambda: js.init_state(config, 4))
        arguments = state, np.zeros((4, 2, SIZE), np.float32), np.zeros((4, 1), np.int32)
        with jax.numpy_dtype_promotion("strict"):
            after, _ = jax.eval_shape(jax.shard_map(step, in_specs=specs, out_specs=jax.P("d")), *arguments)
    assert [leaf.dtype for leaf in jax.tree.leaves(after)] == [leaf.dtype for leaf in jax.tree.leaves(state)]


@pytest.mark.slow
def test_a_rollout_gives_the_tokens_of_generate():
    model, prompts = toy(24, max_model_len=20), [[1, 2]] * len(EACH_METHOD)
    requests = [js.SamplingParams(seed=1, max_tokens=6, **fields) for fields in EACH_METHOD.values()]
    out = js.rollout(
        model, js.Tokens.from_lists(prompts), js.compile_params(requests, model.sampler_config), 6
    )
    assert out.output.ids.tolist() == [
        own.outputs[0].token_ids for own in js.generate(model, prompts, requests)
    ]
