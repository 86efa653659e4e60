"""A program written against release 0.1.0. It must keep giving the results that it gave there.

Never edit it to suit a change. client.json and pickles.json come from that release:
they are what `record` writes.
"""

import base64
import dataclasses
import functools
import json
import pickle
from pathlib import Path

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np

import jaxsample as js

VOCAB_SIZE = 512


def logits(*shape, salt=0):
    """Made by integer arithmetic, so that they are the same everywhere."""
    places = np.arange(np.prod(shape) * VOCAB_SIZE, dtype=np.uint64) + salt
    return np.float32(places * places * 2654435761 % 1009 / 128).reshape(*shape, VOCAB_SIZE)


def draw_under_vmap():
    keys = js.request_key(3, np.arange(6))
    draw = functools.partial(js.draw, temperature=0.8, top_p=0.9)
    own_rows, one_row = jax.vmap(draw)(keys, logits(6)), jax.vmap(draw, (0, None))(keys, logits(2))
    return [own_rows.tokens.tolist(), one_row.tokens.tolist()]


def draw_under_shard_map():
    def tokens(spec, vocab_axis):
        def draw(x):
            return js.draw(js.request_key(4, 0), x, min_p=0.1, vocab_axis=vocab_axis).tokens

        mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
        return jax.jit(jax.shard_map(draw, mesh=mesh, in_specs=spec, out_specs=jax.P("data")))(
            logits(4)
        ).tolist()

    return [tokens(jax.P("data"), None), tokens(jax.P("data", "model"), "model")]


def draw_under_export():
    draw = jax.jit(lambda key, x: js.draw(key, x, temperature=1.3).tokens)
    arguments = np.uint32([1, 2]), logits(4)
    exported = jax.export.export(draw, platforms=["cpu", "cuda", "tpu"])(*arguments)
    return jax.export.deserialize(exported.serialize()).call(*arguments).tolist()


def draw_without_jit():
    with jax.disable_jit():
        return js.draw(js.request_key(5, 0), logits(1), temperature=0.5).tokens.tolist()


def slots():
    config = js.SamplerConfig(
        vocab_size=VOCAB_SIZE, eos_token_ids=[2], max_model_len=32, pin={"penalties", "logprobs"}
    )
    state, step = js.init_state(config, 3, key=np.uint32([0, 9])), jax.jit(js.step, donate_argnums=0)
    state = js.admit(
        state, 2, js.SamplingParams(top_k=20, presence_penalty=1, logprobs=2, max_tokens=3), [7, 8]
    )
    state = js.admit(state, 0, js.SamplingParams(seed=1, repetition_penalty=1.5), [5], output_ids=[6])
    steps = []
    for salt in range(4):
        state, out = step(state, logits(3, salt=salt), np.int32([2, -1, 0]))
        arrays = (
            out.tokens,
            out.status,
            out.finished,
            out.logprobs.token_ids[:, :3],
            out.logprobs.ranks[:, :3],
        )
        steps.append([array.tolist() for array in arrays])
    return steps


@flax.struct.dataclass
class Bigrams:
    table: jax.Array
    sampler_config = js.SamplerConfig(vocab_size=VOCAB_SIZE, eos_token_ids=[2], max_model_len=32)
    tokenizer = None

    def init_cache(self, rows, length):
        return jnp.zeros((rows, 1))

    def __call__(self, cache, tokens, positions):
        return self.table[tokens], cache


def generate():
    params = [js.SamplingParams(n=2, top_p=0.8, max_tokens=5), js.SamplingParams(seed=3, max_tokens=4)]
    results = js.generate(
        Bigrams(jnp.asarray(logits(VOCAB_SIZE))), [[1, 4], [9]], params, key=np.uint32([4, 4])
    )
    return [[[output.token_ids, output.finish_reason] for output in result.outputs] for result in results]


PARTS = [draw_under_vmap, draw_under_shard_map, draw_under_export, draw_without_jit, slots, generate]


@flax.struct.dataclass
class Boost:
    token: int

    def __call__(self, output, logits):
        return logits.at[self.token].add(3.0)


@dataclasses.dataclass(frozen=True)
class Scale:
    factor: float

    def __call__(self, prompt, output, logits):
        return logits * self.factor


def ban_the_first(output, logits):
    logits[0] = -np.inf


def stored_objects():
    built_in = js.processors
    markers = js.ThinkingMarkers([10], [11], [12, 11])
    every_built_in = [
        built_in.AllowedIds(np.arange(400)),
        built_in.BadWords.of([[3], [6, 4]]),
        built_in.GrammarMask(np.full(16, -2, np.int32)),
        built_in.LogitBias(np.int32([5, 9]), np.float32([1.5, -2])),
        built_in.MinTokens(4, [2]),
        built_in.RepetitionPenalty(1.5),
        built_in.FrequencyPenalty(0.5),
        built_in.PresencePenalty(0.25),
        built_in.ThinkingBudget(8, markers),
        built_in.Temperature(0.5),
        built_in.MinP(0.01),
        built_in.TopK(40),
        built_in.TopP(0.9),
    ]
    chain = js.chain(Boost(7), Scale(2.0), built_in.TopK(5), js.on_host(ban_the_first))
    return {
        "fields": js.SamplingParams(
            seed=2**40,
            top_k=9,
            logit_bias={3: 1.0},
            stop=["END"],
            bad_words_token_ids=[[4, 5]],
            output_kind=js.RequestOutputKind.DELTA,
            structured_outputs=js.StructuredOutputsParams(json={"type": "integer"}),
            repetition_detection=js.RepetitionDetectionParams(max_pattern_size=2, min_count=3),
            extra_args={"mine": [1]},
        ),
        "built_in": js.SamplingParams(seed=1, logits_processors=every_built_in),
        "chain": js.SamplingParams(seed=2, logits_processors=[chain]),
        "beams": js.BeamSearchParams(beam_width=3, max_tokens=5),
        "config": js.SamplerConfig(
            vocab_size=VOCAB_SIZE,
            eos_token_ids=[2],
            pin={"penalties", "on_host"},
            processors=[every_built_in, chain],
            thinking=markers,
            watermark=js.WatermarkConfig(42, context_width=2),
        ),
    }


def tokens_of(objects):
    """What the stored requests draw under the stored config."""
    batch = js.compile_params([objects["built_in"], objects["chain"]] * 4, objects["config"])
    history = js.Tokens.from_lists([[6, row] for row in range(8)])
    return js.reference.sample(logits(8), batch, history, history).tokens.tolist()


def record():
    results = {part.__name__: part() for part in PARTS} | {"stored": tokens_of(stored_objects())}
    pickles = {name: base64.b64encode(pickle.dumps(x)).decode() for name, x in stored_objects().items()}
    for name, document in {"client.json": results, "pickles.json": pickles}.items():
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in document.items())
        Path(__file__).with_name(name).write_text(f"{{\n{lines}\n}}\n", "utf-8")
