"""Random requests. Their fields come in groups, which a request takes alone or mixed."""

import flax.struct
import numpy as np

import jaxsample as js
from jaxsample.reference._filters import FIELDS
from tests.methods.mixed import PROCESSORS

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


OWN_PROCESSORS = [Boost(0.0), reverse, js.processors.TopK(0)]  # What a pin needs, with "on_host".


def one_of(rng, *values):
    return values[rng.integers(len(values))]


def usual_fields(rng, config, common_ids, most=False):
    """A value for each of vLLM's fields. With `most`, lists are at their longest and nothing is off."""
    last = config.vocab_size - 1

    def ids(longest):
        size = longest if most else rng.integers(1, longest + 1)
        return np.where(rng.random(size) < 0.8, rng.choice(common_ids, size), rng.integers(last, size=size))

    own = [Boost(rng.normal() * 5), reverse, js.processors.TopK(int(rng.integers(9)))]
    own += [] if config.vocab_axis else [js.on_host(ban_the_last)]
    counts = [0, 1, 5, 70, -1] if config.max_logprobs == -1 else range(config.max_logprobs + 1)
    return {
        "temperature": rng.choice([0.01, 0.7, 2] if most else [0, 0, 0.01, 0.7, 2]),
        "top_k": rng.choice([1, 5, 64, 65, last // 3, last]),
        "top_p": rng.choice([0.5, 0.9, 0.999]),
        "min_p": rng.choice([0.001, 0.2]),
        "seed": rng.choice([7, -2, 2**32 - 1, 2**63 - 1]),
        "sample_index": rng.integers(3),
        "allowed_token_ids": [*ids(7), last],
        "logit_bias": {token: rng.choice([*rng.normal(size=3) * 5, -1e4, -np.inf]) for token in ids(5)},
        "min_tokens": rng.choice([3, 10, 280]),
        "stop_token_ids": ids(3),
        "repetition_penalty": rng.uniform(0.5, 2),
        "frequency_penalty": rng.uniform(one_of(rng, -2, -0.2), 2),
        "presence_penalty": rng.uniform(-2, 2),
        "bad_words_token_ids": [ids(size) for size in (2, 3, 2)],
        "thinking_token_budget": rng.choice([0, 3, 12, 300]),
        "structured_outputs": {"regex": "a+"},
        "logits_processors": [own[index] for index in rng.permutation(len(own))[: len(ids(4))]],
        "logprobs": counts[-1] if most else rng.choice(counts),
        "logprob_token_ids": ids(4),
        "trace_decode_token_ids": ids(8),
        "watermarking": None if most else False,
    }


USUAL = frozenset(usual_fields(np.random.default_rng(0), js.SamplerConfig(vocab_size=9), [0]))
DRAW = frozenset({"temperature", "top_k", "top_p", "min_p", "seed", "sample_index", "watermarking"})
RARE = {"allowed_token_ids", "structured_outputs", "trace_decode_token_ids", "logprob_token_ids"}


def some_of(rng, names):
    density = rng.choice([0.1, 0.5, 0.8])
    return {name for name in sorted(names) if rng.random() < density / (4 if name in RARE else 1)}


_METHODS = {
    "temperature": [0.3, 0.7, 1.5, 2],
    "min_p": [1e-4, 0.05],
    "top_k": [1, 5, 50, 64, 65, 200],
    "top_p": [0.5, 0.95],
    "top_n_sigma": [0.5, 1, 2.5],
    "dynatemp_range": [0.3, 1, 100],
    "dynatemp_exponent": [0, 0.5, 2],
    "typical_p": [0.1, 0.5, 0.95],
    "epsilon_cutoff": [1e-4, 0.01, 0.9],
    "eta_cutoff": [1e-3, 0.2],
    "top_a": [0.05, 1],
    "xtc_probability": [0.5, 1],
    "xtc_threshold": [0, 0.005, 0.6],
    "mirostat": [2],
    "mirostat_tau": [0, 2, 8],
    "mirostat_eta": [0, 1],
}


def method_fields(rng):
    """The filters in any order, dynamic temperature and mirostat."""
    fields = {name: one_of(rng, *values) for name, values in _METHODS.items() if rng.random() < 0.35}
    if rng.random() < 0.6:
        fields["filter_order"] = rng.permutation(list(FIELDS))[: rng.integers(len(FIELDS) + 1)].tolist()
    return fields | ({"temperature": 0} if rng.random() < 0.1 else {})


def list_fields(rng):
    """The same methods as processors, in any order, and some of them twice."""
    return {"logits_processors": [one_of(rng, *PROCESSORS) for _ in range(rng.integers(5))], "top_p": 0.9}


def repeat_fields(rng, ids):
    """N-gram bans and DRY, for a history that is made of these four ids."""
    a, b, c, d = ids
    choices = {
        "temperature": [0, 0.7],
        "top_k": [0, 3],
        "repetition_penalty": [1, 1.2],
        "no_repeat_ngram_size": [0, 0, 0, 0, 1, 2, 5, 20, 2**40],
        "dry_multiplier": [0, 0.01, 0.8, 1e6],
        "dry_base": [1, 1.05, 1.75, 1e6],
        "dry_allowed_length": [0, 1, 2, 2, 9, 2**40],
        "dry_penalty_last_n": [-1, -1, -1, 0, 1, 7, 30, 2**40],
        "dry_sequence_breaker_ids": [[], [], [[d]], [[b, a, a], [d, a], [c]], [[a, b, a, b]]],
    }
    return {name: one_of(rng, *values) for name, values in choices.items()}


def fibonacci_word(length):
    """It has many overlapping repeats and no long loop, which is the hardest case for the search."""
    word, shorter = [0, 1], [0]
    while len(word) < length:
        word, shorter = word + shorter, word
    return word[:length]


def looping_history(rng, ids):
    length = rng.integers(1, 100)
    places = one_of(
        rng,
        rng.integers(rng.integers(1, 5), size=length),
        np.resize(rng.integers(3, size=rng.integers(1, 9)), length),
        np.array(fibonacci_word(length)[:: rng.choice([1, -1])]),
    )
    return np.take(ids, np.where(rng.random(length) < rng.choice([0, 0.03]), 3, places))


def request_of(fields):
    """Drops the fields that the others rule out."""
    dropped = {"logprobs"} if "logprob_token_ids" in fields else set()
    if fields.get("temperature") == 0:
        dropped |= {"dynatemp_range"}
    if "trace_decode_token_ids" in fields:
        dropped |= {"bad_words_token_ids", "thinking_token_budget", "structured_outputs"}
    return js.SamplingParams(
        max_tokens=None, **{name: fields[name] for name in fields if name not in dropped}
    )
