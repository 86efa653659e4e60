"""A program written against release 0.2.0. It must keep giving the results that it gave there.

Never edit it to suit a change. client_0_2.json, pickles_0_2.json and stored_0_2.json come from that release:
they are what `record` writes.
"""

import base64
import functools
import json
import pickle
from pathlib import Path

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import tokenizers

import jaxsample as js

VOCAB_SIZE = 64
LETTERS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789:"
EOS = len(LETTERS)

# The logits after each token. They are made by integer arithmetic, so that they are the same everywhere.
_PLACES = np.arange(VOCAB_SIZE**2, dtype=np.uint64)
TABLE = np.float32(_PLACES * _PLACES * 2654435761 % 1009 / 128).reshape(VOCAB_SIZE, VOCAB_SIZE)
CONFIG = js.SamplerConfig(
    vocab_size=VOCAB_SIZE, eos_token_ids=[EOS], max_model_len=32, pin={"penalties", "logprobs"}
)


@functools.cache
def tokenizer():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(LETTERS)}, []))
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<end>"])
    return backend


def serve(pool, before_step=lambda step: None):
    """The documented loop, with a model that looks up the last token. Returns all that the pool sent."""
    last, sent, step = np.zeros(3, np.int32), [], 0
    while pool.num_unfinished:
        if (aborted := before_step(step)) is not None:
            sent.append(aborted)
        for started in pool.fill():
            last[started.slot] = started.token_ids[-1]
        pending = pool.step(TABLE[last])
        sent += pool.collect(pending)
        last, step = np.array(pending.tokens), step + 1
    return [[result.request_id, result.finished, *map(described, result.outputs)] for result in sent]


def described(output):
    ranks = [sorted([token, x.rank] for token, x in position.items()) for position in output.logprobs or ()]
    return [output.index, output.text, output.token_ids, output.finish_reason, output.stop_reason, ranks]


def new_pool():
    return js.RequestPool(CONFIG, num_slots=3, tokenizer=tokenizer(), key=jax.random.key(5))


def pool_with_a_queue():
    pool = new_pool()
    body = {"model": "m", "messages": [], "max_completion_tokens": 3, "logprobs": True, "top_logprobs": 2}
    requests = {
        "several": js.SamplingParams(n=3, top_p=0.9, max_tokens=4, output_kind="FINAL_ONLY"),
        "chat": js.SamplingParams.from_request(body, generation_config={"temperature": 0.6, "top_k": 20}),
        "stopped": js.SamplingParams(seed=4, stop=[":b"], max_tokens=12, output_kind="DELTA"),
        "greedy": js.SamplingParams(temperature=0, repetition_penalty=1.5, max_tokens=5, stream_interval=2),
        "choice": js.SamplingParams(seed=2, structured_outputs={"choice": ["yes", "no"]}),
    }
    for place, (name, params) in enumerate(requests.items()):
        pool.add(name, params, prompt_ids=[1, 2 + place])
    return serve(pool)


def pool_with_interruptions():
    pool = new_pool()
    params = js.SamplingParams(presence_penalty=1, min_p=0.05, max_tokens=6, output_kind="FINAL_ONLY")
    pool.add("preempted", params, prompt_ids=[7])
    pool.add("aborted", params.clone(seed=1), prompt_ids=[8])
    pool.add("resumed", params.clone(seed=1), prompt_ids=[8], output_ids=[3, 4])

    def before_step(step):
        if step == 2:
            pool.preempt(pool.slot_of("preempted"))
        return pool.abort("aborted") if step == 3 else None

    return serve(pool, before_step)


def pool_with_overlapping_steps():
    pool = new_pool()
    pool.add("only", js.SamplingParams(seed=9, top_k=5, max_tokens=2, output_kind="DELTA"), prompt_ids=[7])
    pool.fill()
    steps = [pool.step(TABLE[start : start + 3]) for start in range(3)]
    return [[described(result.outputs[0]) for result in pool.collect(pending)] for pending in steps]


@flax.struct.dataclass
class Bigrams:
    table: jax.Array
    sampler_config = js.SamplerConfig(vocab_size=VOCAB_SIZE, eos_token_ids=[EOS], stats=True, max_kept=4)
    tokenizer = None

    def init_cache(self, rows, length):
        return ()

    def __call__(self, cache, tokens, positions):
        return self.table[tokens], cache


def rollout():
    model = Bigrams(jnp.asarray(TABLE))
    requests = [
        *js.SamplingParams(n=2, top_k=4, top_p=0.7, max_tokens=None).children(),
        js.SamplingParams(seed=1, top_k=3, temperature=0.7, max_tokens=3),
        js.SamplingParams(temperature=0, max_tokens=9, stop_token_ids=[int(TABLE[9].argmax())]),
        None,
    ]
    batch = js.compile_params(requests, model.sampler_config, key=jax.random.key(6))
    out = js.rollout(model, js.Tokens.from_lists([[5, 9], [5, 9], [4], [9], [1]]), batch, max_tokens=5)

    before = jnp.concatenate([jnp.int32([[9], [9], [4], [9], [1]]), out.output.ids[:, :-1]], axis=1)
    scores = js.log_prob(model.table[before], out.output.ids, batch.temperature[:, None], out.stats.kept_ids)
    agrees = np.isclose(scores, out.stats.logprob, atol=1e-5)
    arrays = out.output.ids, out.status, out.truncated, out.stats.num_kept, out.stats.kept_ids, agrees
    return [array.tolist() for array in arrays]


