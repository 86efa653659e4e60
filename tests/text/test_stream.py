import copy
import itertools
import json
import sys
from types import SimpleNamespace

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
import tokenizers
from tokenizers import decoders

from jaxsample._core.errors import ParameterError
from jaxsample._params.config import SamplerConfig
from jaxsample._params.sampling import SamplingParams
from jaxsample._streams import detokenizer
from jaxsample._streams.stop_strings import StopIndex, StopStrings
from jaxsample._streams.stream import RequestStream
from tests import conformance
from tests.text.helpers import CONFIG, EOS, PROMPT, byte_level, encode, scores, sentencepiece, stream

quick = hypothesis.settings(derandomize=True, deadline=None, max_examples=150, database=None)
both_tokenizers = pytest.mark.parametrize("make_tokenizer", [byte_level, sentencepiece])


def pieces(s, steps):
    return [result.outputs[0] for step in steps if (result := s.push(step))]


def byte_tokens(data):
    return [3 + byte for byte in data]


@pytest.mark.parametrize("case", conformance.load("stops")["cases"], ids=lambda case: case["id"])
def test_every_output_is_that_of_vllm(case):
    config = CONFIG.clone(eos_token_ids=conformance.eos_token_ids(case), max_model_len=case["max_model_len"])
    s = RequestStream(conformance.sampling_params(case["params"]), config, case["prompt_ids"], byte_level())
    results = [(step, result) for step, ids in enumerate(case["steps"]) if (result := s.push(ids))]
    emitted = [
        {"step": step, "text": r.outputs[0].text, "token_ids": r.outputs[0].token_ids} for step, r in results
    ]
    expect = dict(case["expect"])
    if case["name"] == "interval, cumulative":  # vLLM ignores the interval here.
        expect["emitted"] = [expect["emitted"][step] for step in (0, 3, 6, 8)]
    if case["name"] == "skipped special token is invisible to stops":  # vLLM never stops here.
        sent = [expect["emitted"][0], {"step": 1, "text": "a", "token_ids": [81, 1]}]
        expect = {"emitted": sent, "text": "a", "finish_reason": "stop", "stop_reason": "<|im_start|>"}
    assert emitted == expect.pop("emitted")
    assert {name: getattr(s.result().outputs[0], name) for name in expect} == expect
    last = results[-1][1]
    assert (last.finished, last.outputs[0].finish_reason) == (True, expect["finish_reason"])


@pytest.mark.parametrize("ending", ["eos", "length", "abort", "error"])
def test_text_held_back_for_a_stop_string_is_released_at_any_end(ending):
    s = stream(stop="cat!", output_kind="DELTA", max_tokens=2 if ending == "length" else 9)
    outputs = pieces(s, encode("a cat"))
    last = {"eos": lambda: s.push(EOS), "length": lambda: None, "abort": s.abort, "error": s.fail}[ending]()
    outputs += last.outputs if last else []
    assert "".join(output.text for output in outputs) == "a cat"
    assert outputs[-1].finish_reason == ending.replace("eos", "stop")
    assert s.finished and s.push(5) is None and s.abort() is None


def test_a_stop_string_in_three_byte_tokens_stops_on_the_third_and_never_shows():
    s = stream(prompt=[1], tokenizer=sentencepiece(), stop="€", output_kind="DELTA")
    outputs = pieces(s, byte_tokens("a€b".encode()))
    assert [(o.text, o.stop_reason) for o in outputs] == [("a", None), ("", None), ("", None), ("", "€")]


