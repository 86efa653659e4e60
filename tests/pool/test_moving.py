import dataclasses
import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxsample as js
from tests.pool import engine
from tests.pool.test_pool import CONFIG, GREEDY, MODEL, PROMPT, ZEROS, new_pool, refused, run, scores, texts

UNSEEDED = js.SamplingParams(n=3, temperature=2, max_tokens=7, logprobs=1, stop=["hhh", "ab"])


def sent(moved):
    return pickle.loads(pickle.dumps(moved))


@pytest.mark.parametrize("kind", ["DELTA", "CUMULATIVE", "FINAL_ONLY"])
@pytest.mark.parametrize(
    "fields",
    [{}, {"stream_interval": 3}, {"structured_outputs": {"regex": "é[c-h]{2,4}"}, "stop": None}],
    ids=["stops", "interval", "grammar"],
)
def test_a_request_that_moves_after_every_step_sends_the_same_pieces(kind, fields):
    params, pool = UNSEEDED.clone(output_kind=kind, **fields), new_pool()
    pool.add("a", params, PROMPT)
    expected, pool, pieces = run(pool)["a"], new_pool(), []
    pool.add("a", params, PROMPT)
    while pool.num_unfinished:
        pieces += run(pool, max_steps=1).get("a", [])
        lost = pool.step(ZEROS)
        moved = pool.detach("a")
        assert pool.collect(lost) == [] and not pool.num_unfinished and not pool.active.any()
        if moved:
            pool = new_pool(key=None)
            pool.attach(sent(moved))
    assert pieces == expected and len({tuple(piece.token_ids) for piece in pieces}) > 1


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_prompt_scores_go_on_from_where_they_were(max_tokens):
    first, second = new_pool(), new_pool()
    first.add("a", GREEDY.clone(prompt_logprobs=0, max_tokens=max_tokens), PROMPT, prompt="abc")
    first.fill()
    first.push_prompt_scores("a", scores(0, 1))
    second.attach(sent(first.detach("a")))
    assert [started.score_from for started in second.fill()] == [1]
    result = second.push_prompt_scores("a", scores(1, 2)) or second.collect(second.step(ZEROS))[0]
    assert result.prompt == "abc"
    assert [position and list(position) for position in result.prompt_logprobs] == [None, [98], [99]]
    if max_tokens:  # They are sent only once.
        first.attach(sent(second.detach("a")))
        assert [started.score_from for started in first.fill()] == [None]
        assert first.collect(first.step(ZEROS))[0].prompt_logprobs is None


def test_a_resumed_request_still_sends_only_its_new_tokens():
    first, second, tokens = new_pool(), new_pool(), MODEL.greedy(PROMPT, 6)
    first.add("a", GREEDY.clone(output_kind="FINAL_ONLY"), PROMPT, tokens[:2])
    run(first, max_steps=1)
    second.attach(sent(first.detach("a")))
    assert [piece.token_ids for piece in run(second)["a"]] == [tokens[2:]]


@pytest.mark.parametrize(
    "changes",
    [
        {"max_model_len": 16},
        {"eos_token_ids": [255]},
        {"logprobs_mode": "raw_logits"},
        {"noise": "vllm"},
        {"stats": True},
        {"watermark": {"key": 1}},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_config_that_would_change_the_results_is_refused_by_name(changes):
    pool, other = new_pool(), new_pool(CONFIG.clone(**changes))
    pool.add("a", GREEDY, PROMPT)
    moved = pool.detach("a")
    with refused(*changes):
        other.attach(moved)
    assert not other.num_unfinished
    pool.attach(moved)
    assert texts(pool) == {"a": bytes(MODEL.greedy(PROMPT, 6)).decode()}


def test_other_refusals_name_their_cause():
    pool = new_pool()
    pool.add("a", GREEDY.clone(logprobs=5), PROMPT)
    moved = pool.detach("a")
    assert pool.detach("a") is None
    longer = pickle.loads(pickle.dumps(MODEL.tokenizer.backend))
    longer.add_tokens(["more"])
    for name, other, given in [
        ("moved", pool, None),
        ("release", pool, dataclasses.replace(moved, release="0.0.1")),
        ("tokenizer", new_pool(tokenizer=longer), moved),
        ("detokenize", new_pool(tokenizer=None), moved),
        ("logprobs", new_pool(CONFIG.clone(max_logprobs=4)), moved),
    ]:
        with refused(name):
            other.attach(given)
    pool.attach(moved)
    with refused("request_id"):
        pool.attach(moved)
    assert pool.num_unfinished == 1


def test_a_state_does_not_move_among_other_stateful_processors():
    pool = new_pool(engine.CONFIG)
    other = new_pool(engine.CONFIG.clone(processors=[js.processors.Mirostat(5.0, 0.1), engine.Restless()]))
    pool.add("stateless", GREEDY, PROMPT)
    pool.add("stateful", GREEDY.clone(logits_processors=[engine.Restless()]), PROMPT)
    other.attach(pool.detach("stateless"))
    with refused("processors"):
        other.attach(pool.detach("stateful"))


def test_no_secret_travels():
    secret, key = 0x1122334455667788, jax.random.key(0x7A5C3E91)
    pool = new_pool(CONFIG.clone(watermark={"key": secret}), key=key)
    pool.add("a", UNSEEDED, PROMPT)
    moved = pool.detach("a")
    data = pickle.dumps(moved)
    assert secret.to_bytes(8, "little") not in data and str(secret).encode() not in data
    assert np.asarray(jax.random.key_data(key))[1].tobytes() not in data
    assert b"jaxsample._" not in data
    with refused("watermark"):
        new_pool(CONFIG.clone(watermark={"key": secret + 1})).attach(moved)


@pytest.mark.slow
def test_another_process_goes_on_with_the_same_text():
    pools = new_pool(), new_pool()
    for pool in pools:
        pool.add("a", UNSEEDED.clone(output_kind="FINAL_ONLY"), PROMPT)
    run(pools[0], max_steps=3)
    program = (
        "import pickle, sys; from tests.pool.test_pool import new_pool, texts; pool = new_pool(key=None); "
        "pool.attach(pickle.load(sys.stdin.buffer)); sys.stdout.buffer.write(texts(pool)['a'].encode())"
    )
    data = pickle.dumps(pools[0].detach("a"))
    child = subprocess.run([sys.executable, "-c", program], input=data, capture_output=True, check=True)
    assert child.stdout.decode() == texts(pools[1])["a"]
