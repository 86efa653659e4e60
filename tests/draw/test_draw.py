"""Each implementation gives the reference's token. Cases share their shapes, as compiling takes the time."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from jaxsample.reference import _arithmetic, _filters
from tests.draw import rows
from tests.implementations import NATIVE, preferred

pytestmark = pytest.mark.optimized

INF = np.inf
OFF = {"temperature": np.float32(1), "top_k": np.int32(0), "top_p": np.float32(1), "min_p": np.float32(0)}

# The number of ids, to the number of rows and the type.
SHAPES = {
    1: (18, np.float32),
    8: (300, np.float32),
    4096: (300, jnp.bfloat16),
    20_001: (63, np.float16),
    262_144: (16, np.float32),
}


@pytest.fixture(params=[NATIVE, pytest.param("xla", marks=pytest.mark.slow)], autouse=True)
def on_each_implementation(request):
    with preferred(request.param):
        yield


def agreed(key, logits, **given):
    """The result that `draw` and the reference both give."""
    actual, expected = js.draw(key, logits, **given), js.reference.draw(key, logits, **given)
    np.testing.assert_array_equal(actual.status, expected.status, strict=True)
    np.testing.assert_array_equal(actual.tokens, expected.tokens, strict=True)
    return expected


def drawn(logits, size=8, uniforms=None, **given):
    """Draws from some rows, padded to `size` ids. They and their settings repeat to fill the batch."""
    count, dtype = SHAPES[size]
    logits = np.atleast_2d(np.float32(logits))
    logits = np.pad(logits, [(0, 0), (0, size - logits.shape[1])], constant_values=-INF)
    with np.errstate(over="ignore"):
        given = {name: np.resize(given.get(name, off), count).astype(off.dtype) for name, off in OFF.items()}
    key = rows.keys(np.random.default_rng(0), count) if uniforms is None else None
    if uniforms is not None:
        given["uniforms"] = np.resize(np.float32(uniforms), count)
    return agreed(key, np.resize(logits, (count, size)).astype(dtype), **given)


def seen(logits, **given):
    result = drawn(logits, **given)
    assert not result.status.any()
    return set(result.tokens.tolist())


@pytest.mark.slow
@pytest.mark.parametrize("size", SHAPES)
def test_random_cases(size):
    rng, (count, dtype) = np.random.default_rng(size), SHAPES[size]
    for _ in range(2):
        logits = rows.logits(rng, count, size, dtype)
        assert not agreed(rows.keys(rng, count), logits, **rows.settings(rng, count, size)).status.any()


@pytest.mark.slow
def test_random_cases_by_inverse_cdf():
    size = 20_001
    rng, (count, dtype) = np.random.default_rng(0), SHAPES[size]
    for uniforms in (rng.random(count), rng.random(count), rng.choice([0, 0.25, 0.5, 1], count)):
        logits, settings = rows.logits(rng, count, size, dtype), rows.settings(rng, count, size)
        assert not agreed(None, logits, uniforms=np.float32(uniforms), **settings).status.any()


@pytest.mark.slow
def test_a_program_with_top_k_alone():
    rng = np.random.default_rng(1)
    logits, settings = rows.logits(rng, 64, 16_640), rows.settings(rng, 64, 16_640)
    agreed(rows.keys(rng, 64), logits, top_k=settings["top_k"])


@pytest.mark.slow
@pytest.mark.parametrize("size", [4096, 262_144])
def test_a_winner_at_the_very_border_of_a_filter(size):
    rng, (count, dtype) = np.random.default_rng(2), SHAPES[size]
    logits = (rng.gumbel(size=(count, size)) * rng.uniform(0, 1.2, (count, 1))).astype(np.float32)
    logits, key = logits.astype(dtype), rows.keys(rng, count)
    winners = js.reference.draw(key, logits).tokens
    given = {name: np.full(count, off) for name, off in OFF.items()}
    is_kept = np.arange(count) % 2 == 0
    for index, row in enumerate(logits.astype(np.float32)):
        order = _filters.order(row)
        rank = order.tolist().index(winners[index])
        is_kept[index] |= rank == 0
        if index % 8 < 6:
            masses = _arithmetic.mass(_filters.Filters().depth(row[order]))
            share = int(masses[:rank].sum()) * 2**24 // int(masses.sum())
            given["top_p"][index] = (share + 1 + is_kept[index]) / 2**24
        else:
            given["top_k"][index] = rank + is_kept[index]
    np.testing.assert_array_equal(agreed(key, logits, **given).tokens == winners, is_kept)


@pytest.mark.parametrize("size", [8, pytest.param(262_144, marks=pytest.mark.slow)])
def test_bad_rows_get_a_status_and_leave_their_neighbours_alone(size):
    healthy = np.random.default_rng(3).normal(size=(4, size))
    given = {"temperature": np.repeat([0, 1, 1, 1], 4), "top_k": np.repeat([0, 0, 2, 0], 4)}
    given["top_p"] = np.repeat([1, 1, 1, 0.9], 4)
    broken = healthy.copy()
    broken[1, [1, size - 3]] = 9, np.nan
    broken[2, 1:3] = INF
    broken[3] = -INF
    clean, result = drawn(healthy, size, **given), drawn(broken, size, **given)
    invalid = js.Status.INVALID_LOGITS
    assert (result.status.reshape(-1, 4) == [js.Status.OK, invalid, invalid, js.Status.ALL_MASKED]).all()
    np.testing.assert_array_equal(result.tokens, np.where(result.status, 0, clean.tokens))


@pytest.mark.parametrize("size", [4096, 20_001])
def test_nan_is_found_at_every_place_in_a_block(size):
    count = SHAPES[size][0]
    logits = np.zeros((count, size))
    logits[np.arange(count), -1 - np.arange(count) * 3] = np.resize([np.nan, -np.nan], count)
    assert (drawn(logits, size).status == js.Status.INVALID_LOGITS).all()


def test_16_bit_logits_do_not_coarsen_the_noise():
    tokens = drawn(np.zeros(4096), 4096).tokens
    assert abs(np.median(tokens) - 2048) < 400
    assert len(set(tokens.tolist())) > 270
    assert seen([690, 700], size=20_001, temperature=0.01) == {1}


def test_the_first_token_survives_every_filter():
    assert seen([0, 1, 3, 2], top_p=[1e-8, 1e-40, 1e-50, 0, -0.0]) == {2}
    assert seen([0, 1, 3, 2], min_p=[1, 1.5, INF]) == {2}
    assert seen([3, 3, 3, 2], top_p=0) == {0}


def test_top_k_keeps_exactly_k_and_ties_go_to_the_lower_id():
    assert seen([1, 5, 5, 5, 0], top_k=1) == {1}
    assert seen([1, 5, 5, 5, 0], top_k=2) == {1, 2}
    assert seen([-0.0, 0.0, -0.0, 0.0, -1], top_k=2) == {0, 1}
    assert seen([-1e-40, 0.0, 1e-40, 0.0, -1], top_k=2) == {0, 1}


def test_ten_equal_tokens_at_a_top_p_of_0_8_keep_eight():
    assert seen(np.zeros(10), size=4096, top_p=0.8) == set(range(8))
    assert seen(np.zeros(10), size=4096, top_p=0.8, top_k=[10, 100]) == set(range(8))


@pytest.mark.parametrize("shift", [0, -100])
def test_filters_follow_temperature_and_top_p_comes_last(shift):
    logits = np.log([0.5, 0.3, 0.15, 0.05]) + shift
    assert seen(logits, temperature=0.5, top_p=0.6) == {0}
    assert seen(logits, top_k=2, top_p=0.6) == {0}
    assert seen(logits, min_p=0.4) == {0, 1}
    assert seen(logits, min_p=0.4, top_p=0.6) == {0}


def test_a_top_k_outside_the_vocabulary_is_off():
    assert seen(np.zeros(8), top_k=[0, -1, 8, 9, -(2**31), 2**31 - 1]) == set(range(8))


def test_greedy_rows_break_ties_alike_beside_random_ones():
    result = drawn([4, 4, 0], temperature=[1, 0, -1, -INF, 1e-40, 2**-61])
    tokens = result.tokens.reshape(-1, 6)
    assert not result.status.any()
    assert {0, 1} <= set(tokens[:, 0].tolist())
    assert not tokens[:, 1:].any()


@pytest.mark.parametrize(
    ("name", "values"),
    [("temperature", [np.nan, INF, 2.0**61]), ("top_p", [np.nan, -0.1, -INF]), ("min_p", [np.nan])],
)
def test_a_meaningless_setting_fails_its_own_row(name, values):
    status = drawn([0, 1], **{name: [0.5, *values]}).status.reshape(-1, 1 + len(values))
    assert (status == [js.Status.OK] + [js.Status.INVALID_SETTINGS] * len(values)).all()


def test_the_ends_of_the_uniforms_never_pick_a_token_without_mass():
    tokens = drawn([-INF, 0, -INF, 0, -200], 20_001, uniforms=[0, 0.5 - 2**-24, 0.5, 1]).tokens
    assert tokens[:4].tolist() == [1, 1, 3, 3]


def test_inverse_cdf_keeps_greedy_rows_and_a_top_k_of_one():
    assert seen([1, 5, 5], size=20_001, uniforms=[0, 0.6, 1], temperature=[0, 1], top_k=[0, 1]) == {1}


def test_a_bad_uniform_fails_its_own_row():
    status = drawn([0, 1], 20_001, uniforms=[0.5, np.nan, -0.1, 1.1, INF]).status
    assert status[:5].tolist() == [js.Status.OK] + [js.Status.INVALID_SETTINGS] * 4
