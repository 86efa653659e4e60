"""Sharded logits give the reference's tokens, through one all-to-all and one all-gather."""

import contextlib
import functools
import json
import os
import socket
import subprocess
import sys

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxsample as js
from tests import collectives, two_processes
from tests.draw import rows
from tests.implementations import EACH, preferred
from tests.methods.mixed import PIN as METHODS
from tests.serving import traffic

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit

# Four shards of 1,126 columns: none but the first begins with a block, and the last ends in padding.
ROWS, VOCAB_SIZE, WIDTH = 8, 4500, 4504
BORDERS = [1125, 1126, 1151, 1152, 2251, 2252, 3377, 3378, 4499]
CONFIG = traffic.CONFIG.clone(vocab_size=VOCAB_SIZE, vocab_axis="v", logprobs_mode="processed_logprobs")
BARE = js.SamplerConfig(vocab_size=VOCAB_SIZE, vocab_axis="v", pin=set())


def mesh_of(data, vocabulary=None):
    return jax.make_mesh((2, 4), ("d", "v"), axis_types=(data, data if vocabulary is None else vocabulary))


def draw(key, logits, settings, vocab_axis="v"):
    return js.draw(key, logits, **settings, vocab_axis=vocab_axis)


def assert_draws_as_the_reference(f, mesh, spec, width=WIDTH, by_uniforms=False, without=()):
    rng = np.random.default_rng(0)
    for _ in range(4):
        logits, settings = rows.logits(rng, 18, width), rows.settings(rng, 18, width)
        logits[3, rng.integers(width)], logits[12] = np.nan, -np.inf
        key = None if by_uniforms else rows.keys(rng, 1)[0]
        settings |= {"uniforms": rng.random(18, np.float32)} if by_uniforms else {}
        settings = {name: values for name, values in settings.items() if name not in without}
        actual = f(key, jax.device_put(logits, NamedSharding(mesh, spec)), settings)
        expected = js.reference.draw(key, logits, **settings)
        assert actual.tokens.tolist() == expected.tokens.tolist()
        assert actual.status.tolist() == expected.status.tolist()
    return actual


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kinds", "spec", "vocab_axis", "options"),
    [
        ([EXPLICIT], P("d", "v"), None, {}),  # The type says where the vocabulary is.
        ([AUTO], P(None, ("v", "d")), ("v", "d"), {"by_uniforms": True, "without": ["top_k"]}),
        ([AUTO], P("d"), None, {"width": 100, "without": ["top_k", "top_p"]}),
        ([EXPLICIT, AUTO], P("d"), "v", {"width": 5, "without": ["top_p"]}),  # One shard is all padding.
    ],
)
@pytest.mark.each_jax
def test_draw_on_a_mesh_gives_the_unsharded_tokens_to_every_device(kinds, spec, vocab_axis, options):
    mesh = mesh_of(*kinds)
    with jax.set_mesh(mesh) if vocab_axis else contextlib.nullcontext():
        result = assert_draws_as_the_reference(lambda *args: draw(*args, vocab_axis), mesh, spec, **options)
    assert result.tokens.is_fully_replicated


@pytest.mark.slow
@pytest.mark.each_jax
def test_draw_inside_a_shard_map_folds_the_key_with_the_global_row():
    mesh = mesh_of(AUTO)
    f = jax.jit(jax.shard_map(draw, mesh=mesh, in_specs=(P(), P("d", "v"), P("d")), out_specs=P("d")))
    with preferred("xla"):
        assert_draws_as_the_reference(f, mesh, P("d", "v"))


def random_call(rng, config=CONFIG, positions=()):
    """Arguments of `sample`. The ids that requests name, and likely ones, stand at the shards' borders."""
    params = [js.SamplingParams(**traffic.random_fields(rng, 0.3, BORDERS)) for _ in range(ROWS - 1)]
    batch = js.compile_params([*params[:3], None, *params[3:]], config, key=rows.keys(rng, 1)[0])
    logits = rng.gumbel(size=(ROWS, *positions, WIDTH)).round(1).astype(np.float32)
    logits[..., [*range(12), *BORDERS]] += rng.choice([4, 8])
    logits[..., VOCAB_SIZE:] = logits[rng.integers(ROWS), ..., rng.integers(WIDTH)] = np.nan
    pool = [4, 4, 7, 8, *BORDERS]
    prompt, output = (
        traffic.history([rng.choice(pool, rng.integers(1, 7)).tolist() for _ in range(ROWS)])
        for _ in range(2)
    )
    masks = np.bitwise_or.reduce(rng.integers(-(2**31), 2**31, (3, ROWS, *positions, 141), np.int32))
    return logits, jax.device_get(batch), prompt, output, masks


