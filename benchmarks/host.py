"""The host's time for one step of a `RequestPool`, at 256 rows of DELTA output: `python -m benchmarks.host`.

The device's work is never timed. Each step of the pool is paired with its floor, on the same tokens.
`--part worst` runs only the search for the slowest step that one request can cause.
"""

import argparse
import itertools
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
from benchmarks.costly_requests import REQUESTS, Costly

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
TARGETS = {"plain text": 6, "any ids": 6, "logprobs=5": 12, "JSON grammars": 1.5, "decode": 0.5}
DECODE_STEPS = 8
WORST_STEP_SECONDS = 0.05  # The most that one request should add to a step.


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


class Run:
    """A full pool, whose logits make each row write its own text, which may be given as ids."""

    def __init__(
        self, tokenizer: js.Tokenizer, texts: list[str] | np.ndarray, steps: int, **fields: object
    ) -> None:
        self.backend, prompt = tokenizer.backend, tokenizer.encode(PROMPT)
        rows = texts if isinstance(texts, np.ndarray) else map(tokenizer.encode, texts)
        self.tokens = np.array([ids[:steps] for ids in rows]).T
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
        self.device_seconds, self.clock = 0.0, time.perf_counter

    def _step_and_wait(self, state: js.State, tokens: np.ndarray, **arrays: object) -> object:
        start = self.clock()
        returned = jax.block_until_ready(_step_towards(state, tokens, **arrays))
        self.device_seconds = self.clock() - start
        return returned

    def step(self, position: int) -> tuple[float, float, float]:
        """The seconds of `step` outside the device, of `collect`, and of a bare `DecodeStream.step` a row."""
        start = self.clock()
        pending = self.pool.step(self.tokens[position])
        stepped = self.clock()
        results = self.pool.collect(pending)
        collected = self.clock()
        tokens = self.tokens[position].tolist()
        assert [result.outputs[0].token_ids for result in results] == [[token] for token in tokens]
        pairs, backend = list(zip(self.decoders, tokens, strict=True)), self.backend
        floor = seconds(lambda: [decoder.step(backend, token) for decoder, token in pairs])
        return stepped - start - self.device_seconds, collected - stepped, floor


@jax.jit(donate_argnums=0)
def _step_towards(state: js.State, tokens: jax.Array, **arrays: jax.Array) -> tuple[js.State, js.Result]:
    return js.step(state, _logits_towards(tokens, state.batch.config.vocab_size), **arrays)


def _logits_towards(tokens: jax.Array, vocab_size: int) -> jax.Array:
    ids = jax.numpy.arange(vocab_size)
    return (ids == tokens[:, None]) - ids / vocab_size


def prose(steps: int) -> list[str]:
    return [(PROSE * steps)[row % len(PROSE) :] for row in range(ROWS)]


def any_ids(tokenizer: js.Tokenizer, steps: int) -> np.ndarray:
    """Ids from the whole vocabulary, even parts of characters, but none that ends a row."""
    ids = np.setdiff1d(np.arange(tokenizer.vocab_size), tokenizer.eos_token_ids)
    return np.random.default_rng(0).choice(ids, (ROWS, steps))


def collect_ratio(
    tokenizer: js.Tokenizer, texts: list[str] | np.ndarray, steps: int, **fields: object
) -> float:
    """`collect`, as a multiple of 256 bare `DecodeStream.step` calls."""
    run = Run(tokenizer, texts, steps, **fields)
    return statistics.median(collect / floor for _, collect, floor in map(run.step, range(steps)))


