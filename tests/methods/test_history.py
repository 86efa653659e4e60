"""N-gram bans and DRY, the two methods that read the prompt and the output."""

import itertools

import jax
import numpy as np
import pytest

import jaxsample as js
from jaxsample import plot, processors
from jaxsample._kernels.xla import repeats
from tests import conformance
from tests.fuzzing.requests import fibonacci_word, looping_history, repeat_fields
from tests.generation.toy import speller
from tests.implementations import NATIVE, preferred

EACH = [NATIVE, pytest.param("xla", marks=pytest.mark.slow)]
VOCAB_SIZE, LOOPING_IDS = 40, [0, 11, 22, 33]
CONFIG = js.SamplerConfig(vocab_size=VOCAB_SIZE)
PINNED = CONFIG.clone(pin={"no_repeat_ngram", "dry"}, max_model_len=128, max_list_ids=8)
DRY = {"dry_multiplier": 0.8, "dry_sequence_breaker_ids": []}


@pytest.fixture(params=["reference", *EACH])
def library(request):
    with preferred(None if request.param == "reference" else request.param):
        yield js.reference if request.param == "reference" else js


def random_call(seed, config=CONFIG, rows=192):
    rng = np.random.default_rng(seed)
    histories = [looping_history(rng, LOOPING_IDS) for _ in range(rows)]
    cuts = [rng.integers(len(ids) + 1) for ids in histories]
    logits = rng.integers(-4, 4, (rows, VOCAB_SIZE)) / rng.choice([1, 3.3], (rows, 1))
    logits[:, ::11] += 5
    logits[rng.random(logits.shape) < rng.choice([0, 0.3, 0.95], (rows, 1))] = -np.inf
    return (
        np.float32(logits),
        js.compile_params(
            [js.SamplingParams(seed=seed, **repeat_fields(rng, LOOPING_IDS)) for _ in range(rows)], config
        ),
        js.Tokens.from_lists([ids[:cut] for ids, cut in zip(histories, cuts, strict=True)], 128),
        js.Tokens.from_lists([ids[cut:] for ids, cut in zip(histories, cuts, strict=True)], 128),
    )


def processed(library, history, logits=0.0, **fields):
    batch = js.compile_params([js.SamplingParams(seed=0, **fields)], CONFIG)
    row = np.full((1, VOCAB_SIZE), logits, np.float32)
    return np.asarray(
        library.process(row, batch, js.Tokens.from_lists([history]), js.Tokens.from_lists([[]]))
    )[0]


def test_process_gives_the_logits_of_transformers_and_llama_cpp(library):
    cases = conformance.load("methods")["cases"]
    cases = [case for case in cases if case["params"].keys() & {"dry_multiplier", "no_repeat_ngram_size"}]
    assert len(cases) == 24
    logits, expected = (
        np.float32([[-np.inf if x is None else x for x in case[name]] for case in cases])
        for name in ("logits", "processed")
    )
    requests = [js.SamplingParams(seed=0, **case["params"]) for case in cases]
    batch = js.compile_params(requests, js.SamplerConfig(vocab_size=48))
    histories = (js.Tokens.from_lists([case[name] for case in cases]) for name in ("prompt", "output"))
    np.testing.assert_allclose(library.process(logits, batch, *histories), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("way", EACH)
@pytest.mark.optimized
def test_every_short_history_gets_the_exact_penalties(way):
    histories = [list(ids) for length in range(9) for ids in itertools.product([0, 1], repeat=length)]
    histories += [fibonacci_word(length)[::-1] for length in range(9, 128)]
    fields = DRY | {"dry_base": 1.1, "dry_allowed_length": 0}
    params = js.SamplingParams(seed=0, logprob_token_ids=[0, 1], **fields)
    config = js.SamplerConfig(vocab_size=3, logprobs_mode="processed_logits", implementation=way)
    call = np.zeros((len(histories), 3), np.float32), js.compile_params([params] * len(histories), config)
    call += js.Tokens.from_lists(histories), js.Tokens.from_lists([[]] * len(histories))
    np.testing.assert_array_equal(
        js.sample(*call).logprobs.values, js.reference.sample(*call).logprobs.values
    )


@pytest.mark.parametrize("way", EACH)
@pytest.mark.slow
def test_drafts_change_no_token(way):
    logits = np.where(np.arange(VOCAB_SIZE) < 4, 3, -3).astype(np.float32)
    fields = [{"no_repeat_ngram_size": 3}, DRY | {"dry_multiplier": 3, "dry_sequence_breaker_ids": [[1, 2]]}]
    requests = [js.SamplingParams(seed=5, max_tokens=None, **own) for own in fields]
    batch, outputs = js.compile_params(requests, CONFIG), [[], []]
    for _ in range(16):
        histories = js.Tokens.from_lists([[0, 1, 0]] * 2), js.Tokens.from_lists(outputs)
        for output, token in zip(
            outputs, js.reference.sample([logits] * 2, batch, *histories).tokens, strict=True
        ):
            output.append(int(token))

    with preferred(way):
        state = js.init_state(PINNED, num_slots=2)
        for slot, request in enumerate(requests):
            state = js.admit(state, slot, request, [0, 1, 0])
        for start in range(0, 16, 4):
            expected = np.int32(outputs)[:, start : start + 4]
            state, out = js.step(state, np.tile(logits, (2, 4, 1)), drafts=expected[:, :3])
            np.testing.assert_array_equal(out.tokens, expected)


@pytest.mark.slow
def test_on_a_long_loop_the_penalty_stays_finite(library):
    row = processed(library, [1, 2, 3] * 300, **DRY | {"dry_multiplier": 1e6, "dry_base": 1e6})
    assert row[:4].tolist() == [0, -(2.0**100), 0, 0]
    lowest = np.finfo(np.float32).min
    assert processed(library, [1, 2, 3] * 300, lowest, **DRY)[1] == lowest


def test_dry_keeps_the_only_token_and_an_ngram_ban_fails_the_row(library):
    fields = [DRY, {"no_repeat_ngram_size": 2}]
    batch = js.compile_params(
        [js.SamplingParams(seed=0, allowed_token_ids=[7], **own) for own in fields], CONFIG
    )
    history = js.Tokens.from_lists([[7] * 200] * 2)
    out = library.sample(np.zeros((2, VOCAB_SIZE), np.float32), batch, history, history)
    assert (out.tokens[0], out.status.tolist()) == (7, [js.Status.OK, js.Status.ALL_MASKED])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ids", "most"),
    [([5] * 4000, 1), ([*range(7)] * 600, 1), ([0, 0, 1, 0, 2] * 800, 3), (fibonacci_word(4000), 17)],
    ids=["one token", "a loop", "a loop with repeats in it", "the worst case"],
)
def test_the_search_takes_few_passes(ids, most, monkeypatch):
    passes = []

    def while_loop(goes_on, step, state):
        while goes_on(state):
            passes.append(state := step(state))
        return state

    monkeypatch.setattr(repeats.lax, "while_loop", while_loop)
    size = np.int32([[len(ids)]])
    repeats._copy_lengths(np.int32([ids + [-1] * (4201 - len(ids))]), size, size)
    assert 1 <= len(passes) <= most


