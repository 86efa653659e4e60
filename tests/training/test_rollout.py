"""`rollout` gives what `generate` gives, as one program."""

import contextlib
import copy
import json
import pickle

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxsample as js
from jaxsample import SamplingParams, Status
from jaxsample.demo import load_model
from tests.demo.families import write_checkpoint
from tests.generation.toy import Toy, byte_tokenizer, toy
from tests.implementations import NATIVE
from tests.training import float64

MODEL = toy(24, eos_token_ids=[3], max_model_len=20, stats=True, max_kept=24)
CONFIG, LIMIT = MODEL.sampler_config, 10
PROMPTS = [[1], [5, 6, 7], [2] * 15, [9, 8, 7, 6, 5, 4], [4, 4], [0, 1], [6], [7, 7]]
PLAIN = SamplingParams(n=8, seed=1, temperature=1.5, top_k=8, top_p=0.9, max_tokens=LIMIT).children()


def roll(requests=PLAIN, prompts=PROMPTS, model=MODEL, config=CONFIG, max_tokens=LIMIT, **options):
    prompts = prompts if isinstance(prompts, js.Tokens) else js.Tokens.from_lists(prompts)
    return js.rollout(model, prompts, js.compile_params(requests, config), max_tokens=max_tokens, **options)


def roll_traced(requests, prompts, config=CONFIG, max_tokens=LIMIT):
    return jax.jit(js.rollout, static_argnums=3)(
        MODEL, prompts, js.compile_params(requests, config), max_tokens
    )


def outputs_of(out):
    ids, lengths = out.output.ids.tolist(), out.output.length.tolist()
    assert all(set(row[length:]) <= {-1} for row, length in zip(ids, lengths, strict=True))
    return [row[:length] for row, length in zip(ids, lengths, strict=True)]


def assert_same(out, other):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 0, 1e-5), out, other)


def assert_as_generate(out, requests, prompts=PROMPTS, model=MODEL):
    limited = [own.clone(max_tokens=min(own.max_tokens or LIMIT, LIMIT)) for own in requests]
    wanted = [result.outputs[0] for result in js.generate(model, prompts, limited)]
    assert outputs_of(out) == [list(own.token_ids) for own in wanted]
    assert out.truncated.tolist() == [own.finish_reason == "length" for own in wanted]
    assert (out.status != 0).tolist() == [own.finish_reason == "error" for own in wanted]
    return wanted


@pytest.mark.slow
@pytest.mark.parametrize("implementation", [NATIVE, "xla"])
def test_the_outputs_are_those_of_generate(implementation):
    greedy = MODEL.greedy(PROMPTS[0], 3)
    loops = js.RepetitionDetectionParams(max_pattern_size=2, min_count=3)
    requests = [
        SamplingParams(temperature=0, max_tokens=3, stop_token_ids=greedy[-1:]),
        SamplingParams(seed=2, max_tokens=4, min_tokens=4, logprobs=2, top_p=0.8),
        SamplingParams(seed=3, max_tokens=None, ignore_eos=True, repetition_penalty=1.5),
        SamplingParams(seed=4, max_tokens=99, ignore_eos=True, frequency_penalty=1.0, min_p=0.1),
        SamplingParams(seed=5, min_tokens=2, logit_bias={3: 50.0}),
        SamplingParams(seed=6, allowed_token_ids=[11], repetition_detection=loops),
        SamplingParams(seed=7, trace_decode_token_ids=[3, 2, 1]),
        SamplingParams(seed=8, temperature=2, bad_words_token_ids=[[7, 1], [2]]),
    ]
    out = roll(requests, config=CONFIG.clone(implementation=implementation), prefill_chunk=4)
    wanted = assert_as_generate(out, requests)
    assert [own.finish_reason for own in wanted[:6]] == ["stop", *["length"] * 3, "stop", "repetition"]
    values = [
        step[token].logprob for step, token in zip(wanted[1].logprobs, wanted[1].token_ids, strict=True)
    ]
    np.testing.assert_allclose(out.logprobs.values[1, :, 0], values + [-np.inf] * 6, 0, 1e-5)
    assert (out.logprobs.token_ids[0] == -1).all()


