import copy
import dataclasses
import json
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import jaxsample as js
from jaxsample._core.errors import ParameterError
from jaxsample._streams.logprobs import FlatLogprobs, Logprob
from tests.text.helpers import CONFIG, EOS, byte_level, encode, scores, sentencepiece, stream

A, CAT, DOT = 253, 2644, 30
TWO_STEPS = scores(
    [[CAT, A, CAT], [DOT, A, CAT]], [[-2, -1, -2], [-5, -0.5, -np.inf]], [[2, 1, 2], [7, 1, 2]]
)
POSITIONS = [
    {CAT: Logprob(-2, 2, " cat"), A: Logprob(-1, 1, " a")},
    {DOT: Logprob(-5, 7, "."), A: Logprob(-0.5, 1, " a"), CAT: Logprob(-np.inf, 2, " cat")},
]


def two_steps(**fields):
    s = stream(logprobs=2, **fields)
    return s, s.push([CAT, DOT], TWO_STEPS)


def test_each_position_maps_ids_to_scores_with_the_chosen_token_first():
    output = two_steps()[1].outputs[0]
    assert output.logprobs == POSITIONS
    assert [next(iter(position)) for position in output.logprobs] == [CAT, DOT]
    assert output.cumulative_logprob == -7


def test_flat_logprobs_keep_repeats_and_index_as_mappings():
    flat = two_steps(flat_logprobs=True)[1].outputs[0].logprobs
    assert (flat.token_ids, flat.start_indices, flat.end_indices) == (
        [CAT, A, CAT, DOT, A, CAT],
        [0, 3],
        [3, 6],
    )
    assert list(flat) == POSITIONS
    assert (list(flat[1:]), flat[1:].start_indices, flat[-1]) == (POSITIONS[1:], [0], POSITIONS[1])


def test_a_delta_has_its_own_positions_and_the_whole_sum_with_the_stop_token():
    s, _ = two_steps(output_kind="DELTA")
    output = s.push(
        [EOS, A, -1], scores([[EOS, -1, -1], [A, -1, -1], [-1] * 3], [[-3] * 3] * 3, [[1] * 3] * 3)
    ).outputs[0]
    assert (output.logprobs, output.cumulative_logprob) == ([{EOS: Logprob(-3, 1, "<|im_end|>")}], -10)


def test_scores_that_only_a_neighbour_asked_for_are_left_out():
    assert stream(logprobs=0).push([CAT, DOT], TWO_STEPS).outputs[0].logprobs[1].keys() == {DOT}
    output = stream().push([CAT, DOT], TWO_STEPS).outputs[0]
    assert (output.logprobs, output.cumulative_logprob, output.openai_completion_logprobs()) == (
        None,
        None,
        None,
    )


def test_the_token_that_completes_a_character_gets_all_of_it():
    tokenizer = sentencepiece()
    ids = tokenizer.encode("cat€")
    s = stream(prompt=tokenizer.encode("a"), tokenizer=tokenizer, logprobs=1)
    output = s.push(ids, scores([[token, ids[0]] for token in ids], [[-1, -1]] * 4, [[1, 2]] * 4)).outputs[0]
    assert [at[token].decoded_token for token, at in zip(ids, output.logprobs, strict=True)] == [
        " cat",
        "",
        "",
        "€",
    ]
    assert {at[ids[0]].decoded_token for at in output.logprobs} == {" cat"}


def test_without_detokenize_tokens_go_by_their_ids():
    output = two_steps(detokenize=False)[1].outputs[0]
    assert output.logprobs[0][CAT] == Logprob(-2, 2, None)
    assert output.openai_completion_logprobs()["tokens"] == ["token_id:2644", "token_id:30"]


