import jax
import numpy as np
import pytest
from jax.sharding import AxisType, PartitionSpec

import jaxsample as js
from tests.generation.toy import toy
from tests.pool import engine
from tests.pool.engine import MODEL, SLOTS
from tests.pool.test_decode import PLAIN, SMALL, full_pool
from tests.pool.test_pool import GREEDY, PROMPT, refused

RANDOM = js.SamplingParams(temperature=1.5, presence_penalty=2.0, top_p=0.95, ignore_eos=True)


def test_a_perfect_drafter_draws_the_targets_tokens_and_changes_nothing():
    pool, rows = full_pool((RANDOM.clone(n=2), PROMPT), (RANDOM.clone(seed=1), PROMPT), (GREEDY, PROMPT))
    drafts = np.full((SLOTS, 4), -1)
    for place in range(4):
        logits = np.stack([MODEL.logits(ids + drafts[row, :place].tolist()) for row, ids in enumerate(rows)])
        drafts[:, place] = js.draft(pool.state, logits, drafts)
    assert not pool.state.output.length.any() and len({*map(tuple, drafts.tolist())}) == SLOTS
    for place in range(4):
        logits = np.stack([MODEL.logits(ids + drafts[row, :place].tolist()) for row, ids in enumerate(rows)])
        assert pool.step(logits).tokens.tolist() == drafts[:, place].tolist()


def test_rows_that_accept_no_drafts_get_none_and_a_grammar_is_left_to_the_target():
    on_host = GREEDY.clone(logits_processors=[js.on_host(calls := engine.Counting())])
    stateful = GREEDY.clone(logits_processors=[engine.Restless()])
    grammar = GREEDY.clone(structured_outputs={"regex": "xyz"}, ignore_eos=False)
    pool, _ = full_pool(*[(params, PROMPT) for params in (on_host, stateful, grammar, GREEDY)])
    logits = np.stack([MODEL.logits(PROMPT)] * 3 + [MODEL.logits([ord("!")])])  # The last has a NaN.
    drafts = js.draft(pool.state, logits, np.full((SLOTS, 4), -1))
    assert drafts.tolist() == [-1, -1, *MODEL.greedy(PROMPT, 1), -1] and calls.clones[0].calls == 0


@pytest.mark.parametrize("kind", [None, pytest.param(AxisType.Explicit, marks=pytest.mark.slow)])
def test_a_smaller_vocabulary_gets_the_noise_of_the_targets_ids(kind):
    def drafted(place):
        state = js.init_state(SMALL, 8, engine.KEY)
        for slot in range(8):
            state = js.admit(state, slot, PLAIN.clone(temperature=1), [1])
        return js.draft(state, place(small), slots=slots, vocab_ids=[4, -1, 1]).tolist(), state

    small, slots = np.float32([[0, 9, 0, np.nan]] * 8), [7, 6, 5, 4, 3, 2, 1, -1]
    drafts, state = drafted(np.asarray)
    whole = np.float32([[-np.inf, 0, -np.inf, -np.inf, 0, -np.inf]] * 8)
    assert drafts == [*js.step(state, whole, slots)[1].tokens.tolist()[:7], -1] and {*drafts} == {1, 4, -1}
    if kind:
        with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), axis_types=(kind,) * 2)):
            assert drafted(lambda logits: jax.device_put(logits, PartitionSpec("data", "model")))[0] == drafts


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"draft_logits": np.zeros((2, 5))}, "draft_logits"),
        ({"draft_logits": np.zeros((2, 1, 6))}, "draft_logits"),
        ({"draft_logits": np.zeros((3, 6))}, "draft_logits"),
        ({"drafts": [1, 2]}, "drafts"),
        ({"vocab_ids": range(7)}, "vocab_ids"),
        ({"slots": [0, 1, 1]}, "slots"),
    ],
)
def test_bad_arguments_are_refused_by_name(changes, name):
    with refused(name):
        js.draft(js.init_state(SMALL, 2), **{"draft_logits": np.zeros((2, 6))} | changes)


@pytest.mark.slow
def test_generate_takes_fewer_steps_for_the_same_tokens():
    model = toy(12, max_model_len=24, pin=set())
    params = js.SamplingParams(seed=3, n=2, max_tokens=None, output_kind="DELTA")

    def run(**options):
        pieces = []
        (result,) = js.generate(model, [1, 2, 3], params, on_output=pieces.append, **options)
        sizes = [len(piece.outputs[0].token_ids) for piece in pieces if piece.outputs[0].index == 0]
        return [output.token_ids for output in result.outputs], sizes

    expected, _ = run()
    assert run(draft_model=model) == (expected, [5, 5, 5, 5, 1])
    assert run(num_steps=8) == (expected, [8, 8, 5])
    tokens, sizes = run(draft_model=model.replace(by_token=0.3 * model.by_token))
    assert tokens == expected and 5 < len(sizes) < 21


def test_generate_refuses_a_drafter_that_does_not_fit():
    renamed = type(engine.TOKENIZER.backend).from_str(
        engine.TOKENIZER.backend.to_str().replace("</s>", "<e>")
    )
    short = MODEL.replace(sampler_config=MODEL.sampler_config.clone(max_model_len=8))
    for name, match, options in [
        ("draft_model", "another tokenizer", {"draft_model": MODEL.replace(tokenizer=renamed)}),
        ("draft_model", "another tokenizer", {"draft_model": toy(12)}),
        ("draft_model", "at most 8", {"draft_model": short}),
        ("draft_model", "sampler_config", {"draft_model": "a name"}),
        ("num_steps", None, {"draft_model": MODEL, "num_steps": 2}),
    ]:
        with refused(name, match):
            js.generate(MODEL, PROMPT, GREEDY, **options)