def test_each_token_has_its_statistics_and_the_rest_is_padding():
    out = jax.device_get(roll())
    assert len(set(out.output.length.tolist())) > 2 and not out.status.any() and out.logprobs is None
    for row, (prompt, output) in enumerate(zip(PROMPTS, outputs_of(out), strict=True)):
        for step in range(LIMIT):
            stats = jax.tree.map(lambda leaf, place=(row, step): leaf[place], out.stats)
            if step < len(output):
                logits = MODEL.logits(prompt + output[:step])
                float64.assert_stats(stats, logits, output[step], temperature=1.5, top_k=8, top_p=0.9)
            else:
                assert (stats.logprob, stats.entropy, stats.num_kept, set(stats.kept_ids)) == (0, 0, 0, {-1})


@pytest.mark.slow
def test_a_traced_row_that_cannot_run_hurts_no_other():
    prompts = js.Tokens.from_lists([[1], [1], [1], [], [1, 24], [5, 6], [2] * 15, PROMPTS[7]])
    prompts = prompts.replace(
        ids=prompts.ids.at[5, 0].set(-1).at[7, 2:].set(99), length=prompts.length.at[6].set(17)
    )
    requests = [None, SamplingParams(max_tokens=0, prompt_logprobs=0), PLAIN[2].clone(stop="a"), *PLAIN[3:]]
    assert not js.compile_params(requests, CONFIG).why_recompile(js.compile_params(PLAIN, CONFIG))
    out = roll_traced(requests, prompts)
    assert out.status.tolist() == [Status.INACTIVE] * 2 + [Status.INVALID_SETTINGS] * 5 + [Status.OK]
    assert outputs_of(out) == [[]] * 7 + outputs_of(roll())[7:]
    assert not out.truncated[:7].any()


def test_a_row_that_fails_keeps_its_earlier_tokens():
    clean = outputs_of(roll())
    bad = next(output[1] for output in clean if len(output) > 2)
    out = roll(model=MODEL.with_nan_after(bad))
    for row, (prompt, output) in enumerate(zip(PROMPTS, clean, strict=True)):
        read = prompt[-1:] + output[:-1]
        assert outputs_of(out)[row] == output[: read.index(bad) if bad in read else None]
        assert out.status[row] == (Status.INVALID_LOGITS if bad in read else Status.OK)


GRAMMAR = SamplingParams(seed=0, structured_outputs=js.StructuredOutputsParams(regex="a"))


@pytest.mark.parametrize("pin", [False, frozenset()])
@pytest.mark.parametrize("is_closed_over", [False, True])
@pytest.mark.parametrize(
    ("params", "prompt", "message"),
    [
        (PLAIN[0].clone(stop="a"), [1], "stop=... is set in row 1"),
        (GRAMMAR, [1], "structured_outputs=... is set in row 1"),
        (PLAIN[0].clone(prompt_logprobs=0), [1], "prompt_logprobs=... is set in row 1"),
        (PLAIN[0], [], "row 1 that is empty"),
        (PLAIN[0], [1, 24], "row 1 that holds an id outside"),
        (PLAIN[0], [1] * 20, "row 1 that leaves no room"),
    ],
)
def test_what_cannot_be_served_is_refused_wherever_it_is_known(params, prompt, message, is_closed_over, pin):
    batch, prompts = (
        js.compile_params([None, params], CONFIG.clone(pin=pin)),
        js.Tokens.from_lists([[], prompt]),
    )
    run = lambda model: js.rollout(model, prompts, batch, LIMIT)  # noqa: E731
    with pytest.raises(js.ParameterError, match=message):
        (jax.jit(run) if is_closed_over else run)(MODEL)


def test_a_grammar_shows_even_in_a_traced_batch():
    with pytest.raises(js.ParameterError, match="structured_outputs"):
        roll_traced([GRAMMAR], js.Tokens.from_lists([[1]]))


def read_from_body(params):
    return SamplingParams.from_request({**json.loads(params.to_json()), "version": None})


