"""Random requests, a toy model, and what the NumPy reference makes of each request alone."""

import contextlib
import dataclasses
import functools

import flax.struct
import jax
import numpy as np

import jaxsample as js
from jaxsample._params.admission import resolve
from jaxsample._sampler.packing import pack

VOCAB_SIZE, WIDTH, MAX_MODEL_LEN = 300, 304, 40


@flax.struct.dataclass
class Scale:
    factor: float

    def __call__(self, output, logits):
        return logits * self.factor


UNPINNED = js.SamplerConfig(
    vocab_size=VOCAB_SIZE,
    eos_token_ids=[2, 3],
    max_model_len=MAX_MODEL_LEN,
    max_logprobs=4,
    max_logprob_token_ids=4,
    max_list_ids=8,
    max_bad_word_tokens=8,
    thinking=js.ThinkingMarkers([4], [5], [6, 5]),
    watermark=js.WatermarkConfig(key=11, context_width=2),
)
CONFIG = UNPINNED.clone(pin={"all", "trace_replay"}, processors=[Scale(1.0)])

# A dozen ids are likely, so that stops, repeats and bad words happen. The padding must never be read.
_LIKELY = 12
_TABLE = np.random.default_rng(0).gumbel(size=(509, WIDTH)).round(1).astype(np.float32)
_TABLE[:, :_LIKELY] += 3
_TABLE[:, 2:4] -= 1.5
_TABLE[:, VOCAB_SIZE:] = np.nan
_MASKS = np.random.default_rng(1).integers(-(2**31), 2**31, (509, -(-VOCAB_SIZE // 32)), np.int32)
NO_MASK = np.full_like(_MASKS[0], -1)


def _context(ids):
    return (31 * ids[-1] + 7 * ids[0] + len(ids)) % len(_TABLE)


def model(ids):
    """The logits `[WIDTH]` after some ids."""
    return _TABLE[_context(ids)]


def repetition(largest, smallest, count):
    return js.RepetitionDetectionParams(max_pattern_size=largest, min_pattern_size=smallest, min_count=count)


def random_fields(rng, chance, other_ids=range(_LIKELY, VOCAB_SIZE)):
    """The fields of a request in which each feature is on with this chance."""

    def ids(count):
        pool = [*range(_LIKELY), *rng.choice(other_ids, 6).tolist()]
        return list(dict.fromkeys(rng.choice(pool, count).tolist()))

    def one_of(*values):
        return values[rng.integers(len(values))]

    features = [
        {"temperature": one_of(1, 1.0, np.float32(0.7), 1.6)},
        {"top_k": one_of(2, 20, 64, 65, 200)},
        {"top_p": one_of(0.5, 0.9, 0.999)},
        {"min_p": one_of(0.001, 0.2)},
        {"repetition_penalty": one_of(0.7, 1.5)},
        {"frequency_penalty": one_of(-2, 0.7)},
        {"presence_penalty": one_of(-1, 1.5)},
        {"logit_bias": {token: float(rng.normal() * 3) for token in ids(4)}},
        {"allowed_token_ids": [7, *ids(one_of(1, 7))]},
        {"bad_words_token_ids": [[8], ids(1) + ids(1), ids(1) + ids(1) + ids(1)]},
        {"stop_token_ids": [token for token in ids(2) if token != 7]},
        {"min_tokens": one_of(2, 5)},
        {"thinking_token_budget": one_of(0, 2)},
        {"logits_processors": [Scale(one_of(0.5, 2.0))]},
        {"logprobs": one_of(0, 4)} if rng.random() < 0.6 else {"logprob_token_ids": ids(4)},
        {
            "repetition_detection": repetition(one_of(1, 3), one_of(0, 1), one_of(2, 3)),
            "presence_penalty": -2,
        },
        {"ignore_eos": True},
        {"watermarking": None},
        {"sample_index": 3},
    ]
    fields = {"max_tokens": one_of(5, 12, None), "watermarking": False, "detokenize": False}
    fields["seed"] = one_of(None, int(rng.integers(2**63)))
    if rng.random() < 0.2 * (1 - chance):
        return fields | {"trace_decode_token_ids": ids(8), "logprobs": 2}
    for feature in features:
        fields |= feature if rng.random() < chance else {}
    return fields | ({"temperature": 0} if rng.random() < 0.2 * (1 - chance) else {})


@dataclasses.dataclass
class Request:
    """A request, and the tokens that it has been given so far."""

    params: js.SamplingParams
    prompt: list[int]
    key: np.ndarray | None = None
    has_grammar: bool = False
    output: list[int] = dataclasses.field(default_factory=list)

    @classmethod
    def random(cls, rng, chance=None):
        fields = random_fields(rng, rng.choice([0, 0.15, 0.4]) if chance is None else chance)
        prompt = rng.integers(_LIKELY, size=rng.choice([1, 4, MAX_MODEL_LEN - 8])).tolist()
        key = rng.integers(2**32, size=2, dtype=np.uint32)
        return cls(js.SamplingParams(**fields), prompt, key, has_grammar=rng.random() < 0.2)

    def logits(self, drafts=()):
        return model([*self.prompt, *self.output, *drafts])

    def mask(self, drafts=()):
        return _MASKS[_context([*self.prompt, *self.output, *drafts])] if self.has_grammar else NO_MASK

    @functools.cached_property
    def _batch(self):
        """That of `compile_params`, made on the host so that it adds nothing to a count of compilations."""
        batch = pack([resolve(self.params, UNPINNED)], UNPINNED, None)
        if batch._seeds is None or self.params.seed is not None:
            return batch
        return batch.replace(_seeds=batch._seeds._replace(words=self.key[None]))

    def expected(self, drafts=()):
        """The reference's next row, for this request alone and with no pin, after these further tokens."""
        histories = (history([ids]) for ids in (self.prompt, [*self.output, *drafts]))
        mask = self.mask(drafts)[None]
        result = js.reference.sample(self.logits(drafts)[None], self._batch, *histories, grammar_mask=mask)
        return row_of(result, 0)

    @functools.cached_property
    def _without_logprobs(self):
        return self.params.clone(logprobs=None, logprob_token_ids=None)

    def finish_reason(self, further=()):
        """The host's verdict on the output and some further tokens."""
        stream = js.RequestStream(self._without_logprobs, UNPINNED, self.prompt)
        stream.push([*self.output, *further])
        return stream.result().outputs[0].finish_reason


def history(rows, capacity=MAX_MODEL_LEN):
    ids = [[*row, *[-1] * (capacity - len(row))] for row in rows]
    return js.Tokens(np.int32(ids), np.int32([len(row) for row in rows]))


def row_of(tree, index):
    return jax.tree.map(lambda leaf: leaf[index], tree)


def assert_same_logprobs(actual, expected):
    """`actual` may have more columns, or be there when `expected` is None: those must be empty."""
    width = 0 if expected is None else expected.token_ids.shape[-1]
    assert (actual.token_ids[..., width:] == -1).all()
    if expected is not None:
        np.testing.assert_array_equal(actual.token_ids[..., :width], expected.token_ids)
        np.testing.assert_array_equal(actual.ranks[..., :width], expected.ranks)
        np.testing.assert_allclose(actual.values[..., :width], expected.values, rtol=1e-5, atol=1e-5)


@contextlib.contextmanager
def compilations():
    """Yields a list that gets the name of every program that XLA compiles."""
    names = []

    def listen(event, _seconds, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@contextlib.contextmanager
def unoptimized():
    """Compiles sooner, to slower machine code."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)
