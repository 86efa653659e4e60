"""A program written against release 0.3.0. It must keep giving the results that it gave there.

Never edit it to suit a change. client_0_3.json, pickles_0_3.json and stored_0_3.json come from that release:
they are what `record` writes.
"""

import base64
import json
import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxsample as js
from tests.released.client_0_2 import (
    TABLE,
    VOCAB_SIZE,
    Bigrams,
    described,
    new_pool,
    serve,
    tokenizer,
    tokens_of,
)


def look_up(table, carry, tokens, is_running):
    return carry, table[tokens]


def several_steps_and_a_move():
    pool, other = new_pool(), new_pool()
    pool.add("moved", js.SamplingParams(top_p=0.9, max_tokens=7, output_kind="DELTA"), prompt_ids=[1, 2])
    pool.fill()
    model = jax.tree_util.Partial(look_up, TABLE)
    pending, _ = pool.decode(model, (), np.int32([2, 0, 0]), num_steps=3)
    (result,) = pool.collect(pending)
    other.attach(pickle.loads(pickle.dumps(pool.detach("moved"))))
    return [described(result.outputs[0]), serve(other), other.metrics().finished["length", ""]]


def drafts_and_a_recovery():
    pool = new_pool()
    pool.add("only", js.SamplingParams(seed=7, max_tokens=5, output_kind="DELTA"), prompt_ids=[9])
    pool.fill()
    drafts = np.asarray(js.draft(pool.state, TABLE[[9, 0, 0]]))[:, None]
    (result,) = pool.collect(pool.step(np.stack([TABLE[[9, 0, 0]], TABLE[drafts[:, 0]]], 1), drafts=drafts))
    pool.step(TABLE[:3])
    pool.recover()
    return [int(drafts[0, 0]), described(result.outputs[0]), serve(pool)]


def episode():
    model = Bigrams(jnp.asarray(TABLE))
    requests = js.SamplingParams(n=2, seed=1, top_p=0.95, stop=":").children()
    batch = js.compile_params(requests, model.sampler_config, tokenizer=tokenizer())
    prompts = js.Tokens.from_padded(np.int32([[0, 5], [4, 9]]), np.int32([[0, 1], [1, 1]]))
    first = js.rollout(model, prompts, batch, max_tokens=4, cache_length=16)
    out = js.rollout(model, js.Tokens.from_lists([[7, 8], [6]]), batch, max_tokens=4, after=first)

    ids, is_drawn, stats = jax.tree.map(
        lambda leaf: leaf[:, 1:], (out.transcript.ids, out.generated, out.transcript_stats)
    )
    hidden = jax.nn.one_hot(out.transcript.ids[:, :-1], VOCAB_SIZE)
    scores = js.scores_from_hidden(hidden, model.table, jnp.where(is_drawn, ids, -1)[..., None], stats=stats)
    agrees = np.isclose(scores.logprobs[..., 0], stats.logprob, atol=1e-5)
    return [array.tolist() for array in (out.transcript.ids, out.generated, stats.num_kept, agrees)]


PARTS = [several_steps_and_a_move, drafts_and_a_recovery, episode]


def stored_params():
    """The requests that JSON can hold."""
    fields = {
        "order": {"filter_order": ["top_p", "top_k", "temperature"], "top_p": 0.5, "temperature": 3.0},
        "window": {"penalty_last_n": 3, "presence_penalty": 2.0},
        "text_bias": {"logit_bias_text": {"a": 6.0, "b": -np.inf}, "ban_eos": True},
        "top_a": {"top_a": 0.9},
        "named": {"logits_processors": [js.processors.TopA(0.5), js.processors.TopK(3)]},
    }
    return {name: js.SamplingParams(seed=3, **own) for name, own in fields.items()}


def stored_objects():
    config = js.SamplerConfig(
        vocab_size=VOCAB_SIZE,
        eos_token_ids=[VOCAB_SIZE - 1],
        max_model_len=32,
        pin={"all", "top_a", "structured_outputs"},
        processors=[stored_params()["named"].logits_processors],
        stats=True,
    )
    body = {"n_predict": 5, "seed": 1, "top_k": 9, "repeat_penalty": 1.5, "repeat_last_n": 4}
    return stored_params() | {"dialect": js.SamplingParams.from_request(body), "config": config}


def record():
    documents = {
        "client": {part.__name__: part() for part in PARTS} | {"stored": tokens_of(stored_objects())},
        "pickles": {name: base64.b64encode(pickle.dumps(x)).decode() for name, x in stored_objects().items()},
        "stored": {name: params.to_json() for name, params in stored_params().items()},
    }
    for name, document in documents.items():
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in document.items())
        Path(__file__).with_name(f"{name}_0_3.json").write_text(f"{{\n{lines}\n}}\n", "utf-8")