def with_mask(f):
    return lambda *args: f(*args[:-1], grammar_mask=args[-1])


@pytest.mark.slow
@pytest.mark.each_jax
def test_every_transform_of_process_on_explicit_axes():
    mesh, rng = mesh_of(EXPLICIT), np.random.default_rng(1)
    for _ in range(10):
        logits, *others = random_call(rng)
        with jax.set_mesh(mesh), preferred("xla"):
            actual = with_mask(js.process)(
                jax.device_put(logits, P("d", "v")), *jax.device_put(others, P("d"))
            )
        assert actual.sharding.spec == P("d", "v")
        np.testing.assert_allclose(actual, with_mask(js.reference.process)(logits, *others), rtol=1e-6)


@pytest.mark.each_jax
def test_a_host_processor_is_called_once_with_the_whole_row():
    seen = []

    def last_token(output, logits):
        seen.append(logits.copy())
        return np.arange(len(logits))

    params = js.SamplingParams(temperature=0, logits_processors=[js.on_host(last_token)])
    batch = js.compile_params([params, None], js.SamplerConfig(vocab_size=VOCAB_SIZE, vocab_axis="v"))
    logits = np.random.default_rng(0).normal(size=(2, WIDTH)).astype(np.float32)
    with jax.set_mesh(mesh_of(AUTO)):
        result = js.sample(jax.device_put(logits, P("d", "v")), batch, None, traffic.history([[], []]))
    assert result.tokens.tolist() == [VOCAB_SIZE - 1, 0]
    np.testing.assert_array_equal(seen, logits[:1, :VOCAB_SIZE])


@pytest.mark.slow
@pytest.mark.each_jax
def test_slots_speculate_on_a_mesh_and_nothing_compiles_after_warm_up():
    config = js.SamplerConfig(
        vocab_size=VOCAB_SIZE, max_model_len=40, vocab_axis="v", pin={"frequency_penalty"}
    )
    params = js.SamplingParams(frequency_penalty=1, top_p=0.9, max_tokens=6)
    table = np.random.default_rng(0).gumbel(size=(8, WIDTH)).astype(np.float32) * 3
    key, expected = np.uint32([1, 2]), []
    batch = js.compile_params([params], config, key=key[None])
    for position in range(6):
        expected += js.reference.sample(
            table[None, position], batch, None, traffic.history([expected])
        ).tokens.tolist()
    step = jax.jit(js.step, donate_argnums=0)

    def call(state, _, slots, position=0, draft=-1):
        logits = jax.device_put(np.stack([table[position : position + 2]] * 4), P("d", None, "v"))
        drafts, masks = np.full((4, 1), draft, np.int32), np.full((4, 2, 141), -1, np.int32)
        return step(state, logits, slots, None, masks, drafts=jax.device_put(drafts, P("d")))

    with jax.set_mesh(mesh_of(AUTO)):
        state = js.init_state(config, 4)
        js.warm_up(state, [4], call=call)
        with traffic.compilations() as compiled:
            state = js.admit(state, 3, params, [1], key=key)
            state, first = call(state, None, np.int32([3, -1, -1, -1]), 0, expected[0])
            state, second = call(state, None, np.int32([-1, -1, 3, -1]), 2, expected[2] + 1)
            state = js.release(js.admit(state, 0, params, [1], expected[:3], key=state.slot_key(3)), 3)
            state, third = call(state, None, np.int32([-1, -1, -1, 0]), 3, expected[3])
            state, last = call(state, None, np.int32([0, -1, -1, -1]), 5, 9)
    assert compiled == []
    tokens = [result.tokens.tolist()[row] for result, row in [(first, 0), (second, 2), (third, 3), (last, 0)]]
    assert tokens == [expected[:2], [expected[2], -1], expected[3:5], [expected[5], -1]]
    assert last.finished.tolist() == [True, False, False, False]
    assert state.output.ids.tolist()[0][:7] == [*expected, -1]


