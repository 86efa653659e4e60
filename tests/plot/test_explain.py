import functools
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure

import jaxsample as js
from jaxsample import plot
from jaxsample._stages.registry import STAGES
from tests.plot.helpers import AWKWARD, HALF, awkward_tokenizer, is_plain

P = js.SamplingParams
V = 200
CONFIG = js.SamplerConfig(
    vocab_size=V,
    eos_token_ids=[0],
    masked_token_ids=[1],
    logprobs_mode="processed_logprobs",
    thinking=js.ThinkingMarkers([190], [191]),
    watermark=js.WatermarkConfig(key=5, context_width=2),
)
PROMPT, OUTPUT = [3, 190, 4], [5, 6, 7]
FIVE = np.log([0.4, 0.3, 0.15, 0.1, 0.05])


def halve(output, logits):
    return logits / 2


TRANSFORMS = {
    "allowed_token_ids": list(range(150)),
    "logit_bias": {9: 3.0},
    "min_tokens": 5,
    "repetition_penalty": 1.5,
    "frequency_penalty": 0.5,
    "presence_penalty": -1.0,
    "bad_words_token_ids": [[7, 9]],
    "logits_processors": [halve],
    "thinking_token_budget": 100,
}
FILTERS = {"temperature": 0.7, "min_p": 0.01, "top_k": 30, "top_p": 0.9}
# The sampler is compiled for these, so they use few features. The reference's tests cover the rest.
SOME = {"temperature": 0.7, "min_p": 0.05, "logit_bias": {9: 3.0}, "logits_processors": [halve]}
CASES = [
    ("race", P(seed=1, watermarking=False)),
    ("race", P(watermarking=False, sample_index=2, **SOME)),
    ("watermark", P(seed=3, **SOME)),
    ("watermark", P(seed=3, thinking_token_budget=2)),
    ("greedy", P(temperature=0, logit_bias={9: 3.0})),
    ("replay", P(trace_decode_token_ids=[5, 6, 7, 1], min_p=0.5)),
]


@pytest.mark.slow
def test_it_agrees_with_the_sampler_on_every_kind_of_request():
    cases = CASES * 4
    rng, count = np.random.default_rng(0), len(cases)
    logits = jnp.asarray(rng.normal(0, 2, (count, V + 8)), jnp.bfloat16)
    masks = rng.integers(-(2**31), 2**31, (count, 7), np.int32)
    keys = jax.random.split(jax.random.key(0), count)
    batch = js.compile_params([params.clone(logprobs=0) for _, params in cases], CONFIG, keys)
    histories = (js.Tokens.from_lists([ids] * count) for ids in (PROMPT, OUTPUT))
    out = jax.device_get(js.sample(logits, batch, *histories, grammar_mask=masks))

    for row, (method, params) in enumerate(cases):
        given = {"key": keys[row][None], "grammar_mask": masks[row]}
        draw = plot.explain(logits[row], params, CONFIG, PROMPT, OUTPUT, **given)
        assert (draw.token, draw.status, draw.method) == (out.tokens[row], js.Status.OK, method)
        chance = draw.winner.probabilities[-1] or 0
        assert chance == pytest.approx(np.exp(out.logprobs.values[row, 0]), rel=1e-4)
        if draw.winner.score is not None:
            scores = sorted(c.score for c in draw.candidates if c.score is not None)
            assert draw.winner.logprob == pytest.approx(out.logprobs.values[row, 0], abs=1e-4)
            contest = [c for c in draw.candidates if c.gumbel is not None]
            assert max(contest, key=lambda c: c.logprob + c.gumbel) is draw.winner
            assert scores[:2] == [c.score for c in (draw.winner, draw.runner_up) if c]
            assert draw.winner.score == pytest.approx(draw.winner.depth + draw.winner.noise, abs=1e-5)


def test_it_agrees_with_the_sampler_on_vllms_noise():
    config = js.SamplerConfig(vocab_size=V, noise="vllm")
    requests, prompt = [P(seed=seed) for seed in range(6)], js.Tokens.from_lists([PROMPT] * 6)
    out = js.sample(np.zeros((6, V), np.float32), js.compile_params(requests, config), prompt, position=3)
    draws = [plot.explain(np.zeros(V), params, config, PROMPT, OUTPUT) for params in requests]
    assert [min(draw.candidates, key=lambda c: c.score).token for draw in draws] == out.tokens.tolist()


def test_the_runner_up_is_the_token_that_wins_without_the_winner():
    logits = np.random.default_rng(1).normal(size=V)
    for seed in range(10):
        draw = plot.explain(logits, P(seed=seed), top=1)
        without = plot.explain(logits, P(seed=seed, logit_bias={draw.token: -np.inf}))
        assert without.token == draw.runner_up.token


