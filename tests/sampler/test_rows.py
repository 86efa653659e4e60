"""What becomes of one row, in cases that can be checked by hand."""

import jax
import numpy as np
import pytest

import jaxsample as js
from jaxsample import Status
from tests.sampler import shared
from tests.sampler.shared import EOS, ROWS, VOCAB_SIZE, WIDTH, assert_same, kept, process, sample

INF, NAN = np.inf, np.nan
WAYS = [{"temperature": 0}, {"seed": 1}, {"seed": 1, "top_k": 2}, {"seed": 1, "top_p": 0.9}]


def rows_of(result, rows):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[rows], result)


@pytest.mark.parametrize("way", [*WAYS, {"logit_bias": {1: -INF, 2: -INF}}, {"presence_penalty": 1}])
def test_a_row_with_nan_or_infinity_fails_alone(way):
    requests, healthy = [way | {"logprobs": 2}] * 4, [[1, 3, 2, 0], [0, 1, 0, 2]]
    out = sample(requests, [healthy[0], [0, 9, NAN, 0], [0, INF, INF, 0], healthy[1]])
    clean = sample(requests, [healthy[0], [0], [0], healthy[1]])
    assert out.status.tolist() == [0, Status.INVALID_LOGITS, Status.INVALID_LOGITS, 0]
    assert out.tokens[1:3].tolist() == [0, 0]
    assert (out.logprobs.token_ids[1:3] == -1).all()
    assert_same(rows_of(out, [0, 3]), rows_of(clean, [0, 3]))


def test_a_mask_does_not_hide_a_nan():
    assert sample([{}], [[0, NAN]], allowed=[[0]]).status.tolist() == [Status.INVALID_LOGITS]


WIDE = js.SamplerConfig(vocab_size=150_000, pin={"logprobs"}, max_logprobs=2)


def sample_wide(requests, logits, position=0):
    batch = js.compile_params([js.SamplingParams(**fields) for fields in requests], WIDE)
    return js.sample(logits, batch, position=position)


def wide_logits():
    """Whole blocks, the last with padding."""
    return np.random.default_rng(0).normal(size=(ROWS, 150_016)).astype(np.float32)


@pytest.mark.parametrize("way", WAYS)
def test_a_bad_value_is_found_anywhere_in_a_wide_row(way):
    logits = wide_logits()
    clean = sample_wide([way] * ROWS, logits)
    logits[[1, 2, 3, 4, 5], [0, 70_001, 149_999, 131_071, 150_000]] = NAN, NAN, NAN, INF, NAN
    out = sample_wide([way] * ROWS, logits)
    assert out.status.tolist() == [0, *[Status.INVALID_LOGITS] * 4, 0, 0, 0]
    assert_same(rows_of(out, [0, 5, 6, 7]), rows_of(clean, [0, 5, 6, 7]))


def test_a_seeded_token_does_not_depend_on_its_neighbours():
    logits, neighbours = wide_logits(), [*WAYS, {"seed": 7, "top_k": 900}, {"seed": 2, "logprobs": 2}]
    alone = js.compile_params([js.SamplingParams(seed=7)], js.SamplerConfig(vocab_size=150_000))
    for position in range(4):
        token = js.sample(logits[-1:, :150_000], alone, position=position).tokens[0]
        for others in ([{"seed": 7}] * 7, [*neighbours, {"seed": 3, "min_p": 0.1}]):
            assert sample_wide([*others, {"seed": 7}], logits, position).tokens[-1] == token
        assert sample_wide([{"seed": 7, "logprobs": 2}] * ROWS, logits[::-1], position).tokens[0] == token


def test_a_row_with_nothing_left_says_so():
    requests = [{}, {"logits_processors": [shared.mask_everything]}, {}, {"min_tokens": 1}, {}]
    call = (requests, [[-INF], [1, 2], [1, 2], [0] * VOCAB_SIZE, [1]])
    allowed = [range(4), range(4), [], [EOS], range(4)]
    out = sample(*call, allowed=allowed)
    assert out.status.tolist() == [*[Status.ALL_MASKED] * 4, 0]
    assert kept(process(*call, allowed=allowed)) == [[], [], [], [], [0]]


def test_process_shows_a_failed_row_as_nan():
    rows = process([{}, {"top_k": 1}], [[0, NAN], [0, 1]])
    assert np.isnan(rows[0, :VOCAB_SIZE]).all()
    assert rows[1, :2].tolist() == [-INF, 1]


def test_a_padding_row_is_inactive_whatever_its_logits():
    out = sample([None, None, {"temperature": 0}], [[0, 5], [NAN], [0, 5]])
    assert (out.tokens.tolist(), out.status.tolist()) == ([0, 0, 1], [Status.INACTIVE, Status.INACTIVE, 0])