PARTS = [pool_with_a_queue, pool_with_interruptions, pool_with_overlapping_steps, rollout]


@flax.struct.dataclass
class Fading(js.StatefulProcessor):
    """Favours one token, and half as much at each step."""

    token: int

    def init(self, prompt):
        return jnp.float32(4)

    def apply(self, amount, key, prompt, output, logits):
        return logits.at[self.token].add(amount), amount / 2


def ban(token, output, logits):
    return logits.at[token].set(-jnp.inf)


def ban_the_last(output, logits):
    logits[output[-1:]] = -np.inf


def stored_params():
    """The requests that JSON can hold."""
    methods = {
        "no_repeat_ngram": {"no_repeat_ngram_size": 2},
        "dry": {
            "dry_multiplier": 3.0,
            "dry_base": 1.5,
            "dry_allowed_length": 1,
            "dry_penalty_last_n": 16,
            "dry_sequence_breakers": [":"],
            "dry_sequence_breaker_ids": [[40], [41, 42]],
        },
        "top_n_sigma": {"top_n_sigma": 0.25},
        "dynatemp": {"temperature": 0.8, "dynatemp_range": 0.75, "dynatemp_exponent": 8.0},
        "typical": {"typical_p": 0.25},
        "epsilon": {"epsilon_cutoff": 0.08},
        "eta": {"eta_cutoff": 0.75},
        "xtc": {"xtc_probability": 0.75, "xtc_threshold": 0.05},
        "mirostat": {"mirostat": 2, "mirostat_tau": 1.75, "mirostat_eta": 0.25},
    }
    return {name: js.SamplingParams(seed=3, **fields) for name, fields in methods.items()} | {
        "marked": js.SamplingParams(seed=-(2**62), watermarking=True, top_k=40, sample_index=2),
        "unmarked": js.SamplingParams(seed=5, watermarking=False, logit_bias={3: -np.inf, 4: 1.5}),
    }


def stored_objects():
    built_in = js.processors
    methods = [
        built_in.NoRepeatNGram(3),
        built_in.DRY.of(0.8, 2.0, 1, 8, breakers=[[40], [41, 42]]),
        built_in.TopNSigma(2.0),
        built_in.DynamicTemperature(1.0, 0.5, 2.0),
        built_in.Typical(0.95),
        built_in.Epsilon(0.001),
        built_in.Eta(0.002),
        built_in.XTC(0.5, 0.1),
        built_in.Mirostat(4.0, 0.2),
    ]
    inner = js.chain(functools.partial(ban, 7), built_in.TopK(30))
    chain = js.chain(Fading(9), inner, built_in.Typical(0.9), js.on_host(ban_the_last))
    watermark = js.WatermarkConfig(
        2**63 + 1,
        algorithm="dual_key_gumbel",
        alpha=0.25,
        context_width=1,
        deduplicate_contexts="none",
        deduplicate_contexts_max_history=None,
    )
    return stored_params() | {
        "built_in": js.SamplingParams(seed=1, logits_processors=methods),
        "chain": js.SamplingParams(seed=2, logits_processors=[chain]),
        "config": js.SamplerConfig(
            vocab_size=VOCAB_SIZE,
            max_model_len=32,
            pin={"all", "on_host", *stored_params()} - {"marked", "unmarked"},
            processors=[methods, chain],
            watermark=watermark,
            stats=True,
            max_kept=VOCAB_SIZE,
            max_grammar_work=20_000,
            implementation="xla",
        ),
    }


def tokens_of(objects):
    """For each stored request under the stored config: each token, how many were kept, and their entropy."""
    drawn = {name: [] for name in objects if name != "config"}
    batch = js.compile_params([objects[name] for name in drawn], objects["config"], tokenizer=tokenizer())
    # Token 6 has been followed by its likeliest successors, so that there are repeats to avoid.
    history = [token for best in np.argsort(-TABLE[6], kind="stable")[:4] for token in (6, int(best))]
    prompt, logits, state = js.Tokens.from_lists([[*history, 6]] * len(drawn)), TABLE[[6] * len(drawn)], None
    for _ in range(3):
        output = js.Tokens.from_lists([[step[0] for step in steps] for steps in drawn.values()], capacity=4)
        result = js.reference.sample(logits, batch, prompt, output, processor_state=state)
        state, stats = result.processor_state, result.stats
        for row, steps in enumerate(drawn.values()):
            entropy = round(float(stats.entropy[row]), 2)
            steps.append([int(result.tokens[row]), int(stats.num_kept[row]), entropy])
    return drawn


def record():
    documents = {
        "client": {part.__name__: part() for part in PARTS} | {"stored": tokens_of(stored_objects())},
        "pickles": {name: base64.b64encode(pickle.dumps(x)).decode() for name, x in stored_objects().items()},
        "stored": {name: params.to_json() for name, params in stored_params().items()},
    }
    for name, document in documents.items():
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in document.items())
        Path(__file__).with_name(f"{name}_0_2.json").write_text(f"{{\n{lines}\n}}\n", "utf-8")