@pytest.mark.slow
def test_the_classic_rule_gives_the_unsharded_tokens_on_explicit_axes():
    rng, config = np.random.default_rng(0), js.SamplerConfig(vocab_size=VOCAB_SIZE)
    batch = jax.device_get(js.compile_params([js.SamplingParams(seed=seed) for seed in range(32)], config))
    logits, empty = rng.gumbel(size=(32, 3, WIDTH)).astype(np.float32) * 3, traffic.history([[]] * 32)
    probs = scipy.special.softmax(logits[:, :2] + rng.normal(size=(32, 2, WIDTH)), axis=-1).astype(np.float32)
    drafts = probs[..., :VOCAB_SIZE].argmax(-1)
    expected = js.verify(logits, drafts, batch, empty, empty, draft_probs=probs).tokens.tolist()
    with jax.set_mesh(mesh_of(EXPLICIT)):
        logits, probs = jax.device_put((logits, probs), P("d", None, "v"))
        actual = js.verify(logits, jax.device_put(drafts, P("d")), batch, empty, empty, draft_probs=probs)
    assert actual.tokens.tolist() == expected and {row.count(-1) for row in expected} == {0, 1, 2}


@pytest.mark.slow
@pytest.mark.parametrize(("manual", "config"), [({"d", "v"}, CONFIG), ({"d"}, BARE), ({"v"}, BARE)])
@pytest.mark.each_jax
def test_a_step_passes_the_type_checks_of_a_callers_shard_map(manual, config):
    def own(*axes):
        return P(*(axis if axis in manual else None for axis in axes))

    def step(state, logits, drafts):
        state, result = js.step(state, logits, drafts=drafts, draft_probs=logits[:, 1:])
        assert jax.typeof(result.tokens).manual_axis_type.varying == manual - {"v"}
        return state, result

    with jax.set_mesh(mesh_of(AUTO)):
        f = jax.shard_map(
            step, in_specs=(own("d"), own("d", None, "v"), own("d")), out_specs=own("d"), axis_names=manual
        )
        state = jax.eval_shape(lambda: js.init_state(config.clone(max_model_len=300), ROWS))
        _, result = jax.eval_shape(
            f, state, np.zeros((ROWS, 2, WIDTH), np.float32), np.zeros((ROWS, 1), np.int32)
        )
    assert result.tokens.shape == (ROWS, 2)


@pytest.mark.each_jax
def test_what_a_mesh_cannot_do_is_refused_by_name():
    key, logits = jax.random.key(0), np.zeros((2, 6), np.float32)
    with pytest.raises(js.ParameterError, match=r"vocab_axis.*set_mesh"):
        js.draw(key, logits, vocab_axis="v")
    with jax.set_mesh(mesh_of(AUTO)):
        with pytest.raises(js.ParameterError, match=r"vocab_axis.*\('d', 'v'\)"):
            js.draw(key, logits, vocab_axis="model")
        unchecked = jax.shard_map(
            lambda x: js.draw(key, x), in_specs=P("d"), out_specs=P("d"), check_vma=False
        )
        with pytest.raises(js.ParameterError, match=r"key.*one a row"):
            jax.eval_shape(unchecked, logits)
        half = jax.shard_map(
            lambda x: js.draw(key, x, vocab_axis=("d", "v")),
            in_specs=P(None, "d"),
            out_specs=P(),
            axis_names={"d"},
        )
        with pytest.raises(js.ParameterError, match=r"vocab_axis.*all of them"):
            jax.eval_shape(half, logits)


def test_the_count_of_bytes_sees_a_gather_and_a_loop():
    def f(x):
        return jax.lax.fori_loop(0, 3, lambda _, x: x + jax.lax.all_gather(x, "v").sum(0), x)

    f = jax.shard_map(f, mesh=mesh_of(AUTO), in_specs=P("v"), out_specs=P("v"))
    text = jax.jit(f).lower(np.zeros(40, np.float32)).compile().as_text()
    assert (collectives.names(text), collectives.carried_bytes(text)) == (["nested"], 3 * 40 * 4)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "implementation"), [(AUTO, "xla"), (EXPLICIT, None)])
def test_a_step_with_every_feature_has_two_collectives_and_sends_each_logit_once(kind, implementation):
    config = CONFIG.clone(
        vocab_size=4096,
        pin={"all", "trace_replay", "no_repeat_ngram", "dry", "on_host", *METHODS},
        stats=True,
        implementation=implementation,
    )
    with jax.set_mesh(jax.make_mesh((8,), ("v",), axis_types=(kind,))):
        logits = jax.ShapeDtypeStruct((16, 4096), jnp.bfloat16, sharding=P(None, "v"))
        state, mask = js.init_state(config, 16), np.zeros((16, 128), np.int32)
        text = jax.jit(js.step).lower(state, logits, grammar_mask=mask).compile().as_text()
    assert collectives.names(text) == ["all-to-all", "all-gather"]
    own_logits = 16 * 4096 * 2 // 8
    assert own_logits < collectives.carried_bytes(text) < own_logits + 16 * 128


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
@pytest.mark.each_jax
def test_sharded_rows_add_no_collective_and_leave_the_state_replicated(kind):
    with jax.set_mesh(mesh_of(kind)):
        state = js.init_state(BARE.clone(max_model_len=16), 8)
        logits = jax.ShapeDtypeStruct((6, 2, WIDTH), jnp.float32, sharding=P("d", None, "v"))
        slots, drafts = np.arange(6, dtype=np.int32), np.zeros((6, 1), np.int32)
        program = jax.jit(js.step).lower(state, logits, slots, drafts=drafts).compile()
    assert collectives.names(program.as_text()) == ["all-to-all", "all-gather"]
    assert all(sharding.is_fully_replicated for sharding in jax.tree.leaves(program.output_shardings))