@pytest.mark.parametrize(
    ("fields", "written", "text", "stop_reason"),
    [
        ({"stop": "<|im_start|>"}, "a<|im_start|>b", "a", "<|im_start|>"),
        ({"stop": ".<|im_start|>us"}, "a.<|im_start|>user", "a", ".<|im_start|>us"),
        ({"stop": "<|im_start|>user"}, "a<|im_start|>b<|im_start|>user", "ab", "<|im_start|>user"),
        ({"stop": "<|im_start|><repo_name>"}, "a<|im_start|><repo_name>b", "a", "<|im_start|><repo_name>"),
        ({"stop": "<|im_start|>us", "include_stop_str_in_output": True}, "a<|im_start|>user", "aus", ...),
        ({"stop": "<|im_start|>", "min_tokens": 2}, "a<|im_start|>b<|im_start|>c", "ab", ...),
        ({"stop": "<|im_end|>", "ignore_eos": True}, "a<|im_end|>b", "a", ...),
        ({"stop": "<|im_end|>"}, "a<|im_end|>b", "a", None),
        ({"stop": ["<|im_start|>user", "us"]}, "a<|im_start|>user", "a", "us"),
        ({"stop": ["<|im_start|>x", "ab"]}, "ca<|im_start|>b", "c", "ab"),
        ({"stop": ["<|im_start|>x", "start"]}, "a<|im_start|>b<|im_end|>", "ab", None),
    ],
)
def test_a_stop_string_that_holds_a_special_token_stops_though_those_are_skipped(
    fields, written, text, stop_reason
):
    outputs = pieces(stream(output_kind="DELTA", **fields), encode(written))
    ending = "stop", fields["stop"] if stop_reason is ... else stop_reason
    assert "".join(output.text for output in outputs) == text
    assert (outputs[-1].finish_reason, outputs[-1].stop_reason) == ending


@both_tokenizers
@quick
@hypothesis.given(data=st.data())
def test_such_a_string_stops_at_the_token_where_it_would_if_none_were_skipped(make_tokenizer, data):
    tokenizer = make_tokenizer()
    special, words = tokenizer.backend.id_to_token(1), st.lists(st.sampled_from("ab."), max_size=1)
    ids = data.draw(st.lists(st.sampled_from([1, *map(tokenizer.backend.token_to_id, "ab.")]), min_size=1))
    fields = {
        "stop": "".join([*data.draw(words), special, *data.draw(words)]),
        "include_stop_str_in_output": data.draw(st.booleans()),
        "max_tokens": len(ids),
        "prompt": tokenizer.encode("a cat"),
        "tokenizer": tokenizer,
    }
    unskipped = stream(skip_special_tokens=False, **fields).push(ids).outputs[0]
    unskipped.text = unskipped.text.replace(special, "")
    assert stream(**fields).push(ids).outputs[0] == unskipped


@pytest.mark.parametrize(("token", "stop_reason"), [(9, None), (2, 2), (7, 7)])
def test_each_eos_id_of_the_model_stops_unless_ignored(token, stop_reason):
    config = CONFIG.clone(eos_token_ids=[9, 2, 7])
    output = stream(config).push([253, token, 253]).outputs[0]
    assert (output.text, output.finish_reason, output.stop_reason) == (" a", "stop", stop_reason)
    assert not stream(config, ignore_eos=True).push([253, token, 253]).finished


@both_tokenizers
@quick
@hypothesis.given(data=st.data())
def test_delta_pieces_join_to_the_final_result_however_tokens_are_grouped(make_tokenizer, data):
    tokenizer = make_tokenizer()
    words = st.sampled_from(["a", " cat", "ab", ".", " ", "é", "€", "😀", "日本"])
    ids = tokenizer.encode("".join(data.draw(st.lists(words, min_size=1, max_size=12))))
    specials_and_bare_bytes = st.sampled_from([1, EOS, 187, 243])
    for stray in data.draw(st.lists(specials_and_bare_bytes, max_size=2)):
        ids.insert(data.draw(st.integers(0, len(ids))), stray)
    fields = {
        "stop": data.draw(st.lists(st.lists(words, min_size=1, max_size=2).map("".join), max_size=2)),
        "include_stop_str_in_output": data.draw(st.booleans()),
        "skip_special_tokens": data.draw(st.booleans()),
        "min_tokens": data.draw(st.integers(0, len(ids))),
        "max_tokens": len(ids),
        "stream_interval": data.draw(st.integers(1, 4)),
        "prompt": tokenizer.encode("a cat"),
        "tokenizer": tokenizer,
    }
    groups = np.split(ids, sorted(data.draw(st.lists(st.integers(0, len(ids))))))
    (final,) = pieces(stream(output_kind="FINAL_ONLY", **fields), ids)
    deltas = pieces(stream(output_kind="DELTA", **fields), groups)
    assert "".join(delta.text for delta in deltas) == final.text
    assert [token for delta in deltas for token in delta.token_ids] == final.token_ids
    assert (deltas[-1].finish_reason, deltas[-1].stop_reason) == (final.finish_reason, final.stop_reason)
    assert pieces(stream(**fields), groups)[-1] == final