@pytest.mark.parametrize("pin", [True, {"all"}])
@pytest.mark.parametrize(("fields", "name"), [(DRY, "dry"), ({"no_repeat_ngram_size": 2}, "no_repeat_ngram")])
def test_a_pin_has_a_method_only_by_name(pin, fields, name):
    with pytest.raises(js.ParameterError, match=f'Add "{name}"'):
        js.compile_params([js.SamplingParams(seed=0, **fields)], CONFIG.clone(pin=pin))


@pytest.mark.parametrize("fields", [{"dry_base": 2}, {"dry_multiplier": 1, "dry_penalty_last_n": 0}])
def test_a_method_that_is_off_adds_nothing_to_the_program(fields):
    plain, other = (js.compile_params([js.SamplingParams(seed=0, **own)], CONFIG) for own in ({}, fields))
    assert plain.why_recompile(other) == {}


def test_explain_has_a_stage_for_each():
    params = js.SamplingParams(temperature=0, no_repeat_ngram_size=3, dry_allowed_length=1, **DRY)
    explained = plot.explain(np.float32([0, 0, 3, 1, 0.5]), params, None, [0, 1, 2, 1, 3], [0, 1])
    assert [(stage.name, stage.kept) for stage in explained.stages] == [
        ("model", 5),
        ("no_repeat_ngram_size", 4),
        ("dry_multiplier", 4),
    ]
    assert explained.token == 4


@pytest.mark.slow
def test_the_processors_serve_in_a_list_of_the_callers_own(library):
    history, fields = [0, 1, 2, 1, 3, 5, 0, 1], {"no_repeat_ngram_size": 3, "dry_allowed_length": 1}
    own = [processors.NoRepeatNGram(3), processors.DRY.of(0.8, allowed_length=1, breakers=[[5], [9, 9]])]
    expected = processed(js.reference, history, **fields | DRY)
    np.testing.assert_array_equal(processed(library, history, logits_processors=own), expected)


@pytest.mark.slow
def test_dry_has_gradients():
    history = js.Tokens(np.int32([0, 1, 2, 3, 0, 1, 2]), np.int32(7))

    def total(logits, multiplier, base):
        return processors.DRY.of(multiplier, base)(history, js.Tokens(history.ids, np.int32(0)), logits).sum()

    by_logits, *by_settings = jax.grad(total, (0, 1, 2))(np.zeros(4, np.float32), 0.5, 2.0)
    assert (by_logits.tolist(), by_settings) == ([1] * 4, [-2, -0.5])


@pytest.mark.slow
def test_generate_and_rollout_apply_both_methods_and_the_default_breakers():
    model, prompts = speller(), [[104, 105, 58, 104, 105]] * 3
    fields = [{}, {"no_repeat_ngram_size": 1}, {"dry_multiplier": 50, "dry_allowed_length": 0}]
    requests = [js.SamplingParams(temperature=0, max_tokens=24, ignore_eos=True, **own) for own in fields]
    config = model.sampler_config.clone(pin=False)
    results = js.generate(model, prompts, requests, config=config)
    plain, banned, penalised = (list(result.outputs[0].token_ids) for result in results)
    assert len(set(banned) - set(prompts[0])) == 24 and plain not in (banned, penalised)

    batch = js.compile_params(requests, config, tokenizer=model.tokenizer)
    rolled = js.rollout(model, js.Tokens.from_lists(prompts), batch, max_tokens=24)
    assert rolled.output.ids.tolist() == [plain, banned, penalised]


@pytest.mark.slow
@pytest.mark.parametrize("way", EACH)
@pytest.mark.optimized
def test_vmap_and_64_bit_mode_change_no_token(way):
    call = random_call(3, rows=32)
    expected = js.reference.sample(*call).tokens
    with preferred(way), jax.enable_x64(True):
        halves = jax.tree.map(lambda leaf: np.reshape(leaf, (2, 16, *leaf.shape[1:])), call)
        np.testing.assert_array_equal(jax.vmap(js.sample)(*halves).tokens.ravel(), expected)
