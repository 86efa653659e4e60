"""The host's time for one step of a `RequestPool`, at 256 rows of DELTA output: `python -m benchmarks.host`.

The device's work is never timed. Each step of the pool is paired with its floor, on the same tokens.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable

import jax
import llguidance
import llguidance.numpy
import numpy as np
from tokenizers.decoders import DecodeStream

import jaxsample as js

ROWS = 256
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Write a few lines about the harbour:"
PROSE = "The boats came in before dawn, and by noon the quay smelled of salt, diesel and fresh bread. "
ITEM = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "berth": {"type": "integer"}, "moored": {"type": "boolean"}},
    "required": ["name", "berth", "moored"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": ITEM}
TARGETS = {"plain text": 6, "logprobs=5": 12, "JSON grammars": 1.5}


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


class Run:
    """A full pool, whose logits make each row write its own text."""

    def __init__(self, tokenizer: js.Tokenizer, texts: list[str], steps: int, **fields: object) -> None:
        self.backend, prompt = tokenizer.backend, tokenizer.encode(PROMPT)
        self.tokens = np.array([tokenizer.encode(text)[:steps] for text in texts]).T
        self.config = js.SamplerConfig(
            vocab_size=tokenizer.vocab_size,
            eos_token_ids=tokenizer.eos_token_ids,
            max_model_len=len(prompt) + steps + 1,
            pin={"logprobs"},
        )
        self.pool = js.RequestPool(self.config, ROWS, tokenizer=tokenizer, step=self._step_and_wait)
        params = js.SamplingParams(temperature=0, max_tokens=None, output_kind="DELTA", **fields)
        for row in range(ROWS):
            self.pool.add(str(row), params, prompt)
        self.pool.fill()
        self.decoders = [DecodeStream(prompt, skip_special_tokens=True) for _ in range(ROWS)]
        self.device_seconds = 0.0

    def _step_and_wait(self, state: js.State, tokens: np.ndarray, **arrays: object) -> object:
        start = time.perf_counter()
        returned = jax.block_until_ready(_step_towards(state, tokens, **arrays))
        self.device_seconds = time.perf_counter() - start
        return returned

    def step(self, position: int) -> tuple[float, float, float]:
        """The seconds of `step` outside the device, of `collect`, and of a bare `DecodeStream.step` a row."""
        start = time.perf_counter()
        pending = self.pool.step(self.tokens[position])
        stepped = time.perf_counter()
        results = self.pool.collect(pending)
        collected = time.perf_counter()
        tokens = self.tokens[position].tolist()
        assert [result.outputs[0].token_ids for result in results] == [[token] for token in tokens]
        pairs, backend = list(zip(self.decoders, tokens, strict=True)), self.backend
        floor = seconds(lambda: [decoder.step(backend, token) for decoder, token in pairs])
        return stepped - start - self.device_seconds, collected - stepped, floor


@jax.jit(donate_argnums=0)
def _step_towards(state: js.State, tokens: jax.Array, **arrays: jax.Array) -> tuple[js.State, js.Result]:
    ids = jax.numpy.arange(state.batch.config.vocab_size)
    return js.step(state, (ids == tokens[:, None]) - ids / len(ids), **arrays)


def collect_ratio(tokenizer: js.Tokenizer, steps: int, **fields: object) -> float:
    """`collect`, as a multiple of 256 bare `DecodeStream.step` calls."""
    run = Run(tokenizer, [(PROSE * steps)[row % len(PROSE) :] for row in range(ROWS)], steps, **fields)
    return statistics.median(collect / floor for _, collect, floor in map(run.step, range(steps)))


def grammar_ratio(tokenizer: js.Tokenizer, steps: int) -> float:
    """What grammars add to `step` and `collect`, as a multiple of llguidance's own masks and advances."""
    boats = [{"name": f"Boat {n} of the bay", "berth": n, "moored": n % 3 == 0} for n in range(ROWS + steps)]
    texts = [json.dumps(boats[row : row + steps]) for row in range(ROWS)]
    plain, held = (
        Run(tokenizer, texts, steps),
        Run(tokenizer, texts, steps, structured_outputs={"json": SCHEMA}),
    )
    vocabulary = llguidance.LLTokenizer(tokenizer.backend.to_str(), eos_token=tokenizer.eos_token_ids[0])
    first = llguidance.LLMatcher(vocabulary, llguidance.LLMatcher.grammar_from_json_schema(SCHEMA))
    matchers, executor = [(first.deep_copy(), row) for row in range(ROWS)], llguidance.LLExecutor()
    masks = llguidance.numpy.allocate_token_bitmask(ROWS, vocabulary.vocab_size)

    def ratio(position: int) -> float:
        tokens = held.tokens[position].tolist()
        own = seconds(lambda: llguidance.numpy.fill_next_token_bitmask_par(executor, matchers, masks))
        own += seconds(lambda: [matcher.consume_token(tokens[row]) for matcher, row in matchers])
        return (sum(held.step(position)[:2]) - sum(plain.step(position)[:2])) / own

    median = statistics.median(map(ratio, range(steps)))
    assert not any(matcher.is_error() for matcher, _ in matchers)
    return median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100, help="each figure is the median over this many")
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error(f"--steps={steps} must be at least 1.")
    tokenizer = js.load_tokenizer(TOKENIZER)
    bare = f"{ROWS} bare DecodeStream.step calls"
    for name, ratio, floor in [
        ("plain text", collect_ratio(tokenizer, steps), bare),
        ("logprobs=5", collect_ratio(tokenizer, steps, logprobs=5), bare),
        ("JSON grammars", grammar_ratio(tokenizer, steps), "llguidance's own time"),
    ]:
        verdict = "met" if ratio <= TARGETS[name] else "MISSED"
        print(f"{name:14} {ratio:5.2f} times {floor:34} target {TARGETS[name]}: {verdict}")


if __name__ == "__main__":
    main()
