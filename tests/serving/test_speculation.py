"""`verify`, and `step` with drafts."""

import collections

import chex
import jax
import numpy as np
import pytest
import scipy.stats

import jaxsample as js
from jaxsample import SamplingParams, Status
from jaxsample._core.keys import seed_words
from tests.implementations import preferred
from tests.serving import traffic
from tests.serving.traffic import Request

ROWS, K = 6, 3
SMALL = js.SamplerConfig(vocab_size=3)


def plain_run(request):
    """The next `K + 1` rows of plain decoding, or fewer if the request ends or fails."""
    rows, tokens = [], []
    while len(rows) <= K and not request.finish_reason(tokens) and not (rows and rows[-1].status):
        rows.append(request.expected(tokens))
        tokens.append(int(rows[-1].tokens))
    return rows


def random_drafts(rng, run):
    """Mostly the right tokens. Some are wrong, and some go on past the end."""
    right = [int(row.tokens) for row in run] + [7] * K
    drafts = [token if rng.random() < 0.85 else int(rng.integers(12)) for token in right[:K]]
    count = rng.choice([0, 1, 2, K, K, K])
    return [*drafts[:count], *[-1] * (K - count)]


def model_inputs(requests, drafts):
    """Logits and masks after each prefix of the drafts. Where a draft is padding, they are poison."""
    logits = np.full((len(requests), K + 1, traffic.WIDTH), np.nan, np.float32)
    masks = np.zeros((len(requests), K + 1, len(traffic.NO_MASK)), np.int32)
    for row, (request, own) in enumerate(zip(requests, drafts, strict=True)):
        for count in range([*own, -1].index(-1) + 1):
            logits[row, count], masks[row, count] = request.logits(own[:count]), request.mask(own[:count])
    return logits, masks


def by_step(state, slots, logits, drafts, masks):
    return js.step(state, logits, slots, grammar_mask=masks, drafts=drafts)


def by_verify(state, slots, logits, drafts, masks):
    batch, prompt, output = traffic.row_of(jax.device_get((state.batch, state.prompt, state.output)), slots)
    with preferred("xla"):
        return None, js.verify(logits, drafts, batch, prompt, output, grammar_mask=masks)


@pytest.mark.slow
@pytest.mark.parametrize("speculate", [by_step, by_verify])
def test_speculative_tokens_are_those_of_plain_decoding(speculate):
    rng, state, seen = np.random.default_rng(0), js.init_state(traffic.CONFIG, ROWS), collections.Counter()
    running, must_admit = [Request.random(rng) for _ in range(ROWS)], set(range(ROWS))
    for _ in range(80):
        for slot in must_admit:
            request = running[slot]
            state = js.admit(state, slot, request.params, request.prompt, request.output, request.key)
        slots = rng.permutation(ROWS)
        requests = [running[slot] for slot in slots]
        runs = [plain_run(request) for request in requests]
        drafts = [random_drafts(rng, run) for run in runs]
        logits, masks = model_inputs(requests, drafts)
        committed, result = speculate(state, slots, logits, np.int32(drafts), masks)
        state, must_admit = (state, set(range(ROWS))) if committed is None else (committed, set())

        for row, (request, run, own) in enumerate(zip(requests, runs, drafts, strict=True)):
            actual = traffic.row_of(jax.device_get(result), row)
            count = next(i + 1 for i, r in enumerate(run) if i + 1 == len(run) or r.tokens != own[i])
            assert actual.status == run[count - 1].status, request
            if actual.status == Status.OK:
                tokens = [int(expected.tokens) for expected in run[:count]]
                assert actual.tokens.tolist() == tokens + [-1] * (K + 1 - count), request
                for place in range(K + 1):
                    logprobs = run[place].logprobs if place < count else None
                    traffic.assert_same_logprobs(traffic.row_of(actual.logprobs, place), logprobs)
                request.output += tokens
            assert actual.finished == bool(request.finish_reason()), request
            seen.update([count, (request.finish_reason(), count > 1)])
            if actual.finished or actual.status:
                running[slots[row]] = Request.random(rng)
                must_admit.add(slots[row])
            elif committed is not None:
                assert np.array(state.output.ids)[slots[row]].tolist() == _padded(request.output)
    assert all(seen[count] >= 30 for count in range(1, K + 2)), seen
    assert all(seen[reason, True] >= 3 for reason in ("stop", "length", "repetition")), seen


