"""What `draw` and `request_key` take, and what they refuse. The reference takes and refuses the same."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from jaxsample._core.keys import Tag, derive, key_words

FLAT = np.zeros((2, 3, 100), np.float32)
KEY = np.uint32([0, 7])


def tokens(key, logits=FLAT, **given):
    actual = js.draw(key, logits, **given).tokens
    np.testing.assert_array_equal(actual, js.reference.draw(key, logits, **given).tokens, strict=True)
    return actual.tolist()


def test_one_key_for_many_rows_is_folded_with_each_rows_index():
    assert tokens(KEY) == tokens(derive(KEY, Tag.ROW, np.arange(6).reshape(2, 3)))
    assert len(np.unique(tokens(KEY))) > 3


def test_a_key_for_each_row_is_used_as_it_is_and_so_is_one_key_for_one_row():
    assert tokens(np.tile(KEY, (2, 3, 1))) == [[tokens(KEY, FLAT[0, 0])] * 3] * 2


def test_a_typed_key_is_its_words():
    assert tokens(jax.random.key(7)) == tokens(jax.random.PRNGKey(7)) == tokens(KEY)


def test_every_word_of_a_longer_key_counts():
    words = np.uint32([[1, 2, 3, 4], [0, 2, 3, 4], [1, 0, 3, 4], [1, 2, 0, 4], [1, 2, 3, 0], [1, 2, 4, 3]])
    assert len(np.unique(key_words(words), axis=0)) == len(words)
    words = words.reshape(2, 3, 4)
    drawn = tokens(key_words(jax.random.wrap_key_data(words, impl="rbg")))
    assert drawn == js.reference.draw(words, FLAT).tokens.tolist()


def test_an_enormous_top_k_does_not_wrap():
    top_k = [[2**31, 2**32 + 1, 2], [-(2**32) + 1, 2**63 - 1, 100]]
    expected = np.where(np.equal(top_k, 2), np.array(tokens(KEY, top_k=top_k)) % 2, tokens(KEY)).tolist()
    assert tokens(KEY, top_k=top_k) == tokens(KEY, top_k=np.array(top_k)) == expected


def test_draw_maps_over_rows():
    keys = jax.random.split(jax.random.key(0), (2, 3))
    assert jax.vmap(js.draw)(keys, FLAT).tokens.tolist() == tokens(keys)


def test_new_settings_do_not_retrace():
    traces = []

    @jax.jit
    def step(temperature):
        traces.append(temperature)
        return js.draw(KEY, FLAT[0, 0], temperature=temperature).tokens

    assert [step(0.0), step(1.0)] == [0, tokens(KEY, FLAT[0, 0])]
    assert len(traces) == 1


@pytest.mark.parametrize("draw", [js.draw, js.reference.draw])
@pytest.mark.parametrize(
    ("parameter", "given"),
    [
        ("uniforms", {"key": None}),
        ("uniforms", {"uniforms": 0.5}),
        ("key", {"key": 7}),
        ("key", {"key": np.array([0, 7])}),
        ("key", {"key": np.zeros((3, 2), np.uint32)}),
        ("temperature", {"temperature": np.ones(3)}),
        ("top_p", {"top_p": np.ones((2, 2))}),
        ("top_k", {"top_k": 0.5}),
        ("logits", {"logits": np.zeros((2, 0), np.float32)}),
        ("logits", {"logits": np.zeros((2, 3), np.int32)}),
        ("logits", {"logits": np.float32(1)}),
        ("logits", {"logits": np.zeros(2**20 + 1, jnp.bfloat16)}),
    ],
)
def test_a_bad_argument_is_refused_by_name(draw, parameter, given):
    with pytest.raises(js.ParameterError) as refusal:
        draw(**{"key": KEY, "logits": FLAT} | given)
    assert refusal.value.parameter == parameter


@pytest.mark.parametrize("parameter", ["logits", "temperature", "top_k", "top_p", "min_p"])
@pytest.mark.parametrize("value", ["1", [[1], [1, 1]], [1, None]])
def test_what_is_no_array_is_refused_by_name(parameter, value):
    with pytest.raises(js.ParameterError) as refusal:
        js.draw(**{"key": KEY, "logits": FLAT, parameter: value})
    assert refusal.value.parameter == parameter


def test_a_list_of_top_k_may_be_traced():
    traced = jax.eval_shape(lambda top_k: js.draw(KEY, FLAT[0], top_k=top_k), [1, 2, 3])
    assert traced.tokens.shape == (3,)


@pytest.mark.parametrize(
    ("parameter", "arguments"),
    [
        *(("seed", (seed, 0)) for seed in (-1, 2**63, -(2**63) - 1, 1.5, None, "7")),
        *(("position", (7, position)) for position in (-1, 2**32, 1.5, np.array([0, -1]), jnp.ones(2))),
        ("index", (7, 0, -1)),
    ],
)
def test_request_key_refuses_what_no_request_has(parameter, arguments):
    with pytest.raises(js.ParameterError) as refusal:
        js.request_key(*arguments)
    assert refusal.value.parameter == parameter


def test_request_key_takes_a_traced_position():
    traced = jax.jit(lambda position: js.request_key(7, position))(np.int32(3))
    assert traced == js.request_key(7, 3)