def test_columns_past_the_vocabulary_do_not_exist():
    row = np.zeros(WIDTH)
    row[[VOCAB_SIZE, 50, 51]] = 9, 30, NAN
    requests = [way | {"logprobs": -1} for way in ({"temperature": 0}, {"seed": 1})]
    out = sample(requests, [row, row])
    assert not out.status.any()
    assert out.tokens.max() < VOCAB_SIZE
    assert out.logprobs.token_ids[:, 1:].tolist() == [list(range(VOCAB_SIZE))] * 2
    np.testing.assert_allclose(out.logprobs.values, -np.log(VOCAB_SIZE), rtol=1e-6)
    assert kept(process(requests, [row, row])) == [list(range(VOCAB_SIZE))] * 2


def test_a_mask_bans_what_it_does_not_cover_and_reads_its_sign_bit():
    row = np.zeros(WIDTH)
    row[[50, 70]] = 9
    assert sample(WAYS, [row] * 4, allowed=[[31]] * 4).tokens.tolist() == [31] * 4


@pytest.mark.parametrize("penalty", [1e-40, 3e-38, 1e39])
def test_a_repetition_penalty_that_float32_cannot_bear_is_refused(penalty):
    with pytest.raises(js.ParameterError, match="repetition_penalty"):
        sample([{"repetition_penalty": penalty}], [[20, 0, -INF]])


def test_the_most_extreme_repetition_penalties_are_safe():
    requests = [{"repetition_penalty": 1e-6}, {"repetition_penalty": 1e6}]
    rows = process(requests, [[20, 0, -INF, -20]] * 2, prompts=[range(4)] * 2)
    np.testing.assert_allclose(rows[:, :4], [[2e7, 0, -INF, -2e-5], [2e-5, 0, -INF, -2e7]], rtol=1e-6)


@pytest.mark.parametrize("shift", [0, -100])
def test_temperature_comes_first_then_min_p_then_top_k_then_top_p(shift):
    requests = [{"temperature": 0.5, "top_p": 0.6}, {"top_k": 2, "top_p": 0.6}, {"min_p": 0.4}]
    requests += [{"temperature": 0.5, "min_p": 0.4}, {"min_p": 0.4, "top_p": 0.6}]
    rows, expected = [np.log([0.5, 0.3, 0.15, 0.05]) + shift] * 5, [[0], [0], [0, 1], [0], [0]]
    assert kept(process(requests, rows)) == expected
    drawn = [sample(requests, rows, outputs=[[9] * length] * 5).tokens for length in range(30)]
    assert [sorted(set(tokens)) for tokens in np.transpose(drawn).tolist()] == expected


def test_a_top_k_outside_the_vocabulary_is_off():
    top_ks = [0, -1, VOCAB_SIZE, VOCAB_SIZE + 1, 2**31, 2**32 + 1, 2]
    rows = process([{"top_k": top_k} for top_k in top_ks], [np.arange(VOCAB_SIZE)] * 7)
    assert list(map(len, kept(rows))) == [VOCAB_SIZE] * 6 + [2]


def test_a_greedy_tie_goes_to_the_lower_id_beside_a_random_row():
    call = shared.arguments([{"temperature": 0, "logprobs": 2}, {"seed": 0}], [[4, 4, 0]] * 2)
    results = [
        js.sample(**call | {"output": call["output"].replace(length=np.full(ROWS, n, np.int32))})
        for n in range(32)
    ]
    assert {tuple(out.tokens[:2].tolist()) for out in results} >= {(0, 0), (0, 1)}
    assert all(out.tokens[0] == 0 and out.status[0] == 0 for out in results)
    np.testing.assert_allclose(results[0].logprobs.values[0, :3], -np.log(2 + np.exp(-4)), rtol=1e-6)


def test_padding_in_a_history_is_not_penalized():
    request = {"repetition_penalty": 2, "frequency_penalty": 0.5, "presence_penalty": 0.25}
    rows = process([request] * 2, [np.full(VOCAB_SIZE, 4)] * 2, outputs=[[5], [1] * 20])
    expected = np.full((2, VOCAB_SIZE), 4.0)
    expected[0, 5], expected[1, 1] = 2 - 0.5 - 0.25, 2 - 10 - 0.25
    np.testing.assert_allclose(rows[:, :VOCAB_SIZE], expected, rtol=1e-6)


def test_ids_past_a_historys_length_are_not_read():
    call = shared.arguments([{"presence_penalty": 1}], [[0, 0, 0]], outputs=[[1, 2]])
    call["output"] = call["output"].replace(length=np.ones(ROWS, np.int32))
    assert js.process(**call)[0, :3].tolist() == [0, -1, 0]


