"""Random mixes of features give the reference's results. tests/test_reference.py has the full pins."""

import contextlib

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsample as js
from tests.draw import rows
from tests.implementations import preferred

ROWS, TRIALS = 24, 8
COMMON_IDS = 8  # Lists and histories take most of their ids from so few that they meet.
MARKERS = js.ThinkingMarkers([1], [2, 3], [4, 2, 3])


@flax.struct.dataclass
class Boost:
    amount: float

    def __call__(self, prompt, output, logits):
        return logits.at[prompt.ids[0] + output.length % 50].add(self.amount)


def reverse(output, logits):
    return logits[::-1]


def ban_the_last(output, logits):
    logits[output[-1:]] = -np.inf


def options(rng, vocab_size, most):
    """A value for every field. With `most`, the lists are at their longest, which fixes a batch's shapes."""

    def ids(longest):
        size = longest if most else rng.integers(1, longest + 1)
        return np.where(rng.random(size) < 0.8, rng.integers(COMMON_IDS, size=size), rng.integers(vocab_size))

    own = [Boost(rng.normal() * 5), reverse, js.on_host(ban_the_last)]
    return {
        "temperature": rng.choice([0.01, 0.7, 2] if most else [0, 0, 0.01, 0.7, 2]),
        "top_k": rng.choice([1, 5, 64, 65, vocab_size - 1]),
        "top_p": rng.choice([0.5, 0.9, 0.999]),
        "min_p": rng.choice([0.001, 0.2]),
        "seed": rng.choice([7, -2, 2**32 - 1, 2**63 - 1]),
        "sample_index": rng.integers(3),
        "allowed_token_ids": [*ids(7), vocab_size - 1],
        "logit_bias": {token: rng.choice([rng.normal() * 5, -np.inf]) for token in ids(5) % (vocab_size - 1)},
        "min_tokens": rng.choice([3, 10, 280]),
        "stop_token_ids": ids(3) % (vocab_size - 1),
        "repetition_penalty": rng.uniform(0.5, 2),
        "frequency_penalty": rng.uniform(-0.2, 2),
        "presence_penalty": rng.uniform(-2, 2),
        "bad_words_token_ids": [ids(size) % (vocab_size - 1) for size in (2, 3, 2)],
        "thinking_token_budget": rng.choice([0, 3, 12, 300]),
        "structured_outputs": {"regex": "a+"},
        "logits_processors": [own[index] for index in rng.permutation(3)[: len(ids(3))]],
        "logprobs": -1 if most else rng.choice([0, 1, 5, 70, -1]),
        "logprob_token_ids": ids(4),
        "trace_decode_token_ids": ids(8),
        "watermarking": None if most else False,
    }


EVERYTHING = frozenset(options(np.random.default_rng(0), 100, most=True))
DRAW = {"temperature", "top_k", "top_p", "min_p", "seed", "sample_index", "watermarking"}
RARE = {"allowed_token_ids", "structured_outputs", "trace_decode_token_ids", "logprob_token_ids"}
NOT_IN_A_REPLAY = {"bad_words_token_ids", "thinking_token_budget", "structured_outputs"}


def random_params(rng, vocab_size, fields):
    """The first rows use every field between them, so that unpinned batches share a compilation."""
    chosen = [fields - {"logprob_token_ids", "trace_decode_token_ids"}, fields]
    for _ in range(ROWS - 3):
        density = rng.choice([0.1, 0.5, 0.8])
        chosen.append(
            {name for name in sorted(fields) if rng.random() < density / (4 if name in RARE else 1)}
        )
    params = [None]
    for index, names in enumerate(chosen):
        names = names - {"logprobs"} if "logprob_token_ids" in names else names
        names = names - NOT_IN_A_REPLAY if "trace_decode_token_ids" in names else names
        values = options(rng, vocab_size, most=index < 2)
        params.append(js.SamplingParams(max_tokens=None, **{name: values[name] for name in names}))
    return [params[index] for index in rng.permutation(ROWS)]