@pytest.mark.parametrize("flat", [False, True])
def test_the_json_form_has_a_finite_floor(flat):
    wire = json.loads(json.dumps(two_steps(flat_logprobs=flat)[1].to_dict(), allow_nan=False))
    assert wire["outputs"][0]["logprobs"][1][str(CAT)] == {
        "logprob": -9999,
        "rank": 2,
        "decoded_token": " cat",
    }
    forced = stream(logprobs=0).push(A, scores([A], [-np.inf], [9])).outputs[0]
    assert (forced.cumulative_logprob, forced.to_dict()["cumulative_logprob"]) == (-np.inf, -9999)


def test_the_chat_form_lists_exactly_the_top_n():
    s, result = two_steps()
    first, second = result.outputs[0].openai_chat_logprobs(s.params)["content"]
    assert [entry["token"] for entry in first["top_logprobs"]] == [" a", " cat"]
    assert second == {
        "token": ".",
        "logprob": -5,
        "bytes": [46],
        "top_logprobs": [
            {"token": " a", "logprob": -0.5, "bytes": [32, 97]},
            {"token": " cat", "logprob": -9999, "bytes": [32, 99, 97, 116]},
        ],
    }


def test_the_completion_form_has_parallel_lists():
    assert two_steps()[1].outputs[0].openai_completion_logprobs(text_offset=4) == {
        "tokens": [" cat", "."],
        "token_logprobs": [-2, -5],
        "top_logprobs": [{" a": -1, " cat": -2}, {" a": -0.5, " cat": -9999, ".": -5}],
        "text_offset": [4, 8],
    }


@pytest.mark.parametrize(
    "given", [None, TWO_STEPS, scores([CAT], [-1], [1]), scores([A] * 3, [-1] * 3, [1] * 3)]
)
def test_missing_or_mismatched_scores_are_refused(given):
    with pytest.raises(ParameterError, match=r"^logprobs=2 "):
        stream(logprobs=2).push(CAT, given)


@pytest.mark.parametrize(("kind", "repeated"), [("DELTA", False), ("CUMULATIVE", True)])
def test_prompt_scores_arrive_in_chunks_and_go_out_with_the_results(kind, repeated):
    prompt = encode("Say a cat.")
    fields = {"prompt_logprobs": 0, "prompt_logprob_start": 1, "prompt_logprob_token_ids": [[5, 6], [7]]}
    s = stream(prompt=prompt, output_kind=kind, **fields)
    s.push_prompt_scores(scores([[CAT]], [[-1]], [[3]]), [[-2, -3]])
    with pytest.raises(ParameterError, match="lacks 1 positions"):
        s.push(A)
    s.push_prompt_scores(scores([[DOT]], [[-4]], [[1]]), [[-5, -np.inf]])
    with pytest.raises(ParameterError, match="0 positions left"):
        s.push_prompt_scores(scores([[DOT]], [[-4]], [[1]]), [[-5, -np.inf]])
    first, second = s.push(A), s.push(A)
    assert first.prompt_logprobs == [None, None, {CAT: Logprob(-1, 3, " cat")}, {DOT: Logprob(-4, 1, ".")}]
    assert first.to_dict()["prompt_token_id_logprobs"] == [[-2, -3], [-5, -9999]]
    assert (second.prompt_logprobs is not None) == (second.prompt_token_id_logprobs is not None) == repeated


def test_a_one_token_prompt_has_nothing_to_score():
    assert stream(prompt=[A], prompt_logprobs=1).push(A).prompt_logprobs == [None]
    flat = stream(prompt=[A], prompt_logprobs=1, flat_logprobs=True).push(A).prompt_logprobs
    assert (flat.start_indices, flat.end_indices) == ([0], [0])


@pytest.mark.parametrize("kind", ["CUMULATIVE", "DELTA", "FINAL_ONLY"])
def test_a_request_for_no_tokens_ends_when_its_prompt_is_scored(kind):
    s = stream(prompt=[A, CAT, DOT], max_tokens=0, prompt_logprobs=0, logprobs=0, n=2, output_kind=kind)
    assert s.push_prompt_scores(scores([[CAT]], [[-1]], [[3]])) is None and not s.finished
    result = s.push_prompt_scores(scores([[DOT]], [[-4]], [[1]]))
    assert result == s.result() and result.finished and s.push(A) is None
    assert result.prompt_logprobs == [None, {CAT: Logprob(-1, 3, " cat")}, {DOT: Logprob(-4, 1, ".")}]
    assert result.outputs == [js.CompletionOutput(i, "", [], 0.0, [], "length") for i in range(2)]