@pytest.mark.slow
def test_a_request_without_a_limit_gets_the_calls_however_it_has_travelled():
    ways = [
        lambda params: params,
        lambda params: params.clone(n=2, seed=5).children()[1],
        lambda params: SamplingParams.from_json(params.to_json()),
        lambda params: pickle.loads(pickle.dumps(params.clone())),
        copy.deepcopy,
        read_from_body,
    ]
    unset = SamplingParams(seed=1, ignore_eos=True)
    trace = SamplingParams(seed=1, trace_decode_token_ids=[1] * 18)
    lengths = [(unset, 19), (unset.clone(max_tokens=16), 16), (unset.clone(max_tokens=None), 19)]
    cases = [(way(params), length) for way in ways for params, length in lengths]
    cases += [(trace, 18), (trace.clone(max_tokens=16), 16)]
    cases += [
        (SamplingParams.from_optional(seed=1, ignore_eos=True, generation_config={"max_new_tokens": 16}), 16)
    ]
    requests, wanted = zip(*cases, strict=True)
    config = CONFIG.clone(stats=False, max_kept=None)
    out = roll_traced(requests, js.Tokens.from_lists([[1]] * len(requests)), config, max_tokens=19)
    assert out.output.length.tolist() == list(wanted) and out.truncated.all()


def test_a_stated_limit_of_16_stays_stated():
    unset, stated = SamplingParams(seed=1), SamplingParams(seed=1, max_tokens=16)
    assert unset == stated and unset.max_tokens == 16
    assert repr(stated.clone(min_tokens=1)) == "SamplingParams(seed=1, max_tokens=16, min_tokens=1)"
    assert "max_tokens" in stated.to_json() and "max_tokens" not in unset.clone(top_k=1).to_json()
    assert not js.compile_params([unset], CONFIG).why_recompile(js.compile_params([stated], CONFIG))


@pytest.mark.slow
def test_no_tokens_may_be_asked_for():
    requests = [PLAIN[0], None, GRAMMAR, PLAIN[0].clone(stop="a"), PLAIN[0]]
    prompts = js.Tokens.from_lists([[1]] * 4 + [[1] * 20])
    out = roll_traced(requests, prompts, CONFIG.clone(pin=frozenset()), max_tokens=0)
    assert out.status.tolist() == [0, Status.INACTIVE, Status.MISSING_MASK, *[Status.INVALID_SETTINGS] * 2]
    assert out.truncated.tolist() == [True] + [False] * 4
    assert out.output.ids.shape == out.stats.logprob.shape == (5, 0)


@pytest.mark.slow
def test_a_batch_may_be_all_padding():
    out = roll([None] * 2, [[], []], config=CONFIG.clone(stats=False, max_kept=None))
    assert (outputs_of(out), out.status.tolist(), out.stats) == ([[], []], [Status.INACTIVE] * 2, None)


@pytest.mark.slow
def test_it_runs_inside_a_training_step_with_prompts_of_any_capacity():
    @jax.jit
    def gradient(by_token, prompts, batch):
        def loss(by_token):
            out = js.rollout(MODEL.replace(by_token=by_token), prompts, batch, LIMIT)
            return out.stats.logprob.sum(), out

        return jax.grad(loss, has_aux=True)(by_token)

    operands = MODEL.by_token, js.Tokens.from_lists(PROMPTS, 301), js.compile_params(PLAIN, CONFIG)
    with jax.enable_x64(True):
        zeros, out = gradient(*operands)
    assert_same(out, roll())
    assert not zeros.any()
    assert "callback" not in gradient.lower(*operands).as_text()


@pytest.mark.slow
def test_a_transformer_gives_the_tokens_of_generate(tmp_path):
    model = load_model(write_checkpoint("qwen2", tmp_path))
    out = roll(model=model, config=model.sampler_config, prefill_chunk=5)
    assert_as_generate(out, PLAIN, model=model)


CALLS = []


@flax.struct.dataclass
class Counted(Toy):
    def __call__(self, cache, tokens, positions):
        jax.debug.callback(lambda: CALLS.append(tokens.shape[1]))
        logits, cache = Toy.__call__(self, cache, tokens, positions)
        return -logits, cache


