"""A user's program, for type checkers. A line that has an ignore comment must be flagged, and no other."""

# pyright: reportUnnecessaryTypeIgnoreComment=true
from typing import assert_type

import jax
import jax.numpy as jnp
import numpy as np

import jaxsample as js


def halve(output: js.Tokens, logits: jax.Array) -> jax.Array:
    return logits / 2


biases: dict[int, float] = {1: 2.0}
params = js.SamplingParams(
    temperature=np.float32(0.5),
    top_k=np.int64(3),
    top_p=1,
    seed=jnp.int32(7),
    max_tokens=None,
    ignore_eos=np.True_,
    stop="END",
    bad_words=("a", "b"),
    stop_token_ids=2,
    allowed_token_ids=range(5),
    bad_words_token_ids=np.ones((2, 2), int),
    logit_bias=biases,
    structured_outputs={"choice": ["a"]},
    repetition_detection=js.RepetitionDetectionParams(max_pattern_size=2, min_count=3).clone(min_count=4),
    logits_processors=[halve],
    output_kind="DELTA",
)
config = js.SamplerConfig(
    vocab_size=10,
    eos_token_ids=[2],
    pin={"penalties"},
    processors=[halve, [halve, halve]],
    vocab_axis=["x", "y"],
    thinking=js.ThinkingMarkers(3, np.array([4])).clone(start=[5]),
    watermark={"key": 1},
)
beam = js.BeamSearchParams(
    beam_width=2, max_tokens=4, structured_outputs=js.StructuredOutputsParams(regex="a")
)
watermark = js.WatermarkConfig(1, context_width=2).clone(key=2, alpha=0.5)

assert_type(params.stop, list[str])
assert_type(params.temperature, float)
assert_type(params.seed, int | None)
assert_type(params.structured_outputs, js.StructuredOutputsParams | None)
assert_type(params.clone(stop=["a"], logit_bias={"1": 2}), js.SamplingParams)
assert_type(config.eos_token_ids, tuple[int, ...])
assert_type(config.clone(pin=True), js.SamplerConfig)
assert_type(beam.clone(max_tokens=8).beam_width, int)
assert_type({params, params}, set[js.SamplingParams])

MISTAKES = [
    lambda: js.SamplingParams(temprature=1),  # type: ignore[call-arg]
    lambda: js.SamplingParams(temperature="hot"),  # type: ignore[arg-type]
    lambda: js.SamplingParams(top_k=0.5),  # type: ignore[arg-type]
    lambda: js.SamplingParams(stop=[1]),  # type: ignore[list-item]
    lambda: js.SamplingParams(stop_token_ids="END"),  # type: ignore[arg-type]
    lambda: params.clone(topk=1),  # type: ignore[call-arg]
    lambda: params.clone(seed="1"),  # type: ignore[arg-type]
    lambda: js.SamplerConfig(),  # type: ignore[call-arg]
    lambda: js.SamplerConfig(vocab_size=10, noise="gumbel"),  # type: ignore[arg-type]
    lambda: config.clone(pinned=True),  # type: ignore[call-arg]
    lambda: js.BeamSearchParams(beam_width=2),  # type: ignore[call-arg]
    lambda: js.RepetitionDetectionParams(count=2),  # type: ignore[call-arg]
    lambda: js.StructuredOutputsParams(regexp="a"),  # type: ignore[call-arg]
    lambda: js.WatermarkConfig(1, width=2),  # type: ignore[call-arg]
    lambda: watermark.clone(algorithm="x"),  # type: ignore[arg-type]
]
