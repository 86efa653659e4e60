"""An episode is several rollouts that share a cache, a transcript, their noise and their states."""

import contextlib

import flax.struct
import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding

import jaxsample as js
from jaxsample import SamplingParams, Status
from jaxsample.demo import load_model
from tests.demo.families import write_checkpoint
from tests.generation.test_protocol import CarefulSlices, Recurrent
from tests.generation.toy import Toy, toy
from tests.training.test_rollout import BanSum, Sharded, assert_same, outputs_of

pytestmark = pytest.mark.slow

MODEL = toy(24, eos_token_ids=[3], max_model_len=32, stats=True, max_kept=8)
CONFIG, LIMIT, LENGTH = MODEL.sampler_config, 4, 22
TURNS = [
    [[1], [5, 6, 7, 8, 9, 1, 2], [2, 2], [9, 8, 7]],
    [[4, 5], [1, 2, 4, 5, 6, 7, 8, 9], [], [7]],
    [[6] * 8, [5, 5], [], [1] * 8],
]
GREEDY = [SamplingParams(temperature=0, max_tokens=n, frequency_penalty=0.5) for n in (2, 4, 4, 4)]
RANDOM = SamplingParams(n=4, seed=1, top_k=8, ignore_eos=True).children()


def tokens(rows):
    return js.Tokens.from_lists(rows, capacity=8)


def play(requests, turns=TURNS, model=MODEL, config=CONFIG):
    batch, outs = js.compile_params(requests, config), []
    for turn in turns:
        episode = {"after": outs[-1]} if outs else {"cache_length": LENGTH}
        outs.append(js.rollout(model, tokens(turn), batch, LIMIT, prefill_chunk=4, **episode))
    return outs


def transcripts_of(out):
    return outputs_of(out.replace(output=out.transcript))


def assert_turns_as_generate(model):
    config, transcripts, generated = model.sampler_config, [[]] * 4, [[]] * 4
    for turn, out in zip(TURNS, play(GREEDY, model=model, config=config), strict=True):
        for row, (reply, request) in enumerate(zip(turn, GREEDY, strict=True)):
            prompt, wanted, is_cut = (transcripts[row] + reply)[:LENGTH], [], bool(reply)
            if reply and len(prompt) < LENGTH:
                (result,) = js.generate(model, prompt, request, config=config.clone(max_model_len=LENGTH))
                wanted, is_cut = result.outputs[0].token_ids, result.outputs[0].finish_reason == "length"
            assert (outputs_of(out)[row], out.truncated[row]) == (wanted, is_cut)
            transcripts[row] = prompt + wanted
            generated[row] = (generated[row] + [False] * len(reply))[:LENGTH] + [True] * len(wanted)
        assert transcripts_of(out) == transcripts
        assert out.generated.tolist() == [own + [False] * (LENGTH - len(own)) for own in generated]
        assert out.status.tolist() == [Status.OK if reply else Status.INACTIVE for reply in turn]
    return out


def test_each_greedy_turn_has_the_tokens_of_generate_on_its_transcript():
    last = assert_turns_as_generate(MODEL)
    assert last.transcript.length[1] == LENGTH and last.truncated[1]


def test_so_has_a_transformers(tmp_path):
    assert_turns_as_generate(load_model(write_checkpoint("qwen2", tmp_path)))


@pytest.mark.parametrize("cls", [CarefulSlices, Recurrent])
def test_the_cache_may_be_written_by_slices_or_be_recurrent(cls):
    outs = play(GREEDY, TURNS[:2], cls(MODEL.by_token, MODEL.by_hash, CONFIG))
    assert transcripts_of(outs[-1]) == transcripts_of(play(GREEDY, TURNS[:2])[-1])


READ = []


@flax.struct.dataclass
class Watched(Toy):
    def __call__(self, cache, tokens, positions):
        jax.debug.callback(lambda positions: READ.append(np.array(positions)), positions)
        return Toy.__call__(self, cache, tokens, positions)


def test_no_token_is_read_twice_and_no_chunk_overhangs_the_cache():
    last = play(GREEDY, model=Watched(MODEL.by_token, MODEL.by_hash, CONFIG))[-1]
    jax.effects_barrier()
    assert all(positions[:, 0].max() + positions.shape[1] <= LENGTH for positions in READ)
    for row, read in enumerate(np.concatenate(READ, axis=1)):
        count = (read >= 0).sum()
        assert sorted(read[read >= 0]) == list(range(count))
        assert count == last.transcript.length[row] - 1 or last.transcript.length[row] == LENGTH


