"""`filter_order` in requests and in `draw`."""

import jax
import numpy as np
import pytest

import jaxsample as js
from jaxsample import SamplingParams
from tests.implementations import NATIVE

CONFIG = js.SamplerConfig(vocab_size=5)
PROBABILITIES = np.array([0.4, 0.3, 0.15, 0.1, 0.05])
ROW = np.log(PROBABILITIES).astype(np.float32)

# At temperature 2, the probabilities are 0.300, 0.260, 0.184, 0.150 and 0.106.
KEPT = [
    ({"temperature": 2, "top_p": 0.6}, None, 3),
    ({"temperature": 2, "top_p": 0.6}, ["top_p"], 2),
    ({"temperature": 2, "min_p": 0.3}, ["top_k"], 5),
    ({"temperature": 2, "min_p": 0.3}, ["min_p", "temperature"], 3),
    ({"top_k": 2, "top_p": 0.55}, [], 1),
    ({"top_k": 2, "top_p": 0.55}, ["top_p"], 2),
    ({"temperature": 50, "top_k": 4, "top_p": 0.7}, ["top_k"], 3),
]


def batch_of(cases, config=CONFIG):
    requests = [SamplingParams(seed=0, **fields, filter_order=order) for fields, order, _ in cases]
    return js.compile_params(requests, config)


@pytest.mark.parametrize("implementation", [NATIVE, pytest.param("xla", marks=pytest.mark.slow)])
def test_rows_with_different_orders_share_a_batch(implementation):
    batch, logits = batch_of(KEPT, CONFIG.clone(implementation=implementation)), np.tile(ROW, (len(KEPT), 1))
    expected = [
        np.where(np.arange(5) < n, ROW / fields.get("temperature", 1), -np.inf) for fields, _, n in KEPT
    ]
    np.testing.assert_allclose(js.process(logits, batch), expected, rtol=1e-6)
    np.testing.assert_allclose(js.reference.process(logits, batch), expected, rtol=1e-6)
    assert batch.why_recompile(batch_of(KEPT[::-1], batch.config)) == {}


@pytest.mark.parametrize(("fields", "order", "count"), [KEPT[1], KEPT[5], KEPT[6]])
def test_draw_takes_the_same_order(fields, order, count):
    assert js.draw(jax.random.key(0), ROW, **fields, filter_order=order, stats=True).stats.num_kept == count


def test_the_default_order_adds_nothing_to_a_batch():
    plain, named = (batch_of([({"top_k": 2}, order, 2)]) for order in (None, ["top_n_sigma", "temperature"]))
    assert plain.why_recompile(named) == {}
    assert plain.why_recompile(batch_of([({"top_k": 2}, ["top_k"], 2)])) == {
        "filter_order": "not used -> used"
    }


def test_a_pin_needs_the_name_only_if_the_order_makes_a_difference():
    batch_of([KEPT[2]], CONFIG.clone(pin=set()))
    batch_of(KEPT, CONFIG.clone(pin=True))
    batch_of(KEPT, CONFIG.clone(pin={"filter_order"}))
    with pytest.raises(js.ParameterError, match=r'filter_order.*Add "filter_order"'):
        batch_of([KEPT[1]], CONFIG.clone(pin=set()))


@pytest.mark.parametrize("order", [["top_k", "top_k"], ["mirostat"], ["typical_p"], "top_k", [1]])
def test_an_order_that_is_not_a_list_of_distinct_filters_is_refused(order):
    with pytest.raises(js.ParameterError, match=r"^filter_order.*distinct names from top_n_sigma"):
        SamplingParams(filter_order=order)
    with pytest.raises(js.ParameterError, match=r"^filter_order"):
        js.draw(jax.random.key(0), ROW, filter_order=order)


@pytest.mark.parametrize(
    ("fields", "is_allowed"),
    [
        ({"top_k": 5, "filter_order": ["top_k"]}, True),
        ({"top_n_sigma": 1}, True),
        ({"top_k": 5, "filter_order": ["top_k"], "temperature": 101}, False),
        ({"top_k": 5}, False),
        ({"top_k": -1, "top_p": 0.9, "filter_order": ["top_k"]}, False),
        ({"xtc_probability": 1, "xtc_threshold": 0.6, "filter_order": ["xtc"]}, False),
    ],
)
def test_a_temperature_over_2_needs_a_filter_before_it(fields, is_allowed):
    fields = {"temperature": 100} | fields
    if is_allowed:
        assert SamplingParams.from_json(SamplingParams(**fields).to_json()) == SamplingParams(**fields)
    else:
        with pytest.raises(js.ParameterError, match=r"^temperature.*up to 100 if a filter"):
            SamplingParams(**fields)


@pytest.mark.slow
def test_a_dynamic_temperature_and_its_gradient_come_from_the_tokens_that_are_left():
    fields = {"dynatemp_range": 0.5, "top_k": 3}
    batch = batch_of([(fields, ["top_k"], 3), (fields, None, 3)])

    def plain(row, seen):
        logprobs = jax.nn.log_softmax(row[:seen])
        return row[:3] / (0.5 - (jax.numpy.exp(logprobs) * logprobs).sum() / np.log(seen))

    logits = np.tile(ROW, (2, 1))
    actual = jax.value_and_grad(lambda x: js.process(x, batch)[:, :3].sum())(logits)
    expected = jax.value_and_grad(lambda x: (plain(x[0], 3) + plain(x[1], 5)).sum())(logits)
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-6)