def test_the_probabilities_of_drafts_take_one_more_all_to_all():
    batch, empty = js.compile_params([js.SamplingParams(seed=0)] * 3, BARE), traffic.history([[]] * 3)
    with jax.set_mesh(jax.make_mesh((8,), ("v",))):
        logits, probs = (
            jax.ShapeDtypeStruct((3, count, WIDTH), jnp.float32, sharding=P(None, None, "v"))
            for count in (2, 1)
        )
        lowered = jax.jit(js.verify).lower(
            logits, np.zeros((3, 1), np.int32), batch, empty, empty, draft_probs=probs
        )
    assert collectives.names(lowered.compile().as_text()) == ["all-to-all", "all-to-all", "all-gather"]


@pytest.mark.slow
@pytest.mark.parametrize("implementation", EACH)
def test_an_implementation_serves_fewer_rows_than_devices(implementation):
    rng, settings = np.random.default_rng(0), {"top_p": 0.9, "stats": True}
    key, logits = rows.keys(rng, 1)[0], jnp.asarray(rng.normal(size=(3, 1000)), jnp.bfloat16)
    expected = js.reference.draw(key, np.asarray(logits), **settings)
    with jax.set_mesh(jax.make_mesh((8,), ("v",))):
        actual = js.draw(key, jax.device_put(logits, P(None, "v")), **settings, implementation=implementation)
    assert actual.tokens.tolist() == expected.tokens.tolist()
    np.testing.assert_allclose(actual.stats.entropy, expected.stats.entropy, rtol=1e-5)


def test_pallas_is_lowered_for_a_sharded_vocabulary():
    with jax.set_mesh(jax.make_mesh((8,), ("v",))):
        logits = jax.ShapeDtypeStruct((3, 1024), jnp.float32, sharding=P(None, "v"))
        traced = jax.jit(functools.partial(js.draw, implementation="pallas")).trace(jax.random.key(0), logits)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert [text.count(part) for part in ("stablehlo.all_to_all", "@mosaic_gpu", "stablehlo.all_gather")] == [
        1
    ] * 3


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
@pytest.mark.each_jax
def test_a_host_processor_sees_no_added_or_repeated_row(kind):
    """The one row is shared by the two devices of "d", and its slot is the 0 that added rows hold."""
    seen = []
    params = js.SamplingParams(temperature=0, logits_processors=[js.on_host(lambda _, row: seen.append(row))])
    logits = np.arange(8, dtype=np.float32)[None]
    with jax.set_mesh(mesh_of(kind)):
        state = js.init_state(
            js.SamplerConfig(vocab_size=8, max_model_len=8, vocab_axis="v", pin={"on_host"}), 2
        )
        state, sharded = js.admit(state, 0, params, [1]), jax.device_put(logits, P(None, "v"))
        assert js.step(state, sharded, slots=[0])[1].tokens.tolist() == [7]
        batch, empty = js.compile_params([params], state.batch.config), traffic.history([[]])
        np.testing.assert_array_equal(js.process(sharded, batch, empty, empty), logits)
    np.testing.assert_array_equal(seen, [logits[0]] * 2)


@flax.struct.dataclass
class KeepsOddTypes(js.StatefulProcessor):
    def init(self, prompt):
        first = prompt.ids[0]
        narrow = jnp.bfloat16(first) / 3, jnp.int8(-first) * jnp.ones(3, jnp.int8), first > 1, jnp.zeros(0)
        return jax.random.key(first), jnp.complex64(first) * 1j, narrow

    def apply(self, state, key, prompt, output, logits):
        return logits, state