def test_the_noise_goes_on_and_the_statistics_line_up_with_the_transcript():
    outs = jax.device_get(play(RANDOM))
    last = outs[-1]
    for row, ids in enumerate(transcripts_of(last)):
        places = np.flatnonzero(last.generated[row])
        logits = np.zeros((3 * LIMIT, 24), np.float32)
        logits[: len(places)] = [MODEL.logits(ids[:place]) for place in places]
        keys = js.request_key(1, np.arange(len(logits)), row)
        wanted = jax.device_get(js.draw(keys, logits, top_k=8, stats=True, max_kept=8))
        assert np.array(ids)[places].tolist() == wanted.tokens[: len(places)].tolist()
        for name, leaf in vars(last.transcript_stats).items():
            np.testing.assert_allclose(leaf[row, places], getattr(wanted.stats, name)[: len(places)], 0, 1e-5)
            assert (leaf[row, ~last.generated[row]] == (-1 if name == "kept_ids" else 0)).all()


def test_a_processors_state_goes_on_and_a_turn_can_be_taken_twice():
    requests = [own.clone(logits_processors=[BanSum()]) for own in RANDOM]
    first, second = play(requests, TURNS[:2])
    assert not first.status.any() and second.output.length.tolist() == [4, 3, 0, 4]
    # The state has seen the first prompt and the outputs. One that started afresh would count the reply.
    for prompt, before, output in zip(TURNS[0], outputs_of(first), outputs_of(second), strict=True):
        assert all(sum(prompt + before + output[: step + 1]) % 2 for step in range(len(output)))
    again = js.rollout(
        MODEL, tokens(TURNS[1]), js.compile_params(requests, CONFIG), LIMIT, prefill_chunk=4, after=first
    )
    assert_same(again, second)
    with pytest.raises(js.ParameterError, match="states of other processors"):
        js.rollout(MODEL, tokens(TURNS[1]), js.compile_params(RANDOM, CONFIG), LIMIT, after=first)


def test_a_row_that_has_ended_is_not_woken_by_a_later_reply():
    _, second, last = play(RANDOM, [TURNS[0], [[1], [1], [], [1]], [[1]] * 4])
    assert last.status.tolist() == [Status.OK, Status.OK, Status.INACTIVE, Status.OK]
    assert outputs_of(last)[2] == [] and transcripts_of(last)[2] == transcripts_of(second)[2]
    assert not last.truncated[2]


def test_a_row_that_has_failed_or_is_full_stays_so():
    turns = [TURNS[0], [[1], [1] * 8, [1], [1]], [[1], [], [1], [1]]]
    first, _, last = play(RANDOM, turns, MODEL.with_nan_after(2))
    assert first.status[2] == last.status[2] == Status.INVALID_LOGITS
    assert transcripts_of(last)[2] == [2, 2]
    full = play(RANDOM, turns)[-1]
    assert (full.transcript.length[1], full.truncated[1], full.status[1]) == (LENGTH, True, Status.INACTIVE)


@pytest.mark.each_jax
@pytest.mark.parametrize("kind", [AxisType.Explicit, "manual"])
def test_an_episode_may_be_sharded_and_inside_one_program(kind):
    mesh = jax.make_mesh((2,), ("d",), axis_types=(AxisType.Auto if kind == "manual" else kind,))
    model, batch = Sharded(MODEL.by_token, MODEL.by_hash, CONFIG), js.compile_params(RANDOM, CONFIG)
    turns = jax.device_put([tokens(turn) for turn in TURNS[:2]], NamedSharding(mesh, P("d")))

    def run(turns, batch):
        first = js.rollout(model, turns[0], batch, LIMIT, cache_length=LENGTH)
        return js.rollout(model, turns[1], batch, LIMIT, after=first)

    if kind == "manual":
        run = jax.shard_map(run, mesh=mesh, in_specs=P("d"), out_specs=P("d"))
    with jax.set_mesh(mesh) if kind == AxisType.Explicit else contextlib.nullcontext():
        out = jax.jit(run)(turns, batch)
    assert_same(out, play(RANDOM, TURNS[:2])[-1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda first: {"after": first.replace(transcript=None)}, "after=... is no turn of an episode"),
        (lambda first: {"cache_length": 20}, "differs from the episode's 22"),
        (
            lambda first: {"after": None, "cache_length": 33},
            r"cache_length=33 must be an integer in \[2, 32\]",
        ),
        (lambda first: {"after": jax.tree.map(lambda leaf: leaf[:2], first)}, "has 2 rows"),
        (lambda first: {"batch": js.compile_params(RANDOM, CONFIG.clone(max_kept=9))}, "one config"),
        (lambda first: {"model": Recurrent(MODEL.by_token, MODEL.by_hash, CONFIG)}, "another model"),
        (lambda first: {"prompts": tokens([[24]] * 4)}, "a reply in row 0 that holds an id outside"),
    ],
)
def test_a_turn_that_does_not_fit_its_episode_is_refused(change, message):
    (first,) = play(RANDOM, TURNS[:1])
    given = {"model": MODEL, "prompts": tokens(TURNS[1]), "batch": js.compile_params(RANDOM, CONFIG)}
    with pytest.raises(js.ParameterError, match=message):
        js.rollout(**given | {"max_tokens": LIMIT, "after": first} | change(first))