@both_tokenizers
@quick
@hypothesis.given(text=st.text("ab cat.é€😀日本", min_size=2, max_size=30), data=st.data())
def test_text_continues_the_prompt_wherever_the_prompt_ends(make_tokenizer, text, data):
    tokenizer = make_tokenizer()
    ids = tokenizer.encode("a" + text)
    hypothesis.assume(len(ids) > 1)
    cut = data.draw(st.integers(1, len(ids) - 1))
    whole = next(t for end in range(cut, -1, -1) if "\ufffd" not in (t := tokenizer.decode(ids[:end])))
    in_prompt = max(whole, tokenizer.decode(ids[:cut]).partition("\ufffd")[0], key=len)
    assert (
        in_prompt + stream(prompt=ids[:cut], tokenizer=tokenizer).push(ids[cut:]).outputs[0].text
        == "a" + text
    )


def test_a_long_wait_for_a_whole_character_loses_no_text():
    ids = [187] * 200 + encode("😀 ok")
    assert stream().push(ids).outputs[0].text == byte_level().decode(ids)


@pytest.mark.parametrize(("spaces", "text"), [(True, " <x> <y> a"), (False, " <x><y> a")])
def test_spaces_between_special_tokens_can_be_left_out(spaces, text):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "<x>": 1, "<y>": 2}, "a"))
    backend.add_special_tokens(["<x>", "<y>"])
    fields = {"skip_special_tokens": False, "spaces_between_special_tokens": spaces}
    assert stream(SamplerConfig(vocab_size=3), [0], backend, **fields).push([1, 2, 0]).outputs[0].text == text


def test_an_id_that_the_tokenizer_lacks_has_no_text():
    output = stream(CONFIG.clone(vocab_size=50000)).push([49999, *encode(" a")]).outputs[0]
    assert (output.text, output.token_ids[0]) == (" a", 49999)


@pytest.mark.parametrize("cycle", [[253, 2644, 30], [1], [187]], ids=["text", "skipped tokens", "bare bytes"])
def test_a_push_does_the_same_work_late_as_early(cycle, monkeypatch):
    """Counts calls, the ids that are decoded, and the items that a result holds."""
    work = [0]
    decode = detokenizer.Detokenizer._decode

    def counted_decode(self, ids):
        work[0] += len(ids)
        return decode(self, ids)

    def count_call(*_):
        work[0] += 1

    def cost(pushes, profile):
        work[0] = 0
        sys.setprofile(profile)
        for token in itertools.islice(tokens, pushes):
            output = s.push(token, scores([token], [-1], [1])).outputs[0]
            work[0] += len(output.text) + len(output.token_ids) + len(output.logprobs)
        sys.setprofile(None)
        return work[0]

    monkeypatch.setattr(detokenizer.Detokenizer, "_decode", counted_decode)
    detection = {"max_pattern_size": 5, "min_count": 10**6}
    s = stream(
        output_kind="DELTA", stop="never", logprobs=0, flat_logprobs=True, repetition_detection=detection
    )
    tokens = itertools.cycle(cycle)
    early, _, late = cost(300, count_call), cost(3000, None), cost(300, count_call)
    assert late < 1.1 * early


@quick
@hypothesis.given(
    st.lists(st.text("ab", max_size=4), max_size=8),
    st.lists(st.text("abc", min_size=1, max_size=5), min_size=1, max_size=12),
    st.booleans(),
)
def test_the_stop_string_that_ends_first_wins_and_then_the_one_listed_first(texts, stops, include):
    whole = "".join(texts)
    matches = ((end, stop) for end in range(len(whole) + 1) for stop in stops if whole[:end].endswith(stop))
    end, expected = next(matches, (len(whole), None))
    finder, released, found = StopStrings(StopIndex(stops), include=include), "", None
    for text in texts:
        piece, found = finder.push(text, may_stop=True)
        released += piece
        if found:
            break
    assert found == expected
    assert released + finder.release() == whole[: end if include else end - len(expected or "")]


def test_a_push_makes_no_more_calls_for_thousands_of_stop_strings_than_for_a_few():
    def calls(count):
        s = stream(CONFIG.clone(max_stop_strings=count), stop=[f"{i} cat" for i in range(count)])
        s.push([253, 2644])
        events = []
        sys.setprofile(lambda *event: events.append(event))
        s.push([253, 2644])
        sys.setprofile(None)
        assert s.push(encode("2 cat")).outputs[0].stop_reason == "2 cat"
        return len(events)

    assert calls(5000) == calls(3)


