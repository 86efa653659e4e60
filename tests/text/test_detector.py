import dataclasses
import traceback

import numpy as np
import pytest
import scipy.stats

from jaxsample import _watermark_detection as detector
from jaxsample._core.errors import ParameterError
from jaxsample._kernels.watermark_noise import secret_words
from jaxsample._params.watermark import WatermarkConfig
from jaxsample._watermark_detection import WatermarkDetection, detect_watermark
from tests import conformance
from tests.text.helpers import byte_level, encode

DATA = conformance.load("watermark")
KEY = 8133446105090212504
MARK = WatermarkConfig(KEY)
both_schemes = pytest.mark.parametrize("mark", [MARK, MARK.clone(algorithm="dual_key_gumbel", alpha=0.3)])


def cases(name):
    return pytest.mark.parametrize("case", DATA[name], ids=lambda case: case["id"])


@pytest.mark.slow
@cases("prf")
@pytest.mark.filterwarnings("ignore:context_width")
def test_uniforms_are_those_of_vllm_bit_for_bit(case):
    (key,) = secret_words(WatermarkConfig(case["key"]))
    rows = np.int32([[*case["context"], token] for token in case["token_ids"]])
    chunk = np.resize(rows, (detector._CHUNK, rows.shape[1]))
    uniforms = np.asarray(detector._uniforms(key, chunk))[: len(rows)]
    np.testing.assert_array_equal(uniforms, np.float32(case["uniforms"]))


@cases("derived_keys")
def test_the_two_keys_of_the_dual_scheme_are_those_of_vllm(case):
    words = secret_words(WatermarkConfig(case["key"], algorithm="dual_key_gumbel")).tolist()
    assert [str(high << 32 | low) for low, high in words] == [case["key_a"], case["key_b"]]


@cases("detect")
def test_detection_is_that_of_vllm(case):
    settings = dict(case["config"])
    deduplicate = settings.pop("deduplicate_contexts", True)
    found = detect_watermark(case["token_ids"], WatermarkConfig(**settings), deduplicate_contexts=deduplicate)
    assert dataclasses.asdict(found) == pytest.approx(case["expect"], rel=1e-9, abs=0)
    assert list(map(type, dataclasses.astuple(found))) == [float, float, int, bool]


@both_schemes
@pytest.mark.parametrize("nothing", [[], "", np.zeros(0, np.int32)])
def test_no_tokens_are_not_watermarked(mark, nothing):
    assert detect_watermark(nothing, mark, tokenizer=byte_level()) == WatermarkDetection(0, 1, 0, False)


@both_schemes
def test_unmarked_sequences_are_flagged_as_often_as_the_threshold_says(mark):
    rng = np.random.default_rng(0)
    phrases = (rng.integers(0, 50000, rng.integers(5, 60)) for _ in range(1000))
    found = [detect_watermark(np.tile(phrase, rng.integers(1, 4)), mark) for phrase in phrases]
    assert scipy.stats.binomtest(sum(f.is_watermarked for f in found), 1000, 0.01).pvalue > 0.01
    assert scipy.stats.kstest([f.p_value for f in found], "uniform").pvalue > 0.01


def test_the_verdict_follows_the_threshold():
    p_value = detect_watermark([1, 2, 3], MARK).p_value
    assert detect_watermark([1, 2, 3], MARK, threshold=p_value).is_watermarked
    assert not detect_watermark([1, 2, 3], MARK, threshold=p_value * 0.999).is_watermarked


def test_a_text_scores_as_its_ids_however_it_was_saved():
    text = "One line,\nand a naïve second.\n"
    expected = detect_watermark(encode(text), MARK)
    for saved in (text, "\ufeff" + text.replace("\n", "\r\n")):
        assert detect_watermark(saved, MARK, tokenizer=byte_level()) == expected


def test_a_new_length_or_key_compiles_nothing():
    detect_watermark([1], MARK)
    programs = detector._uniforms._cache_size()
    for length in (2, 1024, 3000):
        assert detect_watermark(range(length), MARK.clone(key=length)).num_scored_tokens == length
    assert detector._uniforms._cache_size() == programs


def test_a_long_output_scores_as_the_sum_of_its_parts():
    def score(ids):
        return detect_watermark(ids, MARK).score

    ids = np.arange(1500)
    second_part = score(ids[896:]) - score(ids[896:900])
    assert score(ids) == pytest.approx(score(ids[:900]) + second_part, rel=1e-12)


@pytest.mark.parametrize(
    ("parameter", "changes"),
    [
        ("watermark_config", {"watermark_config": KEY}),
        ("watermark_config", {"watermark_config": {"key": KEY}}),
        ("watermark_config", {"watermark_config": None}),
        ("tokenizer", {"ids_or_text": "text"}),
        *(("ids_or_text", {"ids_or_text": ids}) for ids in ([[1, 2]], [[1], [2, 3]], [1, -1], [0.5], None)),
        *(("threshold", {"threshold": value}) for value in (0, 1, 5, float("nan"), "1%")),
        ("deduplicate_contexts", {"deduplicate_contexts": "none"}),
    ],
)
def test_misuse_is_refused_by_name_without_showing_the_key(parameter, changes):
    with pytest.raises(ParameterError) as refusal:
        detect_watermark(**{"ids_or_text": [1, 2], "watermark_config": MARK} | changes)
    assert refusal.value.parameter == parameter
    assert str(KEY) not in "".join(traceback.format_exception(refusal.value))