def decode_ratio(tokenizer: js.Tokenizer, steps: int) -> float:
    """The host's time for each token with `decode` and `collect`, over that with `step` and `collect`.

    It is the processor time of the calling thread. For `decode`, that includes the program's dispatch.
    """
    calls = 1 + -(-steps // DECODE_STEPS)
    single, looping = (Run(tokenizer, prose(calls * DECODE_STEPS), calls * DECODE_STEPS) for _ in range(2))
    single.clock = time.thread_time
    script, latest = jax.numpy.asarray(looping.tokens), np.zeros(ROWS, np.int32)

    def forward(position: jax.Array, *_: jax.Array) -> tuple[jax.Array, jax.Array]:
        return position + 1, _logits_towards(script[position], tokenizer.vocab_size)

    def ratio(call: int) -> float:
        first = call * DECODE_STEPS
        start = time.thread_time()
        pending, _ = looping.pool.decode(forward, np.int32(first), latest, DECODE_STEPS)
        results = looping.pool.collect(pending)
        own = time.thread_time() - start
        expected = looping.tokens[first : first + DECODE_STEPS].T.tolist()
        assert [result.outputs[0].token_ids for result in results] == expected
        return own / sum(sum(single.step(first + i)[:2]) for i in range(DECODE_STEPS))

    ratio(0)  # This call compiles.
    return statistics.median(map(ratio, range(1, calls)))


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


def report_usual_steps(tokenizer: js.Tokenizer, steps: int) -> None:
    bare = f"{ROWS} bare DecodeStream.step calls"
    for name, ratio, floor in [
        ("plain text", collect_ratio(tokenizer, prose(steps), steps), bare),
        ("any ids", collect_ratio(tokenizer, any_ids(tokenizer, steps), steps), bare),
        ("logprobs=5", collect_ratio(tokenizer, prose(steps), steps, logprobs=5), bare),
        ("decode", decode_ratio(tokenizer, steps), "the time of step, for each token"),
        ("JSON grammars", grammar_ratio(tokenizer, steps), "llguidance's own time"),
    ]:
        verdict = "met" if ratio <= TARGETS[name] else "MISSED"
        print(f"{name:14} {ratio:5.2f} times {floor:34} target {TARGETS[name]}: {verdict}")


def step_seconds(tokenizer: js.Tokenizer, costly: Costly, clock: Callable[[], float]) -> list[float]:
    """The host's time in each step of a full batch, in which all other rows write plain text.

    The request gets the rows and drafts that a pool would give it.
    """
    config = js.SamplerConfig(vocab_size=tokenizer.vocab_size, eos_token_ids=tokenizer.eos_token_ids)
    prompt, prose = tokenizer.encode(PROMPT), tokenizer.encode(PROSE)
    params = js.SamplingParams(max_tokens=None, output_kind="DELTA")
    own = params.clone(n=costly.n, structured_outputs=costly.constraint, **costly.fields)
    stream = js.RequestStream(own, config, prompt, tokenizer)
    masks = stream.max_masks_per_step or costly.n
    running = range(min(costly.n, masks))
    num_drafts = min(costly.drafts, masks // len(running) - 1)
    others = [js.RequestStream(params, config, prompt, tokenizer) for _ in range(ROWS - len(running))]
    rows = [*((stream, index) for index in running), *others]

    pieces = [tokenizer.encode(piece) for piece in costly.pieces]
    starts = [index % len(pieces) if costly.differs else 0 for index in running]
    texts = [[*itertools.chain(*pieces[i:], *pieces[:i]), config.eos_token_ids[0]] for i in starts]
    columns = np.arange(1 + (own.logprobs or 0), dtype=np.int32)
    times = []
    for position, tokens in enumerate(zip(*texts, strict=True)):
        # The drafts are as wrong as can be: only one of their tokens is kept in each step.
        drafts = [text[position : position + num_drafts] for text in texts] + [[]] * len(others)
        scores = [js.Logprobs(token + columns, -columns.astype(np.float32), 1 + columns) for token in tokens]
        start = clock()
        js.grammar_mask(rows, config, drafts if num_drafts else None)
        for index, token in enumerate(tokens):
            stream.push(token, scores[index] if own.logprobs else None, index=index)
        for other in others:
            other.push(prose[position % len(prose)])
        times.append(clock() - start)
        if all(map(stream.is_finished, running)):
            break
    return times


def report_worst_step(tokenizer: js.Tokenizer, clock: Callable[[], float]) -> None:
    """Prints what each costly request adds to its slowest step, and the worst over a normal step."""
    normal = statistics.median(step_seconds(tokenizer, Costly(None, [PROSE] * 3), clock))
    print(
        f"A normal step takes {1000 * normal:.1f} ms. The target is {1000 * WORST_STEP_SECONDS:.0f} ms more."
    )
    for label, requests in REQUESTS.items():
        added = {
            name: max(step_seconds(tokenizer, costly, clock)) - normal for name, costly in requests.items()
        }
        name = max(added, key=added.__getitem__)
        verdict = "met" if added[name] <= WORST_STEP_SECONDS else "MISSED"
        print(f"worst step, {label:15} {1 + added[name] / normal:6.1f} times a normal one, {name}: {verdict}")
        for name, more in added.items():
            print(f"    {name:32} {1000 * more:6.1f} ms more")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100, help="each figure is the median over this many")
    parser.add_argument("--part", choices=["usual", "worst"], help="run only this part")
    parser.add_argument("--tokenizer", default=TOKENIZER, help="the name or folder of another tokenizer")
    parser.add_argument("--cpu-time", action="store_true", help="time the worst step so, on a busy machine")
    arguments = parser.parse_args()
    steps = arguments.steps
    if steps < 1:
        parser.error(f"--steps={steps} must be at least 1.")
    tokenizer = js.load_tokenizer(arguments.tokenizer)
    if arguments.part != "worst":
        report_usual_steps(tokenizer, steps)
    if arguments.part != "usual":
        report_worst_step(tokenizer, time.process_time if arguments.cpu_time else time.perf_counter)


if __name__ == "__main__":
    main()
