"""Where the order of a list matters, a set is refused. Its order would differ from process to process."""

import numpy as np
import pytest

import jaxsample as js

FILTERS, IDS, AXES = ["top_p", "top_k"], [5, 1], ["v", "d"]
LOGITS = np.zeros((1, 4), np.float32)


@pytest.mark.parametrize(
    ("cls", "name", "items", "others"),
    [
        (js.SamplingParams, "filter_order", FILTERS, {}),
        (js.SamplingParams, "trace_decode_token_ids", IDS, {}),
        (js.SamplingParams, "logits_processors", [js.processors.TopK(2), js.processors.TopP(0.5)], {}),
        (js.SamplerConfig, "vocab_axis", AXES, {"vocab_size": 8}),
        (js.ThinkingMarkers, "start", IDS, {"natural_end": [7]}),
    ],
)
def test_a_field_keeps_the_order_of_any_other_iterable(cls, name, items, others):
    assert list(getattr(cls(**{name: dict.fromkeys(items).keys()}, **others), name)) == items
    assert list(getattr(cls(**{name: {items[0]}}, **others), name)) == items[:1]
    with pytest.raises(js.ParameterError, match=f"{name}.*a set has none"):
        cls(**{name: set(items)}, **others)


@pytest.mark.parametrize("name", ["bad_words_token_ids", "dry_sequence_breaker_ids"])
def test_sequences_may_come_in_a_set_but_none_may_be_one(name):
    assert sorted(getattr(js.SamplingParams(**{name: {(5, 1), (2,)}}), name)) == [[2], [5, 1]]
    with pytest.raises(js.ParameterError, match=f"{name}.*a set has none"):
        js.SamplingParams(**{name: [{5, 1}]})


def test_the_positions_of_a_prompt_are_no_set():
    with pytest.raises(js.ParameterError, match="a set has none"):
        js.SamplingParams(prompt_logprob_token_ids={(5,), (1,)})


@pytest.mark.parametrize(("name", "items"), [("filter_order", FILTERS), ("vocab_axis", AXES)])
def test_draw_refuses_a_set_too(name, items):
    with pytest.raises(js.ParameterError, match=f"{name}.*set.*order|{name}.*order.*set"):
        js.draw(js.request_key(0, 0), LOGITS, **{name: set(items)})
