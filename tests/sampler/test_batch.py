"""What is static about a batch, and what a pin admits. Most of this only traces, and compiles nothing."""

import jax
import numpy as np
import pytest

import jaxsample as js
from jaxsample import SamplingParams
from jaxsample._params.admission import resolve
from jaxsample._sampler.compile import pin_for
from tests.implementations import preferred
from tests.sampler import shared

CONFIG = js.SamplerConfig(vocab_size=3000, eos_token_ids=[0], thinking=js.ThinkingMarkers([1], [2]))
LOGITS, HISTORY = np.zeros((2, 3000), np.float32), js.Tokens.from_lists([[1], [2]])

# Two values of each field that reaches the device, and the name that pins it.
FIELDS = {
    "top_k": (5, 2999, None),
    "top_p": (0.5, np.float64(0.9), None),
    "min_p": (0.1, 1, None),
    "repetition_penalty": (2, 0.5, "penalties"),
    "frequency_penalty": (1, -0.5, "penalties"),
    "presence_penalty": (1, np.float32(0.5), "penalties"),
    "logit_bias": ({1: 1}, dict.fromkeys(range(8), 0.5), "logit_bias"),
    "allowed_token_ids": ([1], np.arange(8), "allowed_token_ids"),
    "bad_words_token_ids": ([[1]], [[1, 2, 3], [4]], "bad_words"),
    "min_tokens": (1, 16, "min_tokens"),
    "thinking_token_budget": (0, 10**12, "thinking_token_budget"),
    "trace_decode_token_ids": ([1], [1, 2, 3], "trace_replay"),
    "logprob_token_ids": ([1, 2], [3, 3], "logprob_token_ids"),
    "logprobs": (3, np.int64(3), "logprobs"),
}


def compiled(*requests, config=CONFIG):
    params = [fields if fields is None else SamplingParams(**fields) for fields in requests]
    return js.compile_params(params, config, key=jax.random.key(0))


def signature(batch):
    """What jit compares, before it traces again."""
    return jax.tree.structure(batch), [jax.typeof(leaf) for leaf in jax.tree.leaves(batch)]


def program(batch):
    with preferred("xla"):
        return str(jax.make_jaxpr(js.sample)(LOGITS, batch, HISTORY, HISTORY))


@pytest.mark.parametrize("name", FIELDS)
def test_new_values_and_rows_keep_the_structure_and_a_new_feature_is_named(name):
    first, second, _ = FIELDS[name]
    batch = compiled({name: first, "temperature": 1}, {"seed": 1})
    moved = compiled(None, {name: second, "temperature": 0.5, "seed": -5, "max_tokens": None})
    assert signature(batch) == signature(moved)
    assert batch.why_recompile(moved) == {}
    plain = compiled({}, {})
    assert signature(batch) != signature(plain)
    assert list(plain.why_recompile(batch)) == [name.replace("bad_words_token_ids", "bad_words")]


def test_new_values_do_not_trace_again():
    traces = []

    @jax.jit
    def run(batch):
        traces.append(None)
        return js.sample(LOGITS, batch).tokens

    for token, bias in [(1, 1), (5, 2.5), (np.int64(2999), np.float64(1))]:
        batch = compiled({"temperature": 0, "logit_bias": {token: bias}}, {"temperature": 0.0})
        assert run(batch).tolist() == [token, 0]
    assert len(traces) == 1


def test_an_unused_feature_adds_nothing_to_the_program():
    neutral = {"top_k": 3000, "top_p": 1, "min_p": 0, "logit_bias": {}, "bad_words_token_ids": []}
    neutral |= {"repetition_penalty": 1, "frequency_penalty": 0, "min_tokens": 0, "logits_processors": []}
    greedy, plain = program(compiled({"temperature": 0}, None)), program(compiled({}, {}))
    assert program(compiled(neutral, {})) == plain
    assert "xor" in plain
    assert "xor" not in greedy
    for operation in ("scatter", "top_k[", " sort[", " exp ", "callback"):
        assert operation not in greedy


def test_why_recompile_tells_of_rows_capacities_and_the_config():
    old = compiled({"logit_bias": {1: 1}, "logprobs": 2})
    request = {"logit_bias": dict.fromkeys(range(9), 1), "logprobs": 3, "temperature": 0}
    assert old.why_recompile(compiled(request, None, config=CONFIG.clone(noise="vllm"))) == {
        "rows": "1 -> 2",
        "config.noise": "'jaxsample' -> 'vllm'",
        "temperature": "used -> not used",
        "logit_bias": "room for 8 -> room for 16",
        "logprobs": "room for 2 -> room for 3",
    }


def test_the_repr_parts_static_from_dynamic_and_works_on_any_leaves():
    batch = compiled({"temperature": 0.5, "logit_bias": {1: 1}}, None)
    static, dynamic = repr(batch).split("dynamic:")
    assert "logit_bias: room for 8" in static
    assert "temperature: [0.5, 0. ]" in dynamic
    assert "logit_bias in use: [ True, False]" in dynamic
    shown = []
    jax.eval_shape(lambda batch: shown.append(repr(batch)), batch)
    assert "temperature: float32[2]" in shown[0]
    for leaves in (lambda leaf: leaf[0], np.shape, jax.typeof, lambda leaf: None):
        assert "logit_bias" in repr(jax.tree.map(leaves, batch))


