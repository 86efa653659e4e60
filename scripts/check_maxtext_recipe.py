"""Runs the MaxText recipe on a real `MaxEngine`, with a tiny model of random weights. Needs `maxtext`.

From the repository's root: `python -m scripts.check_maxtext_recipe`.
"""

import collections
import functools
import os
import tempfile
from typing import Any

os.environ.setdefault("DECOUPLE_GCLOUD", "TRUE")  # MaxText's own switch for running without Google Cloud.

import jax
import numpy as np
from maxtext.configs import pyconfig
from maxtext.inference import inference_utils
from maxtext.inference.maxengine.maxengine import MaxEngine, engine_api
from maxtext.utils.globals import MAXTEXT_PKG_DIR

import jaxsample as js
from examples.recipes import maxtext_recipe as recipe

CONFIG = js.SamplerConfig(vocab_size=64, max_model_len=24, pin={"penalties", "logprobs"})
REQUESTS = {
    "greedy": (js.SamplingParams(temperature=0, max_tokens=6, detokenize=False), [5, 6, 7]),
    "seeded": (js.SamplingParams(seed=1, top_p=0.9, presence_penalty=2, max_tokens=9, detokenize=False), [8]),
    "two": (js.SamplingParams(seed=2, n=2, min_p=0.1, max_tokens=4, detokenize=False), [9, 3]),
}


def allow_running_without_jetstream() -> None:
    """Without JetStream, MaxText has a `ResultTokens` of its own, but its jits cannot return that."""
    if engine_api._IS_STUB:
        jax.tree_util.register_pytree_node(
            engine_api.ResultTokens,
            lambda result: ((result.data, result.log_prob), None),
            lambda _, leaves: engine_api.ResultTokens(data=leaves[0], log_prob=leaves[1]),
        )


def make_engine() -> MaxEngine:
    sizes = {"base_emb_dim": 32, "base_mlp_dim": 32, "head_dim": 16, "base_num_decoder_layers": 1}
    config = pyconfig.initialize(
        ["check", os.path.join(MAXTEXT_PKG_DIR, "configs", "base.yml")],
        **sizes,
        base_num_query_heads=2,
        base_num_kv_heads=2,
        vocab_size=64,
        max_prefill_predict_length=8,
        max_target_length=24,
        per_device_batch_size=2,
        attention="dot_product",
        dtype="float32",
        scan_layers=False,
        return_log_prob=True,
        enable_checkpointing=False,
        skip_jax_distributed_system=True,
        log_config=False,
        run_name="check",
        base_output_directory=tempfile.gettempdir(),
    )
    return MaxEngine(config)


def stock_greedy(engine: MaxEngine, weights: Any, prompt: list[int], count: int) -> tuple[list, list]:
    padded = np.pad(np.int32(prompt), (0, 8 - len(prompt)))
    prefix, result = engine.prefill(params=weights, padded_tokens=padded, true_length=len(prompt))
    pairs = [(int(result.data[0, 0]), float(result.log_prob[0, 0]))]
    state = engine.insert(prefix, engine.init_decode_state(), 0)
    for _ in range(count - 1):
        state, result = engine.generate(weights, state)
        pairs.append((int(result.data[0, 0]), float(result.log_prob[0, 0])))
    return [token for token, _ in pairs], [logprob for _, logprob in pairs]


def serve(server: recipe.PooledEngine, names: list[str]) -> tuple[dict, dict]:
    """The pool's outputs, and the tokens and logprobs that each slot's `ResultTokens` marked as valid."""
    for name in names:
        server.add(name, *REQUESTS[name])
    outputs, streamed, owners = {}, collections.defaultdict(list), {}

    def collect(pending: Any, result: Any, slots: list[int]) -> None:
        for slot, (token, is_valid, _), logprob in zip(
            slots, result.data.tolist(), result.log_prob, strict=True
        ):
            if is_valid:
                streamed[owners[slot]].append((token, float(logprob[0])))
        for sent in server.pool.collect(pending):
            outputs.update({(sent.request_id, output.index): output for output in sent.outputs})

    while server.pool.num_unfinished:
        for started in server.pool.fill():
            owners[started.slot] = started.request_id, started.index
            collect(*server.prefill(started), [started.slot])
        collect(*server.generate(), [0, 1])
    return outputs, streamed


def main() -> None:
    allow_running_without_jetstream()
    engine = make_engine()
    weights = engine.load_params(rng=jax.random.PRNGKey(0))
    tokens, logprobs = stock_greedy(engine, weights, [5, 6, 7], 6)
    server = recipe.PooledEngine(engine, weights, CONFIG)

    together, streamed = serve(server, list(REQUESTS))
    assert together["greedy", 0].token_ids == tokens
    np.testing.assert_allclose([logprob for _, logprob in streamed["greedy", 0]], logprobs, atol=1e-4)
    for name in REQUESTS:
        for key, alone in serve(server, [name])[0].items():
            assert alone.token_ids == together[key].token_ids == [token for token, _ in streamed[key]]
            assert len(alone.token_ids) == REQUESTS[name][0].max_tokens
    print("Four outputs on two slots get the tokens that they get alone; the greedy one gets MaxText's own.")

    for params, prompt in [(REQUESTS["two"][0], [1] * 9), (REQUESTS["greedy"][0].clone(max_tokens=17), [1])]:
        try:
            server.add("refused", params, prompt)
        except js.ParameterError as error:
            print("Refused:", error)
    assert server.pool.num_unfinished == 0

    server.weights = jax.tree.map(lambda leaf: leaf * np.nan, weights)
    failed, streamed = serve(server, ["seeded"])
    assert failed["seeded", 0].stop_reason == "INVALID_LOGITS" and not streamed
    print("With NaN weights, a request ends with an error, and no token is valid.")

    inference_utils.sampling = functools.partial(recipe.sampling, eos_token_id=2)
    engine = make_engine()
    weights = engine.load_params(rng=jax.random.PRNGKey(0))
    assert stock_greedy(engine, weights, [5, 6, 7], 6)[0] == tokens
    assert stock_greedy(engine, jax.tree.map(lambda leaf: leaf * np.nan, weights), [5, 6, 7], 2)[0] == [2, 2]
    print("With `sampling` replaced, the engine gives the same greedy tokens, and EOS for NaN weights.")


if __name__ == "__main__":
    main()
