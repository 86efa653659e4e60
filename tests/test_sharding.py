"""Sharded logits give the reference's tokens, and the vocabulary is never gathered."""

import contextlib
import json
import os
import socket
import subprocess
import sys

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
from tests.implementations import preferred
from tests.serving import traffic

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit

# Four shards of 1,126 columns: none but the first begins with a block, and the last ends in padding.
ROWS, VOCAB_SIZE, WIDTH = 8, 4500, 4504
BORDERS = [1125, 1126, 1151, 1152, 2251, 2252, 3377, 3378, 4499]
CONFIG = traffic.CONFIG.clone(vocab_size=VOCAB_SIZE, vocab_axis="v", logprobs_mode="processed_logprobs")
BARE = js.SamplerConfig(vocab_size=VOCAB_SIZE, vocab_axis="v", pin=set())


@pytest.fixture(autouse=True)
def _quick_compiles():
    with traffic.unoptimized():
        yield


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
def test_draw_on_a_mesh_gives_the_unsharded_tokens_to_every_device(kinds, spec, vocab_axis, options):
    mesh = mesh_of(*kinds)
    with jax.set_mesh(mesh) if vocab_axis else contextlib.nullcontext():
        result = assert_draws_as_the_reference(lambda *args: draw(*args, vocab_axis), mesh, spec, **options)
    assert result.tokens.is_fully_replicated


@pytest.mark.slow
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
def test_every_feature_of_sample_inside_a_shard_map():
    specs, rng = (P("d", "v"), *[P("d")] * 4), np.random.default_rng(0)
    f = jax.jit(jax.shard_map(with_mask(js.sample), mesh=mesh_of(AUTO), in_specs=specs, out_specs=P("d")))
    for _ in range(25):
        arguments = random_call(rng)
        actual = jax.device_get(f(*arguments))
        expected = with_mask(js.reference.sample)(*arguments)
        assert actual.status.tolist() == expected.status.tolist()
        assert actual.tokens.tolist() == expected.tokens.tolist()
        traffic.assert_same_logprobs(actual.logprobs, expected.logprobs)


@pytest.mark.slow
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
    assert (
        collectives.carried_bytes(jax.jit(f).lower(np.zeros(40, np.float32)).compile().as_text())
        == 3 * 40 * 4
    )


@pytest.mark.slow
def test_collectives_carry_under_2_percent_of_the_logits_bytes():
    """All rows run in lockstep, so each collective carries all 64, and every feature's branch is counted."""
    config = js.SamplerConfig(vocab_size=131072, vocab_axis="v", logprobs_mode="processed_logprobs")
    with jax.set_mesh(jax.make_mesh((8,), ("v",), axis_types=(AUTO,))), preferred("xla"):
        logits = jax.ShapeDtypeStruct((64, 131072), jnp.float32, sharding=P(None, "v"))
        mask = np.zeros((64, 4096), np.int32)
        program = jax.jit(js.step).lower(js.init_state(config, 64), logits, grammar_mask=mask).compile()
    share = collectives.carried_bytes(program.as_text()) / (64 * 131072 * 4)
    print(f"Collectives carry {share:.2%} of the logits' bytes.")
    assert 0 < share < 0.02


@pytest.mark.slow
def test_two_processes_draw_the_unsharded_tokens():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command, options = [sys.executable, two_processes.__file__, str(port)], {"stdout": subprocess.PIPE}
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
        expected.append(js.reference.sample(logits, batch, None, output).tokens.tolist())
    assert [json.loads(line) for line in printed] == [expected] * 2