def test_rows_can_be_picked_from_a_batch():
    call = shared.arguments([{"logit_bias": {row: 3}, "top_k": row} for row in range(8)], [np.zeros(9)] * 8)
    order = np.array([7, 0, 0, 3, 2, 1, 5, 4])
    picked = js.sample(**jax.tree.map(lambda leaf: np.asarray(leaf)[order], call))
    np.testing.assert_array_equal(picked.tokens, np.asarray(js.sample(**call).tokens)[order])


@pytest.mark.parametrize("name", FIELDS)
def test_a_pin_fixes_the_structure_and_refuses_what_it_lacks(name):
    value, _, pin = FIELDS[name]
    for names in [{pin} - {None}, {"all", "trace_replay"}] + [True] * (pin != "trace_replay"):
        config = CONFIG.clone(pin=names)
        assert signature(compiled({name: value}, config=config)) == signature(compiled(None, config=config))
    if pin:
        with pytest.raises(js.ParameterError, match=f'Add "{pin}" to') as refusal:
            compiled({name: value}, config=CONFIG.clone(pin=True if pin == "trace_replay" else set()))
        assert name.startswith(refusal.value.parameter)


@pytest.mark.parametrize(
    ("fields", "name", "limit"),
    [
        ({"logprobs": 10**6}, "logprobs", "20.*max_logprobs"),
        ({"logprobs": -1}, "logprobs", "20.*max_logprobs"),
        ({"n": 10**9}, "n", "16384.*max_n"),
        ({"n": 2}, "n", "children"),
        ({"logprob_token_ids": range(257)}, "logprob_token_ids", "256.*max_logprob_token_ids"),
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias", "1024.*max_list_ids"),
        ({"allowed_token_ids": range(1025)}, "allowed_token_ids", "1024.*max_list_ids"),
        ({"stop_token_ids": range(2000)}, "stop_token_ids", "1025.*max_list_ids"),
        ({"stop_token_ids": range(2000), "min_tokens": 1}, "stop_token_ids", "1025.*max_list_ids"),
        ({"bad_words_token_ids": [[1, 2, 3]] * 700}, "bad_words", "2048.*max_bad_word_tokens"),
    ],
)
def test_a_request_past_a_pins_room_is_refused_with_the_limit(fields, name, limit):
    with pytest.raises(js.ParameterError, match=limit) as refusal:
        compiled({}, fields, config=CONFIG.clone(pin=True))
    assert refusal.value.parameter == name


@pytest.mark.parametrize("pin", [False, {"all", "wide_lists"}])
def test_lists_span_the_vocabulary_without_a_pin_or_if_it_asks(pin):
    request = {"logit_bias": dict.fromkeys(range(3000), 1), "allowed_token_ids": range(3000)}
    features = compiled(request, config=CONFIG.clone(pin=pin))._columns
    for name in request:
        assert set(features[name].data.ids[0].tolist()) - {-1} == set(range(3000))


def test_a_misspelt_pin_is_refused_with_a_suggestion():
    with pytest.raises(js.ParameterError, match="Did you mean penalties"):
        compiled({}, config=CONFIG.clone(pin={"penaltys"}))


def test_the_narrowest_pin_admits_each_of_its_requests():
    requests = [{name: value} for name, (_, value, _) in FIELDS.items()]
    requests += [{"logit_bias": dict.fromkeys(range(2000), 1)}, {"stop_token_ids": range(1, 2500)}]
    requests += [{"logits_processors": [shared.mask_everything, js.on_host(unchanged)] * 3}]
    config = pin_for([resolve(SamplingParams(**fields), CONFIG) for fields in requests], CONFIG)
    empty = signature(compiled(None, config=config))
    assert all(signature(compiled(fields, config=config)) == empty for fields in requests)


def unchanged(output, logits):
    return logits


KEY = 0x1234ABCD_5678EF01


@pytest.mark.parametrize("algorithm", ["gumbel", "dual_key_gumbel"])
def test_the_watermarks_key_is_only_in_a_leaf(algorithm):
    config = CONFIG.clone(watermark=js.WatermarkConfig(KEY, algorithm=algorithm))
    batch, other = (
        compiled({}, {}, config=c) for c in (config, config.clone(watermark=config.watermark.clone(key=1)))
    )
    assert signature(batch) == signature(other)
    with pytest.raises(js.ParameterError) as refusal:
        js.sample(LOGITS, batch, HISTORY, HISTORY, uniforms=0.5)
    assert refusal.value.parameter == "uniforms"
    lowered = jax.jit(js.sample).lower(LOGITS, batch, HISTORY, HISTORY).as_text(debug_info=True)
    changes = batch.why_recompile(compiled({}, {}))
    text = f"{batch!r} {jax.tree.structure(batch)} {changes} {refusal.value} {lowered}".lower()
    for secret in (KEY, *np.ravel(batch._secret).tolist()):
        assert str(secret) not in text
        assert f"{secret:x}" not in text


def test_a_batchs_own_config_cannot_mark_or_detect_with_a_blank_key():
    keyless = compiled({}, config=CONFIG.clone(watermark=js.WatermarkConfig(KEY))).config
    for use in (lambda: compiled({}, config=keyless), lambda: js.detect_watermark([1, 2], keyless.watermark)):
        with pytest.raises(js.ParameterError, match="Pass the original"):
            use()


@pytest.mark.parametrize("library", [js, js.reference])
def test_a_temperature_put_into_a_batch_with_no_noise_is_an_error(library):
    batch = js.compile_params([SamplingParams(temperature=0)] * 2, CONFIG)
    out = library.sample(LOGITS, batch.replace(temperature=np.float32([0, 1])))
    assert out.status.tolist() == [js.Status.OK, js.Status.INVALID_SETTINGS]