@pytest.mark.slow
def test_the_stages_are_the_samplers_in_its_order():
    params, mask = P(seed=0, **FILTERS, **TRANSFORMS), np.full(7, -1, np.int32)
    names = [stage.name for stage in plot.explain(np.zeros(V), params, CONFIG, grammar_mask=mask).stages]
    used = {*TRANSFORMS, "bad_words"}
    own = [field.replace("logits_processors", "halve") for field in STAGES if field in used]
    assert len(own) == len(TRANSFORMS)
    assert names == ["model", "masked_token_ids", "grammar_mask", *own, *FILTERS]


def test_a_pin_adds_no_stage():
    draw = plot.explain(FIVE, P(seed=0, top_k=2), js.SamplerConfig(vocab_size=5, pin=True))
    assert [stage.name for stage in draw.stages] == ["model", "top_k"]


def test_each_cut_goes_to_the_stage_that_made_it():
    draw = plot.explain(FIVE, P(seed=0, bad_words_token_ids=[[0]], min_p=0.25, top_k=2, top_p=0.5), top=1)
    assert [(s.name, s.value, s.kept) for s in draw.stages] == [
        ("model", None, 5),
        ("bad_words", None, 4),
        ("min_p", 0.25, 3),
        ("top_k", 2, 2),
        ("top_p", 0.5, 1),
    ]
    assert [c.cut_by for c in draw.candidates] == ["bad_words", None, "top_p", "top_k", "min_p"]
    assert draw.candidates[2].probabilities[:4] == pytest.approx([0.15, 0.15 / 0.6, 0.15 / 0.55, 0.15 / 0.45])
    assert draw.reason == "#1 is the only token that top_p keeps."


def test_depth_is_in_bits_at_the_requests_temperature():
    draw = plot.explain(np.log([8.0, 4.0, 1.0]), P(seed=0, temperature=0.5))
    assert [c.depth for c in draw.candidates] == pytest.approx([0, 2, 6], abs=1e-4)


def test_a_forced_token_comes_back_from_its_cut():
    params = P(seed=0, allowed_token_ids=[8, 9], thinking_token_budget=0)
    draw = plot.explain(np.zeros(V), params, CONFIG, PROMPT)
    assert (draw.token, draw.winner.cut_by, draw.winner.probabilities[-2:]) == (191, None, (None, 1))
    assert draw.reason == "#191 is the only token that thinking_token_budget keeps."