def test_a_request_for_no_tokens_with_nothing_to_score_has_ended_already():
    result = stream(prompt=[A], max_tokens=0, prompt_logprobs=1).result()
    assert (result.finished, result.prompt_logprobs) == (True, [None])
    assert result.outputs == [js.CompletionOutput(0, "", [], finish_reason="length")]


def alone(ids):
    """Scores for tokens without alternatives."""
    return scores([[token] for token in ids], [[-1]] * len(ids), [[1]] * len(ids))


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("make_tokenizer", [byte_level, sentencepiece])
def test_each_token_has_its_own_bytes_as_the_choice_and_as_an_alternative(make_tokenizer, flat):
    tokenizer, text = make_tokenizer(), " cat 🦜𝄞\ufffd “é”"
    prompt = tokenizer.encode("a")
    ids = tokenizer.encode("a" + text)[len(prompt) :]
    s = stream(prompt=prompt, tokenizer=tokenizer, logprobs=1, flat_logprobs=flat)
    given = scores(np.transpose([ids, ids[::-1]]), [[-2, -1]] * len(ids), [[2, 1]] * len(ids))
    content = (
        pickle.loads(pickle.dumps(s.push(ids, given))).outputs[0].openai_chat_logprobs(s.params)["content"]
    )
    chosen = [bytes(entry["bytes"]) for entry in content]
    assert all(chosen) and b"".join(chosen) == text.encode()
    assert [bytes(entry["top_logprobs"][0]["bytes"]) for entry in content] == chosen[::-1]


@pytest.mark.parametrize(
    ("ids", "fields", "offsets"),
    [
        ([A, 1, CAT, EOS], {}, [0, 2, 2, 6]),
        ([A, 1, CAT, EOS], {"skip_special_tokens": False}, [0, 2, 14, 18]),
        ([A, 187, CAT, DOT], {}, [0, 2, 3, 7]),  # A byte that forms no character.
        ([A, CAT, DOT], {"stop": "a cat."}, [0, 1, 1]),
        ([A, CAT, DOT, A, EOS], {"stop": "never"}, [0, 2, 6, 7, 9]),
    ],
)
def test_offsets_point_into_the_text_whole_or_in_pieces(ids, fields, offsets):
    whole = stream(logprobs=0, **fields).push(ids, alone(ids)).outputs[0]
    assert whole.openai_completion_logprobs()["text_offset"] == offsets
    s, sent, streamed = stream(logprobs=0, output_kind="DELTA", **fields), "", []
    for token in ids:
        piece = s.push(token, alone([token])).outputs[0]
        streamed += piece.openai_completion_logprobs(len(sent))["text_offset"]
        sent += piece.text
    assert [min(offset, len(sent)) for offset in streamed] == offsets


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(
    ("prompt", "text", "offsets"),
    [
        (None, "a cat.", [0, 0, 1, 5]),
        ("a cat", "a cat.", [0, 0, 1, 5]),
        ("<s>a cat", "<s>a cat.", [0, 3, 4, 8]),
    ],
)
def test_an_echo_puts_the_prompt_and_its_scores_first(prompt, text, offsets, flat):
    tokenizer = sentencepiece()
    *ids, dot = [1, *tokenizer.encode("a cat.")]
    params = js.SamplingParams(logprobs=0, prompt_logprobs=0, flat_logprobs=flat)
    s = js.RequestStream(params, CONFIG, ids, tokenizer, prompt=prompt)
    s.push_prompt_scores(alone(ids[1:]))
    result = s.push(dot, scores([dot], [-3], [1]))
    assert result.openai_echo(result.outputs[0], tokenizer) == {
        "text": text,
        "logprobs": {
            "tokens": ["<s>", " a", " cat", "."],
            "token_logprobs": [None, -1, -1, -3],
            "top_logprobs": [None, {" a": -1}, {" cat": -1}, {".": -3}],
            "text_offset": offsets,
        },
    }