DECODERS = {
    "Metaspace": [decoders.Metaspace()],
    "Gemma's": [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()],
    "WordPiece": [decoders.WordPiece("▁")],
    "a replacement across tokens": [decoders.Fuse(), decoders.Replace("tb", "t-b")],
}


@pytest.mark.parametrize("name", DECODERS)
@quick
@hypothesis.given(ids=st.lists(st.integers(259, 269), min_size=1, max_size=8))
def test_the_text_is_what_the_tokenizer_decodes_whatever_its_decoder(name, ids):
    backend = copy.deepcopy(sentencepiece().backend)
    backend.decoder = decoders.Sequence(DECODERS[name])
    text = stream(prompt=[260], tokenizer=backend).push(ids).outputs[0].text
    assert "a" + text == backend.decode([260, *ids])


@pytest.mark.parametrize("text", [" cat", "  a", " "])
def test_the_first_space_is_kept_only_where_a_grammar_has_counted_it(text):
    tokenizer = sentencepiece()
    config = CONFIG.clone(vocab_size=tokenizer.vocab_size)
    ids = [*(tokenizer.encode(text[1:]) or byte_tokens(b" ")), EOS]
    constrained = stream(config, [1], tokenizer, structured_outputs={"choice": [text]})
    assert constrained.push(ids).outputs[0].text == text
    assert stream(config, [1], tokenizer).push(ids).outputs[0].text == text[1:]


@quick
@hypothesis.given(
    st.lists(st.integers(5, 6), min_size=1, max_size=30),
    st.integers(0, 3),
    st.integers(0, 3),
    st.integers(2, 4),
)
def test_repetition_ends_the_output_at_the_first_repeated_block(ids, shortest, spread, count):
    sizes = range(max(shortest, 1), shortest + spread + 1)
    ends = [
        n
        for n in range(1, len(ids) + 1)
        for k in sizes
        if n >= k * count and ids[:n][-k * count :] == ids[:n][-k:] * count
    ]
    detection = {"min_pattern_size": shortest, "max_pattern_size": shortest + spread, "min_count": count}
    output = stream(repetition_detection=detection).push(ids).outputs[0]
    assert (len(output.token_ids), output.finish_reason) == (
        (ends[0], "repetition") if ends else (len(ids), None)
    )


def test_n_outputs_stream_as_they_come_and_finish_together():
    s = stream(n=2, output_kind="DELTA")
    first, last = s.push([253, EOS], index=1), s.push([2644, EOS], index=0)
    assert [(r.finished, [(o.index, o.text) for o in r.outputs]) for r in (first, last)] == [
        (False, [(1, " a")]),
        (True, [(0, " cat")]),
    ]


def test_final_only_waits_for_all_n_and_an_error_ends_only_its_own():
    s = stream(n=3, output_kind="FINAL_ONLY")
    assert [s.push([253, EOS], index=2), s.push(2644), s.fail("NaN logits")] == [None] * 3
    assert [s.is_finished(index) for index in range(3)] == [True, False, True]
    assert [(o.index, o.text, o.finish_reason, o.stop_reason) for o in s.abort().outputs] == [
        (0, " cat", "error", "NaN logits"),
        (1, "", "abort", None),
        (2, " a", "stop", None),
    ]


def test_the_larger_of_the_two_stream_intervals_applies():
    s = stream(CONFIG.clone(stream_interval=3), stream_interval=2, output_kind="DELTA")
    assert [len(output.token_ids) for output in pieces(s, [253] * 7)] == [1, 3, 3]


def test_earlier_results_do_not_change():
    s = stream(logprobs=0)
    first = s.push(253, scores([253], [-1], [1])).outputs[0]
    s.push(2644, scores([2644], [-1], [1]))
    assert (first.text, first.token_ids, len(first.logprobs)) == (" a", [253], 1)


def stats(logprob, entropy, num_kept, kept_ids=None):
    kept_ids = None if kept_ids is None else np.int32(kept_ids)
    return SimpleNamespace(
        logprob=np.float32(logprob),
        entropy=np.float32(entropy),
        num_kept=np.int32(num_kept),
        kept_ids=kept_ids,
    )