@pytest.mark.parametrize(
    ("logits", "params", "reason"),
    [
        (np.log([1.0, 4.0]), P(temperature=0), "#1 is the greedy choice: it is 2 bits likelier than #0."),
        ([1.0, 1.0], P(temperature=0), "#0 is the greedy choice: it has a lower id than its equal, #1."),
        (FIVE, P(trace_decode_token_ids=[4], top_k=1), "#4 is replayed .*, though top_k cut it."),
        ([0.0, np.nan], P(seed=0), "the stage 'model' gives NaN"),
        ([-np.inf, -np.inf], P(seed=0), "the stage 'model' keeps no token"),
        ([0.0, -np.inf], P(seed=0, allowed_token_ids=[1]), "'allowed_token_ids' keeps no token"),
        (FIVE, P(seed=0, logits_processors=[lambda _, x: x * jnp.nan]), "'<lambda>' gives NaN"),
        (FIVE, P(seed=0, structured_outputs={"choice": ["a"]}), "Pass grammar_mask="),
        ([3e38, -3e38], P(seed=0, temperature=0.01), "#0 wins by the Gumbel-max trick"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_the_reason_is_given_and_drawn_whatever_happens(logits, params, reason):
    draw = plot.explain(logits, params)
    assert re.search(reason, draw.reason)
    assert (draw.status == js.Status.OK) == (draw.winner is not None) == (reason[0] == "#")
    assert repr(draw).startswith(draw.reason)
    assert draw._repr_png_().startswith(b"\x89PNG")


def test_a_host_processor_is_called_once():
    calls = []
    params = P(seed=0, top_k=2, logits_processors=[js.on_host(lambda output, logits: calls.append(output))])
    plot.explain(FIVE, params, output_ids=[3])
    assert calls == [[3]]


@pytest.mark.filterwarnings("error")  # Matplotlib warns of a glyph that it lacks.
def test_token_text_stays_text():
    logits = np.zeros(HALF + 2)
    logits[[2, 3]] = 20  # These two are in the title.
    draw = plot.explain(logits, P(seed=0), tokenizer=awkward_tokenizer(), top=20)
    assert {c.token: c.text for c in draw.candidates} == dict(enumerate([*AWKWARD, "", ""]))
    assert is_plain(repr(draw)) and len(repr(draw).splitlines()) == 3 + len(logits)

    figure = draw.figure()
    figure.draw_without_rendering()
    texts = {text.get_text(): text for text in figure.axes[0].get_yticklabels()}
    assert {"'$x$'", r"'a\nb\r'", r"'\x1b[31mred\x00'", r"'\u65e5\u672c\U0001f9a4'", f"#{HALF}"} <= set(texts)
    assert not texts["'$x$'"].get_parse_math()
    assert all(figure.bbox.x0 <= text.get_window_extent().x0 for text in texts.values())


def test_the_token_that_completes_a_character_shows_it():
    params = P(temperature=0, allowed_token_ids=[HALF + 1])
    draw = plot.explain(np.zeros(HALF + 2), params, output_ids=[HALF], tokenizer=awkward_tokenizer())
    assert draw.winner.label == "'é'"


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("logits", {"logits": np.zeros((2, 5))}),
        ("logits", {"config": js.SamplerConfig(vocab_size=6)}),
        ("params", {"params": None}),
        ("n", {"params": P(seed=0, n=2)}),
        ("key", {"params": P()}),
        ("prompt_ids", {"prompt_ids": "Hello"}),
        ("output_ids", {"output_ids": [5]}),
        ("grammar_mask", {"grammar_mask": np.ones(5, bool)}),
        ("logits_processors", {"params": P(seed=0, logits_processors=[lambda _, x: None])}),
        ("logits_processors", {"params": P(seed=0, logits_processors=[lambda o, x: x if o.length else -x])}),
        ("tokenizer", {"tokenizer": "gpt2"}),
        ("top", {"top": 10**6}),
    ],
)
def test_a_bad_argument_is_refused_by_name(name, given):
    with pytest.raises(js.ParameterError) as error:
        plot.explain(**{"logits": FIVE, "params": P(seed=0)} | given)
    assert error.value.parameter == name


def test_only_the_figure_needs_matplotlib_and_it_says_what_to_install(monkeypatch):
    for name in ("matplotlib", "matplotlib.figure", "matplotlib.font_manager"):
        monkeypatch.setitem(sys.modules, name, None)
    for data in (plot.explain(FIVE, P(seed=0, top_k=2)), plot.sweep(FIVE, "top_k", [2])):
        assert "top_k" in repr(data)
        with pytest.raises(ModuleNotFoundError, match=r"pip install 'jaxsample\[plot\]'"):
            data.figure()


def top_k(output, logits, scale):
    return logits * scale


def test_a_processor_shows_its_own_values_even_if_it_has_a_fields_name():
    own = [js.processors.MinP(np.float32(0.1)), functools.partial(top_k, scale=2), js.on_host(halve)]
    params = P(seed=0, top_k=3, logit_bias={4: 1.5}, logits_processors=own, thinking_token_budget=9)
    draw = plot.explain(np.zeros(V), params, CONFIG)
    assert [(stage.name, stage.value, stage.settings) for stage in draw.stages[2:]] == [
        ("logit_bias", None, {"logit_bias": "{4: 1.5}"}),
        ("MinP", None, {"min_p": 0.1}),
        ("top_k", None, {"scale": 2}),
        ("on_host", None, {"function": "halve"}),
        ("thinking_token_budget", 9, {"thinking_token_budget": 9}),
        ("top_k", 3, {"top_k": 3}),
    ]
    assert "MinP(min_p=0.1), top_k(scale=2)" in repr(draw)


def test_a_method_says_what_it_decided_at_this_step():
    params = P(seed=0, dynatemp_range=0.5, xtc_probability=1, mirostat=2, mirostat_tau=3)
    notes = [stage.note for stage in plot.explain(np.zeros(4), params).stages[1:]]
    assert notes == ["chose temperature 1.5", "on at this step", "cuts at 6 bits"]


def test_tail_probabilities_are_told_apart():
    draw = plot.explain(np.log([1, 4e-4, 2e-5, 3e-9]), P(temperature=0))
    cells = [line.split()[2] for line in repr(draw).splitlines()[3:]]
    assert cells == [">99.9%", "0.040%", "0.0020%", "3.0e-07%"]


def test_it_draws_the_gumbel_max_trick_into_the_callers_axes():
    draw, figure = plot.explain(FIVE, P(seed=1, top_k=3)), Figure()
    untouched, own = figure.subplots(1, 2)
    assert draw.figure([None, own]) is figure and not untouched.has_data()
    ends = [line.get_xdata().tolist() for line in own.lines[:6:2]]
    assert ends == [[c.logprob, c.logprob + c.gumbel] for c in draw.candidates[:3]]
    with pytest.raises(js.ParameterError, match="axes="):
        draw.figure(figure)


def test_the_stages_follow_the_filter_order_and_show_the_penalties_window():
    params = P(
        seed=0, temperature=5, top_p=0.6, filter_order=["top_p"], presence_penalty=0.1, penalty_last_n=1
    )
    draw = plot.explain(FIVE, params, prompt_ids=[4])
    assert [(stage.settings, stage.kept) for stage in draw.stages[1:]] == [
        ({"presence_penalty": 0.1, "penalty_last_n": 1}, 5),
        ({"top_p": 0.6}, 2),
        ({"temperature": 5}, 2),
    ]