def test_an_echo_without_logprobs_is_only_text():
    result = stream().push(A)
    assert result.openai_echo(result.outputs[0], byte_level()) == {"text": "Answer: a", "logprobs": None}


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(
    "through",
    [lambda output: output, copy.deepcopy, dataclasses.replace, lambda o: pickle.loads(pickle.dumps(o))],
)
def test_logprobs_that_are_read_late_are_those_of_their_own_time(through, flat):
    s, early = two_steps(flat_logprobs=flat)
    assert len(s.push([CAT, DOT], TWO_STEPS).outputs[0].logprobs) == 4
    output = through(early.outputs[0])
    assert type(output.logprobs) is (FlatLogprobs if flat else list)
    assert (len(output.logprobs), output.logprobs[-1], list(output.logprobs)) == (2, POSITIONS[1], POSITIONS)
    assert output == two_steps(flat_logprobs=flat)[1].outputs[0]
    assert len(json.dumps(dataclasses.asdict(output))) == len(
        json.dumps(dataclasses.asdict(early.outputs[0]))
    )


def test_changing_a_flat_result_changes_no_other():
    s, early = two_steps(flat_logprobs=True)
    early.outputs[0].logprobs.ranks.clear()
    assert list(s.result().outputs[0].logprobs) == POSITIONS


def test_pieces_may_be_read_in_any_order_on_any_thread():
    ids = encode("a 🦜 cat" * 50)
    s = stream(logprobs=0, output_kind="DELTA")
    pieces = [s.push(token, alone([token])).outputs[0] for token in ids]
    with ThreadPoolExecutor(4) as pool:
        read = list(pool.map(lambda piece: piece.logprobs[0], pieces[::-1]))[::-1]
    assert read == stream(logprobs=0).push(ids, alone(ids)).outputs[0].logprobs


def test_no_logprob_is_built_until_it_is_read(monkeypatch):
    built = []
    monkeypatch.setattr(Logprob, "__init__", lambda self, *fields: built.append(fields))
    output = two_steps()[1].outputs[0]
    assert (output.text, output.cumulative_logprob, built) == (" cat.", -7, [])
    assert (len(output.logprobs), len(built)) == (2, 6)


def test_reading_the_end_of_a_long_cumulative_flat_result_copies_none_of_it():
    s = stream(logprobs=2, flat_logprobs=True)
    for _ in range(1000):
        assert s.push([CAT, DOT], TWO_STEPS).outputs[0].logprobs[-1] == POSITIONS[1]
    output = s.result().outputs[0]
    tracemalloc.start()
    assert list(output.logprobs[-2:]) == POSITIONS
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * len(output.token_ids)


def test_more_processed_logprobs_than_kept_tokens_still_give_strict_json():
    config = CONFIG.clone(vocab_size=8, logprobs_mode="processed_logprobs")
    params = js.SamplingParams(top_k=2, logprobs=5, trace_decode_token_ids=[0], detokenize=False, seed=0)
    batch, output = js.compile_params([params], config), js.Tokens.from_lists([[]])
    out = js.sample(np.arange(8, dtype=np.float32)[None], batch, None, output)
    assert np.isneginf(out.logprobs.values).sum() == 4
    result = js.RequestStream(params, config, [1]).push(out.tokens, out.logprobs)
    (position,) = json.loads(json.dumps(result.to_dict(), allow_nan=False))["outputs"][0]["logprobs"]
    assert (list(position), position["0"]["logprob"]) == (["0", "7", "6"], -9999)