@pytest.mark.each_jax
def test_a_state_of_any_type_comes_back_bit_for_bit():
    params = js.SamplingParams(temperature=0, logits_processors=[KeepsOddTypes()])
    batch = jax.device_get(js.compile_params([params] * 3, js.SamplerConfig(vocab_size=8)))
    logits, prompt, empty = (
        np.eye(3, 8, dtype=np.float32),
        traffic.history([[1], [2], [5]]),
        traffic.history([[]] * 3),
    )
    expected = js.sample(logits, batch, prompt, empty)
    with jax.set_mesh(mesh_of(EXPLICIT)):
        actual = js.sample(jax.device_put(logits, P(None, "v")), batch, prompt, empty)
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert got.dtype == wanted.dtype
        if jnp.issubdtype(got.dtype, jax.dtypes.prng_key):
            got, wanted = jax.random.key_data(got), jax.random.key_data(wanted)
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("manual", [set(), {"d"}, {"v"}, {"d", "v"}], ids=["none", "d", "v", "both"])
@pytest.mark.each_jax
def test_gradients_cross_the_exchange(manual):
    config, tokens = js.SamplerConfig(vocab_size=10, vocab_axis="v"), np.int32([3, 9])
    batch = jax.device_get(js.compile_params([js.SamplingParams(seed=0, temperature=0.5)] * 2, config))
    logits = np.random.default_rng(0).normal(size=(2, 12)).astype(np.float32)

    def both(logits, batch, tokens, temperature):
        batch = batch.replace(temperature=jnp.full(len(logits), temperature))
        return js.process(logits, batch), js.score_prompt(logits, tokens, config).logprobs.values

    def loss(processed, scores):
        return (processed[:, :10] ** 2).sum() + (scores * np.float32([[1], [2]])).sum()

    def plain(x, t):
        return loss(x / t, jnp.take_along_axis(jax.nn.log_softmax(x[:, :10]), tokens[:, None], axis=1))

    expected = jax.grad(plain, (0, 1))(logits, 0.5)
    with jax.set_mesh(mesh_of(AUTO)):
        if manual:
            d, v = (axis if axis in manual else None for axis in "dv")
            specs = {"in_specs": (P(d, v), P(d), P(d), P()), "out_specs": (P(d, v), P(d))}
            both = jax.shard_map(both, **specs, axis_names=manual)
        actual = jax.jit(jax.grad(lambda x, t: loss(*both(x, batch, tokens, t)), (0, 1)))(logits, 0.5)
    for own, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(own, wanted, rtol=1e-5, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("spec", [P("d", "v"), P("d")])
@pytest.mark.each_jax
def test_vmap_may_take_an_axis_that_is_sharded_explicitly(spec):
    rng = np.random.default_rng(0)
    keys, logits = rows.keys(rng, 8), rng.normal(size=(8, 12)).astype(np.float32)
    expected = js.reference.draw(keys, logits, top_k=5).tokens
    with jax.set_mesh(mesh_of(EXPLICIT)):
        sharded = jax.device_put(keys, P(spec[0])), jax.device_put(logits, spec)
        actual = jax.vmap(lambda key, row: js.draw(key, row, top_k=5).tokens)(*sharded)
    assert actual.tolist() == expected.tolist()


@pytest.mark.slow
@pytest.mark.each_jax
def test_vmap_may_take_such_an_axis_of_hidden_states():
    rng, tokens = np.random.default_rng(0), np.int32([1, 6])
    hidden, head = rng.normal(size=(2, 4)).astype(np.float32), rng.normal(size=(4, 8)).astype(np.float32)
    with jax.set_mesh(mesh_of(EXPLICIT)):
        sharded = jax.device_put((hidden, head, tokens), (P("d"), P(None, "v"), P("d")))
        actual = jax.vmap(js.log_prob_from_hidden, (0, None, 0))(*sharded)
    np.testing.assert_allclose(actual, scipy.special.log_softmax(hidden @ head, 1)[[0, 1], tokens], atol=1e-5)


@pytest.mark.slow
def test_two_processes_draw_the_unsharded_tokens(request):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", two_processes.__name__, str(port)]
    options = {"stdout": subprocess.PIPE, "cwd": request.config.rootpath}
    with contextlib.ExitStack() as stack:
        workers = [
            subprocess.Popen([*command, index], env=os.environ | {"JAX_PLATFORMS": "cpu"}, **options)
            for index in "01"
        ]
        for worker in workers:
            stack.callback(worker.kill)
        printed = [worker.communicate(timeout=600)[0].splitlines()[-1] for worker in workers]

    batch, expected = js.compile_params(two_processes.PARAMS, two_processes.CONFIG), []
    for logits in two_processes.LOGITS:
        output = traffic.history(np.reshape(expected, (-1, len(logits))).T.tolist())
        expected.append(js.reference.sample(logits, batch, output, output).tokens.tolist())
    assert [json.loads(line) for line in printed] == [[expected, ["all-to-all", "all-gather"]]] * 2
