"""The steps and runs recorded from vLLM. Cases share a batch wherever their static settings allow."""

import operator

import jax
import numpy as np
import pytest

import jaxsample as js
from jaxsample._params.admission import resolve
from jaxsample._sampler.packing import pack
from tests import conformance
from tests.sampler import shared

STEPS = conformance.load("logits")["cases"]
VOCAB_SIZE = max(len(case["logits"]) for case in STEPS)
# Markers are static, so each case's own two trade places with these, which no case has.
START, END = VOCAB_SIZE, VOCAB_SIZE + 1
CONFIG = js.SamplerConfig(
    vocab_size=VOCAB_SIZE + 2, max_logprobs=32, noise="vllm", thinking=js.ThinkingMarkers([START], [END])
)


def floats(values, size=0):
    """Nulls are -inf, as is any padding up to `size`."""
    return np.float32([-np.inf if x is None else x for x in values] + [-np.inf] * (size - len(values)))


def is_forced(case):
    return floats(case["expect"]["processed_logits"]).max() > 1e8


def renaming(case, moves_markers):
    """A permutation of the ids, which is its own inverse."""
    ids = np.arange(CONFIG.vocab_size)
    if moves_markers and "markers" in case:
        (start,), (end,) = case["markers"]["start"], case["markers"]["forced_end"]
        ids[[start, START, end, END]] = START, start, END, end
    return ids


def request(case, ids):
    fields = dict(case["params"])
    for name in ("allowed_token_ids", "stop_token_ids", "logprob_token_ids"):
        if name in fields:
            fields[name] = ids[fields[name]]
    fields["bad_words_token_ids"] = [ids[word] for word in fields.get("bad_words_token_ids", ())]
    fields["logit_bias"] = {ids[int(token)]: bias for token, bias in fields.get("logit_bias", {}).items()}
    if fields.get("logprobs") == -1:
        fields["logprobs"] = len(case["logits"])
    config = CONFIG.clone(eos_token_ids=ids[conformance.eos_token_ids(case)])
    return resolve(js.SamplingParams(**fields), config)


def call(moves_markers):
    """The arguments for every case at once. Each has its own EOS ids, so they are admitted one by one."""
    names = [renaming(case, moves_markers(case)) for case in STEPS]
    pairs = list(zip(STEPS, names, strict=True))
    batch = pack([request(*pair) for pair in pairs], CONFIG, None)
    logits = [floats(case["logits"], len(ids))[ids] for case, ids in pairs]
    prompt, output = (
        js.Tokens.from_lists([ids[case[name]] for case, ids in pairs])
        for name in ("prompt_ids", "output_ids")
    )
    mask = shared.packed([ids[case.get("grammar_allowed", ids)] for case, ids in pairs], CONFIG.vocab_size)
    return {"logits": logits, "batch": batch, "prompt": prompt, "output": output, "grammar_mask": mask}, names


def processed_logits(case):
    """vLLM leaves the other logits as they are beside a forced token. We mask them."""
    row = floats(case["expect"]["processed_logits"], CONFIG.vocab_size)
    return np.where(row > 1e8, row, -np.inf) if is_forced(case) else row


@pytest.mark.filterwarnings("ignore:temperature=")
def test_processed_logits_are_vllms():
    arguments, names = call(moves_markers=lambda case: True)
    for case, row, ids in zip(STEPS, np.asarray(js.process(**arguments)), names, strict=True):
        np.testing.assert_allclose(row[ids], processed_logits(case), rtol=1e-5, atol=1e-5, err_msg=case["id"])


@pytest.mark.filterwarnings("ignore:temperature=")
def test_seeded_tokens_and_logprobs_are_vllms():
    # The noise goes by id, so markers move only where they force the token.
    arguments, names = call(moves_markers=is_forced)
    assert_steps(js.sample(**arguments), "raw_logprobs", names)


@pytest.mark.filterwarnings("ignore:temperature=")
@pytest.mark.parametrize("mode", ["raw_logits", "processed_logprobs", "processed_logits"])
def test_logprobs_in_the_other_modes_are_vllms(mode):
    # To spare large compilations, the rows are processed first and the tokens, checked above, replayed.
    arguments, names = call(moves_markers=is_forced)
    params = [
        js.SamplingParams(
            temperature=0,
            trace_decode_token_ids=[ids[case["expect"]["token"]]],
            logprobs=(own := request(case, ids).params).logprobs,
            logprob_token_ids=own.logprob_token_ids,
        )
        for case, ids in zip(STEPS, names, strict=True)
    ]
    batch = js.compile_params(params, CONFIG.clone(logprobs_mode=mode))
    if mode == "raw_logits":
        out = js.sample(arguments["logits"], batch, position=0, grammar_mask=arguments["grammar_mask"])
    else:
        out = js.sample(js.process(**arguments), batch, position=0)
    assert_steps(out, mode, names)


def assert_steps(out, mode, names):
    out = jax.device_get(out)
    assert not out.status.any()
    for index, (case, ids) in enumerate(zip(STEPS, names, strict=True)):
        assert ids[out.tokens[index]] == case["expect"]["token"], case["id"]
        columns = jax.tree.map(operator.itemgetter(index), out.logprobs)
        assert_logprobs(case, mode, ids, columns)