def _padded(ids):
    return traffic.history([ids]).ids[0].tolist()


@pytest.mark.slow
def test_a_fault_fails_its_row_only_if_the_run_reaches_it():
    request = Request(SamplingParams(seed=1, ignore_eos=True, detokenize=False), [1], np.uint32([0, 0]))
    right = [int(row.tokens) for row in plain_run(request)]
    state = js.init_state(traffic.CONFIG, ROWS)
    for slot in range(ROWS - 1):
        state = js.admit(state, slot, request.params, request.prompt)
    drafts = [right[:K]] * ROWS
    logits, masks = model_inputs([request] * ROWS, drafts)
    drafts[2:5] = [right[0], right[1] + 1, 0], [right[0], 2**31 - 1, 0], [right[0], -1, right[2]]
    logits[1:5, 2, 0] = np.nan

    state, result = by_step(state, np.arange(ROWS), logits, np.int32(drafts), masks)
    assert result.status.tolist() == [0, Status.INVALID_LOGITS, 0, 0, 0, Status.INACTIVE]
    failed, cut = [0, -1, -1, -1], [*right[:2], -1, -1]
    assert result.tokens.tolist() == [right, failed, cut, cut, cut, failed]
    chex.assert_trees_all_equal(
        jax.device_get(state.output), traffic.history([right, [], *[right[:2]] * 3, []])
    )


@pytest.mark.slow
def test_a_penalty_counts_the_accepted_drafts_and_not_the_rejected_ones():
    params, config = SamplingParams(temperature=0, frequency_penalty=2), js.SamplerConfig(vocab_size=8)
    logits = np.full((1, 4, 8), -10, np.float32)
    logits[..., 3], logits[..., 5] = 3, 2
    batch, prompt = js.compile_params([params], config), traffic.history([[0]])
    assert js.verify(logits, [[3, 3, 3]], batch, prompt, traffic.history([[]])).tokens.tolist() == [
        [3, 5, -1, -1]
    ]

    # Token 3 now stands at 1, and token 5 at 0. Had the rejected drafts counted, token 3 would be at -3.
    state = js.admit(js.init_state(traffic.CONFIG, ROWS), 0, params.clone(ignore_eos=True), [0])
    logits = np.resize(np.pad(logits[0, 0], (0, traffic.WIDTH - 8), "edge"), (ROWS, K + 1, traffic.WIDTH))
    masks = np.resize(traffic.NO_MASK, (ROWS, K + 1, len(traffic.NO_MASK)))
    for draft in (3, -1):
        state, _ = by_step(state, np.arange(ROWS), logits, np.full((ROWS, K), draft, np.int32), masks)
    assert np.array(state.output.ids)[0, :4].tolist() == [3, 5, 3, -1]


TARGET, SEEDS = np.float32([0.1, 0.5, 0.4]), 50_000


@pytest.fixture(scope="module")
def many_seeds():
    """A batch with a row for each seed."""
    one = js.compile_params([SamplingParams(seed=0)], SMALL)
    batch = jax.tree.map(lambda leaf: np.repeat(leaf, SEEDS, axis=0), jax.device_get(one))
    batch = batch.replace(_seeds=batch._seeds._replace(words=seed_words(np.arange(SEEDS))))
    classic(batch, drawn_from(batch, TARGET), TARGET)
    return batch


def classic(batch, drafts, probs):
    empty = js.Tokens(np.full((SEEDS, 1), -1, np.int32), np.zeros(SEEDS, np.int32))
    logits, probs = np.resize(np.log(TARGET), (SEEDS, 2, 3)), np.resize(np.float32(probs), (SEEDS, 1, 3))
    return jax.device_get(
        js.verify(logits, np.int32(drafts)[:, None], batch, empty, empty, draft_probs=probs)
    )


def drawn_from(batch, probs):
    with np.errstate(divide="ignore"):
        return np.array(js.draw(batch.keys(0), np.resize(np.log(np.float32(probs)), (SEEDS, 3))).tokens)


def assert_follows_the_target(tokens):
    expected = np.float64(TARGET) / np.float64(TARGET).sum() * len(tokens)
    assert scipy.stats.chisquare(np.bincount(tokens, minlength=3), expected).pvalue > 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("probs", [[0.6, 0.3, 0.1], [0.1, 0.5, 0.4], [1, 0, 0]])