def test_min_tokens_holds_back_every_stop_id_until_it_is_reached():
    request = {"min_tokens": 3, "stop_token_ids": [7]}
    rows = process([request] * 2, [np.zeros(VOCAB_SIZE)] * 2, outputs=[[1, 1], [1, 1, 1]])
    assert [np.flatnonzero(row[:VOCAB_SIZE]).tolist() for row in rows] == [[7, 38, EOS], []]


def test_min_tokens_gives_way_only_when_a_grammar_leaves_nothing_but_stops():
    request = {"min_tokens": 5, "temperature": 0, "structured_outputs": {"choice": ["a"]}}
    out = sample([request] * 2, [np.arange(VOCAB_SIZE)] * 2, outputs=[[], [3]], allowed=[[3, EOS], [EOS]])
    assert (out.tokens.tolist(), out.status.tolist()) == ([3, EOS], [0, 0])


def test_a_structured_request_with_no_mask_fails_alone():
    params = [js.SamplingParams(temperature=0, structured_outputs=x) for x in ({"regex": "a"}, None)]
    out = js.sample([[0.0, 1.0]] * 2, js.compile_params(params, js.SamplerConfig(vocab_size=2)))
    assert (out.tokens.tolist(), out.status.tolist()) == ([0, 1], [Status.MISSING_MASK, 0])


def test_logprobs_with_no_token_to_fill_them_are_padding():
    logprobs = sample([{"top_k": 2, "logprobs": 5, "seed": 0}, {}], [[0, 1, 1, -1, 0.5]] * 2).logprobs
    assert logprobs.token_ids[0, 0] in (1, 2)
    assert logprobs.token_ids[0, 1:6].tolist() == [1, 2, -1, -1, -1]
    assert logprobs.ranks[0, 1:6].tolist() == [1, 2, 0, 0, 0]
    np.testing.assert_allclose(logprobs.values[0, :6], [np.log(0.5)] * 3 + [-INF] * 3, rtol=1e-6)
    assert (logprobs.token_ids[1] == -1).all()


def allow_only_three(output, logits):
    return jax.numpy.full_like(logits, -INF).at[3].set(0)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["raw_logits", "raw_logprobs"])
@pytest.mark.parametrize(
    "source", [{"logits_processors": [allow_only_three]}, {"thinking_token_budget": 0}], ids=["own", "budget"]
)
def test_a_token_that_is_given_to_a_row_with_no_finite_logit_has_its_raw_logprob(source, mode):
    asked = [{"logprobs": 2}, {"logprob_token_ids": [5]}, {}]
    config = js.SamplerConfig(vocab_size=8, logprobs_mode=mode, thinking=js.ThinkingMarkers([1], [3]))
    batch = js.compile_params([js.SamplingParams(temperature=0, **source, **own) for own in asked], config)
    histories = js.Tokens.from_lists([[1]] * 3), js.Tokens.from_lists([[]] * 3)
    logprobs = js.sample(np.full((3, 8), -INF, np.float32), batch, *histories).logprobs
    assert logprobs.token_ids[:, :3].tolist() == [[3, -1, -1], [3, 5, -1], [-1, -1, -1]]
    assert logprobs.ranks[:, :3].tolist() == [[4, 0, 0], [4, 6, 0], [0, 0, 0]]
    assert (logprobs.values == -INF).all()


@pytest.mark.parametrize("name", ["prompt", "output"])
def test_a_history_longer_than_its_buffer_fails_alone(name):
    call = shared.arguments([{}] * 3, [[0, 1]] * 3)
    call[name] = call[name].replace(length=np.int32([33, -1, 32, 99, 0, 0, 0, 0]))
    assert js.sample(**call).status[:4].tolist() == [*[Status.INVALID_SETTINGS] * 2, 0, Status.INACTIVE]


def aligned_copy(array):
    """On CPU, JAX shares the memory of an array that starts at a multiple of 64 bytes."""
    buffer = np.empty(array.nbytes + 64, np.uint8)
    copy = buffer[-buffer.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def test_writing_to_host_arrays_after_a_call_changes_nothing():
    rng = np.random.default_rng(0)
    requests, rows = [{"seed": 1, "frequency_penalty": 2}] * ROWS, rng.normal(size=(ROWS, VOCAB_SIZE))
    call = shared.arguments(requests, rows, outputs=[range(20)] * ROWS, allowed=[range(10, 30)] * ROWS)
    expected, batch = js.sample(**call).tokens.tolist(), call.pop("batch")
    for _ in range(50):
        host = jax.tree.map(lambda leaf: aligned_copy(np.asarray(leaf)), call)
        out = js.sample(batch=batch, **host)
        for leaf in jax.tree.leaves(host):
            leaf[...] = 0
        assert out.tokens.tolist() == expected
