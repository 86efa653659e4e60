import dataclasses
import pickle
import traceback

import numpy as np
import pytest

from jaxsample._core.errors import ParameterError
from jaxsample._params.config import SamplerConfig
from jaxsample._params.thinking import ThinkingMarkers
from jaxsample._params.watermark import WatermarkConfig

KEY = 12345678901234567890


@dataclasses.dataclass(frozen=True)
class AddBias:
    bias: np.ndarray

    def __call__(self, output, logits):
        return logits + self.bias


def test_configs_that_mean_the_same_are_equal_and_hash_alike():
    one = SamplerConfig(
        vocab_size=np.int32(9), eos_token_ids=2, pin=["seed", "on_host"], thinking=ThinkingMarkers([3], [4])
    )
    other = SamplerConfig(
        vocab_size=9, eos_token_ids=[2, 2], pin={"on_host", "seed"}, thinking={"start": 3, "natural_end": [4]}
    )
    assert len({one, other, one.clone(), pickle.loads(pickle.dumps(one))}) == 1
    assert one != one.clone(noise="vllm")
    assert (one.eos_token_ids, one.pin, one.thinking.forced_end) == ((2,), {"seed", "on_host"}, (4,))
    assert one.clone(pin="penalties").pin == {"penalties"}


def test_processors_that_hold_arrays_do_not_break_hashing():
    first, second = AddBias(np.zeros(9)), AddBias(np.zeros(9))
    config = SamplerConfig(vocab_size=9, processors=[first, [first, second]])
    assert config.processors[0] is first and config.processors[1][1] is second
    assert len({config, config.clone(), config.clone(processors=[second])}) == 2


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("vocab_size", 0),
        ("vocab_size", 2**20 + 1),
        ("eos_token_ids", [9]),
        ("masked_token_ids", [-1]),
        ("masked_token_ids", range(9)),
        ("logprobs_mode", "raw"),
        ("pin", 1),
        ("pin", {"penalty"}),
        ("pin", "max_tokens"),
        ("processors", [3]),
        ("vocab_axis", ()),
        ("thinking", ThinkingMarkers([9], [1])),
        ("max_model_len", 1),
        ("max_grammar_work", 0),
        ("implementation", "triton"),
        ("stats", 1),
        ("max_kept", 0),
        ("max_kept", 4),  # Without stats.
    ],
)
def test_a_bad_setting_is_refused_by_name(name, value):
    with pytest.raises(ParameterError) as refusal:
        SamplerConfig(**{"vocab_size": 9, name: value})
    assert refusal.value.parameter == name


@pytest.mark.parametrize(
    ("markers", "name"),
    [
        (([], [2]), "start"),
        (([1], [2], [3]), "forced_end"),
        (([1], [2], [1, 2]), "forced_end"),
        (([1], [1]), "natural_end"),
    ],
)
def test_markers_that_could_never_end_the_forcing_are_refused(markers, name):
    with pytest.raises(ParameterError) as refusal:
        ThinkingMarkers(*markers)
    assert refusal.value.parameter == name


def test_the_key_shows_nowhere_but_tells_configs_apart():
    watermark = WatermarkConfig(key=KEY, alpha=0.2)
    config = SamplerConfig(vocab_size=9, watermark=watermark)
    assert str(KEY) not in f"{config} {config!r} {dataclasses.asdict(config)} {vars(watermark)}"
    assert watermark.clone(enforce=True).key == pickle.loads(pickle.dumps(config)).watermark.key == KEY
    assert watermark != watermark.clone(key=0) == WatermarkConfig(key=0, alpha=0.2)


@pytest.mark.parametrize(
    ("setting", "name"),
    [
        ({"key": KEY * 10}, "key"),
        ({"key": -KEY}, "key"),
        ({"key": f"{KEY}x"}, "key"),
        ({}, "key"),
        ({"key": KEY, "key_file": "f"}, "key"),
        ({"key_file": str(KEY)}, "key_file"),
        ({"key": 1, "keys": KEY}, "keys"),
        ({"key": KEY, "context_width": 0}, "context_width"),
        (KEY, "watermark"),
    ],
)
def test_a_refusal_does_not_show_the_key(setting, name):
    with pytest.raises(ParameterError) as refusal:
        SamplerConfig(vocab_size=9, watermark=setting)
    assert refusal.value.parameter == name
    assert str(KEY)[:9] not in "".join(traceback.format_exception(refusal.value))


def test_a_key_file_is_read_as_editors_save_it(tmp_path):
    path = tmp_path / "key"
    path.write_bytes(f"\ufeff{KEY}\r\n".encode())
    assert WatermarkConfig(key_file=path).key == WatermarkConfig(key=0).clone(key_file=path).key == KEY
    path.write_text(f"key = {KEY}")
    with pytest.raises(ParameterError, match=r"^key_file=\.\.\. must be") as refusal:
        WatermarkConfig(key_file=path)
    assert refusal.value.__context__ is None


def test_a_wide_context_warns():
    with pytest.warns(UserWarning, match="context_width"):
        WatermarkConfig(key=1, context_width=17)


def test_a_pin_takes_every_released_name_and_suggests_the_near_one():
    names = """
        all allowed_token_ids bad_words frequency_penalty logit_bias logits_processors logprob_token_ids
        logprobs min_p min_tokens on_host penalties presence_penalty repetition_detection repetition_penalty
        seed stop_token_ids structured_outputs temperature thinking_token_budget top_k top_p
        trace_decode_token_ids trace_replay watermarking wide_lists
    """.split()  # noqa: SIM905
    assert SamplerConfig(vocab_size=9, pin=names).pin == set(names)
    with pytest.raises(ParameterError, match="Did you mean penalties"):
        SamplerConfig(vocab_size=9, pin={"penalty"})


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"thinking": {"start": [1], "end": [2]}}, "^end=.* start, natural_end, forced_end"),
        ({"thinking": {"start": [1]}}, "^natural_end=.* is required"),
        ({"watermark": {"key": 1, "self": 1}}, "^self=.* not a field"),
        ({"watermark": {"key": 1, "_secret": 1}}, "^_secret=.* not a field"),
    ],
)
def test_a_dict_with_a_wrong_key_is_refused_by_that_key(setting, message):
    with pytest.raises(ParameterError, match=message):
        SamplerConfig(vocab_size=9, **setting)
