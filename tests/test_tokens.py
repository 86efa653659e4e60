import jax
import numpy as np
import pytest

import jaxsample as js
from jaxsample import Tokens


def test_rows_are_padded_on_the_right():
    tokens = Tokens.from_lists([[5, 9], [7], []], capacity=3)
    assert tokens.ids.tolist() == [[5, 9, -1], [7, -1, -1], [-1, -1, -1]]
    assert tokens.length.tolist() == [2, 1, 0]
    assert tokens.mask.tolist() == [[True, True, False], [True, False, False], [False] * 3]
    assert jax.tree.map(lambda leaf: leaf[1], tokens).mask.tolist() == [True, False, False]


@pytest.mark.parametrize(("longest", "capacity"), [(0, 1), (1, 1), (3, 4), (4, 4), (5, 8), (1025, 2048)])
def test_the_capacity_is_the_next_power_of_two(longest, capacity):
    assert Tokens.from_lists([[], [0] * longest]).ids.shape == (2, capacity)


@pytest.mark.parametrize(
    "rows",
    [
        ((1, 2), (3, 4)),
        [range(1, 3), np.uint16([3, 4])],
        np.int64([[1, 2], [3, 4]]),
        jax.numpy.array([[1, 2], [3, 4]]),
        iter([[1, 2], [3, 4]]),
    ],
)
def test_any_integer_sequences_become_int32(rows):
    with jax.enable_x64(True):
        tokens = Tokens.from_lists(rows)
    assert tokens.ids.tolist() == [[1, 2], [3, 4]]
    assert tokens.ids.dtype == tokens.length.dtype == np.int32


def test_the_ids_are_copied():
    rows = np.ones((2, 64), np.int32)
    tokens = Tokens.from_lists(rows)
    rows[:] = 0
    assert tokens.ids.min() == 1


@pytest.mark.parametrize(
    "rows",
    [[1, 2], ["text"], [None], [[1.0]], [[True]], [[1, -1]], [[2**31]], [[2**70]], [[[1]]], [[1, [2]]]],
)
def test_what_is_no_list_of_ids_is_refused(rows):
    with pytest.raises(js.ParameterError, match="rows="):
        Tokens.from_lists(rows)


@pytest.mark.parametrize("capacity", [2, -1, 4.0, "4"])
def test_a_capacity_that_cannot_hold_the_rows_is_refused(capacity):
    with pytest.raises(js.ParameterError, match=r"capacity=.*from 3"):
        Tokens.from_lists([[1, 2, 3]], capacity)


def test_append_passes_over_padding_and_rows_that_are_not_wanted():
    tokens = Tokens.from_lists([[5, 9], [7], [], [1]], capacity=4)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        one = jax.jit(Tokens.append)(tokens, np.int32([0, -1, 3, 4]), np.array([True, True, True, False]))
        several = one.append([[2, -1, -1], [2, -1, 6], [1, 2, 3], [-1, -1, -1]])
    assert one.ids.tolist() == [[5, 9, 0, -1], [7, -1, -1, -1], [3, -1, -1, -1], [1, -1, -1, -1]]
    assert several.ids.tolist() == [[5, 9, 0, 2], [7, 2, 6, -1], [3, 1, 2, 3], [1, -1, -1, -1]]
    assert (one.length.tolist(), several.length.tolist()) == ([3, 1, 1, 1], [4, 3, 4, 1])
    assert jax.tree.map(lambda leaf: leaf[1], tokens).append(8).ids.tolist() == [7, 8, -1, -1]


def test_a_row_that_overflows_keeps_its_ids_and_fails_its_next_draw():
    output = Tokens.from_lists([[5, 9], [7]]).append([1, 1])
    assert (output.ids.tolist(), output.length.tolist()) == ([[5, 9], [7, 1]], [3, 2])
    batch = js.compile_params([js.SamplingParams(seed=0)] * 2, js.SamplerConfig(vocab_size=10))
    status = js.sample(np.zeros((2, 10), np.float32), batch, output=output).status
    assert status.tolist() == [js.Status.INVALID_SETTINGS, js.Status.OK]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("tokens", ([1],)), ("tokens", ([1.0, 2.0],)), ("where", ([1, 2], [True])), ("where", ([1, 2], [0, 1]))],
)
def test_append_refuses_what_does_not_fit_its_rows(name, arguments):
    with pytest.raises(js.ParameterError, match=f"^{name}"):
        Tokens.from_lists([[5], [7]]).append(*arguments)


@pytest.mark.parametrize("dtype", [bool, np.int64])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_padding_may_stand_anywhere(wrap, dtype):
    rng = np.random.default_rng(0)
    ids, mask = rng.integers(5, size=(40, 6)), rng.random((40, 6)) < np.linspace(0, 1, 40)[:, None]
    tokens = wrap(Tokens.from_padded)(ids, mask.astype(dtype))
    wanted = Tokens.from_lists([row[kept] for row, kept in zip(ids, mask, strict=True)], capacity=6)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), tokens, wanted)


@pytest.mark.parametrize(
    ("name", "ids", "mask"),
    [
        ("ids", [[1, 2], [3]], [[1, 1], [1]]),
        ("ids", [[1.5]], [[1]]),
        ("ids", [[2**32 + 1]], [[1]]),
        ("mask", [[1, 2]], [1, 1]),
        ("mask", [[1, 2]], [[0.0, -np.inf]]),
        ("mask", [[1, 2]], None),
    ],
)
def test_what_is_not_padded_ids_is_refused(name, ids, mask):
    with pytest.raises(js.ParameterError) as refusal:
        Tokens.from_padded(ids, mask)
    assert refusal.value.parameter == name


def test_the_refusal_of_a_float_mask_names_its_dtype():
    with pytest.raises(js.ParameterError, match=r"dtype float32\. Pass booleans"):
        Tokens.from_padded([[1, 2]], [[0.0, 1.0]])