@pytest.mark.slow
def test_it_stops_once_all_rows_have_ended_and_runs_each_class_of_model_as_itself():
    requests = [own.clone(max_tokens=3, ignore_eos=True) for own in PLAIN]
    plain, out = roll(requests), roll(requests, model=Counted(MODEL.by_token, MODEL.by_hash, CONFIG))
    jax.effects_barrier()
    assert CALLS == [16, 1, 1, 1]
    assert outputs_of(out) != outputs_of(plain)


@flax.struct.dataclass
class BanSum(js.StatefulProcessor):
    """Bans the half of the ids that has the parity of all tokens so far."""

    def init(self, prompt):
        return jnp.where(prompt.mask, prompt.ids, 0).sum()

    def apply(self, state, key, prompt, output, logits):
        return jnp.where(jnp.arange(len(logits)) % 2 == state % 2, -jnp.inf, logits), state

    def update(self, state, token, logprob):
        return state + token


@pytest.mark.slow
def test_processors_keep_their_states():
    requests = [own.clone(logits_processors=[BanSum()]) if own.sample_index else own for own in PLAIN]
    out = roll(requests)
    assert_as_generate(out, requests)
    for prompt, output in list(zip(PROMPTS, outputs_of(out), strict=True))[1:]:
        assert all(sum(prompt + output[: step + 1]) % 2 for step in range(len(output)))


@flax.struct.dataclass
class Sharded(Toy):
    """The toy, with look-ups that an Explicit mesh can follow."""

    def __call__(self, cache, tokens, positions):
        places = jnp.arange(cache.shape[1])
        written = jnp.where(positions[..., None] == places, tokens[..., None] + 1, 0).max(1)
        cache = cache * (written == 0) + written
        hashes = jnp.where(places <= positions[..., None], (cache * (places + 1))[:, None], 0).sum(-1) % 61
        return jax.nn.one_hot(tokens, 24) @ self.by_token + jax.nn.one_hot(hashes, 61) @ self.by_hash, cache


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit, "manual"])
def test_rows_and_the_vocabulary_may_be_sharded(kind):
    mesh = jax.make_mesh((2, 2), ("d", "v"), axis_types=(AxisType.Auto if kind == "manual" else kind,) * 2)
    model = jax.device_put(Sharded(MODEL.by_token, MODEL.by_hash, CONFIG), NamedSharding(mesh, P(None, "v")))
    prompts = jax.device_put(js.Tokens.from_lists(PROMPTS), NamedSharding(mesh, P("d")))
    batch, wanted = js.compile_params(PLAIN, CONFIG.clone(vocab_axis="v")), roll()

    def run(model, prompts, batch):
        return js.rollout(model, prompts, batch, LIMIT)

    if kind == "manual":
        run = jax.jit(
            jax.shard_map(run, mesh=mesh, in_specs=(P(None, "v"), P("d"), P("d")), out_specs=P("d"))
        )
    with jax.set_mesh(mesh) if kind == AxisType.Explicit else contextlib.nullcontext():
        out = run(model, prompts, batch)
    assert_same(out, wanted)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("model", {"model": byte_tokenizer}),
        ("prompts", {"prompts": PROMPTS}),
        ("prompts", {"prompts": js.Tokens.from_lists([[1]])}),
        ("batch", {"batch": PLAIN}),
        ("vocab_size", {"model": toy(10)}),
        ("max_tokens", {"max_tokens": -1}),
        ("max_tokens", {"max_tokens": None}),
        ("prefill_chunk", {"prefill_chunk": 0}),
    ],
)
def test_arguments_that_do_not_fit_are_refused_by_name(name, changes):
    given = {
        "model": MODEL,
        "prompts": js.Tokens.from_lists(PROMPTS),
        "batch": js.compile_params(PLAIN, CONFIG),
    }
    with pytest.raises(js.ParameterError) as error:
        js.rollout(**given | {"max_tokens": 4} | changes)
    assert error.value.parameter == name