def test_the_classic_rule_keeps_the_distribution_when_drafts_share_the_seed(many_seeds, probs):
    result = classic(many_seeds, drawn_from(many_seeds, probs), probs)
    accepted = result.tokens[:, 1] != -1
    assert not result.status.any()
    assert_follows_the_target(result.tokens[:, 0])
    assert_follows_the_target(result.tokens[accepted, 1])
    rate = np.minimum(TARGET, probs).sum()
    assert abs(accepted.mean() - rate) <= 4 * np.sqrt(max(rate * (1 - rate), 0) / SEEDS) + 1e-6


def test_a_draft_with_no_probability_of_its_own_does_not_bias_the_output(many_seeds):
    assert_follows_the_target(classic(many_seeds, np.zeros(SEEDS), [0, 0, 0]).tokens[:, 0])


@pytest.mark.parametrize("probs", [[np.nan, 0.5, 0.5], [-1.2, -0.7, -1.6], [2, 0, 0]])
def test_what_cannot_be_probabilities_fails_the_rows_that_have_a_draft(many_seeds, probs):
    result = classic(many_seeds, np.resize([1, -1], SEEDS), probs)
    np.testing.assert_array_equal(result.status, np.resize([Status.INVALID_SETTINGS, Status.OK], SEEDS))


def test_greedy_rows_and_rows_with_no_draft_keep_their_tokens_under_the_classic_rule(many_seeds):
    greedy = many_seeds.replace(temperature=np.zeros(SEEDS, np.float32))
    tokens = classic(greedy, np.resize([1, 2], SEEDS), [0.1, 0.1, 0.8]).tokens
    np.testing.assert_array_equal(tokens, np.resize([1, 1, 1, -1], (SEEDS, 2)))
    tokens = classic(many_seeds, np.full(SEEDS, -1), TARGET).tokens
    np.testing.assert_array_equal(tokens[:, 0], drawn_from(many_seeds, TARGET))


@pytest.mark.slow
def test_a_drafter_with_the_batchs_keys_and_settings_agrees_with_the_target():
    rng, config = np.random.default_rng(0), js.SamplerConfig(vocab_size=50)
    params = [
        SamplingParams(seed=seed if seed % 2 else None, temperature=1.3, min_p=0.01) for seed in range(64)
    ]
    batch, output = js.compile_params(params, config, key=jax.random.key(0)), traffic.history([[4, 4]] * 64)
    logits = rng.normal(size=(64, 2, 50)).astype(np.float32)

    def acceptance(keys, error):
        own = logits[:, 0] + error * rng.normal(size=(64, 50)).astype(np.float32)
        drafts = js.draw(keys, own, temperature=batch.temperature, min_p=batch.min_p).tokens
        return np.mean(
            np.array(js.verify(logits, np.array(drafts)[:, None], batch, None, output).tokens)[:, 1] != -1
        )

    assert acceptance(batch.keys(output.length), error=0) == 1
    assert acceptance(batch.keys(output.length), error=0.1) > 0.8
    assert acceptance(batch.keys(output.length + 1), error=0) < 0.3


def test_no_drafts_at_all_give_one_token():
    batch, empty = js.compile_params([SamplingParams(temperature=0)], SMALL), traffic.history([[]])
    assert js.verify(
        np.log(TARGET)[None, None], np.zeros((1, 0), int), batch, empty, empty
    ).tokens.tolist() == [[1]]


@pytest.mark.parametrize(
    ("parameter", "arguments"),
    [
        ("drafts", {"drafts": [[1, 2], [1]]}),
        ("drafts", {"drafts": [1, 2]}),
        ("drafts", {"drafts": np.zeros((2, 2))}),
        ("drafts", {"drafts": None}),
        ("logits", {"logits": np.zeros((2, 2, 3))}),
        ("logits", {"logits": np.zeros((2, 3))}),
        ("output", {"output": None}),
        ("grammar_mask", {"grammar_mask": np.zeros((2, 1), np.int32)}),
        ("draft_probs", {"draft_probs": np.zeros((2, 3, 3))}),
    ],
)
def test_a_wrong_argument_is_refused_by_name(parameter, arguments):
    batch, empty = js.compile_params([SamplingParams(seed=0)] * 2, SMALL), traffic.history([[], []])
    usual = {"logits": np.zeros((2, 3, 3)), "drafts": [[1, 2], [1, -1]], "prompt": empty, "output": empty}
    with pytest.raises(js.ParameterError) as refusal:
        js.verify(batch=batch, **usual | arguments)
    assert refusal.value.parameter == parameter