def test_statistics_have_one_entry_for_each_token_and_a_delta_has_only_its_own():
    s = stream(output_kind="DELTA")
    first = s.push(253, stats=stats(-1, 0.5, 2, [7, 253, -1])).outputs[0]
    row = stats(
        [-np.inf, 0, -3, 0], [1, 0, 1, 0], [3, 1, 1, 0], [[9, 8, 7], [EOS, -1, -1], [5] * 3, [-1] * 3]
    )
    second = s.push([9, EOS, 5, -1], stats=row).outputs[0]
    assert vars(first.stats) == {"logprob": [-1], "entropy": [0.5], "num_kept": [2], "kept_logmass": [0]}
    assert (first.sampling_mask.token_ids, second.sampling_mask.token_ids) == ([[7, 253]], [[9, 8, 7], [EOS]])
    whole = json.loads(json.dumps(s.result().outputs[0].to_dict(), allow_nan=False))
    assert whole["stats"] == {
        "logprob": [-1, -9999, 0],
        "entropy": [0.5, 1, 0],
        "num_kept": [2, 3, 1],
        "kept_logmass": [0, 0, 0],
    }
    assert whole["sampling_mask"] == {"token_ids": [[7, 253], [9, 8, 7], [EOS]]}


def test_a_set_that_did_not_fit_is_none_and_needs_its_logmass():
    s, row = stream(), stats([-1, -2], [1, 3], [2, 40], [[7, 253], [-2, -2]])
    with pytest.raises(ParameterError, match=r"kept_logmass.*did not fit"):
        s.push([253, 9], stats=row)
    row.kept_logmass = np.float32([0, -0.25])
    output = s.push([253, 9], stats=row).outputs[0]
    assert (output.sampling_mask.token_ids, output.stats.kept_logmass) == ([[7, 253], None], [0, -0.25])
    assert output.to_dict()["sampling_mask"] == {"token_ids": [[7, 253], None]}


def test_statistics_and_kept_ids_are_absent_unless_given():
    plain = stream().push(253).outputs[0]
    assert (plain.stats, plain.sampling_mask, list(plain.to_dict())[-1]) == (None, None, "stop_reason")
    assert stream().push(253, stats=stats(-1, 1, 2)).outputs[0].sampling_mask is None


@pytest.mark.parametrize(
    ("first", "second"), list(itertools.permutations([None, stats(0, 0, 1), stats(0, 0, 1, [5])], 2))
)
def test_statistics_for_only_some_tokens_are_refused(first, second):
    s = stream()
    s.push(5, stats=first)
    with pytest.raises(ParameterError, match=r"^stats=.*every push"):
        s.push(5, stats=second)
    assert s.result().outputs[0].token_ids == [5]


def test_padding_from_verify_is_dropped():
    s = stream()
    assert s.push([-1, -1]) is None
    assert s.push(np.int32([253, -1, -1])).outputs[0].token_ids == [253]


@pytest.mark.parametrize("tokens", [[49152], [-2], [1.0], "a", [[1], [2]], [[1], [2, 3]], None, [True]])
def test_what_is_no_row_of_ids_is_refused_and_changes_nothing(tokens):
    s = stream()
    with pytest.raises(ParameterError, match=r"^token_ids="):
        s.push(tokens)
    assert s.result().outputs[0].token_ids == []


@pytest.mark.parametrize(
    ("parameter", "call"),
    [
        ("index", lambda: stream().push(5, index=1)),
        ("prompt_ids", lambda: stream(prompt=[])),
        ("prompt_ids", lambda: stream(prompt="text")),
        ("prompt_ids", lambda: stream(prompt=[49152])),
        ("prompt_ids", lambda: stream(prompt=[5] * 8192)),
        ("tokenizer", lambda: stream(tokenizer="a name")),
        ("presence_penalty", lambda: stream(CONFIG.clone(pin=set()), presence_penalty=1)),
        ("logprobs", lambda: stream(CONFIG.clone(pin=set()), logprobs=1)),
        ("stats", lambda: stream().push([5, 6], stats=stats([-1], [2], [3]))),
        ("stats", lambda: stream().push(5, stats=stats(-1, 2, 3, [[5], [6]]))),
        ("stats", lambda: stream().push(5, stats={"logprob": -1})),
        ("n", lambda: stream(n=10**9)),
        ("detokenize", lambda: RequestStream(SamplingParams(), CONFIG, PROMPT)),
        (
            "structured_outputs",
            lambda: RequestStream(SamplingParams(structured_outputs={"regex": "a"}), CONFIG, PROMPT),
        ),
    ],
)
def test_misuse_is_refused_by_name(parameter, call):
    with pytest.raises(ParameterError) as refusal:
        call()
    assert refusal.value.parameter == parameter