def assert_logprobs(case, mode, ids, columns):
    entries = zip(columns.token_ids, columns.values, columns.ranks, strict=True)
    actual = {ids[token]: (value, rank) for token, value, rank in entries if token >= 0}
    expected = case["expect"]["logprobs"][mode] or []
    is_listed = "logprob_token_ids" in case["params"]
    if mode.startswith("raw"):
        row = floats(case["logits"])
        row[np.setdiff1d(range(len(row)), case.get("grammar_allowed", range(len(row))))] = -np.inf
    else:
        row = processed_logits(case)
        if is_forced(case):
            rest = [entry | {"value": None} for entry in expected[1:]] if is_listed else []
            expected = expected[:1] + rest
    assert list(actual) == [entry["id"] for entry in expected], case["id"]
    for entry in expected:
        value, rank = actual[entry["id"]]
        np.testing.assert_allclose(value, floats([entry["value"]])[0], 1e-5, 1e-5, err_msg=case["id"])
        if entry["value"] is not None:
            # For listed ids vLLM gives the place in the list. We give the true one.
            assert rank == (1 + (row > row[entry["id"]]).sum() if is_listed else entry["rank"]), case["id"]


def test_ties_are_cut_as_by_vllms_gpu_kernel_but_for_flat_rows():
    cases = conformance.load("logits")["tie_examples"]
    rows = shared.process([case["params"] for case in cases], [case["logits"] for case in cases])
    for case, kept in zip(cases, shared.kept(rows), strict=True):
        expected = case["kept_by_gpu_kernel"]
        if len(set(case["logits"])) == 1:  # The kernel keeps them all.
            expected = expected[: case["params"].get("top_k") or int(np.ceil(32 * case["params"]["top_p"]))]
        assert kept == expected, case["id"]


THOUGHTS = conformance.load("thinking")["cases"]


def can_end(case):
    return set(case["markers"]["natural_end"]) <= set(case["markers"]["forced_end"])


def steps_of(case):
    """Every step of a run as a row: its prompt, output, logits, budget, token and whether that is forced."""
    expect = case["expect"]
    return [
        (case["prompt_ids"], expect["output_ids"][:step], 5 * np.eye(32)[preferred], case, token, forced)
        for step, (preferred, token, forced) in enumerate(
            zip(case["preferred_ids"], expect["output_ids"], expect["forced"], strict=True)
        )
    ]


def runs_with(markers):
    steps = [step for case in THOUGHTS if case["markers"] == markers for step in steps_of(case)]
    prompts, outputs, logits, cases, tokens, forced = zip(*steps, strict=True)
    budgets = [case["thinking_token_budget"] for case in cases]
    return js.Tokens.from_lists(prompts), js.Tokens.from_lists(outputs), logits, budgets, tokens, forced


@pytest.mark.slow
def test_the_thinking_budget_forces_vllms_tokens():
    calls, expected = [], []
    for markers in {str(case["markers"]): case["markers"] for case in THOUGHTS if can_end(case)}.values():
        prompt, output, logits, budgets, tokens, forced = runs_with(markers)
        budgets = np.int32([2**30 if budget is None else budget for budget in budgets])
        processors = js.processors.ThinkingBudget(budgets, js.ThinkingMarkers(**markers))
        calls.append((processors, prompt, output, np.float32(logits)))
        expected.append((markers, tokens, forced))
    results = jax.jit(lambda calls: [jax.vmap(lambda f, *row: f(*row))(*each) for each in calls])(calls)
    for rows, (markers, tokens, forced) in zip(jax.device_get(results), expected, strict=True):
        assert rows.argmax(1).tolist() == list(tokens), markers
        assert (np.isfinite(rows).sum(1) == 1).tolist() == list(forced), markers


def test_a_requests_thinking_budget_forces_vllms_tokens():
    markers = {"start": [10, 12], "natural_end": [11, 13], "forced_end": [14, 15, 11, 13]}
    prompt, output, logits, budgets, tokens, forced = runs_with(markers)
    params = [js.SamplingParams(temperature=0, thinking_token_budget=budget) for budget in budgets]
    batch = js.compile_params(params, js.SamplerConfig(vocab_size=32, thinking=markers))
    assert any(forced)
    assert js.sample(logits, batch, prompt, output).tokens.tolist() == list(tokens)


def test_markers_with_which_vllm_forces_for_ever_are_refused():
    (case,) = (case for case in THOUGHTS if not can_end(case))
    with pytest.raises(js.ParameterError, match="forced_end"):
        js.ThinkingMarkers(**case["markers"])


@pytest.mark.slow
@pytest.mark.parametrize("case", conformance.load("watermark")["generate"], ids=lambda case: case["id"])
def test_watermarked_runs_are_vllms(case):
    table, ids = np.float32(case["logits_table"]), case["expect"]["output_ids"]
    settings = {name: x for name, x in case["config"].items() if name != "allow_target_only_watermarking"}
    config = js.SamplerConfig(vocab_size=table.shape[1], noise="vllm", watermark=settings)
    batch = js.compile_params([js.SamplingParams(**case["params"])] * len(ids), config)
    prompt = js.Tokens.from_lists([case["prompt_ids"]] * len(ids))
    output = js.Tokens.from_lists([ids[:step] for step in range(len(ids))])
    logits = table[np.array([case["prompt_ids"][-1], *ids[:-1]]) % 4]
    assert js.sample(logits, batch, prompt, output).tokens.tolist() == ids