def random_call(rng, config, fields, width, dtype):
    batch = js.compile_params(random_params(rng, config.vocab_size, fields), config, key=rows.keys(rng, 1)[0])
    logits = rows.logits(rng, ROWS, width).clip(-1e4, 1e4)
    near_the_top = logits[:, : config.vocab_size].max(1, keepdims=True) + rng.normal(size=(ROWS, COMMON_IDS))
    logits[:, :COMMON_IDS] = np.where(rng.random((ROWS, 1)) < 0.7, near_the_top, logits[:, :COMMON_IDS])
    logits[rng.random(logits.shape) < 0.02] = -np.inf
    logits[rng.integers(ROWS, size=2), [config.vocab_size - 1, -1]] = np.nan

    def history(lengths):
        ids = [rng.integers(rng.choice([5, 30, config.vocab_size]), size=rng.choice(lengths)) for _ in logits]
        return js.Tokens.from_lists(ids, capacity=600)

    return logits.astype(dtype), batch, history([1, 4, 255, 290]), history([0, 1, 2, 5, 9, 256, 257, 600])


def watermark(**settings):
    return js.WatermarkConfig(2**63 + 5, **settings)


@contextlib.contextmanager
def unusual_flags():
    with jax.enable_x64(True), jax.numpy_rank_promotion("raise"):
        yield


CASES = {
    "unpinned, unaligned and masked, with vllm's noise": {
        "implementation": None,
        "config": {
            "vocab_size": 300,
            "logprobs_mode": "processed_logits",
            "noise": "vllm",
            "masked_token_ids": [6, 200],
            "watermark": watermark(context_width=1, deduplicate_contexts_max_history=3, enforce=True),
        },
        "dtype": jnp.bfloat16,
        "has_mask": True,
    },
    "unpinned, padded and on XLA, under x64": {
        "implementation": "xla",
        "config": {
            "vocab_size": 1000,
            "logprobs_mode": "raw_logits",
            "watermark": watermark(algorithm="dual_key_gumbel", alpha=0.5, context_width=3),
        },
        "width": 1152,
        "flags": unusual_flags,
        "has_mask": True,
    },
    "pinned, by uniforms": {
        "implementation": None,
        "config": {"vocab_size": 2048, "pin": {"frequency_penalty", "logprobs"}},
        "fields": DRAW | {"frequency_penalty", "logprobs", "structured_outputs"},
        "dtype": np.float16,
        "has_uniforms": True,
    },
}


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_sample_gives_the_results_of_the_reference(case):
    rng, healthy = np.random.default_rng(0), 0
    config = js.SamplerConfig(eos_token_ids=[0], thinking=MARKERS, max_logprobs=-1, **case["config"])
    shapes = case.get("width", config.vocab_size), case.get("dtype", np.float32)
    for _ in range(TRIALS):
        keywords = {}
        if case.get("has_mask"):
            size = (2, ROWS, -(-config.vocab_size // 32))
            keywords["grammar_mask"] = np.bitwise_or(*rng.integers(2**32, size=size, dtype=np.uint32))
        if case.get("has_uniforms"):
            keywords["uniforms"] = np.float32([0, 1, np.nan, *rng.random(ROWS - 3)])
        with case.get("flags", contextlib.nullcontext)(), preferred(case["implementation"]):
            call = random_call(rng, config, case.get("fields", EVERYTHING), *shapes)
            actual = js.sample(*call, **keywords)
            expected = js.reference.sample(*call, **keywords)
        np.testing.assert_array_equal(actual.status, expected.status, strict=True)
        np.testing.assert_array_equal(actual.tokens, expected.tokens, strict=True)
        assert (actual.logprobs is None) == (expected.logprobs is None)
        if expected.logprobs is not None:
            np.testing.assert_array_equal(actual.logprobs.token_ids, expected.logprobs.token_ids, strict=True)
            np.testing.assert_array_equal(actual.logprobs.ranks, expected.logprobs.ranks, strict=True)
            np.testing.assert_allclose(
                actual.logprobs.values, expected.logprobs.values, 1e-5, 1e-5, strict=True
            )
        healthy += (expected.status == js.Status.OK).sum()
    assert healthy > TRIALS * ROWS * 0.6
